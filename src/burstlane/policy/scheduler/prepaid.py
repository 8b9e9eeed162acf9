"""Checks the use of reservations, which are paid for already but have a size and perhaps an end."""

import math

from burstlane.model.fleet import Fleet, Offer
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.obstacles import Obstacle
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.scheduler.time_limits import least_lease_end

# Work that will be stopped at a reservation's end starts there only if it gets this long to run.
_LEAST_USEFUL_S = 600


def reservation_end(fleet: Fleet, offer: Offer) -> float:
    """Return the time that no lease on this offer may pass. A reservation can be extended."""
    if offer.prepaid is None:
        return math.inf
    listed = (other for other in fleet.offers.get(offer.pool, ()) if other.key == offer.key)
    return (next(listed, offer).prepaid or offer.prepaid).ends_at or math.inf


def reservation_obstacle(
    snapshot: Snapshot, request: Request, candidate: Candidate, offer: Offer
) -> Obstacle | None:
    """Return why the task can't use this offer's reservation, if it has one."""
    if offer.prepaid is None:
        return None
    new_nodes = 0 if candidate.slots else request.nodes
    if new_nodes and snapshot.prepaid_nodes[offer.key] + new_nodes > offer.prepaid.nodes:
        return obstacles.RESERVATION_FULL
    needed_until = snapshot.now + offer.boot_s * bool(new_nodes) + _LEAST_USEFUL_S
    if request.scheduling_class.must_finish:
        needed_until = max(candidate.expected_end, needed_until)
    needed_until = max(needed_until, least_lease_end(snapshot, request, offer, snapshot.now))
    if needed_until > reservation_end(snapshot.state.fleet, offer):
        return obstacles.RESERVATION_ENDS
    return None
