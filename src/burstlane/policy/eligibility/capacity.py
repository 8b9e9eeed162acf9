"""Free resources on a group of like nodes, indexed for best fit."""

from bisect import bisect_left, insort
from collections.abc import Container
from dataclasses import astuple
from typing import NamedTuple

from burstlane.model.fleet import Shape
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.scheduling_class import Resources


def group_of(pool: str, shape: Shape) -> str:
    """Names the like nodes of an owned pool. Text, because it is hashed at every decision."""
    return f"{pool}/{astuple(shape)}"


class NodeCapacity(NamedTuple):
    devices: tuple[int, ...]
    millicpus: int
    memory: int
    disk: int

    def holds(self, take: Resources) -> bool:
        return (
            len(self.devices) >= take.gpus
            and self.millicpus >= take.millicpus
            and self.memory >= take.memory
            and self.disk >= take.disk
        )


class CapacityIndex:
    __slots__ = ("_fullest_first", "free", "shape")

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.free: dict[str, NodeCapacity] = {}
        self._fullest_first: list[tuple[int, int, str]] = []

    def copy(self) -> "CapacityIndex":
        twin = CapacityIndex(self.shape)
        twin.free, twin._fullest_first = self.free.copy(), self._fullest_first.copy()
        return twin

    def add(self, node: str, devices: tuple[int, ...] | None = None) -> None:
        shape = self.shape
        devices = tuple(range(shape.gpus)) if devices is None else devices
        self._put(node, NodeCapacity(devices, shape.millicpus, shape.memory, shape.disk))

    def remove(self, node: str) -> NodeCapacity:
        room = self.free.pop(node)
        index = self._fullest_first
        del index[bisect_left(index, (len(room.devices), room.millicpus, node))]
        return room

    def lacks(self, gpus: int, count: int) -> bool:
        """Whether fewer than `count` nodes have that many GPUs free. Quicker than `find`."""
        index = self._fullest_first
        return len(index) < count or index[-count][0] < gpus

    def emptiest(self, count: int) -> set[str]:
        return {node for _, _, node in self._fullest_first[-count:]}

    def find(self, take: Resources, count: int, avoid: Container[str] = ()) -> tuple[Slot, ...]:
        """Slots on up to `count` different nodes, the fullest that hold them first."""
        index, slots = self._fullest_first, []
        for position in range(bisect_left(index, (take.gpus, take.millicpus, "")), len(index)):
            node = index[position][2]
            room = self.free[node]
            if room.holds(take) and node not in avoid:
                slots.append(Slot(node, room.devices[: take.gpus], *take[1:]))
                if len(slots) == count:
                    break
        return tuple(slots)

    def book(self, slot: Slot) -> None:
        node, taken, millicpus, memory, disk = slot
        room = self.remove(node)
        left = tuple([device for device in room.devices if device not in taken])
        self._put(
            node,
            NodeCapacity(left, room.millicpus - millicpus, room.memory - memory, room.disk - disk),
        )

    def unbook(self, slot: Slot, present: Container[int] | None = None) -> None:
        """`present` leaves out devices that the node has lost since they were booked."""
        node, back, millicpus, memory, disk = slot
        room = self.remove(node)
        if present is not None:
            back = tuple([device for device in back if device in present])
        free = tuple(sorted(room.devices + back))
        self._put(
            node,
            NodeCapacity(free, room.millicpus + millicpus, room.memory + memory, room.disk + disk),
        )

    def _put(self, node: str, room: NodeCapacity) -> None:
        self.free[node] = room
        insort(self._fullest_first, (len(room.devices), room.millicpus, node))
