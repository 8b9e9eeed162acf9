"""A member's snapshots are saved here, each with only the chunks that the store lacks.

The store holds two snapshots, and at most one try at a third.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from burstlane.model.errors import BurstlaneError
from burstlane.storage.manifests import ManifestLog
from burstlane.storage.store import Store, StoreFullError
from burstlane.storage.trees.snapshots import FORMAT, FolderSnapshot, encode
from burstlane.storage.trees.tree import Listing, TreeWriter, chunks_of, entry_for
from burstlane.storage.trees.uploads import Uploads, digest_in
from burstlane.supervisor.files.inventory import (
    Inventory,
    Statuses,
    Version,
    grant_reading,
    size_of,
    version_of,
)

# A pack is written again when less than this share of it is in use.
_LEAST_SHARE_USED = 0.25
_SMALLEST_REPACKED_BYTES = 2**16


class ChangedError(Exception):
    """The job changed a file before it had been read."""


@dataclass
class InheritedFiles:
    """Holds what an attempt has from those before it."""

    snapshot: FolderSnapshot = field(default_factory=FolderSnapshot)
    # These are the versions of the member's own restored files, which need no storing again.
    versions: dict[str, Version] = field(default_factory=dict)
    # The keys that each of the member's manifests needs, by its sequence number.
    needed: dict[int, set[str]] = field(default_factory=dict)
    # The manifests that were ahead of another member's.
    passed_over: set[int] = field(default_factory=set)
    # The manifest that it resumes from.
    body: dict[str, Any] = field(default_factory=dict)
    # The size of every chunk that the member has in the store, by key.
    stored: dict[str, int] = field(default_factory=dict)
    adopted: list[str] = field(default_factory=list)
    # How many snapshots a checkpoint of the library has waited for.
    library_saves: int = 0


class UnfinishedSnapshot:
    """Stands for a snapshot whose files are being read."""

    def __init__(
        self, inventory: Inventory, uploads: Uploads, snapshot: FolderSnapshot, files: Statuses
    ) -> None:
        self.uploads, self.snapshot, self.files = uploads, snapshot, files
        self.unread = {name: files[name] for name in files if name not in snapshot.files}
        self._inventory, self._writer = inventory, TreeWriter(uploads)
        # The files that are read although their times have not changed.
        self.reread: set[str] = set()
        # Whether the server is to hear of it.
        self.is_progress = False
        self._bytes_to_read = sum(map(size_of, self.unread.values()))

    def is_half_stored(self) -> bool:
        return 2 * sum(self.uploads.stored.copy().values()) >= self._bytes_to_read

    def read(self, names: Iterable[str], appended_to: Collection[str] = ()) -> None:
        """Read files as they were at the snapshot's moment, or raise ChangedError."""
        for name in list(names):
            status, path = self.unread.pop(name), self._inventory.path(name)
            try:
                after = add_file(self._writer, name, path, status)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise ChangedError from None
            is_same = (after.st_size, after.st_mtime_ns) == (status.st_size, status.st_mtime_ns)
            has_grown = name in appended_to and after.st_size >= status.st_size
            if after.st_ino != status.st_ino or not (is_same or has_grown):
                raise ChangedError

    def finish(self) -> FolderSnapshot:
        self._writer.flush()
        self.snapshot.files |= self._writer.listing
        return self.snapshot


def add_file(writer: TreeWriter, name: str, path: str, status: os.stat_result) -> os.stat_result:
    """Add a file to a tree, making it readable first if the job has locked it."""
    try:
        return writer.add(name, path, status)
    except PermissionError:
        grant_reading(path)
        return writer.add(name, path, status)


class Snapshots:
    """Begins, commits and removes one member's snapshots. Only one may be under way."""

    def __init__(
        self, store: Store, prefix: str, attempt: int, inventory: Inventory, past: InheritedFiles
    ) -> None:
        self._store, self._prefix, self._attempt = store, prefix, attempt
        self._inventory, self._log = inventory, ManifestLog(store, prefix)
        self.latest, self._versions = past.snapshot, past.versions
        self._needed, self._stored, self._passed_over = past.needed, past.stored, past.passed_over
        self._adopted, self._library_saves = past.adopted, past.library_saves
        # A commit that seemed to fail may have landed.
        self._perhaps_needed: set[str] = set()
        # Only chunks that this attempt wrote or read back are reused, so damage is not inherited.
        self._trusted = chunks_of(self.latest.files)

    def unsaved(self, files: Statuses, deleted: Collection[str]) -> list[str]:
        """Return the names that are new, changed or gone since the latest snapshot."""
        saved = self._versions
        changed = [name for name, status in files.items() if saved.get(name) != version_of(status)]
        return [*changed, *(saved.keys() - files.keys()), *({*deleted} ^ {*self.latest.deleted})]

    def begin(
        self,
        files: Statuses,
        deleted: list[str],
        left: list[str],
        spool: Path | None,
        check: Callable[[], None],
        reread: Collection[str] = (),
    ) -> UnfinishedSnapshot:
        """Begin a snapshot of `files`, which reuses the stored chunks of those unchanged."""
        saved, versions = self.latest.files, self._versions
        unchanged: Listing = {
            # A folder's time moves with what is in it.
            name: entry_for(status) if saved[name].get("folder") else saved[name]
            for name, status in files.items()
            if versions.get(name) == version_of(status) and name not in reread
        }
        sparse = self._sparse_packs(unchanged)
        reused = {
            name: stored
            for name, stored in unchanged.items()
            if sparse.isdisjoint(stored["chunks"])
        }
        known = {digest_in(key): key for key in self._trusted}
        # With the attempt in each key, one that was superseded deletes nothing of its successor's.
        key_start = f"{self._prefix}/chunks/{self._attempt}-"
        uploads = Uploads(self._store, key_start, known, spool, check)
        snapshot = replace(self.latest, files=reused, deleted=deleted, left=left)
        pending = UnfinishedSnapshot(self._inventory, uploads, snapshot, files)
        pending.reread = set(reread)
        return pending

    def size(self) -> int:
        return sum(stored["size"] for stored in self.latest.files.values())

    def commit(
        self, pending: UnfinishedSnapshot, times: Mapping[str, float], *, for_library: bool = False
    ) -> None:
        """Wait for a snapshot's chunks, and make it the one that the task resumes from."""
        snapshot = pending.finish()
        listing = pending.uploads.add(encode(snapshot, self._prefix))
        pending.uploads.wait()
        pending.uploads.check()
        needed = chunks_of(snapshot.files) | {listing}
        body = {
            "format": FORMAT,
            "listing": listing.removeprefix(f"{self._prefix}/"),
            "adopted": self._adopted,
            "library_saves": self._library_saves + for_library,
            **times,
        }
        try:
            sequence = self._log.commit(self._attempt, body)
        except BurstlaneError as error:
            self._perhaps_needed |= set() if isinstance(error, StoreFullError) else needed
            raise
        self._library_saves += for_library
        self.latest = snapshot
        self._versions = {name: version_of(status) for name, status in pending.files.items()}
        self._needed[sequence] = needed
        self._note_stored(pending)

    def tidy(self) -> None:
        """Keep the newest snapshot, and the last from before its save. A failure is harmless."""
        with suppress(BurstlaneError):
            history = self._log.history()
            usable = [
                manifest
                for manifest in history
                if manifest.sequence in self._needed.keys() - self._passed_over
            ]
            saves = usable[0].body.get("saves") if usable else None
            before = [
                manifest for manifest in usable if manifest.body.get("saves") != saves
            ] or usable[1:]
            kept = {manifest.sequence for manifest in usable[:1] + before[:1]}
            # What a later attempt has added is not this one's to remove.
            self._log.check(self._attempt)
            for manifest in reversed(history[1:]):
                if manifest.sequence not in kept:
                    self._log.remove(manifest)
            self._needed = {sequence: self._needed[sequence] for sequence in kept}
            self._perhaps_needed = set()
            self._delete_unneeded(set())

    def discard(self, pending: UnfinishedSnapshot, *, is_full: bool = False) -> None:
        """Give a snapshot up. Its chunks stay for the next, unless they keep the store full."""
        pending.uploads.abandon()
        self._note_stored(pending)
        reusable = set() if is_full else {*pending.uploads.stored, *pending.uploads.reused}
        with suppress(BurstlaneError):
            self._delete_unneeded(reusable)

    def _note_stored(self, pending: UnfinishedSnapshot) -> None:
        # A write that failed may have happened all the same.
        self._stored |= pending.uploads.begun
        self._trusted |= pending.uploads.stored.keys()

    def _delete_unneeded(self, spared: set[str]) -> None:
        unneeded = self._stored.keys() - spared.union(self._perhaps_needed, *self._needed.values())
        if unneeded:
            self._log.check(self._attempt)
        self._trusted -= unneeded
        for key in unneeded:
            self._store.delete(key)
            del self._stored[key]

    def _sparse_packs(self, files: Listing) -> set[str]:
        """Return the packs of small files of which so little is in use that they are rewritten."""
        used: Counter[str] = Counter()
        for stored in files.values():
            if "offset" in stored:
                used[stored["chunks"][0]] += stored["size"]
        return {
            key
            for key, size in used.items()
            if self._stored.get(key, 0) > max(size / _LEAST_SHARE_USED, _SMALLEST_REPACKED_BYTES)
        }
