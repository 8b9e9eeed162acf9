"""Works out when to stage the weights for a scheduled spike, and what to tell the scaler."""

from burstlane.policy.money.estimates import transfer_to
from burstlane.policy.money.node_statistics import boot_time
from burstlane.policy.scaling.terms import ScheduledSpike
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import scaling_of
from burstlane.policy.state.view import StateView

# A replica is assumed to take this long to load until one has been timed.
_ASSUMED_LOAD_S = {"service": 120, "worker": 0}


def start_up_s(state: StateView, version: Workload) -> float:
    """Return the seconds from requesting a replica until it works, if its node has to be rented."""
    loads_s, kind = scaling_of(version).loads_s, version.job.spec.kind
    fits = state.rules.eligibility(state.workloads.scheduling_classes[version.job.id]).fits
    offer = min((fit.offer for fit in fits), key=lambda offer: offer.price, default=None)
    return max(loads_s, default=_ASSUMED_LOAD_S[kind]) + (boot_time(state, offer) if offer else 0)


def lead_s(state: StateView, version: Workload) -> float:
    """Return how many seconds before a spike its replicas are requested."""
    return 1.5 * start_up_s(state, version) + 60


def spikes_of(version: Workload, now: float) -> tuple[ScheduledSpike, ...]:
    """Return the next occurrence of each entry in the version's schedule."""
    return tuple(
        ScheduledSpike(start, start + entry.duration, entry.replicas)
        for entry in version.job.spec.schedule
        if (start := entry.next_start(now)) is not None
    )


def needs_staging(state: StateView, version: Workload, now: float) -> bool:
    """Return whether it is time to copy the datasets, as no burst pool has them for a spike."""
    scheduling_class = state.workloads.scheduling_classes[version.job.id]
    eligibility = state.rules.eligibility(scheduling_class)
    pools = {fit.offer.pool for fit in eligibility.fits}
    copy_s = min(
        (transfer_to(state, scheduling_class, eligibility, pool).in_s for pool in pools), default=0
    )
    if not copy_s:
        return False
    ahead_s = 2 * lead_s(state, version) + 1.5 * copy_s
    least = version.job.spec.least_replicas
    return any(
        0 < spike.start - now <= ahead_s and spike.replicas > least
        for spike in spikes_of(version, now)
    )
