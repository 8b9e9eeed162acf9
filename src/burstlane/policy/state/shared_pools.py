"""Works out the nodes and the free capacity of the clusters that also run other people's work."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from burstlane.model.fleet import Fleet, Held, OwnedNode, Shape
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.capacity import CapacityIndex, group_of
from burstlane.policy.eligibility.scheduling_class import Resources
from burstlane.policy.state.records import Attempt

NOT_YET_SEEN = "it has not answered yet"


def nodes_as_json(nodes: Iterable[OwnedNode]) -> list[Any]:
    """Return the nodes in the compact form in which a survey is stored."""
    return [[node.id, astuple(node.shape), astuple(node.others), node.up] for node in nodes]


def as_last_seen(
    fleet: Fleet, surveys: Mapping[str, list[Any]], outages: Mapping[str, str]
) -> Fleet:
    """Return the fleet with each shared pool's nodes as its last survey found them.

    A cluster that does not answer keeps the nodes that it had. It is never taken to be empty.
    """
    shared = [name for name, pool in fleet.config.pools.items() if pool.shared]
    if not shared:
        return fleet
    owned = {name: nodes for name, nodes in fleet.owned.items() if name not in shared}
    unreachable = {name: NOT_YET_SEEN for name in shared if name not in surveys}
    for name in shared:
        if name in surveys:
            owned[name] = tuple(
                OwnedNode(node, Shape(*shape), tuple(range(shape[0])), Held(*others), up)
                for node, shape, others, up in surveys[name]
            )
        if name in outages:
            unreachable[name] = outages[name]
    return replace(fleet, owned=owned, away=unreachable)


def held_by_others(nodes: Iterable[OwnedNode]) -> tuple[Slot, ...]:
    """Return one slot for each node, which stands for all that other people's work holds there."""
    return tuple(
        Slot(
            node.id, node.devices[: node.others.gpus], node.others.millicpus, node.others.memory, 0
        )
        for node in nodes
        if node.up and node.others != Held()
    )


def capacity_left(
    pool: str, nodes: Sequence[OwnedNode], attempts: Sequence[Attempt]
) -> dict[str, CapacityIndex]:
    """Return the free capacity of each group of like nodes in a shared pool.

    The engine picks the nodes and the devices, so only the amounts mean anything.
    """
    taken: defaultdict[str, list[Slot]] = defaultdict(list)
    placed_slots = (slot for attempt in attempts if _is_placed(attempt) for slot in attempt.slots)
    for slot in (*held_by_others(nodes), *placed_slots):
        taken[slot.node].append(slot)
    by_shape: dict[Shape, CapacityIndex] = {}
    for node in nodes:
        capacity = by_shape.setdefault(node.shape, CapacityIndex(node.shape))
        if node.up:
            capacity.add(node.id)
            for slot in taken[node.id]:
                free = capacity.free[node.id].devices
                capacity.book(slot._replace(devices=free[: len(slot.devices)]))
    for attempt in attempts:
        if not _is_placed(attempt):
            _book_anywhere(attempt.slots, by_shape.values())
    return {group_of(pool, shape): capacity for shape, capacity in by_shape.items()}


def _is_placed(attempt: Attempt) -> bool:
    """Return whether the engine has said on which nodes the attempt runs."""
    return attempt.phase != "waiting" and bool(attempt.slots[0].node)


def _book_anywhere(slots: Sequence[Slot], groups: Iterable[CapacityIndex]) -> None:
    """Book as much as the slots take in any group that has it free, trying their own first."""
    resources = Resources(len(slots[0].devices), *slots[0][2:])
    for capacity in sorted(groups, key=lambda capacity: slots[0].node not in capacity.free):
        if len(found := capacity.find(resources, len(slots))) == len(slots):
            for slot in found:
                capacity.book(slot)
            return
