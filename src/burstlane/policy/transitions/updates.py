"""Shares the wanted replicas among the versions of a service or a worker.

The newest version takes them all, except during a rolling update.
"""

from burstlane.model.events import Submission
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replica_records import own_replicas
from burstlane.policy.state.replicas import STABLE_AFTER_S, family_of, in_force, scaling_of, staying
from burstlane.policy.state.state import State
from burstlane.policy.transitions import replicas
from burstlane.policy.transitions.replica_counts import resize
from burstlane.policy.transitions.warm_replicas import keep_warm, others_needed
from burstlane.policy.transitions.workloads import refresh

# A new replica that has found no place in this time gets an old one's.
_NO_PLACE_S = 10
# Once one new replica is stable, this share of the rest is replaced at a time.
_STEP_SHARE = 0.25


def begin(state: State, workload: Workload, at: float) -> None:
    """Set up a new service or worker. If its team has a live one of that name, it takes over."""
    job, spec = workload.job, workload.job.spec
    scaling = state.workloads.edit_scaling(workload)
    scaling.scaled_at = at
    others = [other for other in state.workloads.long_running.values() if other is not workload]
    if traits_of(spec).serves and any(_shares_url(other.job, job) for other in others):
        why = "another service has this name, and it is part of the URL. Rename it"
        replicas.wind_up(state, workload, "failed", why, at)
        return
    if any(_shares_model(other, job) for other in others):
        replicas.wind_up(state, workload, "failed", "another service has its `model`", at)
        return
    earlier = [
        other
        for other in others
        if (other.job.team, other.job.name, other.job.spec.kind) == (job.team, job.name, spec.kind)
    ]
    state.log.clear_alert(replicas.failure_key(job))
    if latest := max(earlier, key=lambda version: version.sequence, default=None):
        scaling.lineage = scaling_of(latest).lineage
        if in_force(earlier):
            share_load(state, latest, workload)
            scaling.loads_s = scaling_of(latest).loads_s
    scaling.wanted = min(max(scaling.wanted, spec.least_replicas), spec.most_replicas)
    if spec.baseline and not spec.baseline.deployment:
        pool = spec.baseline.pool or state.fleet.config.first_owned_pool
        scaling.own = own_replicas(scaling.lineage, spec.baseline.urls, pool)
    elif spec.baseline:
        scaling.own = None
    refresh(state, workload)
    settle(state, family_of(state, workload), at)


def share_load(state: State, source: Workload, version: Workload) -> None:
    """Copy what one version knows about the load to another, as it holds for them all."""
    known, other = scaling_of(source), state.workloads.edit_scaling(version)
    other.wanted, other.reason, other.scaled_at = known.wanted, known.reason, known.scaled_at
    other.memory, other.worker_memory = known.memory, known.worker_memory
    other.fill, other.busy_at, other.readings = known.fill, known.busy_at, known.readings
    other.tasks_done, other.task_seconds = known.tasks_done, known.task_seconds


def _shares_url(other: Submission, job: Submission) -> bool:
    """Return whether `other` would have the same URL as `job`, without being a version of it."""
    # Gateways ignore case, as a host name does.
    alike = traits_of(other.spec).serves and other.name.lower() == job.name.lower()
    return alike and (other.name, other.team) != (job.name, job.team)


def _shares_model(other: Workload, job: Submission) -> bool:
    """Return whether another service has one of the job's model names, and is not ending."""
    is_rival = other.job.name != job.name and scaling_of(other).ending is None
    return is_rival and not set(other.job.spec.model).isdisjoint(job.spec.model)


def settle(state: State, family: list[Workload], now: float) -> None:
    """Add and retire replicas of each version, and end the versions that have been replaced."""
    if not (versions := in_force(family)):
        return
    head = versions[-1]
    scaling, spec = scaling_of(head), head.job.spec
    if scaling.own is None:
        return  # Nothing is started before the team's Deployment has been looked at.
    if len(versions) > 1 and replicas.UNREACHABLE in scaling.alerts:
        return  # The old replicas stay until the new one is reached, or the update is stopped.
    serves = traits_of(spec).serves
    wanted = min(max(scaling.wanted, spec.least_replicas), spec.most_replicas)
    count = max(wanted - sum(replica.healthy is not False for replica in scaling.own), 0)
    baseline = spec.least_replicas if serves and not spec.baseline else 0
    stable = sum(replica.ready_for(STABLE_AFTER_S, now) for replica in staying(state, head))
    # A service that is at zero still has to show that its new version works.
    goal = max(count, serves)
    for old in versions[:-1]:
        if stable >= goal or not scaling_of(old).proven:
            replicas.wind_up(state, old, "succeeded", f"replaced by {head.job.id}", now)
    if old_versions := in_force(versions[:-1]):
        _roll(state, old_versions, head, count, baseline, stable, now)
    else:
        keep_warm(state, head, now)
        resize(state, head, others_needed(state, head, count, baseline), baseline, now)


def _roll(
    state: State,
    old_versions: list[Workload],
    head: Workload,
    count: int,
    baseline: int,
    stable: int,
    now: float,
) -> None:
    """Take one step of a rolling update, in which `stable` of the head's replicas are stable.

    A new replica is added before an old one goes, and the old one goes once the new one is stable.
    """
    if any(
        not replica.attempt and now - replica.task.asked_at >= _NO_PLACE_S
        for replica in staying(state, head)
    ):
        state.workloads.edit_scaling(head).stable_when_capacity_was_freed = stable
    frees_capacity = scaling_of(head).stable_when_capacity_was_freed == stable
    left = max(count - stable - frees_capacity, 0)
    # The oldest is the one that is known to work, so it takes up any growth.
    for old in reversed(old_versions):
        share = left if old is old_versions[0] else min(len(staying(state, old)), left)
        others_at_home = _count_at_home(state, *old_versions, head) - _count_at_home(state, old)
        at_home = min(max(baseline - others_at_home, 0), share)
        resize(state, old, others_needed(state, old, share, at_home), at_home, now)
        left -= share
    step = max(int(count * _STEP_SHARE), 1) if stable else 1
    share = min(stable + step, max(count, 1))
    old_at_home = _count_at_home(state, *old_versions)
    resize(state, head, share, min(max(baseline - old_at_home, 0), share), now)


def _count_at_home(state: State, *versions: Workload) -> int:
    return sum(replica.at_home for replica in staying(state, *versions))
