"""The part of the state that knows what is free in the owned pools, and when more will be."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterable

from burstlane.model.fleet import Fleet
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.capacity import CapacityIndex, group_of
from burstlane.policy.state.moved_devices import is_in_use, moved_devices
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.shared_pools import capacity_left, held_by_others

End = tuple[float, str, tuple[Slot, ...]]
"""When an attempt on owned nodes should end (0 if nobody knows), its task, and what it frees."""


def end_of(attempt: Attempt) -> End:
    return attempt.expected_end if attempt.estimated else 0, attempt.task, attempt.slots


class OwnedCapacity:
    """The free capacity of the owned pools. Nothing in it is stored.

    In a pool that only burstlane uses, slots are booked one by one. In a shared pool any survey may
    upset the count, so that pool is marked as stale, and is counted afresh when it is next needed.
    """

    def __init__(
        self, fleet: Fleet, shared_pools: Collection[str], attempts: Iterable[Attempt]
    ) -> None:
        """Start with empty nodes. `book` then has to follow for each attempt on owned nodes."""
        self.capacity: dict[str, CapacityIndex] = {}
        """The free capacity of each group of like nodes, by `group_of`."""
        self.ends: defaultdict[str, list[End]] = defaultdict(list)
        """The expected ends of the attempts in each pool, soonest first."""
        self._shared_pools, self._stale_pools = shared_pools, set(shared_pools)
        self._moved_devices = moved_devices(fleet, attempts)
        # This holds each node's group and the devices that it may use, outside shared pools.
        self._nodes: dict[str, tuple[CapacityIndex, tuple[int, ...]]] = {}

        withheld = {
            (slot.node, *slot.devices) for slots in self._moved_devices.values() for slot in slots
        }
        for pool, nodes in fleet.owned.items():
            if pool in shared_pools:
                continue
            for node in nodes:
                group = group_of(pool, node.shape)
                capacity = self.capacity.setdefault(group, CapacityIndex(node.shape))
                devices = tuple(
                    device for device in node.devices if (node.id, device) not in withheld
                )
                capacity.add(node.id, devices)
                self._nodes[node.id] = capacity, devices

    def book(self, attempt: Attempt) -> None:
        insort(self.ends[attempt.pool], end_of(attempt))
        if attempt.pool in self._shared_pools:
            self._stale_pools.add(attempt.pool)
            return
        for slot in attempt.slots:
            if slot.node in self._nodes:
                self._nodes[slot.node][0].book(slot)

    def unbook(self, attempt: Attempt) -> None:
        ends = self.ends[attempt.pool]
        del ends[bisect_left(ends, end_of(attempt))]
        if attempt.pool in self._shared_pools:
            self._stale_pools.add(attempt.pool)
            return
        for slot in attempt.slots:
            if slot.node in self._nodes:
                capacity, devices = self._nodes[slot.node]
                capacity.unbook(slot, devices)

    def hand_over_moved_devices(self, ended: Attempt, live: Collection[Attempt]) -> None:
        """Let the nodes that a reload gave this attempt's GPUs to use them from now on."""
        for moved in self._moved_devices.pop(ended.id, ()):
            if any(moved in slots for slots in self._moved_devices.values()):
                continue
            capacity, devices = self._nodes[moved.node]
            self._nodes[moved.node] = capacity, devices + moved.devices
            if not is_in_use(moved, live):
                capacity.unbook(moved)

    def mark_stale(self, pool: str) -> None:
        """Note that a shared pool has to be counted afresh."""
        self._stale_pools.add(pool)

    def recount_stale_pools(self, fleet: Fleet, attempts: Collection[Attempt]) -> None:
        while self._stale_pools:
            pool = self._stale_pools.pop()
            nodes = fleet.owned.get(pool, ())
            ours = [attempt for attempt in attempts if attempt.pool == pool]
            self.capacity |= capacity_left(pool, nodes, ours)
            # Other people's work could end at any moment.
            others: list[End] = [(0, "", slots)] if (slots := held_by_others(nodes)) else []
            self.ends[pool] = others + sorted(map(end_of, ours))
