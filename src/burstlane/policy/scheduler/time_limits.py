"""Keeps a native job's nodes leased for its whole time limit, from before it starts.

Such a job would have finished at home, so neither a spent budget nor an outage may cut it short.
"""

from collections.abc import Collection, Iterable

from burstlane.model.fleet import Offer
from burstlane.model.native import HANDOVER_S
from burstlane.policy.scheduler.request import Request
from burstlane.policy.scheduler.snapshot import Snapshot

# This covers the node's drain, and Slurm's wait between its two signals.
_WIND_DOWN_S = 120


def leased_limit_s(request: Request) -> float:
    """Return the time limit that has to be leased before the task starts, or 0 if none has to."""
    native = request.workload.job.native
    return (native.time_limit_s or 0) if native and native.leases_limit else 0


def least_lease_end(snapshot: Snapshot, request: Request, offer: Offer, rented_at: float) -> float:
    """Return until when a node that has yet to join must be leased, or 0 if any lease will do."""
    if not (limit_s := leased_limit_s(request)):
        return 0
    joined_by = rented_at + offer.boot_s + snapshot.config.burst_pool(offer.pool).join_timeout
    return joined_by + HANDOVER_S + limit_s + _WIND_DOWN_S


def leased_too_briefly(
    snapshot: Snapshot, request: Request, offer: Offer, nodes: Iterable[str]
) -> Collection[str]:
    """Return those of the rented nodes whose lease could end before the task's time limit."""
    if not (limit_s := leased_limit_s(request)):
        return ()

    def falls_short(name: str) -> bool:
        node = snapshot.state.nodes.get(name)
        if node and node.joined:
            return node.lease_end < snapshot.now + HANDOVER_S + limit_s + _WIND_DOWN_S
        if node:
            return node.lease_end + 1 < least_lease_end(snapshot, request, offer, node.rented_at)
        # This plan rents it, and has reserved its lease.
        return snapshot.covered_until(name) + 1 < least_lease_end(
            snapshot, request, offer, snapshot.now
        )

    return set(filter(falls_short, nodes))
