"""The inventory tells what a task has made in its folders from what it was sent."""

import ctypes
import os
import stat
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from burstlane.storage.trees.snapshots import AREAS, CHECKPOINT, checkpoint_folder_name, is_inside
from burstlane.storage.trees.tree import make_readable, scan
from burstlane.supervisor.workspace import Workspace

# Files' times advance in ticks, so two writes within one can't be told apart.
_TICK_NS = 10_000_000

Version = tuple[int, ...]
Statuses = dict[str, os.stat_result]


@dataclass(frozen=True)
class FolderListing:
    """Lists the folders at one moment, by the names that a snapshot gives their contents."""

    present: Statuses
    made: Statuses
    deleted: list[str]
    at: float


class Inventory:
    """Knows a task's folders, and remembers which files were there when it began."""

    def __init__(self, workspace: Workspace, checkpoint_dir: str | None) -> None:
        """Call once the code is in place, since `checkpoint_dir` may be one of its links."""
        self.workspace = workspace
        self.areas = {area: workspace.root / area for area in AREAS}
        real_root = workspace.root.resolve()
        checkpoints = (workspace.root / checkpoint_folder_name(checkpoint_dir)).resolve()
        checkpoints.mkdir(parents=True, exist_ok=True)
        if checkpoints.is_relative_to(real_root):
            self.checkpoint_folder = str(checkpoints.relative_to(real_root))
        else:
            self.checkpoint_folder, self.areas[CHECKPOINT] = CHECKPOINT, checkpoints
        self._sent: dict[str, Version] = {}
        self._borrowed: set[str] = set()

    def path(self, name: str) -> str:
        area, _, below = name.partition("/")
        return f"{self.areas[area]}/{below}"

    def name_of(self, path: str) -> str | None:
        """Return the name of a file that the job has open, if it lies in these folders."""
        for area, folder in self.areas.items():
            for start in (f"{folder}/", f"{os.path.realpath(folder)}/"):
                if path.startswith(start):
                    return f"{area}/{path.removeprefix(start)}"
        return None

    def is_checkpoint(self, name: str) -> bool:
        return is_inside(name, self.checkpoint_folder)

    def mark_as_sent(self) -> None:
        """Take all that is in the working folder now for what the task began with."""
        present = self.list_folders().present
        self._sent = {
            name: version_of(status) for name, status in present.items() if name.startswith("work/")
        }
        outwait_tick(present.values())

    def mark_as_borrowed(self, names: Iterable[str]) -> None:
        """Leave files to the member that made them, unless this one changes them."""
        for name in names:
            self._sent[name] = version_of(os.lstat(self.path(name)))
            self._borrowed.add(name)

    def list_folders(self) -> FolderListing:
        """List the folders, and work out what the task has made, changed or deleted."""
        present: Statuses = {}
        # What the job mounts in its folders is not its own, and may hang while the job is paused.
        mounted = [disk.mountpoint for disk in psutil.disk_partitions(all=True)]
        for area, folder in self.areas.items():
            start = f"{os.path.realpath(folder)}/"
            mounts = {path.removeprefix(start) for path in mounted if path.startswith(start)}
            try:
                found = scan(folder, folders_too=True, without=mounts)
            except PermissionError:
                make_readable(folder)
                found = scan(folder, folders_too=True, without=mounts)
            present |= {f"{area}/{name}": status for name, status in found.items()}
        sent = self._sent
        made = {
            name: status
            for name, status in present.items()
            if name not in sent or sent[name] != version_of(status)
        }
        deleted = [
            name
            for name, version in sent.items()
            if name not in self._borrowed
            and (name not in present or stat.S_IFMT(present[name].st_mode ^ version[0]))
        ]
        return FolderListing(present, made, deleted, time.time())


def version_of(status: os.stat_result) -> Version:
    """Return a value that changes whenever a file is written or replaced."""
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    return status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def size_of(status: os.stat_result) -> int:
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def outwait_tick(statuses: Iterable[os.stat_result]) -> None:
    """Wait until any further write to these files would give them a later time."""
    newest = max((status.st_ctime_ns for status in statuses), default=0)
    time.sleep(min(max(newest + _TICK_NS - time.time_ns(), 0), _TICK_NS) / 1e9)


def grant_reading(path: str) -> None:
    """Give the owner back the right to read a file of its own."""
    Path(path).chmod(Path(path).stat().st_mode | stat.S_IRUSR)


def born_at(path: str) -> float | None:
    """Return when a file was made. Python does not offer Linux's statx, which tells."""
    current_folder, birth_time = -100, 0x800
    reply = ctypes.create_string_buffer(256)
    statx = getattr(ctypes.CDLL(None), "statx", None)
    if not statx or statx(current_folder, os.fsencode(path), 0, birth_time, reply):
        return None
    mask, seconds, nanoseconds = (
        int.from_bytes(reply.raw[start:end], sys.byteorder)
        for start, end in ((0, 4), (80, 88), (88, 92))
    )
    return (seconds * 10**9 + nanoseconds) / 1e9 if mask & birth_time else None
