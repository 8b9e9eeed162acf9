"""This module runs the operator's own commands, through which the sandbox makes machines that
join a cluster.
"""

import fcntl
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import psutil

from burstlane.model.errors import BurstlaneError
from burstlane.system.json_files import read_json, write_json

if TYPE_CHECKING:  # Each machine imports this, and the config's models take long to load.
    from burstlane.model.fleet import Shape

_KILL_WITHIN_S = 120


class MachineCommands(TypedDict):
    """These are the operator's commands that make and destroy one machine, and their variables."""

    boot: str
    kill: str
    env: dict[str, str]


def commands_for(boot: str, kill: str, node: str, shape: "Shape", folder: Path) -> MachineCommands:
    values = {
        "NODE": node,
        "GPUS": shape.gpus,
        "GPU_MODEL": shape.gpu_model or "",
        "CPUS": max(shape.millicpus // 1000, 1),
        "MEMORY_MB": shape.memory // 2**20,
        "JOIN_SCRIPT": folder / "join.sh",
    }
    env = {f"BURSTLANE_{name}": str(value) for name, value in values.items()}
    return MachineCommands(boot=boot, kill=kill, env=env)


def boot(commands: MachineCommands, script: str, folder: Path) -> int:
    """Run the boot command, and return its exit code.

    It may run for as long as the machine does.
    """
    with (folder / "power").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "killed").exists():
            return 0
        # It may hold a token with which to join.
        with os.fdopen(os.open(folder / "join.sh", os.O_WRONLY | os.O_CREAT, 0o700), "w") as file:
            file.write(script)
        child = subprocess.Popen(
            commands["boot"], shell=True, env=os.environ | commands["env"], start_new_session=True
        )
        write_json(folder / "booting", [child.pid, psutil.Process(child.pid).create_time()])
    return child.wait()


def kill(commands: MachineCommands, folder: Path) -> None:
    """Destroy the machine.

    Raise unless it is certainly gone, so that it is billed and tried again.
    """
    with (folder / "power").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "killed").exists():
            return
        if booting := read_json(folder / "booting"):
            # First, or a boot that is under way could make the machine after it was destroyed.
            with suppress(psutil.Error, OSError):
                if psutil.Process(booting[0]).create_time() == booting[1]:
                    os.killpg(booting[0], signal.SIGKILL)
            _run_kill(commands, folder)
        (folder / "join.sh").unlink(missing_ok=True)
        (folder / "killed").touch()


def _run_kill(commands: MachineCommands, folder: Path) -> None:
    """Run the kill command, within its time limit."""
    with (folder / "errors").open("ab") as errors:
        try:
            code = subprocess.call(
                commands["kill"],
                shell=True,
                env=os.environ | commands["env"],
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                timeout=_KILL_WITHIN_S,
            )
        except subprocess.TimeoutExpired:
            code = None
    if code != 0:
        raise BurstlaneError(f"`kill_command` failed for {folder.name}. See {folder / 'errors'}.")
