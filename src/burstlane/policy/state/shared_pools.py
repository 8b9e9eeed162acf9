"""What is known of the clusters that burstlane shares: their nodes, and the room left on them."""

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
    return [[it.id, astuple(it.shape), astuple(it.others), it.up] for it in nodes]


def as_last_seen(
    fleet: Fleet, surveys: Mapping[str, list[Any]], outages: Mapping[str, str]
) -> Fleet:
    """A cluster that does not answer keeps the nodes that it had. It is never taken as empty."""
    shared = [name for name, pool in fleet.config.pools.items() if pool.shared]
    if not shared:
        return fleet
    owned = {name: nodes for name, nodes in fleet.owned.items() if name not in shared}
    away = {name: NOT_YET_SEEN for name in shared if name not in surveys}
    for name in shared:
        if name in surveys:
            owned[name] = tuple(
                OwnedNode(node, Shape(*shape), tuple(range(shape[0])), Held(*others), up)
                for node, shape, others, up in surveys[name]
            )
        if name in outages:
            away[name] = outages[name]
    return replace(fleet, owned=owned, away=away)


def held_by_others(nodes: Iterable[OwnedNode]) -> tuple[Slot, ...]:
    return tuple(
        Slot(it.id, it.devices[: it.others.gpus], it.others.millicpus, it.others.memory, 0)
        for it in nodes
        if it.up and it.others != Held()
    )


def rooms_left(
    pool: str, nodes: Sequence[OwnedNode], attempts: Sequence[Attempt]
) -> dict[str, CapacityIndex]:
    """By group. The engine picks nodes and devices, so only the amounts mean anything."""
    taken: defaultdict[str, list[Slot]] = defaultdict(list)
    placed = [it for it in attempts if it.phase != "waiting" and it.slots[0].node]
    for slot in (*held_by_others(nodes), *(slot for it in placed for slot in it.slots)):
        taken[slot.node].append(slot)
    by_shape: dict[Shape, CapacityIndex] = {}
    for node in nodes:
        rooms = by_shape.setdefault(node.shape, CapacityIndex(node.shape))
        if node.up:
            rooms.add(node.id)
            for slot in taken[node.id]:
                free = rooms.free[node.id].devices
                rooms.book(slot._replace(devices=free[: len(slot.devices)]))
    for attempt in attempts:
        if attempt.phase == "waiting" or not attempt.slots[0].node:
            _book_anywhere(attempt.slots, by_shape.values())
    return {group_of(pool, shape): rooms for shape, rooms in by_shape.items()}


def _book_anywhere(slots: Sequence[Slot], groups: Iterable[CapacityIndex]) -> None:
    take = Resources(len(slots[0].devices), *slots[0][2:])
    for rooms in sorted(groups, key=lambda rooms: slots[0].node not in rooms.free):
        if len(found := rooms.find(take, len(slots))) == len(slots):
            for slot in found:
                rooms.book(slot)
            return
