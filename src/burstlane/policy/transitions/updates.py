"""Sharing the scaler's count among versions: one takes all, except during a rolling update."""

from burstlane.model.events import Submission
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replica_records import own_replicas
from burstlane.policy.state.replicas import SOUND_AFTER_S, family_of, in_force, scaling_of, staying
from burstlane.policy.transitions import replicas
from burstlane.policy.transitions.replica_counts import resize
from burstlane.policy.transitions.workloads import refresh

# A new replica that has found no place in this time gets an old one's.
_NO_PLACE_S = 10
# Once one new replica is sound, this share of the rest is replaced at a time.
_STEP_SHARE = 0.25


def begin(state: ClusterState, workload: Workload, at: float) -> None:
    """A service or worker has been submitted. If one of its name is live, it takes over."""
    job, scaling, spec = workload.job, scaling_of(workload), workload.job.spec
    scaling.scaled_at = at
    namesakes = [
        it
        for it in state.standing.values()
        if (it.job.name, it.job.spec.kind) == (job.name, spec.kind) and it is not workload
    ]
    if spec.kind == "service" and any(_shares_url(it.job, job) for it in state.standing.values()):
        why = "another service has this name, and it is part of the URL. Rename it"
        return replicas.wind_up(state, workload, "failed", why, at)
    ours = [it for it in namesakes if it.job.team == job.team]
    if before := max(ours, key=lambda it: it.sequence, default=None):
        known = scaling_of(before)
        scaling.lineage = known.lineage
        if in_force(ours):
            known.share_with(scaling)
            scaling.loads_s = known.loads_s
    scaling.wanted = min(max(scaling.wanted, spec.least_replicas), spec.most_replicas)
    if spec.baseline and not spec.baseline.deployment:
        pool = spec.baseline.pool or state.fleet.config.first_owned_pool
        scaling.own = own_replicas(scaling.lineage, spec.baseline.urls, pool)
    elif spec.baseline:
        scaling.own = None
    refresh(state, workload)
    return settle(state, family_of(state, workload), at)


def _shares_url(other: Submission, job: Submission) -> bool:
    """Without being a version of it. Gateways ignore case, as a host name does."""
    alike = other.spec.kind == "service" and other.name.lower() == job.name.lower()
    return alike and (other.name, other.team) != (job.name, job.team)


def settle(state: ClusterState, family: list[Workload], now: float) -> None:
    if not (versions := in_force(family)):
        return
    head = versions[-1]
    scaling, spec = scaling_of(head), head.job.spec
    if scaling.own is None:
        return  # Nothing is started before the team's Deployment has been looked at.
    wanted = min(max(scaling.wanted, spec.least_replicas), spec.most_replicas)
    count = max(wanted - sum(it.healthy is not False for it in scaling.own), 0)
    baseline = spec.least_replicas if spec.kind == "service" and not spec.baseline else 0
    sound = sum(it.ready_for(SOUND_AFTER_S, now) for it in staying(state, head))
    # A service that is at zero still has to show that its new version works.
    goal = max(count, spec.kind == "service")
    for old in versions[:-1]:
        if sound >= goal or not scaling_of(old).proven:
            replicas.wind_up(state, old, "succeeded", f"replaced by {head.job.id}", now)
    if olds := in_force(versions[:-1]):
        _roll(state, olds, head, count, baseline, sound, now)
    else:
        resize(state, head, count, baseline, now)


def _roll(
    state: ClusterState,
    olds: list[Workload],
    head: Workload,
    count: int,
    baseline: int,
    sound: int,
    now: float,
) -> None:
    """A new replica is added before an old one goes, and an old one goes once the new is sound."""
    scaling, new = scaling_of(head), staying(state, head)
    if any(not it.attempt and now - it.task.asked_at >= _NO_PLACE_S for it in new):
        scaling.room_made_at, state.journal.workloads[head.job.id] = sound, head
    left = max(count - sound - (scaling.room_made_at == sound), 0)
    # The oldest is the one that is known to work, so it takes up any growth.
    for old in reversed(olds):
        share = left if old is olds[0] else min(len(staying(state, old)), left)
        others_home = sum(it.at_home for it in staying(state, *olds, head))
        others_home -= sum(it.at_home for it in staying(state, old))
        resize(state, old, share, min(max(baseline - others_home, 0), share), now)
        left -= share
    step = max(int(count * _STEP_SHARE), 1) if sound else 1
    share = min(sound + step, max(count, 1))
    old_home = sum(it.at_home for it in staying(state, *olds))
    resize(state, head, share, min(max(baseline - old_home, 0), share), now)
