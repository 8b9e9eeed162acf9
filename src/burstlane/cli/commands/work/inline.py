"""A workload may be given on the command line: `burstlane run --gpus 1 -- python train.py`."""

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
}
_LISTS = {"dataset": "datasets", "secret": "secrets"}
_LAUNCHERS = re.compile(r"python[\d.]*|bash|sh|torchrun|uv|run|accelerate|launch|-.*|\d+")


def add_arguments(parser: ArgumentParser) -> None:
    """Add the options that stand for a workload file's keys."""
    parser.set_defaults(command=[])
    group = parser.add_argument_group(
        "with no file",
        "Put the command after `--`. It runs in a copy of this folder. "
        "Each option is the workload key of that name.",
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


def workload_from(args: Namespace) -> dict[str, Any] | None:
    """Build a workload from the options and the command, or return None if a file is named."""
    options = {key: getattr(args, key) for key in (*_KEYS, *_LISTS, "requirements", "env")}
    given = {key: value for key, value in options.items() if value is not None}
    if bool(args.file) == bool(args.command):
        raise InputError("Name either a workload file, or a command after `--`: -- python train.py")
    if args.file:
        if given:
            option = _option(next(iter(given)))
            raise InputError(f"{option} goes with a command. Set it in {args.file}.")
        return None
    if any("=" not in assignment for assignment in given.get("env", ())):
        raise InputError("Write --env NAME=VALUE. For a token or a password, use --secret NAME.")
    spec = {_LISTS.get(key, key): value for key, value in given.items()}
    spec["env"] = dict(assignment.split("=", 1) for assignment in given.get("env", ()))
    if "requirements" in spec:
        here = f"^{re.escape(str(Path.cwd()))}/"
        spec["requirements"] = [re.sub(here, "./", entry) for entry in spec["requirements"]]
    # One word is a whole shell command; several are arguments, and stay as they are.
    run = args.command[0] if len(args.command) == 1 else shlex.join(args.command)
    return {"name": _name_for(run), **spec, "run": run}


def _option(key: str) -> str:
    return "--" + key.replace("_", "-")


def _name_for(run: str) -> str:
    """Name a workload after its script, such as `train` for `python -u train.py`."""
    script = next(
        (word for word in run.split() if not _LAUNCHERS.fullmatch(PurePath(word).name)), ""
    )
    stem = PurePath(script).stem
    return stem if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", stem) else "job"
