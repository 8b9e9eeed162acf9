"""The folder through which others see and steer a detached process, whoever started it.

A lock that the process holds says that it is alive, so a recycled process id fools nobody.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from burstlane.model.wire.nodes import StopReason

# Starts the process of a folder. It is given the descriptors of the lock that it has to keep open,
# and of the file for its errors.
Launch = Callable[[Path, int, int], None]

_children: list[subprocess.Popen[bytes]] = []


def write_json(path: Path, value: object, *, replace: bool = True, mode: int = 0o600) -> None:
    """All or nothing, and by default private. Without `replace`, the first writer wins."""
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT, mode), "w") as file:
            json.dump(value, file)
        if replace:
            unfinished.replace(path)
        else:
            with suppress(FileExistsError):
                os.link(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """None if it is absent, or was cut short by a power failure."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def reap_children() -> None:
    for child in list(_children):
        if child.poll() is not None:
            with suppress(ValueError):
                _children.remove(child)


def start_detached(
    words: Sequence[str],
    folder: Path,
    lock: int,
    errors: int,
    *,
    env: Mapping[str, str] | None = None,
    stdin: int = subprocess.DEVNULL,
) -> None:
    """Start a command in a session of its own, so that it outlives this process."""
    child = subprocess.Popen(
        words,
        stdin=stdin,
        stdout=errors,
        stderr=errors,
        cwd=folder,
        env=env,
        pass_fds=[lock],
        start_new_session=True,
    )
    _children.append(child)


def python_module(module: Sequence[str], env: Mapping[str, str] | None = None) -> Launch:
    """Return what runs `python -m module... folder`."""

    def launch(folder: Path, lock: int, errors: int) -> None:
        words = [sys.executable, "-P", "-m", *module, str(folder)]
        start_detached(words, folder, lock, errors, env=env)

    return launch


class ProcessFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def alive(self) -> bool:
        return is_locked(self.path / "lock")

    @property
    def spawned(self) -> bool:
        return (self.path / "spawned").exists()

    def spawn_once(self, module: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Run `python -m module... folder` in a session of its own, unless that has been done."""
        self.launch_once(python_module(module, env))

    def launch_once(self, launch: Launch) -> None:
        if self.spawned:
            return
        with (self.path / "lock").open("ab") as lock, (self.path / "errors").open("ab") as errors:
            # Held by someone who is only looking, or by a process that is about to say so.
            while not self.spawned and not _try_lock(lock.fileno()):
                time.sleep(0.01)
            if not self.spawned:
                launch(self.path, lock.fileno(), errors.fileno())
                self._mark_spawned()

    def announce(self) -> None:
        """Called by the process itself, once it is ready for signals."""
        self._mark_spawned()
        write_json(self.path / "pid", os.getpid())

    def send(self, number: int) -> None:
        file = self.path / "pid"
        pid = read_json(file)
        if isinstance(pid, int) and pid > 1 and pid != os.getpid() and self.alive:
            with suppress(psutil.NoSuchProcess, FileNotFoundError):
                process = psutil.Process(pid)
                # Whoever wrote the file may name only a process of their own.
                if process.uids().real == file.lstat().st_uid or file.lstat().st_uid == os.getuid():
                    process.send_signal(number)

    def _mark_spawned(self) -> None:
        with suppress(FileExistsError):  # The file may be another user's.
            (self.path / "spawned").touch(exist_ok=False)

    def last_error(self) -> str | None:
        with suppress(FileNotFoundError):
            lines = (self.path / "errors").read_text(errors="replace").strip().splitlines()
            return lines[-1][:500] if lines else None
        return None


class MemberFolder(ProcessFolder):
    """One node's part of an attempt."""

    def request_stop(
        self, reason: StopReason, grace_s: float, number: int = signal.SIGTERM
    ) -> None:
        try:
            write_json(self.path / "stop", [reason, grace_s], replace=False, mode=0o644)
        finally:  # On a full disk it stops all the same, and takes that for a preemption.
            self.send(number)

    def stop_request(self) -> tuple[StopReason, float] | None:
        request = read_json(self.path / "stop") or read_json(self.path.parent / "draining")
        return (request[0], request[1]) if request else None

    def reports(self) -> list[dict[str, Any]]:
        """The spool, without a last line that was cut short."""
        try:
            lines = (self.path / "reports").read_bytes().split(b"\n")[:-1]
            return [json.loads(line) for line in lines]
        except (FileNotFoundError, ValueError):
            return []


class NodeFolder:
    """The members on one node."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def members(self) -> Iterator[MemberFolder]:
        with suppress(FileNotFoundError):
            yield from [MemberFolder(it) for it in self.path.iterdir() if it.is_dir()]

    def drain(self, reason: StopReason, grace_s: float, number: int = signal.SIGTERM) -> None:
        """Stop what runs here, and whatever is started here later."""
        with suppress(OSError):  # A full disk must not keep a node alive past its lease.
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self.path / "draining", [reason, grace_s], replace=False, mode=0o644)
        for member in self.members():
            with suppress(OSError):
                member.request_stop(reason, grace_s, number)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
