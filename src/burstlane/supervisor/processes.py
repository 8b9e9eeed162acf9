"""This module finds all of a member's processes, pauses them, and makes sure that they end.

They are known by a variable that they inherit, which also finds those that have left the command's
session, as torchrun's workers do.
"""

import os
import signal
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from burstlane.system.json_files import read_json, write_json

MEMBER_VARIABLE = "BURSTLANE_MEMBER"
SIDECAR_VARIABLE = "BURSTLANE_SIDECAR"
# A node's supervisor sends this when the machine is about to go. By default it is ignored.
LAST_CALL = signal.SIGWINCH

SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "ash"}
_COME_TO_REST_S = 1
# Where a thread waits for a child that was stopped before it could start its program.
_IN_VFORK = ("kernel_clone", "_do_fork", "wait_for_vfork_done")
_SAME_BOOT_S = 10
# Ending Pyxis's srun would kill its container at once, and Apptainer's would take its image away.
_PLUMBING = {"srun", "starter", "starter-suid", "squashfuse", "squashfuse_ll"}
_PLUMBING |= {"fuse-overlayfs", "fuse2fs", "bwrap"}


def find(
    folder: Path, sessions: Collection[int] = (), *, sidecars: bool = True
) -> list[psutil.Process]:
    """Return the processes of the member in `folder`, or of every member below it."""
    found, own = [], f"{folder}/"
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if not sessions or os.getsid(pid) not in sessions:
                variables = process.environ()
                if not f"{variables.get(MEMBER_VARIABLE)}/".startswith(own):
                    continue
                if SIDECAR_VARIABLE in variables and not sidecars:
                    continue
            if is_running(process):
                found.append(process)
    return found


def supervisors_on(node: str) -> list[psutil.Process]:
    """Return the supervisors that a cluster started on the node, of any user or container."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            words, variables = process.cmdline(), process.environ()
            if (
                variables.get("BURSTLANE_NODE") == node
                and MEMBER_VARIABLE not in variables
                and Path(process.exe()).name not in SHELLS
                and "burstlane.supervisor" in words
            ):
                found.append(process)
    return found


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def record_sessions(folder: Path, leaders: Iterable[int]) -> None:
    """Write down the commands' sessions.

    If the supervisor dies, even commands that cleared their environment are then found.
    """
    began = dict.fromkeys(leaders, 0.0)
    for pid in began:
        with suppress(psutil.Error):
            began[pid] = psutil.Process(pid).create_time() - psutil.boot_time()
    write_json(folder / "sessions", {"boot": psutil.boot_time(), "began": began})


def _recorded_sessions(folder: Path) -> Iterator[int]:
    for file in (folder / "sessions", *folder.glob("*/sessions")):
        record = read_json(file)
        if not record or abs(record["boot"] - psutil.boot_time()) > _SAME_BOOT_S:
            continue
        for pid, began in record["began"].items():
            # A number is not given out again while its session has members, but may be after.
            with suppress(psutil.Error):
                if abs(psutil.Process(int(pid)).create_time() - psutil.boot_time() - began) > 1.5:
                    continue
            yield int(pid)


def kill_all(folder: Path) -> None:
    """Kill the processes of the members in `folder`, except any that are stuck in the kernel.

    It repeats, since a process may fork meanwhile.
    """
    sessions = list(_recorded_sessions(folder))
    for _ in range(100):
        if not (left := find(folder, sessions)):
            return
        send(left, signal.SIGKILL)
        time.sleep(0.02)


def program_name(process: psutil.Process) -> str:
    name = Path(process.exe()).name
    return process.name() if name == "busybox" else name  # In Alpine's images it is every program.


def is_plumbing(process: psutil.Process) -> bool:
    """Say whether a process only holds up a container, and must not be paused or stopped."""
    with suppress(psutil.Error, OSError):
        return program_name(process) in _PLUMBING
    return False


class JobProcesses:
    """Finds and pauses the processes of one member's commands."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.sessions: list[int] = []  # The command's comes first, and then the sidecars'.

    def running(self, *, sidecars: bool = True) -> list[psutil.Process]:
        sessions = self.sessions if sidecars else self.sessions[:1]
        return find(self._folder, sessions, sidecars=sidecars)

    def command_is_running(self) -> bool:
        with suppress(psutil.Error):
            return is_running(psutil.Process(self.sessions[0]))
        return False

    @contextmanager
    def paused(self) -> Iterator[bool]:
        """Stop them all for a while, and yield whether they have all come to rest.

        A thread stops only once its system call is over. Until then it may, for one, be emptying a
        file that does not yet show as open.
        """
        seen: set[int] = set()
        stopped: list[psutil.Process] = []
        deadline, is_still = time.monotonic() + _COME_TO_REST_S, True
        try:
            # One may fork before it stops.
            while is_still and (
                fresh := [process for process in self.running() if process.pid not in seen]
            ):
                seen.update(process.pid for process in fresh)
                for process in fresh:
                    with suppress(psutil.Error):
                        if not (is_plumbing(process) or process.status() == psutil.STATUS_STOPPED):
                            process.suspend()
                            stopped.append(process)
                while is_still and not all(map(_is_at_rest, stopped)):
                    time.sleep(0.001)
                    is_still = time.monotonic() < deadline
            yield is_still
        finally:
            # Children first, so that no parent sees one stopped.
            send(reversed(stopped), signal.SIGCONT)


def _is_at_rest(process: psutil.Process) -> bool:
    with suppress(psutil.Error, OSError):
        threads = Path(f"/proc/{process.pid}/task")
        if not threads.exists():
            return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
        return all(map(_thread_is_at_rest, threads.iterdir()))
    return True


def _thread_is_at_rest(thread: Path) -> bool:
    with suppress(OSError):
        state = (thread / "stat").read_bytes().rpartition(b") ")[2][:1]
        return state in b"TtZX" or (state == b"D" and (thread / "wchan").read_text() in _IN_VFORK)
    return True
