"""Which tasks should exist for one version of a service or worker. Placing them is not here."""

from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import ReplicaStatus, scaling_of, staying
from burstlane.policy.transitions import replicas as replica_changes
from burstlane.policy.transitions.known_events import needs_staging

# How long a baseline replica may wait for home, as for a job to checkpoint, before one is rented
# in its place; and how long after the last request that is still worth it.
_HOME_PATIENCE_S, _BUSY_S = 30, 300
# A rented replica is replaced by one at home only if the load that it came for has lasted.
_AWAY_S, _HOMING_PAUSE_S = 300, 600


def resize(state: ClusterState, version: Workload, count: int, baseline: int, now: float) -> None:
    """To `count` replicas, of which `baseline` are on owned capacity."""
    scaling, spec = scaling_of(version), version.job.spec
    may_add = now >= scaling.retry_at
    if not _has_a_home(state, version):
        baseline = 0
        for it in staying(state, version):
            if it.task.role == "baseline" and not it.attempt:
                replica_changes.retire(state, it, now)
    elif may_add:
        _keep_baseline(state, version, baseline, count, now)
    staging = bool(spec.schedule) and needs_staging(state, version, now)
    if staging and may_add and all(it.task.role != "stager" for it in staying(state, version)):
        replica_changes.add(state, version, "stager", now)

    replicas, busy = staying(state, version), now - scaling.busy_at < _BUSY_S
    # Until these are ready they serve nobody, so nothing is taken away on their account.
    pending = [it for it in replicas if it.task.role and not it.ready]
    shut_out = [
        it
        for it in pending
        if it.task.role == "baseline"
        and not it.attempt
        and now - it.task.asked_at >= _HOME_PATIENCE_S
    ]
    stagers = [it for it in pending if it.task.role == "stager"]
    extra = [
        it
        for it in pending
        if it.attempt or (staging if it in stagers else busy or it not in shut_out)
    ]
    room = max(spec.most_replicas - len(scaling.own or ()) - count, 0)
    least = count + (min(len(shut_out), room) if busy else 0)
    if may_add and len(replicas) < least:
        _restart_patience(version, replicas, now)
        for _ in range(least - len(replicas)):
            replica_changes.add(state, version, None, now)
    elif (excess := len(replicas) - count - len(extra)) > 0:
        others = [it for it in replicas if it not in extra]
        for it in _first_to_go(others, baseline - len(extra))[:excess]:
            replica_changes.retire(state, it, now)


def _has_a_home(state: ClusterState, version: Workload) -> bool:
    """A cluster that has yet to answer may have one."""
    route = state.route(state.demands[version.job.id])
    return bool(route.homes) or any(it.reason == "no-capacity" for it in route.refusals)


def _keep_baseline(
    state: ClusterState, version: Workload, baseline: int, count: int, now: float
) -> None:
    replicas = staying(state, version)
    lacking = baseline - sum(it.at_home for it in replicas)
    if lacking <= 0 and len(replicas) == count and _may_come_home(state, version, replicas, now):
        scaling_of(version).homing_at, lacking = now, 1
    waiting = [it.task for it in replicas if not it.attempt and not it.task.role]
    for _ in range(lacking):
        if not waiting:
            replica_changes.add(state, version, "baseline", now)
            continue
        task = waiting.pop()
        state.queue.remove(task)
        task.role, state.journal.tasks[task.id] = "baseline", task
        state.enqueue(task)


def _may_come_home(
    state: ClusterState, version: Workload, replicas: list[ReplicaStatus], now: float
) -> bool:
    if now - scaling_of(version).homing_at < _HOMING_PAUSE_S:
        return False
    away = any(not it.at_home and it.ready_for(_AWAY_S, now) for it in replicas)
    if not away or not all(it.ready for it in replicas):
        return False
    demand = state.demands[version.job.id]
    wanted = {home.group for line in state.queue.lines.values() for home in line.route.homes}
    state.count_shared_rooms()
    return any(
        len(state.home_rooms[home.group].find(home.resources, demand.nodes)) == demand.nodes
        for home in state.route(demand).homes
        if home.group not in wanted
    )


def _restart_patience(version: Workload, replicas: list[ReplicaStatus], now: float) -> None:
    """A lane's wait for home is served once for each surge of work, not once for each worker."""
    scaling = scaling_of(version)
    if scaling.scaled_at == now and all(it.market == "owned" for it in replicas):
        version.ready_at = now


def _first_to_go(replicas: list[ReplicaStatus], baseline: int) -> list[ReplicaStatus]:
    """The unplaced, the starting, then the idle before the busy and the dearest before home's."""
    at_home = sorted((it for it in replicas if it.at_home), key=lambda it: not it.ready)
    kept = {it.task.id for it in at_home[: max(baseline, 0)]}
    markets = [it.market for it in replicas]

    def rank(it: ReplicaStatus) -> tuple[float, ...]:
        # Spot goes before the on-demand replicas that cover it.
        covers = it.market == "on-demand" and "spot" in markets
        price = it.attempt.price if it.attempt else 0
        place = (bool(it.attempt), it.ready, bool(it.attempt and it.attempt.busy), it.at_home)
        return it.task.id in kept, *place, covers, -price, -it.task.index

    return sorted(replicas, key=rank)
