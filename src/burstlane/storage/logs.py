"""A store can't append, so a log is segments named by offset, and the last is rewritten.

Its times are a second log of the same kind, inside the first one's folder. Each of its lines has an
offset, and the time at which the bytes from there on were read.
"""

import math
import time

from burstlane.storage.store import Store

SEGMENT_BYTES = 64 * 1024
MAX_READ_BYTES = 2**20
# Google Cloud Storage refuses more than one write a second to one object.
_GOOGLES_PACE_S = 1.0
# After each this many times, they are a second further apart, so they stay a small part of a log.
_TIMES_PER_SECOND_LOST = 50_000


def times_key(key: str) -> str:
    return f"{key}/times"


class LogWriter:
    """Collects a log's bytes, and stores them as segments at each flush."""

    def __init__(self, store: Store, key: str, offset: int = 0) -> None:
        """`offset` is the size of what an earlier writer has stored."""
        self._store, self._key = store, key
        self._offset = offset
        self._segment = bytearray()
        self._stored = 0
        self._stored_at = -math.inf
        # How long after a flush the next can go into the same segment.
        self.pace_s = _GOOGLES_PACE_S if store.url.startswith("gs://") else 0.0
        self._times: LogWriter | None = None
        self._times_noted, self._noted_at = 0, -math.inf

    @property
    def unflushed(self) -> int:
        return len(self._segment) - self._stored

    def write(self, data: bytes) -> None:
        self._segment += data

    def note_time(self, offset: int, at: float) -> None:
        """Record when the bytes from `offset` on were read, unless the last such time will do."""
        second = math.floor(at)
        if abs(second - self._noted_at) > self._times_noted // _TIMES_PER_SECOND_LOST:
            self._times = self._times or LogWriter(self._store, times_key(self._key))
            self._times.write(f"{offset} {second}\n".encode())
            self._times_noted, self._noted_at = self._times_noted + 1, second

    def flush(self) -> None:
        """Store what has been written. If this raises, nothing is lost, and it may be repeated."""
        if self._times:  # They go first, so that no reader finds a line without its time.
            self._times.flush()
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
        if offset.isdecimal():
            sizes[stream] = int(offset) + entry.size
    return sizes


def read_log(store: Store, key: str, offset: int) -> bytes:
    """Return about a megabyte at most, from `offset` on. At the end, return nothing."""
    data = bytearray()
    for entry in store.list(key):
        if not (name := entry.key.removeprefix(f"{key}/")).isdecimal():
            continue
        start = int(name)
        if start + entry.size > offset and len(data) < MAX_READ_BYTES:
            data += store.get(entry.key)[offset + len(data) - start :]
    return bytes(data)
