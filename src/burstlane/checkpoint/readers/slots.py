"""Each saved array is read into a slot: a live array in place, or else a new one."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

from burstlane.checkpoint.format.layout import ArrayRecord
from burstlane.checkpoint.readers.reader import Reader
from burstlane.checkpoint.state import arrays
from burstlane.checkpoint.state.optional_numpy import np


@dataclass
class StateSlot:
    """Says where one saved array is read to. `value` is set once it has been read."""

    name: str
    like: Any  # Says how the array is to be spread over the ranks.
    in_place: bool  # Whether `like` itself is filled.
    value: Any = None


class Slots:
    """Collects the arrays that one rank's restore needs, and then reads them all at once."""

    def __init__(self, reader: Reader, rank: int) -> None:
        self._reader = reader
        self._rank = rank
        self._slots: dict[tuple[str, Hashable], StateSlot] = {}

    def record(self, name: str) -> ArrayRecord:
        return self._reader.part(self._rank).arrays[name]

    def add(self, name: str, like: Any = None, in_place: bool = False) -> StateSlot:
        """Return the slot for an array. The same arguments give the same slot, so ties are kept."""
        key = None if like is None else arrays.identity(like)
        return self._slots.setdefault(
            (name, key), StateSlot(name, like, in_place and _writable(like))
        )

    def fill(self) -> None:
        """Read every array, into the live one where that is safe and otherwise into a new one."""
        # Live arrays that are tied, but were not when saved, can't take both values.
        claims = Counter(key for (_, key), slot in self._slots.items() if slot.in_place)
        for (name, key), slot in self._slots.items():
            in_place = slot.in_place and claims[key] == 1
            slot.value = slot.like if in_place else _allocate(self.record(name), slot.like)
            self._queue(name, slot.value)
        self._reader.flush()

    def _queue(self, name: str, array: Any) -> None:
        record, block = arrays.describe(array)
        if record.box is None:
            return
        memory = arrays.host_bytes(block)
        if memory is not None:
            self._reader.queue(self._rank, name, record.box, memory)
        else:
            memory = self._reader.scratch(block.nbytes)
            self._reader.queue(self._rank, name, record.box, memory)
            self._reader.afterwards(partial(arrays.copy_in, block, memory))


def _writable(array: Any) -> bool:
    if arrays.is_tensor(array):
        return bool(arrays.tensors().is_writable(array))
    return bool(array.flags.writeable)


def _allocate(record: ArrayRecord, like: Any) -> Any:
    if record.library == "torch":
        return arrays.tensors().allocate(record, like)
    return np.empty(record.shape, arrays.numpy_dtype(record.dtype))
