"""Every folder and bucket that burstlane uses is a `Store`, as it is defined here."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from burstlane.model.errors import BurstlaneError, InputError

MAX_KEY_BYTES = 900  # Buckets allow 1,024, which includes the location's own prefix.

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

Data = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Entry:
    """Describes one object in a listing."""

    key: str  # From the store's root, whatever prefix was listed.
    size: int
    modified: float


class StorageError(BurstlaneError):
    """The store failed or refused. A write that raised this may or may not have happened."""


class StoreFullError(StorageError):
    """The store's disk, or the quota on it, is full."""


class MissingObjectError(BurstlaneError):
    """The store answered, and has nothing under that key, or fewer bytes than were asked for."""


class Store(Protocol):
    """Holds objects under keys like `logs/1/out.txt`. It is safe to use from several threads."""

    url: str

    def put(self, key: str, data: Data) -> None:
        """Write or replace. Readers see all of it or none, and it is durable on return."""

    def create(self, key: str, data: Data) -> bool:
        """Write only if the key is free. Of several racing writers, exactly one gets True."""

    def get(self, key: str) -> bytes:
        """Return an object's bytes, or raise MissingObjectError."""

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        """Write as `put` does, for data that lies in several pieces."""

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        """Fill `targets` in turn with the bytes from `offset` on, or raise MissingObjectError."""

    def exists(self, key: str) -> bool: ...

    def list(self, prefix: str = "") -> list[Entry]:
        """Return everything at any depth under the folder `prefix`, sorted by key."""

    def delete(self, key: str) -> None:
        """Delete an object. This succeeds if it is already gone."""

    def discard_unfinished(self, prefix: str) -> None:
        """Free what killed writers left under `prefix`. A write in progress there may fail."""


def check_key(key: str) -> str:
    """Return the key, if it stays inside the store and means the same in every kind of store."""
    if len(key.encode(errors="replace")) > MAX_KEY_BYTES:
        raise InputError(f"The key {key[:60]!r}... is over {MAX_KEY_BYTES} bytes. Shorten it.")
    if "\0" in key or any(part in ("", ".", "..") for part in key.split("/")):
        raise InputError(
            f"{key!r} is not a key. Use names joined by `/`, with no `.`, `..` or empty name."
        )
    return key


def check_prefix(prefix: str) -> str:
    """Return a folder's key without its trailing slash. The root's is empty."""
    return check_key(prefix.removesuffix("/")) if prefix else ""
