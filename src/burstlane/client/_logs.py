"""This module reads a workload's logs: all of them or their ends, and the times of their lines."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from burstlane.client._transport import Transport
from burstlane.model.errors import InputError

_FIRST_WINDOW_BYTES, _LARGEST_WINDOW_BYTES = 2**14, 2**20
# A job can write this list too, so only sound lines count.
_TIME = re.compile(rb"^(\d{1,15}) (\d{1,11})$", re.MULTILINE)


class LogChunk(NamedTuple):
    """A chunk is a piece of the log that one member of one attempt has printed."""

    task: int
    attempt: int
    rank: int
    data: bytes


class _Stream(NamedTuple):
    task: int
    attempt: int
    rank: int

    def __str__(self) -> str:
        return f"{self.task}.{self.attempt}.{self.rank}"


class _Times:
    """This holds as much of one log's list of times as has been fetched."""

    def __init__(self) -> None:
        self.offsets: list[int] = []
        self.seconds: list[int] = []
        self.fetched = 0

    def at(self, offset: int) -> int | None:
        index = bisect_right(self.offsets, offset)
        return self.seconds[index - 1] if index else None


class LogReader:
    """Reads the logs of the workload at `path`, or those of one task or attempt."""

    def __init__(
        self, transport: Transport, path: str, task: int | None, attempt: int | None
    ) -> None:
        self._transport, self._path, self._task, self._attempt = transport, path, task, attempt
        self._times: dict[_Stream, _Times] = {}

    def read(self, seen: dict[str, int], tail: int | None) -> Iterator[tuple[int, LogChunk]]:
        """Yield each chunk that is not yet `seen` with its offset, and bring `seen` up to date."""
        if tail is not None and tail < 0:
            raise InputError("The number of last lines to show is 0 or more.")
        listed = self._transport.json("GET", f"{self._path}/logs")
        sizes = {
            stream: size
            for stream, size in sorted(
                (_Stream(*map(int, key.split("."))), listed[key]) for key in listed
            )
            if self._task in (None, stream.task) and self._attempt in (None, stream.attempt)
        }
        if tail is not None:
            self._skip_to_the_end(sizes, tail, seen)
        for stream, size in sizes.items():
            while (offset := seen.get(str(stream), 0)) < size:
                data = self._fetch(stream, offset)
                seen[str(stream)] = offset + len(data) if data else size
                yield offset, LogChunk(*stream, data)

    def times(self, chunk: LogChunk) -> Callable[[int], int | None]:
        """Return what gives the Unix time at which a byte of the chunk's log was read."""
        stream = _Stream(chunk.task, chunk.attempt, chunk.rank)
        times = self._times.setdefault(stream, _Times())
        while lines := self._fetch(stream, times.fetched, times=True).rpartition(b"\n")[0]:
            times.fetched += len(lines) + 1
            for offset, second in _TIME.findall(lines):
                times.offsets.append(int(offset))
                times.seconds.append(int(second))
        return times.at

    def _skip_to_the_end(self, sizes: dict[_Stream, int], lines: int, seen: dict[str, int]) -> None:
        """Mark all as seen but each member's last lines, which may span several attempts."""
        newest_first = sorted(sizes, key=lambda stream: (stream.task, stream.rank, -stream.attempt))
        for _, streams in groupby(newest_first, lambda stream: (stream.task, stream.rank)):
            wanted = lines
            for stream in streams:
                offset, wanted = self._start_of_last(stream, sizes[stream], wanted)
                seen[str(stream)] = max(offset, seen.get(str(stream), 0))

    def _start_of_last(self, stream: _Stream, size: int, lines: int) -> tuple[int, int]:
        """Return the offset at which a log's last lines begin, and how many of them it lacks."""
        if not (lines and size):
            return size, lines
        # The last byte belongs to the last line, even if it is a newline.
        end, window = size - 1, _FIRST_WINDOW_BYTES
        while end > 0:
            start = max(end - window, 0)
            data = self._fetch(stream, start)[: end - start]
            position = len(data)
            while (position := data.rfind(b"\n", 0, position)) >= 0:
                if not (lines := lines - 1):
                    return start + position + 1, 0
            end, window = start, min(4 * window, _LARGEST_WINDOW_BYTES)
        return 0, lines - 1

    def _fetch(self, stream: _Stream, offset: int, *, times: bool = False) -> bytes:
        query = f"offset={offset}" + "&times=true" * times
        with self._transport.open("GET", f"{self._path}/logs/{stream}?{query}") as reply:
            return reply.read()
