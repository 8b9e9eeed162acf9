"""Options stand for a workload's keys. They override those of a file, or make a workload without
one, as in `burstlane run --gpus 1 -- python train.py`.
"""

import os
import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path, PurePath
from typing import Any

from burstlane.model.errors import InputError

_KEYS = {
    "name": ("NAME", "the workload's name (default: the script's)"),
    "team": ("TEAM", "the team that pays for it"),
    "gpus": ("MODEL:N", "the GPUs that each node needs, such as 1 or A100:2"),
    "cpus": ("N", "the CPUs that each node needs"),
    "memory": ("SIZE", "the memory that each node needs, such as 64GB"),
    "nodes": ("N", "how many nodes it runs on at once"),
    "image": ("IMAGE", "the container image to run it in"),
    "tier": ("TIER", "a tier that it has to stay inside, such as on-prem"),
    "checkpoint": ("WHEN", "`auto` or an interval, if it can resume from checkpoints"),
    "checkpoint_dir": ("FOLDER", "where the script saves its checkpoints"),
    "duration": ("TIME", "how long it is expected to take, such as 2h"),
    "deadline": ("TIME", "how long from now it should have finished, such as 12h"),
    "market": ("MARKET", "what to rent: `auto`, `spot` or `on-demand`"),
    "max_cost": ("AMOUNT", "the most that it may add to the cloud's bill"),
    "max_parallel": ("N", "how many of its trials or shards may run at once"),
    "priority": ("N", "work with a higher priority goes first"),
    "python": ("VERSION", "the Python that it gets, such as 3.12"),
    "timeout": ("TIME", "how long an attempt may run"),
    "workdir": ("FOLDER", "the folder to send"),
}
_LISTS = {"dataset": "datasets", "secret": "secrets"}
_LAUNCHERS = re.compile(r"python[\d.]*|bash|sh|torchrun|uv|run|accelerate|launch|-.*|\d+")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options that stand for a workload file's keys."""
    parser.set_defaults(command=[])
    group = parser.add_argument_group(
        "workload keys",
        "Each option sets the key of that name, over what the file says. A command after `--` sets "
        "`run`; with no file, it runs in a copy of this folder.",
    )
    for key, (metavar, meaning) in _KEYS.items():
        group.add_argument(_option(key), metavar=metavar, help=meaning)
    group.add_argument(
        "--dataset",
        action="append",
        metavar="NAME",
        help="a dataset that it reads; may be repeated",
    )
    group.add_argument(
        "--secret",
        action="append",
        metavar="NAME",
        help="a secret of the team to set as a variable; may be repeated",
    )
    group.add_argument(
        "--requirements",
        action="append",
        metavar="FILE",
        help="what to install: a requirements.txt, a pyproject.toml or one package; may be "
        "repeated",
    )
    group.add_argument(
        "--env",
        action="append",
        metavar="NAME=VALUE",
        help="an environment variable to set; may be repeated",
    )
    group.add_argument(
        "--input",
        action="append",
        metavar="NAME=URL",
        help="a bucket's prefix or a hub's repository to fetch; may be repeated",
    )
    group.add_argument(
        "--set",
        action="append",
        metavar="KEY=VALUE",
        help="any other key, as YAML, such as retries=2 or 'sweep.lr=[1e-4, 3e-4]'; an empty value "
        "removes it",
    )


def workload_from(args: Namespace) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """Return the workload that the options make if no file is named, or else the overrides."""
    if not (args.file or args.command):
        raise InputError("Name either a workload file, or a command after `--`: -- python train.py")
    options = {key: getattr(args, key) for key in (*_KEYS, *_LISTS, "requirements")}
    keys = {_LISTS.get(key, key): value for key, value in options.items() if value is not None}
    if env := _pairs(args.env, "--env NAME=VALUE. For a token or a password, use --secret NAME"):
        keys["env"] = env
    if inputs := _pairs(args.input, "--input NAME=URL, such as model=hf://openai-community/gpt2"):
        keys["inputs"] = inputs
    for path, text in _pairs(args.set, "--set KEY=VALUE, such as retries=2 or env.LR=1e-4").items():
        _set(keys, path, text)
    if isinstance(keys.get("workdir"), str):
        keys["workdir"] = str(Path(keys["workdir"]).expanduser().absolute())
    command = args.command
    if args.file and _is_batch_script(args.file):
        keys, command = _as_sbatch_would(keys, [*args.arguments, *command]), []
    elif args.arguments:
        raise InputError(
            f"Only an sbatch script takes arguments, and {args.file} is none. "
            "Put a command after `--`: -- python train.py"
        )
    if args.requirements:
        keys["requirements"] = [_from_the_folder(entry, args, keys) for entry in args.requirements]
    if command:
        # One word is a whole shell command; several are arguments, and stay as they are.
        keys["run"] = command[0] if len(command) == 1 else shlex.join(command)
    return (None, keys) if args.file else ({"name": _name_for(keys["run"]), **keys}, {})


def _is_batch_script(file: str) -> bool:
    from burstlane.formats.sbatch.options import is_batch_script
    from burstlane.storage.text_files import read_text

    return is_batch_script(read_text(Path(file)), file)


def _as_sbatch_would(keys: dict[str, Any], arguments: list[str]) -> dict[str, Any]:
    """Add the keys with which a batch script runs in this folder, and gets its arguments."""
    from burstlane.formats.sbatch.options import check_environment
    from burstlane.formats.sbatch.shell import ARGUMENTS_VARIABLE

    check_environment(os.environ)
    keys = {"workdir": str(Path.cwd())} | keys
    if arguments:
        env = keys["env"] if isinstance(keys.get("env"), dict) else {}
        keys["env"] = env | {ARGUMENTS_VARIABLE: shlex.join(arguments)}
    return keys


def _pairs(assignments: list[str] | None, usage: str) -> dict[str, str]:
    if any("=" not in assignment for assignment in assignments or ()):
        raise InputError(f"Write {usage}.")
    return dict(assignment.split("=", 1) for assignment in assignments or ())


def _set(keys: dict[str, Any], path: str, text: str) -> None:
    """Set a key, or with `KEY.NAME` one entry of a mapping, to a value that is read as YAML."""
    from burstlane.model.yaml.tree import read_trees

    trees = read_trees(text, f"--set {path[:80]}")
    (key, _, name), value = path.partition("."), trees[0].data if trees else None
    if name:
        value = (keys[key] if isinstance(keys.get(key), dict) else {}) | {name: value}
    keys[key] = value


def _from_the_folder(entry: str, args: Namespace, keys: dict[str, Any]) -> str:
    """Name a file of requirements from the folder that is sent. It was typed from this one."""
    from burstlane.client._uploads import workdir_in
    from burstlane.storage.text_files import read_text

    if not os.path.isfile(entry):  # noqa: PTH113 (it may be too long for a path)
        return entry
    file, text = Path(args.file or "job"), read_text(Path(args.file)) if args.file else ""
    folder = workdir_in(text, str(file), keys, file.parent) or file.parent.resolve()
    path = Path(entry).parent.resolve() / Path(entry).name
    return f"./{path.relative_to(folder)}" if path.is_relative_to(folder) else str(path)


def _option(key: str) -> str:
    return "--" + key.replace("_", "-")


def _name_for(run: str) -> str:
    """Name a workload after its script, such as `train` for `python -u train.py`."""
    script = next(
        (word for word in run.split() if not _LAUNCHERS.fullmatch(PurePath(word).name)), ""
    )
    stem = PurePath(script).stem
    return stem if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", stem) else "job"
