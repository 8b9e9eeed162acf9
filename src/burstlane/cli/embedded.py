"""This module finds, starts and stops the embedded server, which runs in the background."""

import fcntl
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from burstlane.cli.output import note
from burstlane.client import Client, ServerAwayError
from burstlane.db import location
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import BurstlaneError, InputError

CONFIG_NAME = "burstlane.yaml"
_FLAGS = "server-flags.json"
_START_WITHIN_S = 120


def own_home() -> AppFolder:
    """Return the folder that $BURSTLANE_HOME names, or else the default one."""
    return AppFolder(os.environ.get("BURSTLANE_HOME"))


def config_file(home: AppFolder, named: str | None) -> Path | None:
    """Return the config that is named, else the working folder's, else the last one used."""
    if named or Path(CONFIG_NAME).exists():
        return Path(named or CONFIG_NAME).absolute()
    if not home.config_pointer.exists():
        return None
    last = Path(home.config_pointer.read_text())
    if not last.exists():
        raise InputError(f"The last config, {last}, is gone. Name another: `burstlane up -c FILE`.")
    return last


def is_up(home: AppFolder) -> bool:
    """Return whether a server is running in this folder, which it shows by holding the lock."""
    try:
        with home.lock.open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def last_flags(home: AppFolder) -> list[str]:
    """Return the flags that the server last listened with. Nodes go on calling that address."""
    file = home.path / _FLAGS
    return list(json.loads(file.read_text())) if file.exists() else []


def start(home: AppFolder, config: Path | None, flags: list[str] | None = None) -> bool:
    """Start the server unless it runs, and wait until it answers. Return whether this
    started it.
    """
    import subprocess

    flags = last_flags(home) if flags is None else flags
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (home.path / "start.lock").open("w") as lock, Client(home=home.path) as client:
        fcntl.flock(lock, fcntl.LOCK_EX)
        child, logged, deadline = None, 0, time.monotonic() + _START_WITHIN_S
        while time.monotonic() < deadline:
            if is_up(home):
                try:
                    client.server()
                except ServerAwayError:
                    pass
                else:
                    if child and flags:
                        (home.path / _FLAGS).write_text(json.dumps(flags))
                    return child is not None
            elif child is None:
                command = [sys.executable, "-P", "-m", "burstlane", "server", *flags]
                with home.log.open("ab") as log:
                    logged = log.tell()
                    child = subprocess.Popen(
                        command + (["-c", str(config)] if config else []),
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        cwd=home.path,
                        env=os.environ | {"BURSTLANE_HOME": str(home.path)},
                        start_new_session=True,
                    )
            elif child.poll() is not None:
                _check_disk_space(home)
                words = home.log.read_bytes()[logged:].decode(errors="replace").strip()
                kind = InputError if child.returncode == 2 else BurstlaneError
                raise kind(words.removeprefix("error: ") or "The server died as it started.")
            time.sleep(0.03)
    raise BurstlaneError(f"The server did not answer in {_START_WITHIN_S}s. See {home.log}.")


def _check_disk_space(home: AppFolder) -> None:
    """Report a full disk, since a server that dies of one can't write down why."""
    if not os.statvfs(home.path).f_bavail:
        raise BurstlaneError(
            f"The disk under {home.path} is full, so the server can't start. Give it free space. "
            "What was accepted is safe."
        )


def stop(home: AppFolder, *, cancel: bool) -> dict[str, int]:
    """Stop the server, wait until it is gone, and return the counts of live workloads and nodes.

    If several servers share the folder, this stops the leader.
    """
    import psutil

    from burstlane.supervisor.processes import is_running

    with Client(home=home.path) as client:
        pid, process = client.server()["pid"], None
        with suppress(psutil.NoSuchProcess):  # It may be on another machine.
            process = psutil.Process(pid)
        left = client.stop_server(cancel=cancel)
    deadline = time.monotonic() + _START_WITHIN_S
    while process and is_running(process) and time.monotonic() < deadline:
        time.sleep(0.03)
    return left


def connect_or_start() -> Client:
    """Return a client, after starting the embedded server if no other is meant to be used."""
    client = Client()
    try:
        in_use = client.server()["config_file"]
    except ServerAwayError:
        if os.environ.get("BURSTLANE_URL"):
            raise
        home = own_home()
        # A production server has its own flags and variables, so one made here would be wrong.
        if isinstance(location.wanted(home), str) and not is_up(home):
            raise
        config = config_file(home, None)
        if start(home, config):
            note(f"Started the server with {config or 'no config'}. `burstlane down` stops it.")
        return client
    beside = Path(CONFIG_NAME)
    # A shared server names its config to admins alone.
    hidden = in_use is None and os.environ.get("BURSTLANE_URL")
    if not hidden and beside.exists() and beside.resolve() != Path(in_use or "/").resolve():
        note(f"warning: the server runs with {in_use or 'no config'}, not ./{CONFIG_NAME}.")
    return client
