"""This module moves what a member stored in its outbox to where it belongs.

It may be repeated from any point. The job can write to the outbox, so each key is checked as if the
attempt had asked to write it.
"""

import logging
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Annotated

from pydantic import BaseModel, Field

from burstlane.control.stores.grants import StoreGrant
from burstlane.model.errors import InputError
from burstlane.model.keys import run_key
from burstlane.model.roles import ForbiddenError
from burstlane.storage.backends.layered import is_bulk, is_raced_for
from burstlane.storage.manifests import ManifestLog, SupersededError, author_of
from burstlane.storage.outbox import INDEX_SLOTS, outbox_key
from burstlane.storage.store import MissingObjectError, Store

log = logging.getLogger(__name__)

# This limits an index, packed or not, a manifest and a result, which pass through the server.
MAX_READ_BYTES = 128 * 2**20
_THREADS = 16


class OutboxIndex(BaseModel):
    """An index says which slot holds each key that the member wrote, and which it deleted."""

    version: int = Field(ge=0, lt=2**63)
    written: dict[str, Annotated[int, Field(ge=INDEX_SLOTS, lt=2**20)]]
    deleted: list[str]


class Outbox:
    """This is one member's outbox, in the bucket of the attempt that `grant` is for."""

    def __init__(self, grant: StoreGrant, attempt: str, run: str, rank: int) -> None:
        if grant.bucket is None:
            raise InputError(f"Attempt {attempt} has no outbox, since its pool has no bucket.")
        self.key = outbox_key(attempt, rank)
        self._grant, self._store, self._bucket = grant, grant.store, grant.bucket
        # An index that lands late, or is left behind, must not undo what has been written since.
        self._mark = f"{run_key(run)}/outbox-{rank}"

    def take_the_rest(self) -> None:
        """Take in what a member that has ended left behind, and delete the outbox."""
        if not (sizes := self._sizes()):
            return
        indexes = [self._read_index(slot, sizes) for slot in range(INDEX_SLOTS)]
        if newest := max(filter(None, indexes), key=lambda index: index.version, default=None):
            self.take(newest)
        delete_all(self._bucket, sizes)

    def take(self, index: OutboxIndex) -> None:
        """Carry out the writes and deletions in an index, unless a newer one has been taken.

        Raises ForbiddenError, and takes nothing, if a store has left the attempt's tiers.
        """
        if index.version <= self._version_taken():
            return
        if self._grant.no_writing:
            raise ForbiddenError(f"Nothing may be written: {self._grant.no_writing}.")
        sizes = self._sizes()
        # A slot that is missing was taken with an earlier version.
        slots = {key: f"{self.key}/{slot}" for key, slot in index.written.items()}
        slots = {key: slot for key, slot in slots.items() if slot in sizes}
        allowed = [key for key in sorted(slots) if self._may_write(key)]
        small = [key for key in allowed if not is_bulk(key) and sizes[slots[key]] <= MAX_READ_BYTES]
        # In this order nothing is ever named before it is there, nor deleted while it is named.
        _each(lambda key: self._copy(slots[key], key), filter(is_bulk, allowed))
        # Fences go last, or an attempt's second writer would fence off what its first committed.
        raced_for = sorted(filter(is_raced_for, small), key=lambda key: "/fences/" in key)
        if all(self._commit(slots[key], key) for key in raced_for):
            deleted = [key for key in sorted(index.deleted) if self._may_write(key)]
            delete_all(self._store, (key for key in deleted if not is_bulk(key)))
            delete_all(self._store, filter(is_bulk, deleted))
        for key in (key for key in small if not is_raced_for(key)):
            with suppress(MissingObjectError):
                self._store.put(key, self._bucket.get(slots[key]))
        self._store.put(self._mark, b"%d" % index.version)
        delete_all(self._bucket, slots.values())

    def _copy(self, slot: str, key: str) -> None:
        with suppress(MissingObjectError):  # Another server has just taken it.
            self._bucket.copy(slot, key)

    def _commit(self, slot: str, key: str) -> bool:
        """Add a log's entry or a fence. Return False if another writer has got there first."""
        try:
            data = self._bucket.get(slot)
            if not self._store.exists(key):
                if (author := author_of(key, data)) is not None:
                    ManifestLog(self._store, key.rsplit("/", 2)[0]).check(author)
                if self._store.create(key, data):
                    return True
            # A call that seemed lost may have been carried out after all.
            if self._store.get(key) == data:
                return True
        except (MissingObjectError, SupersededError, InputError):
            pass
        log.warning("%s is left out of %s, since a later writer has taken over.", key, self.key)
        return False

    def _may_write(self, key: str) -> bool:
        try:
            self._grant.require_write(key)
        except (ForbiddenError, InputError) as error:
            log.warning("A part of %s is left out: %r", self.key, str(error))
            return False
        return True

    def _sizes(self) -> dict[str, int]:
        return {entry.key: entry.size for entry in self._bucket.list(self.key)}

    def _version_taken(self) -> int:
        try:
            return int(self._store.get(self._mark))
        except (MissingObjectError, ValueError):
            return 0

    def _read_index(self, slot: int, sizes: dict[str, int]) -> OutboxIndex | None:
        key = f"{self.key}/{slot}"
        if not 0 < sizes.get(key, 0) <= MAX_READ_BYTES:
            return None
        try:
            text = zlib.decompressobj().decompress(self._bucket.get(key), MAX_READ_BYTES)
            return OutboxIndex.model_validate_json(text)
        except (MissingObjectError, zlib.error, ValueError):
            return None


def delete_all(store: Store, keys: Iterable[str]) -> None:
    _each(store.delete, keys)


def _each(act: Callable[[str], None], keys: Iterable[str]) -> None:
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(act, keys))
