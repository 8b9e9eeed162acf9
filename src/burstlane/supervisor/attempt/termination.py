"""A job's processes are asked to stop in an order that lets each one save.

SIGTERM goes to each shell, since a shell does not pass it on, and to the topmost program under
each. A program's own children, such as data loaders, are left to it while it lives: killing them
would crash it before it has saved. Whatever reads the output of a program that handles the signal
is told only after that program has ended, or the save would die of a broken pipe.
"""

import itertools
import os
import re
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from burstlane.supervisor import processes

# These end by themselves when their input does, and only then write out the last of it.
_FILTERS = {"tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "tr", "cut", "tail", "ts", "gzip"}
# How long a reader has for the last lines. A launcher gets little: it may go on to the next step.
_READER_S, _LAUNCHER_S = 1, 0.05
_POLL_S = 0.02
_TERMINAL = re.compile(r"/dev/pts/(\d+)")


@dataclass
class _JobProcess:
    """Describes one of the job's processes, with the pipes that join it to the others."""

    process: psutil.Process
    is_shell: bool
    is_filter: bool
    handles_sigterm: bool
    # Pipes and terminals, each with the path of a descriptor of it.
    reads: dict[str, Path]
    writes: dict[str, Path]
    ancestors: set[int]
    # The processes that it has to outlive.
    sources: list[psutil.Process] = field(default_factory=list)
    sources_ended_at: float | None = None


def terminate(
    find: Callable[[], list[psutil.Process]],
    grace_s: float,
    paused: Callable[[], AbstractContextManager[object]],
    log: int,
    is_enough: Callable[[], bool] = lambda: False,
) -> None:
    """Send SIGTERM and, after `grace_s` or once `is_enough`, SIGKILL.

    Both are sent inside `paused`, so that nothing opens a file between a look and the signal.
    """
    deadline = time.monotonic() + grace_s
    with paused():
        running = find()
        termination = _Termination(running, log)
        termination.tell()
    while running and time.monotonic() < deadline and not is_enough():
        time.sleep(_POLL_S)
        termination.tell()
        if not any(map(processes.is_running, running)):
            running = find()
    if find():
        with paused():
            processes.send(find(), signal.SIGKILL)
    termination.close()


class _Termination:
    """Works out which processes must wait for which, and signals each in its turn."""

    def __init__(self, running: Iterable[psutil.Process], log: int) -> None:
        """Call with the processes paused. `log` takes the output whose reader ends too early."""
        self._log = log
        self._untold: dict[int, _JobProcess] = {}
        for process in running:
            with suppress(psutil.Error, OSError):
                if not processes.is_plumbing(process):
                    self._untold[process.pid] = _described(process)
        members = list(self._untold.values())
        self._rescues: list[tuple[int, list[psutil.Process]]] = []
        self._held_open: dict[int, list[int]] = {}
        self._spare_readers(members)
        self._programs = {
            member.process.pid for member in members if not (member.is_shell or member.sources)
        }
        # What a shell's loop starts for each line belongs to that loop.
        self._programs |= {
            member.process.pid
            for member in members
            if member.sources and not _launched_any(member, members)
        }
        for member in members:
            if member.is_filter:
                del self._untold[member.process.pid]

    def tell(self) -> None:
        """Signal the processes whose turn has come. Call this again as processes exit."""
        due = [member for member in self._untold.values() if self._is_due(member)]
        processes.send([member.process for member in due], signal.SIGTERM)
        for member in due:
            del self._untold[member.process.pid]
            for descriptor in self._held_open.pop(member.process.pid, ()):
                os.close(descriptor)
        for rescue in list(self._rescues):
            if not any(map(processes.is_running, rescue[1])):
                self._rescues.remove(rescue)
                threading.Thread(target=self._drain, args=[rescue[0]], daemon=True).start()

    def _spare_readers(self, members: list[_JobProcess]) -> None:
        """Make whatever reads the output of a process that saves wait until that has ended."""
        saving = [member for member in members if member.handles_sigterm and not member.is_filter]
        seen = {member.process.pid for member in saving}
        for writer in saving:  # It grows: a reader's own output has to be read too.
            for channel, path in writer.writes.items():
                readers = [
                    other for other in members if channel in other.reads and other is not writer
                ]
                self._stand_by(path, readers)
                for reader in readers:
                    is_launcher = reader.process.pid in writer.ancestors
                    # One that handles the signal is told now, and passes it on in its own way.
                    if reader.handles_sigterm and (is_launcher or reader.is_shell):
                        continue
                    reader.sources.append(writer.process)
                    if (is_launcher or reader.handles_sigterm) and not reader.is_filter:
                        self._hold_open(path, reader)
                    if reader.process.pid not in seen:
                        seen.add(reader.process.pid)
                        saving.append(reader)

    def _stand_by(self, path: Path, readers: list[_JobProcess]) -> None:
        """Hold a pipe's reading end, so that it does not break even if its readers go."""
        reading = [reader.process for reader in readers]
        with suppress(OSError):
            if reading and path.is_fifo() and all(reading != other for _, other in self._rescues):
                self._rescues.append((os.open(path, os.O_RDONLY | os.O_NONBLOCK), reading))

    def _hold_open(self, path: Path, reader: _JobProcess) -> None:
        """Keep a reader from taking the end of its input for the end of the work."""
        with suppress(OSError):
            if path.is_fifo():
                descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
                self._held_open.setdefault(reader.process.pid, []).append(descriptor)

    def _is_due(self, member: _JobProcess) -> bool:
        """Say whether a process is to be signalled now."""
        with suppress(psutil.Error):
            if any(parent.pid in self._programs for parent in member.process.parents()):
                return False
        if not member.sources:
            return True
        if any(map(processes.is_running, member.sources)):
            return False
        member.sources_ended_at = member.sources_ended_at or time.monotonic()
        waits_s = _LAUNCHER_S if member.process.pid in self._held_open else _READER_S
        return time.monotonic() - member.sources_ended_at >= waits_s

    def _drain(self, descriptor: int) -> None:
        """Copy to the log what comes through a pipe whose readers have gone."""
        with suppress(OSError), os.fdopen(os.dup(self._log), "wb", buffering=0) as log:
            os.set_blocking(descriptor, True)
            while data := os.read(descriptor, 2**16):
                log.write(data)

    def close(self) -> None:
        for descriptor in itertools.chain(*self._held_open.values()):
            os.close(descriptor)
        for descriptor, _ in self._rescues:
            os.close(descriptor)


def _launched_any(reader: _JobProcess, members: list[_JobProcess]) -> bool:
    """Say whether a reader is an ancestor of any process whose output it reads."""
    sources = {source.pid for source in reader.sources}
    return any(
        member.process.pid in sources and reader.process.pid in member.ancestors
        for member in members
    )


def _described(process: psutil.Process) -> _JobProcess:
    reads, writes = _channels(process.pid)
    has_input = any(path.name == "0" for path in reads.values()) or not Path("/proc").exists()
    return _JobProcess(
        process,
        is_shell=processes.program_name(process) in processes.SHELLS,
        is_filter=process.name() in _FILTERS and has_input,
        handles_sigterm=_handles_sigterm(process.pid),
        reads=reads,
        writes=writes,
        ancestors={parent.pid for parent in process.parents()},
    )


def _handles_sigterm(pid: int) -> bool:
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        masks = re.findall(r"^Sig(?:Cgt|Ign|Blk):\s*(\w+)", status, re.MULTILINE)
        return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)
    return False


def _channels(pid: int) -> tuple[dict[str, Path], dict[str, Path]]:
    """Return the pipes and terminals that a process reads, and those that take its output."""
    reads: dict[str, Path] = {}
    writes: dict[str, Path] = {}
    for path in sorted(Path(f"/proc/{pid}/fd").glob("*"), reverse=True):
        with suppress(OSError):
            target, is_output = str(path.readlink()), path.name in ("1", "2")
            if target.endswith("/ptmx"):
                about = Path(f"/proc/{pid}/fdinfo/{path.name}").read_text()
                reads |= {f"/dev/pts/{n}": path for n in re.findall(r"tty-index:\s*(\d+)", about)}
            elif is_output and (_TERMINAL.fullmatch(target) or path.is_fifo()):
                writes[target] = path
            # The link's own permissions say how the descriptor was opened.
            elif path.is_fifo() and path.lstat().st_mode & stat.S_IRUSR:
                reads[target] = path
    return reads, writes
