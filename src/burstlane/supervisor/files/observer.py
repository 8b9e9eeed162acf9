"""The observer lists a job's folders, and judges whether a snapshot could be resumed from."""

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
    """Holds one listing of the folders, with what is unsaved and what is unfinished."""

    listing: FolderListing
    # What a snapshot would hold, and what it would leave for being past the limit.
    files: Statuses
    left: list[str] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    # Those of `unsaved` that are in the checkpoint folder, and do not merely grow.
    saves: list[str] = field(default_factory=list)
    unfinished: set[str] = field(default_factory=set)

    def last_write(self, names: Iterable[str]) -> float:
        made = self.listing.made
        return max((made[name].st_ctime for name in names if name in made), default=0)

    def has_empty_file(self) -> bool:
        return any(not self.files[name].st_size for name in self.unsaved if name in self.files)

    def unsaved_bytes(self) -> int:
        return sum(size_of(self.files[name]) for name in self.unsaved if name in self.files)


class FolderObserver:
    """Compares the job's folders with the latest snapshot and with its open files."""

    def __init__(
        self,
        spec: MemberSpec,
        inventory: Inventory,
        snapshots: Snapshots,
        warn: Callable[[str], None],
    ) -> None:
        self._inventory, self._snapshots, self._warn = inventory, snapshots, warn
        self._wanted = spec.get("kept")
        self.writers = Writers(inventory, inventory.list_folders())
        self.writers.logs.update(snapshots.latest.logs)
        # A job that has not said that it checkpoints does so from when it uses the means.
        self.checkpoints = bool(
            spec.get("resumes") or spec["checkpoint_dir"] or snapshots.latest.files
        )
        self.signalled_at: float | None = None
        # What an earlier attempt made past the limit, and this one has not made again.
        self.lost = set(snapshots.latest.left)

    def notice_checkpoints(self) -> None:
        """Count the job as one that checkpoints, once it has written in its checkpoint folder."""
        with suppress(OSError), os.scandir(self._inventory.areas[CHECKPOINT]) as entries:
            self.checkpoints = self.checkpoints or any(entries)

    def check_the_limit(self) -> None:
        """Warn a job that takes no snapshots when its files pass the size limit."""
        if self._wanted is None:
            self._within_the_limit(self._inventory.list_folders())

    def observe(
        self, running: Callable[[], list[psutil.Process]], saved_at: float = 0
    ) -> Observation:
        """Observe the folders. `saved_at` is when the library saved, if it awaits a snapshot."""
        observation = self._within_the_limit(self._inventory.list_folders())
        self.compare(observation)
        # Finding the open files is the costly part, and only a change makes it matter.
        if observation.unsaved or self.writers.open or saved_at:
            self.writers.note(observation.listing, open_files(running(), self._inventory))
            observation.unfinished = self.writers.unfinished(observation.listing, saved_at)
            self.compare(observation)
        return observation

    def half_written(self, observation: Observation) -> list[str]:
        """Return what shows that the checkpoint folder is in the middle of a save."""
        half_written = save_boundaries.cut_short(
            observation.listing, observation.saves, self._inventory
        )
        last_write = observation.last_write(observation.saves)
        # What a job saves when it is told to stop may well be less than it saves otherwise.
        is_last_save = self.signalled_at is not None and last_write > self.signalled_at
        if observation.listing.at - last_write < _HALF_FILLED_S and not is_last_save:
            half_written += save_boundaries.half_filled(
                observation.listing, observation.saves, self._inventory.checkpoint_folder
            )
        return [*sorted(observation.unfinished), *half_written]

    def leave_out_new_files(self, observation: Observation, *, since: float | None = None) -> None:
        """Leave out unfinished new files: those begun `since`, or else those that are no saves.

        What remains is the folder as it was just before they were opened.
        """
        is_checkpoint = self._inventory.is_checkpoint
        for name in list(observation.unfinished):
            if self.writers.is_new(name, since or 0) and (
                since is not None or not is_checkpoint(name)
            ):
                observation.unfinished.remove(name)
                observation.files.pop(name, None)
        self.compare(observation)

    def at_the_end(self, code: int, *, stopped: bool) -> Observation | None:
        """Return the folders as the job left them, or None if they are not to be resumed from."""
        self.notice_checkpoints()
        if not self.checkpoints:
            return None
        observation, writers = self._within_the_limit(self._inventory.list_folders()), self.writers
        if code == 0 and not stopped:
            self.compare(observation)
            return observation
        orderly = stopped and code in (0, _TERMINATED)
        was_killed = code > 128 and not (stopped and code in (_TERMINATED, _KILLED))
        if was_killed:
            writers.doubt_unseen_changes(observation.listing)
        elif not stopped:
            writers.doubt_open_files()
        writers.note(observation.listing, {}, orderly=orderly)
        observation.unfinished = writers.unfinished(observation.listing, ended=True)
        self.leave_out_new_files(observation)
        half_written = self.half_written(observation) + (
            [] if orderly else self._emptied(observation)
        )
        if was_killed and not save_boundaries.has_paused(observation.listing, observation.saves, 0):
            half_written += (
                observation.saves
            )  # More files of the same save may have been about to follow.
        if half_written and observation.unsaved:
            named = size_limit.some_of(half_written)
            self._warn(f"{named} may be half-written, so the checkpoint before it stands.")
            return None
        return observation

    def is_progress(self, observation: Observation) -> bool:
        """Say whether a snapshot holds work that the next attempt can be expected to use."""
        changed = [
            name
            for name in observation.unsaved
            if self._inventory.is_checkpoint(name) or is_inside(name, OUTPUTS)
            if name not in self.writers.logs
            if name not in observation.files or not stat.S_ISDIR(observation.files[name].st_mode)
        ]
        selection = self._select(changed)
        return bool(selection.declared or selection.undeclared)

    def compare(self, observation: Observation) -> None:
        """Work out again which of an observation's files are unsaved, and which are saves."""
        writers = self.writers
        observation.unsaved = self._snapshots.unsaved(
            observation.files, observation.listing.deleted
        )
        observation.saves = [
            name
            for name in observation.unsaved
            if self._inventory.is_checkpoint(name)
            if name not in writers.appended and not writers.is_being_written(name)
        ]
        observation.unsaved += (writers.updated_in_place & observation.files.keys()).difference(
            observation.unsaved
        )

    def _emptied(self, observation: Observation) -> list[str]:
        """Return the saves that are empty, although the latest snapshot has them with content."""
        saved, files = self._snapshots.latest.files, observation.files
        there = (name for name in observation.saves if name in saved and name in files)
        return [name for name in there if saved[name]["size"] and not files[name].st_size]

    def _select(self, names: Collection[str]) -> OutputSelection:
        return select(names, self._wanted, self._inventory.checkpoint_folder)

    def _within_the_limit(self, listing: FolderListing) -> Observation:
        """Return an observation without the caches and files that are too large to keep."""
        self.lost = {name for name in self.lost if name not in listing.made}
        observation = Observation(listing, dict(listing.made), sorted(self.lost))
        sizes = {name: size_of(status) for name, status in listing.made.items()}
        most_bytes = min(limits.MAX_RESTORED_CACHE_BYTES, limits.MAX_UNDECLARED_BYTES)
        if sum(sizes.values()) <= most_bytes and len(sizes) <= limits.MAX_UNDECLARED_FILES:
            return observation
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
        observation.left += left
        for name in (*cached, *left):
            del observation.files[name]
        return observation
