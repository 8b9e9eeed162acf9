"""Runs a training undisturbed, and again with notices and kills at named moments.

Each attempt is a fork, so one import of a trainer serves all the cases. What each case gave is
written to FOLDER/CASE.pt, for the tests to judge.
"""

import json
import os
import shutil
import signal
import socket
import sys
import tarfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch._dynamo  # Optimisers import it, and once is enough for all the forks.
from launch import run

from burstlane.checkpoint.job.ranks import place_in_group

STORED = Path(__file__).with_name("trainers-0.1.0.tar.xz")

# The cases' validation scores, in turn. The second is the best, and two worse ones stop a training.
SCORES = [5.0, 1.0, 3.0, 4.0, 6.0, 7.0, 8.0, 9.0]

_stop = None
_unused = socket.create_server(("127.0.0.1", 0))


@dataclass
class Case:
    """Describes a training, and the moments at which its attempts are stopped."""

    train: object  # Returns what must be the same however it is disturbed.
    # One for each attempt but the last: a moment, with "kill " before it if there is no notice.
    stops: list
    options: dict = field(default_factory=dict)
    ranks: int = 1
    last: dict = field(default_factory=dict)  # Other options or ranks for the last attempt.
    loses_files: bool = False
    stored: str | None = None  # What release 0.1.0 left in place of the first attempt.


def moment(name):
    """Called by a training wherever it may be disturbed."""
    rank, ranks = place_in_group()
    if rank == 0:
        with Path(os.environ["MOMENTS"]).open("a") as moments:
            print(name, file=moments)
    if rank == ranks - 1 and _stop in (name, f"kill {name}"):
        signal.raise_signal(signal.SIGTERM if _stop == name else signal.SIGKILL)


def main(cases):
    folder, *chosen = sys.argv[1:]
    for name in chosen or cases:
        case = cases[name]
        undisturbed = _attempts(case, Path(folder, name, "undisturbed"), [])
        disturbed = _attempts(case, Path(folder, name, "disturbed"), case.stops)
        torch.save({"undisturbed": undisturbed, "disturbed": disturbed}, f"{folder}/{name}.pt")


def _attempts(case, folder, stops):
    """Run a case once for each stop and once more to its end, and return what happened."""
    codes, moments = [], []
    for number, stop in enumerate([*stops, None], 1):
        if case.loses_files:
            shutil.rmtree(folder / "work", ignore_errors=True)
        (folder / "work").mkdir(parents=True, exist_ok=True)
        options = {"ranks": case.ranks, **case.options, **(case.last if stops and not stop else {})}
        ranks = options.pop("ranks")
        (folder / "moments").write_text("")
        if case.stored and stop:
            with tarfile.open(STORED) as archive:
                archive.extractall(folder, filter="data")
            (folder / case.stored).rename(folder / "store")
            continue
        codes.append(run(_attempt, case.train, options, folder, number, stop, ranks=ranks))
        moments.append((folder / "moments").read_text().splitlines())
    result, reports = folder / "result.pt", folder / "progress"
    return {
        "stops": stops,
        "codes": codes,
        "moments": moments,
        "result": torch.load(result) if result.exists() else None,
        "reports": list(map(json.loads, reports.read_text().splitlines()))
        if reports.exists()
        else [],
    }


def _attempt(train, options, folder, number, stop):
    """Run one rank of one attempt, with the variables that a supervisor would set."""
    global _stop
    _stop = stop
    rank, ranks = place_in_group()
    location = folder / "store"
    if options.pop("job", None):  # As `resume_from` does.
        location = shutil.copytree(location, folder / "copied")
    variables = {
        "MOMENTS": folder / "moments",
        "BURSTLANE_ATTEMPT": number,
        "BURSTLANE_CHECKPOINT_URL": location,
        "BURSTLANE_CHECKPOINT_INTERVAL": "none",
        "BURSTLANE_PROGRESS_FILE": folder / "progress",
    }
    if ranks > 1:  # What torchrun sets. The process group is already there.
        variables |= {"LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _unused.getsockname()[1]}
        variables |= {"GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({key: str(value) for key, value in variables.items()})
    os.chdir(folder / "work")
    torch.manual_seed(0)
    result = train(**options)
    moment("ended")
    if rank == 0:
        torch.save(result, folder / "result.pt")


def three_folds(train_one_epoch, skip_finished=False):
    """Train three folds in one script, which may skip those whose results it finds."""
    results = {}
    for fold in range(3):
        if not (skip_finished and Path(f"{fold}.pt").exists()):
            if skip_finished:
                torch.manual_seed(0)
            torch.save(train_one_epoch(offset=fold, prefix=f"{fold}: "), f"{fold}.pt")
            moment(f"after fold {fold}")
        results[fold] = torch.load(f"{fold}.pt")
    return results


def whole_weights(model):
    """The model's state on every rank, however it is sharded."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))


class NoisyRows(torch.utils.data.Dataset):
    """Rows with random augmentation, which must be drawn the same after resuming."""

    def __init__(self, count, offset=0):
        self.rows = (torch.arange(count * 4).view(-1, 4) * 7 + offset) % 11 / 11

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index] + torch.rand(4) / 10, "labels": torch.tensor(index)}
