"""This module tells a file that grows for as long as the job runs from one that is half-written.

Both are open for writing. A log or a list of results belongs in a snapshot as it stands, while a
save that is under way has to be waited for. The difference is in how they behave: a file that grows
is opened for appending, or stays open while the job completes other files. In doubt a file counts
as unfinished, since an earlier snapshot is never wrong, only older.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from burstlane.supervisor import processes
from burstlane.supervisor.files import completeness
from burstlane.supervisor.files.inventory import (
    FolderListing,
    Inventory,
    Version,
    born_at,
    version_of,
)

# How long a file has to have been open, once the job has completed another meanwhile.
_TEXT_S, _BINARY_S, _REWRITTEN_S, _CUT_SHORT_S = 1, 15, 60, 600
# If it completes no other: how long the file has to have been changing.
_ALONE_S = 30
_OUTSIDE_CHECKPOINTS_S = 10
# No save is slower than this, and few lists of results are faster.
BULK_BYTES_PER_S = 10e6
_LONGEST_SAVE_S = 3600


@dataclass
class OpenFile:
    """Describes a file that one of the job's processes has open for writing."""

    writer: psutil.Process
    appends: bool
    # A database or a memory map, which may change while its size and times stay the same.
    updates_in_place: bool
    # It is some process's standard error, to which nobody saves.
    takes_errors: bool


@dataclass
class _Opening:
    """Follows one file from when it was opened until it is known to be whole."""

    file: OpenFile
    opened_at: float
    first_size: int
    status: os.stat_result
    # It began by destroying a file that was whole.
    rewrites: bool
    is_growing: bool = False
    # Its writer may have been stopped in the middle, so closing it proves nothing.
    is_doubted: bool = False
    is_closed: bool = False


def open_files(running: Iterable[psutil.Process], inventory: Inventory) -> dict[str, OpenFile]:
    """Return the job's files that are open for writing, or at all if the system can't tell."""
    found: dict[str, OpenFile] = {}
    for process in running:
        with suppress(psutil.Error, OSError, KeyError):
            for file in process.open_files():
                flags = getattr(file, "flags", os.O_WRONLY)
                if flags & os.O_ACCMODE and (name := inventory.name_of(file.path)):
                    appends = bool(flags & os.O_APPEND)
                    known = found.setdefault(name, OpenFile(process, appends, False, False))
                    known.appends &= appends
                    known.updates_in_place |= bool(flags & os.O_RDWR) and not appends
                    known.takes_errors |= file.fd == 2
    return found


class Writers:
    """Remembers the job's open files from one listing of its folders to the next."""

    def __init__(self, inventory: Inventory, first_listing: FolderListing) -> None:
        self._inventory, self._before = inventory, first_listing
        self._openings: dict[str, _Opening] = {}
        # Files that are known to be logs, so that opening one afresh destroys no save.
        self.logs: set[str] = set()
        # Files that grow although they are closed at each listing.
        self.appended: set[str] = set()
        self.open: dict[str, OpenFile] = {}
        # Files that have to be read again whatever their times say.
        self.updated_in_place: set[str] = set()

    def note(
        self, listing: FolderListing, now_open: dict[str, OpenFile], *, orderly: bool = False
    ) -> None:
        """Take in a listing. `orderly` says that the writers that have gone ended in good order."""
        self.open = {name: file for name, file in now_open.items() if name in listing.made}
        self.updated_in_place |= {name for name, file in self.open.items() if file.updates_in_place}
        for name, status in listing.made.items():
            before = self._before.present.get(name)
            if name in self.open:
                self._note_open(name, status, before, listing.at)
            elif before and name not in self._openings and status.st_ctime_ns != before.st_ctime_ns:
                grew = status.st_ino == before.st_ino and status.st_size > before.st_size > 0
                (self.appended.add if grew else self.appended.discard)(name)
        for name in self._openings.keys() - self.open.keys():
            if not self._stays_in_doubt(name, listing, orderly=orderly):
                del self._openings[name]
        self._before = listing

    def doubt_open_files(self) -> None:
        """Treat every open file as one that may stay half-written, after a signal or a failure."""
        for opening in self._openings.values():
            opening.is_doubted = True

    def doubt_unseen_changes(self, listing: FolderListing) -> None:
        """Treat the latest changes as open files, after a kill. Call this before `note`."""
        for name, status in listing.made.items():
            before = self._before.present.get(name)
            is_unseen = not before or version_of(before) != version_of(status)
            if is_unseen and stat.S_ISREG(status.st_mode) and name not in self._openings:
                file = OpenFile(psutil.Process(), name in self.appended, False, False)
                rewrites = bool(before and before.st_size)
                opened_at, size = _changed_at(status), status.st_size
                self._openings[name] = _Opening(file, opened_at, size, status, rewrites)
        self.doubt_open_files()

    def unfinished(
        self, listing: FolderListing, saved_at: float = 0, *, ended: bool = False
    ) -> set[str]:
        """Return the files that may be half-written.

        Args:
            saved_at: When the job is known to have been between saves. What it had open then grows.
            ended: Whether this is the last chance to keep what the job has done.
        """
        doubtful = {name for name, opening in self._openings.items() if not opening.is_growing}
        if not doubtful:
            return doubtful
        completed = {
            name: _changed_at(status)
            for name, status in listing.made.items()
            if stat.S_ISREG(status.st_mode) and name not in self._openings
            if name not in self.appended
        }
        is_checkpoint = self._inventory.is_checkpoint
        last_save = max((at for name, at in completed.items() if is_checkpoint(name)), default=0)
        last_file = max(completed.values(), default=0)
        for name in doubtful:
            opening = self._openings[name]
            outlived = opening.opened_at < (last_save if is_checkpoint(name) else last_file)
            opening.is_growing = self._grows(
                name, listing.at, saved_at, outlived=outlived, ended=ended
            )
            path = self._inventory.path(name)
            if (
                opening.is_growing
                and not opening.file.appends
                and completeness.is_lines_of_text(path)
            ):
                self.logs.add(name)
        return {name for name in doubtful if not self._openings[name].is_growing}

    def is_new(self, name: str, since: float = 0) -> bool:
        """Say whether leaving out an unfinished file gives the folder as it was just before."""
        return not self._openings[name].rewrites and self._openings[name].opened_at >= since

    def is_being_written(self, name: str) -> bool:
        return name in self._openings

    def _note_open(
        self, name: str, status: os.stat_result, before: os.stat_result | None, now: float
    ) -> None:
        """Record when a file was opened for writing, to judge later whether it is half-written.

        `before` is its status in the previous listing, if it was there. A write that is already
        followed keeps its start. An unchanged file is followed only if it is open for appending.
        """
        known, file = self._openings.get(name), self.open[name]
        if known and _continues(known, file, status):
            known.file, known.status = file, status
        elif known or not before or version_of(before) != version_of(status) or file.appends:
            opened_at = min(now, _changed_at(status))
            if not before:
                opened_at = min(opened_at, born_at(self._inventory.path(name)) or opened_at)
            rewrites = bool(known or (before and before.st_size))
            self._openings[name] = _Opening(file, opened_at, status.st_size, status, rewrites)

    def _stays_in_doubt(self, name: str, listing: FolderListing, *, orderly: bool) -> bool:
        """Say whether a file that has been closed may still be half-written."""
        opening, status = self._openings[name], listing.made.get(name)
        if not status or status.st_ino != opening.status.st_ino:
            return False
        is_untouched = _content_version(status) == _content_version(opening.status)
        if opening.is_closed:
            return is_untouched
        opening.status, opening.is_closed = status, True
        if opening.is_growing:
            return opening.is_doubted
        # A writer that vanished in the middle of a pause was most likely killed.
        had_paused = is_untouched and listing.at - _changed_at(status) > _TEXT_S
        was_abandoned = had_paused and not (orderly or processes.is_running(opening.file.writer))
        if not (opening.is_doubted or was_abandoned):
            return False
        return not completeness.is_whole(self._inventory.path(name))

    def _grows(
        self, name: str, now: float, saved_at: float, *, outlived: bool, ended: bool
    ) -> bool:
        """Say whether an open file is one that grows, such as a log, rather than a save.

        `outlived` says that the job has completed another file since it opened this one.
        """
        opening, path = self._openings[name], self._inventory.path(name)
        if opening.file.appends or opening.file.takes_errors:
            return True
        if completeness.is_part_of_a_database(path):
            return True
        open_s = now - opening.opened_at
        if completeness.is_whole(path) is False:
            return open_s >= _CUT_SHORT_S and (outlived or opening.opened_at < saved_at)
        if opening.opened_at < saved_at:
            return True
        grown_bytes = opening.status.st_size - opening.first_size
        if grown_bytes > BULK_BYTES_PER_S * max(open_s, 1) and open_s < _LONGEST_SAVE_S:
            return False
        is_text = completeness.is_lines_of_text(path)
        is_checkpoint = self._inventory.is_checkpoint(name)
        patience_s: float = _TEXT_S if is_text or not is_checkpoint else _BINARY_S
        if opening.rewrites and name not in self.logs:
            patience_s = _REWRITTEN_S if is_checkpoint else _OUTSIDE_CHECKPOINTS_S
        elif ended and patience_s == _TEXT_S:
            patience_s = 0
        if outlived:
            return open_s >= patience_s
        if not is_checkpoint and name in self.open:
            return open_s >= _OUTSIDE_CHECKPOINTS_S
        return _changed_at(opening.status) - opening.opened_at >= max(_ALONE_S, patience_s)


def _continues(known: _Opening, file: OpenFile, status: os.stat_result) -> bool:
    """Say whether this is the opening that was seen before, and not the start of another save."""
    is_same_file = status.st_ino == known.status.st_ino and status.st_size >= known.status.st_size
    return is_same_file and not known.is_closed and file.appends == known.file.appends


def _content_version(status: os.stat_result) -> Version:
    return status.st_size, status.st_mtime_ns


def _changed_at(status: os.stat_result) -> float:
    return status.st_ctime_ns / 1e9
