"""Decides which tasks one version of a service or a worker has. The scheduler places them."""

from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import ReplicaStatus, scaled_replicas, scaling_of
from burstlane.policy.state.state import State
from burstlane.policy.transitions import replicas
from burstlane.policy.transitions.scheduled_spikes import needs_staging

# A baseline replica may wait this long for home, as for a job there to checkpoint, before another
# is rented in its place. That is only worth it until `_BUSY_S` after the last request.
_HOME_PATIENCE_S, _BUSY_S = 30, 300
# A rented replica is replaced by one at home only if the load that it came for has lasted.
_LEAST_RENTED_S, _REPATRIATION_PAUSE_S = 300, 600


def resize(state: State, version: Workload, count: int, baseline: int, now: float) -> None:
    """Add or retire replicas until there are `count`, of which `baseline` are on owned nodes."""
    scaling, spec = scaling_of(version), version.job.spec
    may_add = now >= scaling.retry_at
    if not _has_a_home(state, version):
        baseline = 0
        for replica in scaled_replicas(state, version):
            if replica.task.role == "baseline" and not replica.attempt:
                replicas.retire(state, replica, now)
    elif may_add:
        _keep_baseline(state, version, baseline, count, now)
    staging = bool(spec.schedule) and needs_staging(state, version, now)
    if (
        staging
        and may_add
        and all(replica.task.role != "stager" for replica in scaled_replicas(state, version))
    ):
        replicas.add(state, version, "stager", now)

    current, busy = scaled_replicas(state, version), now - scaling.busy_at < _BUSY_S
    # Until these are ready they serve nobody, so nothing is taken away on their account.
    pending = [replica for replica in current if replica.task.role and not replica.ready]
    shut_out = [replica for replica in pending if _has_waited_too_long_for_home(replica, now)]
    uncounted = [
        replica
        for replica in pending
        if replica.attempt
        or (staging if replica.task.role == "stager" else busy or replica not in shut_out)
    ]
    headroom = max(spec.most_replicas - len(scaling.own or ()) - count, 0)
    least = count + (min(len(shut_out), headroom) if busy else 0)
    if may_add and len(current) < least:
        _restart_patience(state, version, current, now)
        for _ in range(least - len(current)):
            replicas.add(state, version, None, now)
    elif (excess := len(current) - count - len(uncounted)) > 0:
        counted = [replica for replica in current if replica not in uncounted]
        for replica in _in_order_of_removal(counted, baseline - len(uncounted))[:excess]:
            replicas.retire(state, replica, now)


def _has_waited_too_long_for_home(replica: ReplicaStatus, now: float) -> bool:
    unplaced = replica.task.role == "baseline" and not replica.attempt
    return unplaced and now - replica.task.asked_at >= _HOME_PATIENCE_S


def _has_a_home(state: State, version: Workload) -> bool:
    """Return whether an owned pool can run it. A cluster that has yet to answer counts as one."""
    eligibility = state.rules.eligibility(state.workloads.scheduling_classes[version.job.id])
    unanswered = any(refusal.reason == "no-capacity" for refusal in eligibility.refusals)
    return bool(eligibility.homes) or unanswered


def _keep_baseline(state: State, version: Workload, baseline: int, count: int, now: float) -> None:
    """Make up the baseline, from unplaced replicas first, or bring one rented replica home."""
    current = scaled_replicas(state, version)
    lacking = baseline - sum(replica.at_home for replica in current)
    if lacking <= 0 and len(current) == count and _may_come_home(state, version, current, now):
        state.workloads.edit_scaling(version).repatriated_at = now
        lacking = 1
    waiting = [replica.task for replica in current if not replica.attempt and not replica.task.role]
    for _ in range(lacking):
        if not waiting:
            replicas.add(state, version, "baseline", now)
            continue
        task = waiting.pop()
        state.queue.remove(task)
        state.tasks.edit(task).role = "baseline"
        state.enqueue(task)


def _may_come_home(
    state: State, version: Workload, current: list[ReplicaStatus], now: float
) -> bool:
    """Return whether a rented replica should give way to one on owned nodes that nobody wants."""
    if now - scaling_of(version).repatriated_at < _REPATRIATION_PAUSE_S:
        return False
    long_rented = any(
        not replica.at_home and replica.ready_for(_LEAST_RENTED_S, now) for replica in current
    )
    if not long_rented or not all(replica.ready for replica in current):
        return False
    scheduling_class = state.workloads.scheduling_classes[version.job.id]
    sub_queues, nodes = state.queue.sub_queues.values(), scheduling_class.nodes
    wanted = {home.group for sub_queue in sub_queues for home in sub_queue.eligibility.homes}
    state.recount_shared_pools()
    return any(
        len(state.owned.capacity[home.group].find(home.resources, nodes)) == nodes
        for home in state.rules.eligibility(scheduling_class).homes
        if home.group not in wanted
    )


def _restart_patience(
    state: State, version: Workload, current: list[ReplicaStatus], now: float
) -> None:
    """Begin the lane's wait for home anew for a surge of work, but not for each worker in it."""
    all_at_home = all(replica.market == "owned" for replica in current)
    if scaling_of(version).scaled_at == now and all_at_home:
        state.workloads.edit(version).ready_at = now


def _in_order_of_removal(current: list[ReplicaStatus], baseline: int) -> list[ReplicaStatus]:
    """Sort replicas so that the first to be retired comes first, and the baseline last.

    Unplaced ones go first and starting ones next. Of the rest, idle ones go before busy ones, and
    expensive ones before those at home.
    """
    at_home = [replica for replica in current if replica.at_home]
    at_home.sort(key=lambda replica: not replica.ready)
    kept = {replica.task.id for replica in at_home[: max(baseline, 0)]}
    markets = [replica.market for replica in current]

    def rank(replica: ReplicaStatus) -> tuple[float, ...]:
        task, attempt = replica
        # Spot goes before the on-demand replicas that cover it.
        covers_spot = replica.market == "on-demand" and "spot" in markets
        price, busy = (attempt.price, attempt.busy) if attempt else (0, False)
        usefulness = (bool(attempt), replica.ready, busy, replica.at_home)
        return task.id in kept, *usefulness, covers_spot, -price, -task.index

    return sorted(current, key=rank)
