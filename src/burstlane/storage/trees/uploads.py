"""This module sends content-addressed chunks to a store, several at a time."""

import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import xxhash

from burstlane.storage.store import Data, StorageError, Store

_THREADS = 8
_MAX_IN_MEMORY = 10
_CHECK_EVERY_S = 0.05
# The spool shares a disk with the job, which must not find that disk full.
_SPOOL_LEAVES_BYTES = 2**30
_SPOOL_LEAVES_TIMES_ITS_SIZE = 2


def digest_of(data: Data) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_in(key: str) -> str:
    return key[-32:]


class Uploads:
    """Uploads chunks in the background, to keys that are `key_start` and then the chunk's digest.

    Args:
        known: The keys of chunks that the store has already, by digest.
        spool: A folder in which chunks may wait, so that reading is not held to the store's pace.
        check: Called between chunks and during waits. It may raise to give up.
    """

    def __init__(
        self,
        store: Store,
        key_start: str,
        known: Mapping[str, str] | None = None,
        spool: Path | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._store, self._key_start, self._spool, self.check = store, key_start, spool, check
        self._keys = dict(known or {})
        self._waiting: deque[tuple[str, Data | Path]] = deque()
        self._changed = threading.Condition()
        self._threads = self._in_memory = self._spooled_bytes = 0
        self._failure: Exception | None = None
        # The sizes of the new chunks by key: all, those that have set out, those that have arrived.
        self.added: dict[str, int] = {}
        self.begun: dict[str, int] = {}
        self.stored: dict[str, int] = {}
        self.reused: set[str] = set()
        # How long one wait may take, if that is limited.
        self.patience_s: float | None = None

    def add(self, data: Data) -> str:
        """Queue a chunk, unless it is known, and return its key."""
        self.check()
        digest = digest_of(data)
        if digest in self._keys:
            self.reused.add(self._keys[digest])
            return self._keys[digest]
        spooled = self._spooled(data) if self._in_memory >= _MAX_IN_MEMORY else None
        self._wait_until(lambda: bool(spooled) or self._in_memory < _MAX_IN_MEMORY)
        key = self._keys[digest] = self._key_start + digest
        with self._changed:
            self.added[key] = len(data)
            self._waiting.append((key, spooled or data))
            self._in_memory += not spooled
            if self._threads < _THREADS:
                self._threads += 1
                # A daemon, since a store that is away may hold a call for ever.
                threading.Thread(target=self._send, daemon=True).start()
        return key

    def wait(self) -> None:
        """Wait until every chunk is in the store, or raise why one is not."""
        self._wait_until(lambda: not self._threads)

    def abandon(self, wait_s: float | None = None) -> None:
        """Drop the chunks that have not set out, and wait for those that have."""
        with self._changed:
            while self._waiting:
                self._release(self._waiting.pop()[1])
            self._changed.wait_for(lambda: not self._threads, wait_s)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        began = time.monotonic()
        with self._changed:
            while not (self._failure or condition()):
                if self.patience_s is not None and time.monotonic() - began > self.patience_s:
                    raise StorageError(
                        f"{self._store.url} takes nothing, and the disk has no room."
                    )
                self._changed.wait(_CHECK_EVERY_S)
                self.check()
            if self._failure:
                raise self._failure

    def _spooled(self, data: Data) -> Path | None:
        """Write a chunk to the spool and return its file, or None if the disk is too full."""
        if self._spool is None:
            return None
        path = self._spool / os.urandom(8).hex()
        reserve = _SPOOL_LEAVES_BYTES + _SPOOL_LEAVES_TIMES_ITS_SIZE * self._spooled_bytes
        try:
            if shutil.disk_usage(self._spool).free < reserve:
                return None
            path.write_bytes(data)
        except OSError:
            path.unlink(missing_ok=True)
            return None
        self._spooled_bytes += len(data)
        return path

    def _send(self) -> None:
        """Upload waiting chunks, until none is left or one has failed."""
        while True:
            with self._changed:
                if self._failure or not self._waiting:
                    self._threads -= 1
                    self._changed.notify_all()
                    return
                key, chunk = self._waiting.popleft()
                self.begun[key] = self.added[key]
            failure = None
            try:
                self._store.put(key, chunk.read_bytes() if isinstance(chunk, Path) else chunk)
            except Exception as error:  # It is raised again in the thread that waits.
                failure = error
            with self._changed:
                self._failure = self._failure or failure
                if not failure:
                    self.stored[key] = self.added[key]
                self._release(chunk)
                self._changed.notify_all()

    def _release(self, chunk: Data | Path) -> None:
        if isinstance(chunk, Path):
            chunk.unlink(missing_ok=True)
        else:
            self._in_memory -= 1
