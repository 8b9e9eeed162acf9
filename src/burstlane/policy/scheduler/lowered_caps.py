"""Brings a pool down to a cap that a reload has lowered, without interrupting a job."""

from burstlane.model.plan import Stop
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.state.records import Node
from burstlane.policy.state.view import StateView

_WHY = "the pool is over its cap"


def shed_nodes_over_caps(snapshot: Snapshot) -> None:
    """Shed the nodes of each pool that has rented more than its cap allows.

    This runs before anything is placed, or a backlog would keep every node busy for good.
    """
    for name, with_gpus, cap in pools_over_caps(snapshot.state):
        _shed(snapshot, _open_nodes(snapshot, name, with_gpus=with_gpus), cap)


def pools_over_caps(state: StateView) -> list[tuple[str, bool, int]]:
    """Return each pool that is over a cap, whether that cap is on GPUs, and the cap."""
    burst_pool, over = state.fleet.config.burst_pool, []
    for name, gpus in state.nodes.gpus_by_pool.items():
        if gpus and gpus > (most_gpus := burst_pool(name).max_gpus):
            over.append((name, True, most_gpus))
    for name, cpu_nodes in state.nodes.cpu_nodes_by_pool.items():
        if cpu_nodes and cpu_nodes > (most_nodes := burst_pool(name).max_cpu_nodes):
            over.append((name, False, most_nodes))
    return over


def _shed(snapshot: Snapshot, nodes: list[Node], cap: int) -> None:
    """Bring these nodes down to the cap, with the least harm to their work."""
    state = snapshot.state
    # 1. Return the nodes on which nothing has begun.
    excess = _size(nodes) - cap
    for node in nodes:
        begun = any(
            attempt.phase != "waiting" for attempt in state.nodes.attempts_on[node.id].values()
        )
        if excess > 0 and not begun:
            snapshot.release(node.id, _WHY)
            excess -= _size([node])
    # 2. Replicas never end by themselves, so those that are beyond the cap are stopped.
    serving = [
        node
        for node in nodes
        if node.id not in snapshot.released
        and any(
            attempt.workload in state.workloads.long_running
            for attempt in state.nodes.attempts_on[node.id].values()
        )
    ]
    while _size(serving) > cap:
        node = serving.pop(0)
        _stop_replicas(snapshot, node)
        snapshot.release(node.id, _WHY)
        excess -= _size([node])
    # 3. Give the rest no new work until enough have emptied. Nobody knows which will be first.
    for node in nodes if excess > 0 else ():
        if node.id not in snapshot.released:
            snapshot.keep_new_work_off(node)


def _stop_replicas(snapshot: Snapshot, node: Node) -> None:
    stopped = snapshot.stopped_attempts()
    for attempt in snapshot.state.nodes.attempts_on[node.id].values():
        workload = snapshot.state.workloads.long_running.get(attempt.workload)
        if workload and attempt.phase in ("starting", "running") and attempt.id not in stopped:
            spec = workload.job.spec
            drain_s = spec.drain if traits_of(spec).serves else 0
            snapshot.plan.actions.append(Stop(attempt.id, "displaced", spec.grace + drain_s))


def _open_nodes(snapshot: Snapshot, pool: str, *, with_gpus: bool) -> list[Node]:
    """Return the pool's nodes of one sort that are not on their way out, newest first."""
    nodes = [
        node
        for node in snapshot.state.nodes.values()
        if node.offer.pool == pool and bool(node.offer.shape.gpus) == with_gpus
        if not node.closed and node.id not in snapshot.released
    ]
    return sorted(nodes, key=lambda node: (node.rented_at, node.id), reverse=True)


def _size(nodes: list[Node]) -> int:
    """Return what the nodes count against their cap: their GPUs, or one each if they have none."""
    return sum(node.offer.shape.gpus or 1 for node in nodes)
