"""The reader fetches one checkpoint's parts and arrays, and checks every byte."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from burstlane.checkpoint.errors import DamagedCheckpointError
from burstlane.checkpoint.format.layout import (
    ArrayRecord,
    Box,
    Chunk,
    RankPart,
    Summary,
    checksum,
    well_formed,
)
from burstlane.checkpoint.state.array_types import Bytes
from burstlane.checkpoint.state.optional_numpy import np
from burstlane.checkpoint.threads import cpu_threads, for_each
from burstlane.storage.store import MissingObjectError, Store

_MIN_DOWNLOADS = 6
_MAX_SCRATCH_BYTES = 64 * 2**20

_Read = tuple[Chunk, Bytes | None]  # With no memory, the chunk is only checked.


class Reader:
    """Queues reads and runs them at `flush`, so that neighbours in a pack make one request."""

    def __init__(self, store: Store, summary: Summary) -> None:
        self.summary = summary
        self.verified: list[Chunk] = []
        self._store = store
        self._parts: dict[int, RankPart] = {}
        self._reads: list[_Read] = []
        self._afterwards: list[Callable[[], None]] = []
        self._scratch_bytes = 0

    def part(self, rank: int) -> RankPart:
        if rank not in self._parts:
            key, expected = self.summary.parts[rank]
            with _missing_is_damage():
                data = self._store.get(key)
            if checksum(data) != expected:
                raise DamagedCheckpointError(f"{key} does not match its checksum.")
            with well_formed(key):
                self._parts[rank] = RankPart.decode(data)
        return self._parts[rank]

    def parts(self) -> list[RankPart]:
        ranks = range(len(self.summary.parts))
        for_each(self.part, [rank for rank in ranks if rank not in self._parts], _MIN_DOWNLOADS)
        return [self._parts[rank] for rank in ranks]

    def chunks(self) -> set[Chunk]:
        records = (record for part in self.parts() for record in part.arrays.values())
        return {chunk for record in records for chunk in record.chunks}

    def check(self, chunks: Iterable[Chunk]) -> None:
        self._reads += [(chunk, None) for chunk in chunks]
        self.flush()

    def queue(self, rank: int, name: str, wanted: Box, memory: Bytes) -> None:
        """Fill `memory` with a block of an array, whichever way that was split when saved."""
        record = self.part(rank).arrays[name]
        if len(memory) != wanted.elements * record.itemsize:
            raise DamagedCheckpointError(f"The size of {name} does not match its type.")
        if not len(memory):
            return
        # Each element is a row of bytes, so that no dtype need be understood.
        target = memory.reshape(*wanted.shape, record.itemsize)
        covered = 0
        for piece in self._pieces(name, record, wanted):
            if piece.box and (overlap := piece.box.overlap(wanted)).elements:
                self._queue_overlap(piece, piece.box, overlap, target[overlap.slices_in(wanted)])
                covered += overlap.elements
        if covered != wanted.elements:
            raise DamagedCheckpointError(f"The saved blocks of {name} don't make up the whole.")

    def scratch(self, size: int) -> Bytes:
        """Return temporary memory. Queued reads are run first if too much of it waits for them."""
        if self._scratch_bytes + size > _MAX_SCRATCH_BYTES and self._scratch_bytes:
            self.flush()
        self._scratch_bytes += size
        return np.empty(size, np.uint8)

    def afterwards(self, action: Callable[[], None]) -> None:
        """Have `action` run once the reads that are queued have finished."""
        self._afterwards.append(action)

    def flush(self) -> None:
        reads, actions = self._reads, self._afterwards
        self._reads, self._afterwards, self._scratch_bytes = [], [], 0
        for_each(self._read_run, _runs(reads), max(_MIN_DOWNLOADS, 2 * cpu_threads()))
        for action in actions:
            action()

    def _pieces(self, name: str, own: ArrayRecord, wanted: Box) -> list[ArrayRecord]:
        """Return the records, from any rank, of the saved blocks that may overlap `wanted`."""
        if own.group is None or own.box == wanted:
            return [own]
        records = (part.arrays.get(name) for part in self.parts())
        return [record for record in records if record and record.group == own.group]

    def _queue_overlap(self, piece: ArrayRecord, box: Box, overlap: Box, target: Bytes) -> None:
        """Queue the reads that fill `target` with the overlapping part of one saved block."""
        if overlap == box and target.flags.c_contiguous:
            memory = target.reshape(-1)
            self._reads += [(chunk, memory[at : at + chunk.size]) for at, chunk in _offsets(piece)]
            return
        # Otherwise the rows that overlap are read, in whole chunks, and the block is cut out.
        rows, *within_rows = overlap.slices_in(box)
        row_bytes = piece.saved_bytes // box.shape[0]
        start, stop = rows.start * row_bytes, rows.stop * row_bytes
        needed = [(at, chunk) for at, chunk in _offsets(piece) if start - chunk.size < at < stop]
        origin = needed[0][0]
        memory = self.scratch(sum(chunk.size for _, chunk in needed))
        self._reads += [(chunk, memory[at - origin :][: chunk.size]) for at, chunk in needed]
        source = memory[start - origin : stop - origin].reshape(-1, *box.shape[1:], piece.itemsize)
        self.afterwards(partial(np.copyto, target, source[(slice(None), *within_rows)]))

    def _read_run(self, run: list[_Read]) -> None:
        """Read neighbouring chunks in one request, and verify each."""
        targets = [
            (np.empty(chunk.size, np.uint8) if memory is None else memory).data
            for chunk, memory in run
        ]
        with _missing_is_damage():
            self._store.read_into(run[0][0].pack, run[0][0].offset, targets)
        for (chunk, _), target in zip(run, targets, strict=True):
            if checksum(target) != chunk.checksum:
                raise DamagedCheckpointError(
                    f"{chunk.pack} does not match its checksum at byte {chunk.offset}."
                )
            self.verified.append(chunk)


def _offsets(record: ArrayRecord) -> Iterator[tuple[int, Chunk]]:
    offset = 0
    for chunk in record.chunks:
        yield offset, chunk
        offset += chunk.size


def _runs(reads: list[_Read]) -> list[list[_Read]]:
    """Group the reads of chunks that follow one another in a pack."""
    runs: list[list[_Read]] = []
    ending_at: dict[tuple[str, int], list[list[_Read]]] = {}
    for read in sorted(reads, key=lambda read: (read[0].pack, read[0].offset)):
        chunk = read[0]
        if open_runs := ending_at.get((chunk.pack, chunk.offset)):
            run = open_runs.pop()
        else:
            runs.append(run := [])
        run.append(read)
        ending_at.setdefault((chunk.pack, chunk.offset + chunk.size), []).append(run)
    return runs


@contextmanager
def _missing_is_damage() -> Iterator[None]:
    """Report a missing object as damage.

    A store that fails is not damage: falling back then would throw good work away.
    """
    try:
        yield
    except MissingObjectError as error:
        raise DamagedCheckpointError(str(error)) from None
