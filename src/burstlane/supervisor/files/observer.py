"""Looking at a job's folders, and judging whether a snapshot of them could be resumed from."""

import os
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from burstlane.model import limits
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.trees.output_selection import OutputSelection, select
from burstlane.storage.trees.snapshots import CHECKPOINT, OUTPUTS, WORK, is_inside
from burstlane.supervisor.files import save_boundaries, size_limit
from burstlane.supervisor.files.inventory import FolderListing, Inventory, Statuses, size_of
from burstlane.supervisor.files.snapshots import Snapshots
from burstlane.supervisor.files.writers import Writers, open_files

_HALF_FILLED_S = 60
_TERMINATED, _KILLED = 143, 137


@dataclass
class Observation:
    look: FolderListing
    # What a snapshot would hold, and what it would leave for being past the limit.
    files: Statuses
    left: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    # Those of `unsaved` that are in the checkpoint folder, and do not merely grow.
    saves: list[str] = field(default_factory=list)
    unfinished: set[str] = field(default_factory=set)

    def last_write(self, names: Iterable[str]) -> float:
        made = self.look.made
        return max((made[name].st_ctime for name in names if name in made), default=0)

    def has_empty_file(self) -> bool:
        return any(not self.files[name].st_size for name in self.unsaved if name in self.files)

    def unsaved_bytes(self) -> int:
        return sum(size_of(self.files[name]) for name in self.unsaved if name in self.files)


class FolderObserver:
    def __init__(
        self,
        spec: MemberSpec,
        inventory: Inventory,
        snapshots: Snapshots,
        warn: Callable[[str], None],
    ) -> None:
        self._inventory, self._snapshots, self._warn = inventory, snapshots, warn
        self._wanted = spec.get("kept")
        self.writers = Writers(inventory, inventory.look())
        self.writers.logs.update(snapshots.latest.logs)
        # A job that has not said that it checkpoints does so from when it uses the means.
        self.checkpoints = bool(
            spec.get("resumes") or spec["checkpoint_dir"] or snapshots.latest.files
        )
        self.signalled_at: float | None = None
        # What an earlier attempt made past the limit, and this one has not made again.
        self.lost = set(snapshots.latest.left)

    def notice_checkpoints(self) -> None:
        with suppress(OSError), os.scandir(self._inventory.areas[CHECKPOINT]) as entries:
            self.checkpoints = self.checkpoints or any(entries)

    def check_the_limit(self) -> None:
        """Do what is needed for a job that takes no snapshots."""
        if self._wanted is None:
            self._within_the_limit(self._inventory.look())

    def observe(
        self, running: Callable[[], list[psutil.Process]], saved_at: float = 0
    ) -> Observation:
        """`saved_at` is when the library last saved, if it waits for a snapshot."""
        seen = self._within_the_limit(self._inventory.look())
        self.compare(seen)
        # Finding the open files is the costly part, and only a change makes it matter.
        if seen.unsaved or self.writers.open or saved_at:
            self.writers.note(seen.look, open_files(running(), self._inventory))
            seen.unfinished = self.writers.unfinished(seen.look, saved_at)
            self.compare(seen)
        return seen

    def half_written(self, seen: Observation) -> list[str]:
        """Return what shows that the checkpoint folder is in the middle of a save."""
        halves = save_boundaries.cut_short(seen.look, seen.saves, self._inventory)
        last_write = seen.last_write(seen.saves)
        # What a job saves when it is told to stop may well be less than it saves otherwise.
        is_last_save = self.signalled_at is not None and last_write > self.signalled_at
        if seen.look.at - last_write < _HALF_FILLED_S and not is_last_save:
            halves += save_boundaries.half_filled(
                seen.look, seen.saves, self._inventory.checkpoint_folder
            )
        return [*sorted(seen.unfinished), *halves]

    def leave_out_new_files(self, seen: Observation, *, since: float | None = None) -> None:
        """Leave out unfinished new files: those begun `since`, or else those that are no saves.

        What remains is the folder as it was just before they were opened.
        """
        is_checkpoint = self._inventory.is_checkpoint
        for name in list(seen.unfinished):
            if self.writers.is_new(name, since or 0) and (
                since is not None or not is_checkpoint(name)
            ):
                seen.unfinished.remove(name)
                seen.files.pop(name, None)
        self.compare(seen)

    def at_the_end(self, code: int, *, stopped: bool) -> Observation | None:
        """Return the folders as the job left them, or None if they are not to be resumed from."""
        self.notice_checkpoints()
        if not self.checkpoints:
            return None
        seen, writers = self._within_the_limit(self._inventory.look()), self.writers
        if code == 0 and not stopped:
            self.compare(seen)
            return seen
        orderly = stopped and code in (0, _TERMINATED)
        was_killed = code > 128 and not (stopped and code in (_TERMINATED, _KILLED))
        if was_killed:
            writers.doubt_unseen_changes(seen.look)
        elif not stopped:
            writers.doubt_open_files()
        writers.note(seen.look, {}, orderly=orderly)
        seen.unfinished = writers.unfinished(seen.look, ended=True)
        self.leave_out_new_files(seen)
        halves = self.half_written(seen) + ([] if orderly else self._emptied(seen))
        if was_killed and not save_boundaries.has_paused(seen.look, seen.saves, 0):
            halves += seen.saves  # More files of the same save may have been about to follow.
        if halves and seen.unsaved:
            named = size_limit.some_of(halves)
            self._warn(f"{named} may be half-written, so the checkpoint before it stands.")
            return None
        return seen

    def is_progress(self, seen: Observation) -> bool:
        """Say whether a snapshot holds work that the next attempt can be expected to use."""
        changed = [
            name
            for name in seen.unsaved
            if self._inventory.is_checkpoint(name) or is_inside(name, OUTPUTS)
            if name not in self.writers.logs
            if name not in seen.files or not stat.S_ISDIR(seen.files[name].st_mode)
        ]
        selection = self._select(changed)
        return bool(selection.declared or selection.undeclared)

    def compare(self, seen: Observation) -> None:
        writers = self.writers
        seen.unsaved = self._snapshots.unsaved(seen.files, seen.look.deleted)
        seen.saves = [
            name
            for name in seen.unsaved
            if self._inventory.is_checkpoint(name)
            if name not in writers.appended and not writers.is_being_written(name)
        ]
        seen.unsaved += (writers.updated_in_place & seen.files.keys()).difference(seen.unsaved)

    def _emptied(self, seen: Observation) -> list[str]:
        saved, files = self._snapshots.latest.files, seen.files
        there = (name for name in seen.saves if name in saved and name in files)
        return [name for name in there if saved[name]["size"] and not files[name].st_size]

    def _select(self, names: Collection[str]) -> OutputSelection:
        return select(names, self._wanted, self._inventory.checkpoint_folder)

    def _within_the_limit(self, look: FolderListing) -> Observation:
        self.lost = {name for name in self.lost if name not in look.made}
        seen = Observation(look, dict(look.made), sorted(self.lost))
        sizes = {name: size_of(status) for name, status in look.made.items()}
        most_bytes = min(limits.MAX_RESTORED_CACHE_BYTES, limits.MAX_UNDECLARED_BYTES)
        if sum(sizes.values()) <= most_bytes and len(sizes) <= limits.MAX_UNDECLARED_FILES:
            return seen
        selection = self._select(sizes)
        cached = [name for names in selection.caches.values() for name in names]
        # Part of an environment would be worse than none.
        if sum(map(sizes.__getitem__, cached)) <= limits.MAX_RESTORED_CACHE_BYTES:
            cached = []
        left = size_limit.beyond_the_limit({name: sizes[name] for name in selection.undeclared})
        if left:
            self._warn(
                f"It has passed {size_limit.the_limit()}, so its largest files there will not be "
                "kept. Write them to $BURSTLANE_OUTPUT_DIR, or name them in `outputs`."
            )
        left = [] if self._inventory.checkpoint_folder == WORK else left
        seen.left += left
        for name in (*cached, *left):
            del seen.files[name]
        return seen
