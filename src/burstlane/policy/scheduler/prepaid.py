"""Reservations: capacity that is paid for already, of a limited size and perhaps for a time."""

import math
from typing import Literal

from burstlane.model.fleet import Fleet, Offer
from burstlane.policy.scheduler.snapshot import Snapshot

# Work that will be stopped at a reservation's end starts there only if it gets this long to run.
_LEAST_USEFUL_S = 600


def end_of(fleet: Fleet, offer: Offer) -> float:
    """Return the time that no lease on this offer may pass. A reservation can be extended."""
    if offer.prepaid is None:
        return math.inf
    listed = (other for other in fleet.offers.get(offer.pool, ()) if other.key == offer.key)
    return (next(listed, offer).prepaid or offer.prepaid).ends_at or math.inf


def reservation_obstacle(
    draft: Snapshot, offer: Offer, new_nodes: int, expected_end: float, *, must_finish: bool
) -> Literal["reservation-full", "reservation-ends"] | None:
    """Say why work can't use this offer's reservation. `must_finish` work can't be stopped."""
    if offer.prepaid is None:
        return None
    if new_nodes and draft.prepaid_nodes[offer.key] + new_nodes > offer.prepaid.nodes:
        return "reservation-full"
    worthwhile_until = draft.now + offer.boot_s * bool(new_nodes) + _LEAST_USEFUL_S
    needed_until = max(expected_end, worthwhile_until) if must_finish else worthwhile_until
    return "reservation-ends" if needed_until > end_of(draft.state.fleet, offer) else None
