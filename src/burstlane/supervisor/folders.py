"""Each detached process has a folder, through which others see and steer it.

A lock that the process holds says that it is alive, so a recycled process id fools nobody.
"""

import json
import os
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from burstlane.model.wire.nodes import StopReason
from burstlane.system.detached import Launch, is_locked, python_module, try_lock
from burstlane.system.json_files import read_json, write_json


class ProcessFolder:
    """Starts a detached process once, and tells from its folder whether it is alive."""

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
        """Start the process, holding the folder's lock, unless that has been done."""
        if self.spawned:
            return
        with (self.path / "lock").open("ab") as lock, (self.path / "errors").open("ab") as errors:
            # The lock is held by someone who is only looking, or by a process about to announce
            # itself.
            while not self.spawned and not try_lock(lock.fileno()):
                time.sleep(0.01)
            if not self.spawned:
                launch(self.path, lock.fileno(), errors.fileno())
                self._mark_spawned()

    def announce(self) -> None:
        """Record this process's id. The process calls this once it is ready for signals."""
        self._mark_spawned()
        write_json(self.path / "pid", os.getpid())

    def send(self, number: int) -> None:
        """Send a signal to the folder's process, if it is alive."""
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
        """Return the last line that the process wrote to its standard error."""
        with suppress(FileNotFoundError):
            lines = (self.path / "errors").read_text(errors="replace").strip().splitlines()
            return lines[-1][:500] if lines else None
        return None


class MemberFolder(ProcessFolder):
    """Holds the spec, the reports and any stop request of one node's part of an attempt."""

    def request_stop(
        self, reason: StopReason, grace_s: float, number: int = signal.SIGTERM
    ) -> None:
        try:
            write_json(self.path / "stop", [reason, grace_s], replace=False, mode=0o644)
        finally:  # On a full disk it stops all the same, and takes that for a preemption.
            self.send(number)

    def stop_request(self) -> tuple[StopReason, float] | None:
        """Return the reason and the grace period, if the member or its node is to stop."""
        request = read_json(self.path / "stop") or read_json(self.path.parent / "draining")
        return (request[0], request[1]) if request else None

    def reports(self) -> list[dict[str, Any]]:
        """Return the reports in the spool file, without a last line that was cut short."""
        try:
            lines = (self.path / "reports").read_bytes().split(b"\n")[:-1]
            return [json.loads(line) for line in lines]
        except (FileNotFoundError, ValueError):
            return []


class NodeFolder:
    """Holds the folders of the members on one node."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def members(self) -> Iterator[MemberFolder]:
        with suppress(FileNotFoundError):
            yield from [MemberFolder(path) for path in self.path.iterdir() if path.is_dir()]

    def drain(self, reason: StopReason, grace_s: float, number: int = signal.SIGTERM) -> None:
        """Stop what runs here, and whatever is started here later."""
        with suppress(OSError):  # A full disk must not keep a node alive past its lease.
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self.path / "draining", [reason, grace_s], replace=False, mode=0o644)
        for member in self.members():
            with suppress(OSError):
                member.request_stop(reason, grace_s, number)
