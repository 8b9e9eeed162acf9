"""A schedule of known spikes: when to stage the weights, and what to tell the scaler."""

from burstlane.policy.money.estimates import transfer_to
from burstlane.policy.money.node_statistics import boot_time
from burstlane.policy.scaling.terms import ScheduledSpike
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import scaling_of
from burstlane.policy.state.view import StateView

# Until a replica has been timed.
_ASSUMED_LOAD_S = {"service": 120, "worker": 0}


def start_up_s(state: StateView, version: Workload) -> float:
    """From asking for one more replica until it works, if a node has to be rented for it."""
    loads_s, kind = scaling_of(version).loads_s, version.job.spec.kind
    fits = state.rules.eligibility(state.workloads.scheduling_classes[version.job.id]).fits
    offer = min((it.offer for it in fits), key=lambda it: it.price, default=None)
    return max(loads_s, default=_ASSUMED_LOAD_S[kind]) + (boot_time(state, offer) if offer else 0)


def lead_s(state: StateView, version: Workload) -> float:
    """How long before an event its replicas are asked for."""
    return 1.5 * start_up_s(state, version) + 60


def spikes_of(version: Workload, now: float) -> tuple[ScheduledSpike, ...]:
    return tuple(
        ScheduledSpike(start, start + it.duration, it.replicas)
        for it in version.job.spec.schedule
        if (start := it.next_start(now)) is not None
    )


def needs_staging(state: StateView, version: Workload, now: float) -> bool:
    """Whether it is time to copy its datasets, as no burst pool has them for the next event."""
    demand = state.workloads.scheduling_classes[version.job.id]
    route = state.rules.eligibility(demand)
    pools = {it.offer.pool for it in route.fits}
    copy_s = min((transfer_to(state, demand, route, it).in_s for it in pools), default=0)
    if not copy_s:
        return False
    ahead_s = 2 * lead_s(state, version) + 1.5 * copy_s
    least = version.job.spec.least_replicas
    return any(
        0 < it.start - now <= ahead_s and it.replicas > least for it in spikes_of(version, now)
    )
