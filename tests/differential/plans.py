"""What a seed stands for: a script, and what befalls it when."""

import random
from dataclasses import dataclass, field

from tests.support.parts import REPOSITORY


@dataclass(frozen=True)
class Script:
    command: str
    keys: dict = field(hash=False)  # What the manual asks for in the workload file.
    lines: int = 40  # About how many lines of progress it prints.
    # Where the trainer's own bookkeeping lies, which names its folders by the run.
    not_compared: tuple = ()
    # A line may be in this file twice, as after a plain kill and rerun.
    repeats_lines: str | None = None
    most_blows: int = 3


LIBRARY = {"checkpoint": "1s"}
SCRIPTS = {
    "lightning": Script("with_lightning.py callback", LIBRARY, 41, ("lightning_logs",), None, 2),
    "lightning-alone": Script(
        "with_lightning.py alone",
        {"checkpoint_dir": "ckpt"},
        41,
        ("lightning_logs", "ckpt"),
        None,
        1,
    ),
    "transformers": Script("with_transformers.py callback", LIBRARY, 42, ("out",), None, 2),
    "transformers-alone": Script(
        "with_transformers.py alone", {"checkpoint_dir": "out"}, 50, ("out",), None, 1
    ),
    "torch-save": Script(
        "torch_save.py", {"checkpoint_dir": "checkpoints"}, 40, ("checkpoints",), None, 2
    ),
    "library-loop": Script("library_loop.py", LIBRARY, repeats_lines="results.jsonl"),
    "items": Script("items.py", {"checkpoint_dir": "results"}),
    "finished-items": Script("finished_items.py", LIBRARY),
    "appended": Script("appended.py", {"checkpoint_dir": "."}),
    "cursor": Script("cursor.py", {"checkpoint_dir": "state"}, repeats_lines="results.jsonl"),
}
# Most seeds go to the scripts that import no trainer, as that costs seconds in each attempt.
_CHEAP = ["items", "appended", "cursor", "finished-items", "library-loop"]
_ROTATION = [*SCRIPTS, "torch-save", "torch-save", *_CHEAP, *_CHEAP, "items", "cursor"]
_MOVE_EVERY = 25

# No seed stands for this one, which needs scripts/install-deepspeed.sh.
DEEPSPEED = REPOSITORY / ".tools" / "deepspeed"
_FOR_DEEPSPEED = {"PYTHONPATH": str(DEEPSPEED), "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
SCRIPTS["deepspeed"] = Script(
    "with_deepspeed.py", {"checkpoint_dir": "ckpt", "env": _FOR_DEEPSPEED}, not_compared=("ckpt",)
)


@dataclass(frozen=True)
class Blow:
    kind: str  # reclaim, kill, or a reclaim whose notice is cut short by a kill
    after_lines: int  # Of the attempt's progress.
    delay_s: float
    notice_s: float


@dataclass(frozen=True)
class Plan:
    seed: int
    script: str
    blows: tuple = ()
    piped: bool = False  # Whether its output goes through another program.
    move: str | None = None  # "out" of a Slurm cluster to a rented node, or "home" from one.


def plan_of(seed):
    chance, name = random.Random(seed), _ROTATION[seed % len(_ROTATION)]
    script = SCRIPTS[name]
    move = ("out", "home")[seed // _MOVE_EVERY % 2] if seed % _MOVE_EVERY == 7 else None
    count = 1 if move else chance.randint(1, script.most_blows)
    blows = tuple(
        Blow(
            kind="kill"
            if move == "out"
            else chance.choice(["reclaim", "reclaim", "kill", "cut short"]),
            after_lines=chance.randint(script.lines // 2, script.lines - 10)
            if move
            else chance.randint(1, script.lines // count),
            delay_s=chance.uniform(0, 0.15),
            notice_s=chance.uniform(0, 0.6),
        )
        for _ in range(count)
    )
    return Plan(seed, name, blows, chance.random() < 0.5, move)
