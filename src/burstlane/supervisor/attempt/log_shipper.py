"""The log shipper sends the commands' output to the store."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from burstlane.model.errors import BurstlaneError
from burstlane.model.limits import MAX_LOG_BYTES
from burstlane.model.units import format_size
from burstlane.storage.logs import MAX_READ_BYTES, LogWriter
from burstlane.storage.store import StoreFullError
from burstlane.supervisor.attempt.masker import Masker

_TAIL_BYTES = 64 * 1024
_FLUSH_S = 0.25


class LogShipper:
    """Stores a member's log. Past the limit it keeps the end, which says why it failed.

    One thread empties the pipe and another writes, so a store that is away stalls no command.
    """

    def __init__(
        self,
        writer: LogWriter,
        secrets: Iterable[str] = (),
        limit: int = MAX_LOG_BYTES,
        warn: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._writer, self._limit, self._bytes_left, self._warn = writer, limit, limit, warn
        self._failure: BurstlaneError | None = None
        self._masker = Masker(secrets)
        # An engine sets this where its own users look at standard output, as with `kubectl logs`.
        self._echoes = bool(os.environ.pop("BURSTLANE_ECHO_LOG", ""))
        self._tail = b""
        self._dropped = 0
        self._backlog, self._closed = bytearray(), False
        # The bytes queued so far, and the offsets at which a new second began, with their times.
        self._queued, self._times, self._second = 0, list[tuple[int, int]](), 0
        self._changed = threading.Condition()
        self._source, self.pipe = os.pipe()
        self._reading = threading.Thread(target=self._read, daemon=True)
        self._shipping = threading.Thread(target=self._ship, daemon=True)
        self._reading.start()
        self._shipping.start()

    def say(self, message: str) -> None:
        """Add a line of burstlane's own to the log."""
        if not self._closed:
            os.write(self.pipe, f"burstlane: {message}\n".encode(errors="replace"))

    def close(self, timeout_s: float = 30) -> None:
        """Read the last output and wait for the store.

        The time limit is only for a stray process that holds the pipe open.
        """
        os.close(self.pipe)
        self._reading.join(timeout_s)
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._shipping.join()

    def store_the_rest(self) -> None:
        """Raise if any of the log is not stored. Call this after `close`.

        A store that was away has already been waited for. A full one is tried again here.
        """
        if isinstance(self._failure, StoreFullError):
            self._ship()
        if self._failure:
            raise self._failure

    def _read(self) -> None:
        while data := os.read(self._source, 2**16):
            self._keep(self._masker.feed(data))
        self._keep(self._masker.finish())
        if (left_out := self._dropped - len(self._tail)) > 0:
            notice = f"\nburstlane: the log is over its limit; {format_size(left_out)} left out\n"
            self._queue(notice.encode())
        self._queue(self._tail)

    def _keep(self, data: bytes) -> None:
        if self._echoes:
            with suppress(OSError):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
        kept, over = data[: self._bytes_left], data[self._bytes_left :]
        self._queue(kept)
        self._bytes_left -= len(kept)
        if over and not self._dropped:
            limit = format_size(self._limit)
            self._warn(f"The log is over its limit of {limit}. Of the rest, only the end is kept.")
        self._dropped += len(over)
        self._tail = (self._tail + over)[-_TAIL_BYTES:]

    def _queue(self, data: bytes) -> None:
        with self._changed:
            if data and not self._closed:
                if (second := int(time.time())) != self._second:
                    self._times.append((self._queued, second))
                self._queued, self._second = self._queued + len(data), second
                self._backlog += data
                self._changed.notify()

    def _ship(self) -> None:
        """Write the backlog to the store at the writer's pace, until the log is closed."""
        while True:
            with self._changed:
                self._changed.wait_for(self._has_news)
                last, space = self._closed, max(MAX_READ_BYTES - self._writer.unflushed, 0)
                self._writer.write(bytes(self._backlog[:space]))
                del self._backlog[:space]
                for offset, second in self._times:
                    self._writer.note_time(offset, second)
                self._times.clear()
            flushed = self._flush()
            with self._changed:
                if last and not (flushed and self._backlog):
                    return
                pause_s = max(_FLUSH_S, self._writer.pace_s)
                self._changed.wait_for(self._is_due if flushed else lambda: self._closed, pause_s)

    def _has_news(self) -> bool:
        return bool(self._closed or self._backlog or self._writer.unflushed)

    def _is_due(self) -> bool:
        return self._closed or len(self._backlog) >= MAX_READ_BYTES

    def _flush(self) -> bool:
        try:
            self._writer.flush()
        except BurstlaneError as error:  # It stays in memory, and goes with the next flush.
            if not self._failure:
                self._warn(f"The log is held up: {error}")
            self._failure = error
            return False
        self._failure = None
        return True
