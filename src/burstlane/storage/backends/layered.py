"""The server's store and the pools' own are seen here as one.

Only bulk goes to a pool's store. What attempts race for (gates, fences, manifests) stays in the
server's, so the fenced commit holds when a job moves between pools.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

from burstlane.storage.backends.signed import expect_reads
from burstlane.storage.store import Data, Entry, MissingObjectError, Store

_BULK = re.compile(r"(checkpoints|logs|outputs|datasets)/")
_RACED_FOR = re.compile(r"checkpoints/.+/(log|fences|tasks)(/[^/]+)?/?")

Found = TypeVar("Found")


def is_bulk(key: str) -> bool:
    """Say whether an object may lie in a pool's store."""
    return bool(_BULK.match(key)) and not is_raced_for(key)


def is_raced_for(key: str) -> bool:
    """Say whether writers compete to create an object, which must then be in the server's."""
    return _RACED_FOR.fullmatch(key) is not None


class LayeredStore:
    """Writes bulk to `own`, by default the `base`, and looks for it in the `others` too."""

    def __init__(self, base: Store, others: Sequence[Store], own: Store | None = None) -> None:
        self.url = base.url
        self._base, self._own = base, own or base
        self._all = [*dict.fromkeys([self._own, base, *others])]

    def target(self, key: str) -> Store:
        return self._own if is_bulk(key) else self._base

    def holder(self, key: str) -> Store:
        """Return the store that has an object or, if none does, one that will say so."""
        first, *others = self._layers(key)
        # The first is asked last: it is usually a bucket, and the others a folder or nothing.
        elsewhere = next((store for store in others if store.exists(key)), None)
        return elsewhere if elsewhere and not first.exists(key) else first

    @property
    def layers(self) -> Sequence[Store]:
        return self._all

    def expect_reads(self, keys: Iterable[str]) -> None:
        wanted = [*keys]
        for store in self._all:
            expect_reads(store, wanted)

    def put(self, key: str, data: Data) -> None:
        self.target(key).put(key, data)

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        self.target(key).put_parts(key, parts)

    def create(self, key: str, data: Data) -> bool:
        return self._base.create(key, data)

    def get(self, key: str) -> bytes:
        return self._from_first(key, lambda store: store.get(key))

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        self._from_first(key, lambda store: store.read_into(key, offset, targets))

    def exists(self, key: str) -> bool:
        return any(store.exists(key) for store in self._layers(key))

    def list(self, prefix: str = "") -> list[Entry]:
        layers = self._layers(f"{prefix.removesuffix('/')}/") if prefix else self._all
        found = {entry.key: entry for store in reversed(layers) for entry in store.list(prefix)}
        return [found[key] for key in sorted(found)]

    def delete(self, key: str) -> None:
        for store in self._layers(key):
            store.delete(key)

    def discard_unfinished(self, prefix: str) -> None:
        self._base.discard_unfinished(prefix)

    def _layers(self, key: str) -> Sequence[Store]:
        return self._all if is_bulk(key) else [self._base]

    def _from_first(self, key: str, read: Callable[[Store], Found]) -> Found:
        *first, last = self._layers(key)
        for store in first:
            with suppress(MissingObjectError):
                return read(store)
        return read(last)


class Subfolder:
    """Presents what lies below one folder of a store as a store."""

    def __init__(self, store: Store, folder: str) -> None:
        self.url = f"{store.url}/{folder}"
        self._store, self._prefix = store, f"{folder}/"

    def put(self, key: str, data: Data) -> None:
        self._store.put(self._prefix + key, data)

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        self._store.put_parts(self._prefix + key, parts)

    def create(self, key: str, data: Data) -> bool:
        return self._store.create(self._prefix + key, data)

    def get(self, key: str) -> bytes:
        return self._store.get(self._prefix + key)

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        self._store.read_into(self._prefix + key, offset, targets)

    def exists(self, key: str) -> bool:
        return self._store.exists(self._prefix + key)

    def expect_reads(self, keys: Iterable[str]) -> None:
        expect_reads(self._store, (self._prefix + key for key in keys))

    def list(self, prefix: str = "") -> list[Entry]:
        found = self._store.list(self._prefix + prefix)
        return [
            Entry(entry.key.removeprefix(self._prefix), entry.size, entry.modified)
            for entry in found
        ]

    def delete(self, key: str) -> None:
        self._store.delete(self._prefix + key)

    def discard_unfinished(self, prefix: str) -> None:
        self._store.discard_unfinished((self._prefix + prefix).removesuffix("/"))
