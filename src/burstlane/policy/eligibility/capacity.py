"""Keeps track of the free resources on a group of identical nodes, indexed for best fit."""

from bisect import bisect_left, insort
from collections.abc import Container
from dataclasses import astuple
from typing import NamedTuple

from burstlane.model.fleet import Shape
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.scheduling_class import Resources


def group_of(pool: str, shape: Shape) -> str:
    """Return the key of an owned pool's nodes of one shape. It is text, which hashes quickly."""
    return f"{pool}/{astuple(shape)}"


class NodeCapacity(NamedTuple):
    """What is free on one node."""

    devices: tuple[int, ...]
    millicpus: int
    memory: int
    disk: int

    def holds(self, resources: Resources) -> bool:
        return (
            len(self.devices) >= resources.gpus
            and self.millicpus >= resources.millicpus
            and self.memory >= resources.memory
            and self.disk >= resources.disk
        )


class CapacityIndex:
    """The free capacity of identical nodes, sorted so that the fullest that fits is found first.

    Filling the fullest node keeps whole nodes free for large tasks, and lets rented ones empty.
    """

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
        """Add an empty node. `devices` are its usable GPUs, if it can't use them all."""
        shape = self.shape
        devices = tuple(range(shape.gpus)) if devices is None else devices
        self._put(node, NodeCapacity(devices, shape.millicpus, shape.memory, shape.disk))

    def remove(self, node: str) -> NodeCapacity:
        capacity = self.free.pop(node)
        index = self._fullest_first
        del index[bisect_left(index, (len(capacity.devices), capacity.millicpus, node))]
        return capacity

    def lacks(self, gpus: int, count: int) -> bool:
        """Return whether fewer than `count` nodes have that many GPUs free. It is quick to ask."""
        index = self._fullest_first
        return len(index) < count or index[-count][0] < gpus

    def lacks_beside(self, gpus: int, count: int, avoid: Container[str]) -> bool:
        """Return whether that is so if the nodes to `avoid` are left out."""
        for free_gpus, _, node in reversed(self._fullest_first):
            if free_gpus < gpus:
                break
            if node not in avoid and not (count := count - 1):
                return False
        return True

    def emptiest(self, count: int) -> set[str]:
        return {node for _, _, node in self._fullest_first[-count:]}

    def find(
        self, resources: Resources, count: int, avoid: Container[str] = ()
    ) -> tuple[Slot, ...]:
        """Return slots on up to `count` different nodes, taking the fullest that fit first."""
        index, slots = self._fullest_first, []
        for position in range(
            bisect_left(index, (resources.gpus, resources.millicpus, "")), len(index)
        ):
            node = index[position][2]
            capacity = self.free[node]
            if capacity.holds(resources) and node not in avoid:
                slots.append(Slot(node, capacity.devices[: resources.gpus], *resources[1:]))
                if len(slots) == count:
                    break
        return tuple(slots)

    def book(self, slot: Slot) -> None:
        node, taken, millicpus, memory, disk = slot
        capacity = self.remove(node)
        left = tuple([device for device in capacity.devices if device not in taken])
        self._put(
            node,
            NodeCapacity(
                left, capacity.millicpus - millicpus, capacity.memory - memory, capacity.disk - disk
            ),
        )

    def unbook(self, slot: Slot, present: Container[int] | None = None) -> None:
        """Free a slot again. Devices that are not `present` on the node any more are left out."""
        node, back, millicpus, memory, disk = slot
        capacity = self.remove(node)
        if present is not None:
            back = tuple([device for device in back if device in present])
        free = tuple(sorted(capacity.devices + back))
        self._put(
            node,
            NodeCapacity(
                free, capacity.millicpus + millicpus, capacity.memory + memory, capacity.disk + disk
            ),
        )

    def _put(self, node: str, capacity: NodeCapacity) -> None:
        self.free[node] = capacity
        insort(self._fullest_first, (len(capacity.devices), capacity.millicpus, node))
