"""When home could next start a demand, going by the estimates of what runs there."""

import math
from collections.abc import Collection, Sequence

from burstlane.policy.eligibility.pools import OwnedFit
from burstlane.policy.scheduler.snapshot import Snapshot

# Room that opens later than this is behind a service, and keeping it idle would gain nothing.
LONGEST_HOLD_S = 180 * 24 * 3600


def next_opening(
    draft: Snapshot, home: OwnedFit, nodes: int, until: float = math.inf
) -> tuple[float, Collection[str]] | None:
    """The earliest time and the nodes, or None if not by `until`.

    Work with no estimate, or past it, could end at any moment, and gives a time in the past.
    """
    rooms, take = draft.home_rooms(home), home.resources
    if (ends := draft.ends(home.pool)) and not ends[-1][0] and rooms.lacks(take.gpus, nodes):
        # Nothing there has an estimate, so the best guess is the nodes with the least to clear.
        return 0, rooms.emptiest(nodes)
    ready = {slot.node for slot in rooms.find(take, nodes)}
    if len(ready) == nodes:
        return 0, ready
    freed: dict[str, tuple[int, int, int, int]] = {}
    for end, _, slots in draft.ends(home.pool):
        if end > until:
            break
        for node, devices, millicpus, memory, disk in slots:
            if node in freed:
                free = freed[node]
            elif room := rooms.free.get(node):
                free = (len(room.devices), *room[1:])
            else:
                continue
            free = freed[node] = (
                free[0] + len(devices),
                free[1] + millicpus,
                free[2] + memory,
                free[3] + disk,
            )
            if (
                free[0] >= take[0]
                and free[1] >= take[1]
                and free[2] >= take[2]
                and free[3] >= take[3]
            ):
                ready.add(node)
        if len(ready) >= nodes:
            return end, ready
    return None


def soonest_opening(
    draft: Snapshot, homes: list[OwnedFit], nodes: int, until: float = math.inf
) -> float:
    """Infinite if no home opens by `until`."""
    openings = (next_opening(draft, home, nodes, until) for home in homes)
    return min((opening[0] for opening in openings if opening), default=math.inf)


def plainly_full(draft: Snapshot, homes: Sequence[OwnedFit], nodes: int) -> bool:
    """True if no home has the GPUs free. False promises nothing: other resources may lack."""
    for home in homes:  # noqa: SIM110 - the hottest loop in a replay; all() doubles its time
        if not draft.home_rooms(home).lacks(home.resources.gpus, nodes):
            return False
    return True


def held_nodes(draft: Snapshot, pool: str, expected_end: float) -> Collection[str]:
    """Nodes kept for earlier work that has nowhere else to go. Work that ends in time may pass.

    None may pass onto a node that is being cleared.
    """
    if pool not in draft.blockers:
        return draft.claims
    if pool not in draft.holds:
        draft.holds[pool] = next_opening(draft, *draft.blockers[pool][:2]) or (0, ())
    opens_at, nodes = draft.holds[pool]
    if expected_end <= opens_at or opens_at > draft.now + LONGEST_HOLD_S:
        return draft.claims
    return {*nodes, *draft.claims} if draft.claims else nodes
