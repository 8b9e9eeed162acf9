"""A workload given on the command line: `burstlane run --gpus 1 -- python train.py`."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path, PurePath
from typing import Any

from burstlane.model.errors import InputError

_KEYS = {
    "name": "NAME",
    "team": "TEAM",
    "gpus": "MODEL:N",
    "cpus": "N",
    "memory": "SIZE",
    "nodes": "N",
    "image": "IMAGE",
    "tier": "TIER",
    "checkpoint": "WHEN",
    "checkpoint_dir": "FOLDER",
    "duration": "TIME",
    "deadline": "TIME",
    "market": "MARKET",
}
_LISTS = {"dataset": "datasets", "secret": "secrets"}
_LAUNCHERS = re.compile(r"python[\d.]*|bash|sh|torchrun|uv|run|accelerate|launch|-.*|\d+")


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(command=[])
    group = parser.add_argument_group(
        "with no file",
        "Put the command after `--`. It runs in a copy of this folder. "
        "Each option is the workload key of that name.",
    )
    for key, metavar in _KEYS.items():
        group.add_argument(_option(key), metavar=metavar)
    for option in _LISTS:
        group.add_argument(f"--{option}", action="append", metavar="NAME", help="repeatable")
    group.add_argument(
        "--requirements",
        action="append",
        metavar="FILE",
        help="a requirements.txt, a pyproject.toml or one package; repeatable",
    )
    group.add_argument("--env", action="append", metavar="NAME=VALUE", help="repeatable")


def workload_from(args: Namespace) -> dict[str, Any] | None:
    """None if a file is named instead."""
    options = {key: getattr(args, key) for key in (*_KEYS, *_LISTS, "requirements", "env")}
    given = {key: value for key, value in options.items() if value is not None}
    if bool(args.file) == bool(args.command):
        raise InputError("Name either a workload file, or a command after `--`: -- python train.py")
    if args.file:
        if given:
            option = _option(next(iter(given)))
            raise InputError(f"{option} goes with a command. Set it in {args.file}.")
        return None
    if any("=" not in it for it in given.get("env", ())):
        raise InputError("Write --env NAME=VALUE. For a token or a password, use --secret NAME.")
    spec = {_LISTS.get(key, key): value for key, value in given.items()}
    spec["env"] = dict(it.split("=", 1) for it in given.get("env", ()))
    if "requirements" in spec:
        here = f"^{re.escape(str(Path.cwd()))}/"
        spec["requirements"] = [re.sub(here, "./", entry) for entry in spec["requirements"]]
    # One word is a whole shell command; several are arguments, and stay as they are.
    run = args.command[0] if len(args.command) == 1 else shlex.join(args.command)
    return {"name": _name_for(run), **spec, "run": run}


def _option(key: str) -> str:
    return "--" + key.replace("_", "-")


def _name_for(run: str) -> str:
    """`train` for `python -u train.py`."""
    script = next((it for it in run.split() if not _LAUNCHERS.fullmatch(PurePath(it).name)), "")
    stem = PurePath(script).stem
    return stem if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}", stem) else "job"
