"""A store can't append, so a log is segments named by offset, and the last is rewritten."""

import math
import time

from burstlane.storage.store import Store

SEGMENT_BYTES = 64 * 1024
MAX_READ_BYTES = 2**20
# Google Cloud Storage refuses more than one write a second to one object.
_GOOGLES_PACE_S = 1.0


class LogWriter:
    """Collects a log's bytes, and stores them as segments at each flush."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key
        self._offset = 0
        self._segment = bytearray()
        self._stored = 0
        self._stored_at = -math.inf
        # How long after a flush the next can go into the same segment.
        self.pace_s = _GOOGLES_PACE_S if store.url.startswith("gs://") else 0.0

    @property
    def unflushed(self) -> int:
        return len(self._segment) - self._stored

    def write(self, data: bytes) -> None:
        self._segment += data

    def flush(self) -> None:
        """Store what has been written. If this raises, nothing is lost, and it may be repeated."""
        if not self.unflushed:
            return
        if time.monotonic() - self._stored_at < self.pace_s:
            self._begin_segment()
        self._store.put(f"{self._key}/{self._offset:015d}", bytes(self._segment))
        self._stored, self._stored_at = len(self._segment), time.monotonic()
        if self._stored >= SEGMENT_BYTES:
            self._begin_segment()

    def _begin_segment(self) -> None:
        del self._segment[: self._stored]
        self._offset, self._stored = self._offset + self._stored, 0


def log_sizes(store: Store, key: str) -> dict[str, int]:
    """Return the number of bytes in each stream below `key`."""
    sizes = {}
    for entry in store.list(key):
        stream, _, offset = entry.key.removeprefix(f"{key}/").partition("/")
        sizes[stream] = int(offset) + entry.size
    return sizes


def read_log(store: Store, key: str, offset: int) -> bytes:
    """Return about a megabyte at most, from `offset` on. At the end, return nothing."""
    data = bytearray()
    for entry in store.list(key):
        start = int(entry.key.rpartition("/")[2])
        if start + entry.size > offset and len(data) < MAX_READ_BYTES:
            data += store.get(entry.key)[offset + len(data) - start :]
    return bytes(data)
