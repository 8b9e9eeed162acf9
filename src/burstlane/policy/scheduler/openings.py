"""Estimates when owned nodes could next start a task, going by when their work should end."""

import math
from collections.abc import Collection, Sequence

from burstlane.policy.eligibility.pools import OwnedFit
from burstlane.policy.scheduler.snapshot import Snapshot

# Capacity that opens later than this is behind a service, and keeping it idle would gain nothing.
LONGEST_HOLD_S = 180 * 24 * 3600


def next_opening(
    snapshot: Snapshot, home: OwnedFit, nodes: int, until: float = math.inf
) -> tuple[float, Collection[str]] | None:
    """Return the earliest time at which `nodes` members fit, and on which nodes.

    Return None if that is not by `until`. Work that has no estimate, or has passed it, could end
    at any moment, and gives a time in the past.
    """
    capacity, needs = snapshot.home_capacity(home), home.resources
    ends = snapshot.ends(home.pool)
    if ends and not ends[-1][0] and capacity.lacks(needs.gpus, nodes):
        # Nothing there has an estimate, so the best guess is the nodes with the least to clear.
        return 0, capacity.emptiest(nodes)
    ready = {slot.node for slot in capacity.find(needs, nodes)}
    if len(ready) == nodes:
        return 0, ready

    # Let the work end in order, adding up each node's free GPUs, CPUs, memory and disk. A replay
    # spends much of its time here, so these are plain tuples.
    free_by_node: dict[str, tuple[int, int, int, int]] = {}
    for end, _, slots in ends:
        if end > until:
            break
        for node, devices, millicpus, memory, disk in slots:
            if node in free_by_node:
                free = free_by_node[node]
            elif free_now := capacity.free.get(node):
                free = (len(free_now.devices), *free_now[1:])
            else:
                continue  # The node belongs to another group of the pool.
            free = free_by_node[node] = (
                free[0] + len(devices),
                free[1] + millicpus,
                free[2] + memory,
                free[3] + disk,
            )
            if (
                free[0] >= needs[0]
                and free[1] >= needs[1]
                and free[2] >= needs[2]
                and free[3] >= needs[3]
            ):
                ready.add(node)
        if len(ready) >= nodes:
            return end, ready
    return None


def soonest_opening(
    snapshot: Snapshot, homes: list[OwnedFit], nodes: int, until: float = math.inf
) -> float:
    """Return when the first of these homes opens, which is infinite if none does by `until`."""
    openings = (next_opening(snapshot, home, nodes, until) for home in homes)
    return min((opening[0] for opening in openings if opening), default=math.inf)


def plainly_full(snapshot: Snapshot, homes: Sequence[OwnedFit], nodes: int) -> bool:
    """Return True if no home has the GPUs free. False promises nothing, as CPUs may be short."""
    for home in homes:  # noqa: SIM110 - the hottest loop in a replay; all() doubles its time
        if not snapshot.home_capacity(home).lacks(home.resources.gpus, nodes):
            return False
    return True


def plainly_taken(snapshot: Snapshot, homes: Sequence[OwnedFit], nodes: int) -> bool:
    """Return True if every home is plainly full, but for nodes that are claimed for other work."""
    if not snapshot.claims:
        return plainly_full(snapshot, homes, nodes)
    for home in homes:
        capacity = snapshot.home_capacity(home)
        if not capacity.lacks_beside(home.resources.gpus, nodes, snapshot.claims):
            return False
    return True


def held_nodes(snapshot: Snapshot, pool: str, expected_end: float) -> Collection[str]:
    """Return the nodes that a task with this expected end has to keep off.

    They are held for earlier work that has nowhere else to go, but a task that ends in time may
    backfill them. No task may start on a node whose work is being preempted.
    """
    if pool not in snapshot.held_for:
        return snapshot.claims
    if pool not in snapshot.node_holds:
        home, count, _ = snapshot.held_for[pool]
        snapshot.node_holds[pool] = next_opening(snapshot, home, count) or (0, ())
    opens_at, nodes = snapshot.node_holds[pool]
    if expected_end <= opens_at or opens_at > snapshot.now + LONGEST_HOLD_S:
        return snapshot.claims
    return {*nodes, *snapshot.claims} if snapshot.claims else nodes
