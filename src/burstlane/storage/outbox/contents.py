"""An outbox's contents say which key each of its slots stands for, and which slots are free."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypedDict

from burstlane.storage.outbox import INDEX_SLOTS
from burstlane.storage.outbox.permits import OutboxClosedError


class Index(TypedDict):
    """Tells the server what to write and delete when it takes an outbox in."""

    version: int
    written: dict[str, int]
    deleted: list[str]


@dataclass
class Contents:
    """Tracks an outbox's slots. Each write or deletion makes a new version of it."""

    version: int = 0
    # The newest version that the bucket, or the server, is known to have.
    safe_version: int = 0
    written: dict[str, int] = field(default_factory=dict)
    deleted: list[str] = field(default_factory=list)
    # Written keys of which the store may hold a copy, so that deleting one has to be passed on.
    replacing: list[str] = field(default_factory=list)
    # Slots that the server may be reading. They are not written again until it has finished.
    offered: list[int] = field(default_factory=list)
    # Slots that are no longer needed, each with the first version that does not name it.
    freed: list[list[int]] = field(default_factory=list)
    next_slot: int = INDEX_SLOTS
    index_uploads: int = 0

    @property
    def is_empty(self) -> bool:
        return not (self.written or self.deleted)

    def index(self) -> Index:
        return Index(version=self.version, written=self.written, deleted=self.deleted)

    def reserve(self, slots: int) -> int:
        """Take a slot, a freed one if possible, so that old checkpoints' space is used again."""
        if self.freed and self.freed[0][1] <= self.safe_version:
            return self.freed.pop(0)[0]
        if self.next_slot >= slots:
            raise OutboxClosedError(f"it holds its limit of {slots:,} objects")
        self.next_slot += 1
        return self.next_slot - 1

    def give_back(self, slot: int) -> None:
        self.freed.insert(0, [slot, 0])

    def write(self, key: str, slot: int, *, was_known: bool) -> None:
        self.version += 1
        if key in self.deleted:
            self.deleted.remove(key)
            self.replacing.append(key)
        elif was_known and key not in self.written:
            self.replacing.append(key)
        self._free(self.written.get(key))
        self.written[key] = slot

    def delete(self, key: str) -> None:
        self.version += 1
        if (key not in self.written or key in self.replacing) and key not in self.deleted:
            self.deleted.append(key)
        self._free(self.written.pop(key, None))

    def offer(self) -> None:
        """Note that the server may take this version in, whether or not it is heard to say so."""
        self.replacing = [*self.written]
        self.offered = [*{*self.offered, *self.written.values()}]

    def clear(self, slots: int) -> None:
        """Note that the server has taken everything in."""
        self.safe_version = self.version
        self.written, self.deleted, self.replacing, self.offered = {}, [], [], []
        self.freed = []
        # As late as can be: a second server that was frozen may still be reading those slots.
        if self.next_slot > slots // 2:
            self.next_slot = INDEX_SLOTS

    def _free(self, slot: int | None) -> None:
        if slot is not None and slot not in self.offered:
            self.freed.append([slot, self.version])
