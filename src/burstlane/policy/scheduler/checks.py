"""The checks that a candidate has to pass. Each returns the obstacle that it finds, or None.

Their order matters, since a candidate keeps one obstacle, and that is the one that `why` shows.
`obstacles` says what each one means, and how to add another.
"""

import math

from burstlane.model.fleet import Offer
from burstlane.model.limits import MAX_JOIN_FAILURES
from burstlane.model.plan import Slot
from burstlane.policy.eligibility.pools import OfferFit, OwnedFit
from burstlane.policy.money.estimates import transfer_to
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.links import link_refusal
from burstlane.policy.scheduler.obstacles import Obstacle
from burstlane.policy.scheduler.openings import held_nodes, soonest_opening
from burstlane.policy.scheduler.prepaid import reservation_obstacle
from burstlane.policy.scheduler.request import Candidate, Request, may_use_spot
from burstlane.policy.scheduler.snapshot import Hold, Snapshot
from burstlane.policy.state import topics
from burstlane.policy.state.topics import EVERY_OFFER


def check_home(
    snapshot: Snapshot, request: Request, candidate: Candidate, home: OwnedFit
) -> Obstacle | None:
    """Return what keeps the task off these owned nodes. If they are free, fill in its slots."""
    if request.scheduling_class.unheld:
        return obstacles.CLUSTER_DECIDES

    # 1. Look for free capacity that is not held for earlier work.
    slots, obstacle = _find_slots(snapshot, request, candidate, home)

    # 2. In a cluster that others use too, the task may only be able to queue there.
    if home.pool in snapshot.state.rules.shared_pools:
        obstacle = _check_shared_pool(snapshot, request, candidate, has_capacity=obstacle is None)

    # 3. A quota is reported before a lack of capacity, since more capacity would not help.
    if not snapshot.within_quota(request.scheduling_class, home.resources.gpus, request.own_gpus):
        return obstacles.TEAM_QUOTA
    could_be_placed = obstacle is None or obstacle is obstacles.CLUSTER_QUEUE
    if snapshot.quota_holds and could_be_placed and _quota_is_held(snapshot, request, candidate):
        return obstacles.QUOTA_HELD
    if obstacle:
        return obstacle

    # 4. Its data has to get there, and that has to be paid for.
    candidate.slots = slots
    return _check_data_and_money(snapshot, request, candidate)


def check_burst(
    snapshot: Snapshot, request: Request, candidate: Candidate, fit: OfferFit
) -> Obstacle | None:
    """Return the first thing that keeps the task off nodes of this offer."""
    return (
        _check_spot_risk(request, candidate)
        or _check_quota(snapshot, request, candidate, fit.resources.gpus)
        or _check_supply(snapshot, request, candidate, fit.offer)
        or _check_cap(snapshot, request, candidate, fit.offer)
        or _check_data_and_money(snapshot, request, candidate)
    )


def _find_slots(
    snapshot: Snapshot, request: Request, candidate: Candidate, home: OwnedFit
) -> tuple[tuple[Slot, ...], Obstacle | None]:
    """Return a slot for each member of the task's gang, or why there are too few."""
    capacity, nodes = snapshot.home_capacity(home), request.scheduling_class.nodes
    slots = capacity.find(home.resources, nodes)
    if len(slots) < nodes:
        return (), obstacles.FULL
    if held := held_nodes(snapshot, home.pool, _known_end(request, candidate)):
        slots = capacity.find(home.resources, nodes, avoid=held)
        if len(slots) < nodes:
            return (), obstacles.NODES_HELD
    return slots, None


def _check_shared_pool(
    snapshot: Snapshot, request: Request, candidate: Candidate, *, has_capacity: bool
) -> Obstacle | None:
    """Return CLUSTER_QUEUE if a ticket in the cluster's own queue is all that the task can get."""
    pool = candidate.pool
    if pool in snapshot.state.fleet.away:
        return obstacles.ENGINE_UNREACHABLE
    ticket = snapshot.state.tickets.get(request.task.id)
    if ticket and ticket.request.pool == pool:
        is_shut_out = ticket.withdrawing or (ticket.due_at or math.inf) <= snapshot.now
    else:
        is_shut_out = (
            snapshot.queued_at_engines()[pool] >= snapshot.config.owned_pool(pool).max_queued
        )
    if has_capacity and not is_shut_out and request.passed_over_by != pool:
        return None
    return _check_data_and_money(snapshot, request, candidate) or obstacles.CLUSTER_QUEUE


def _check_spot_risk(request: Request, candidate: Candidate) -> Obstacle | None:
    """Keep a task off spot if reclaims have stalled it, or if one would undo too much."""
    if candidate.market != "spot":
        return None
    if request.scheduling_class.off_spot:
        return obstacles.NO_PROGRESS
    if not may_use_spot(request.scheduling_class, request.work):
        return obstacles.NO_CHECKPOINT
    return None


def _check_quota(
    snapshot: Snapshot, request: Request, candidate: Candidate, gpus_each: int
) -> Obstacle | None:
    if not snapshot.within_quota(request.scheduling_class, gpus_each, request.own_gpus):
        return obstacles.TEAM_QUOTA
    if snapshot.quota_holds and _quota_is_held(snapshot, request, candidate):
        return obstacles.QUOTA_HELD
    return None


def _check_supply(
    snapshot: Snapshot, request: Request, candidate: Candidate, offer: Offer
) -> Obstacle | None:
    """Check that nodes of the offer can be had, and that their cluster can run work on them."""
    state = snapshot.state
    if state.fleet.away and snapshot.config.engine_pool(offer.pool) in state.fleet.away:
        return obstacles.ENGINE_UNREACHABLE
    if offer.prepaid and (obstacle := reservation_obstacle(snapshot, request, candidate, offer)):
        return obstacle
    if candidate.slots:  # Its nodes are rented already.
        return None
    if (state.facts[topics.JOIN_FAILURES].get(offer.pool) or 0) >= MAX_JOIN_FAILURES:
        return obstacles.NODES_NEVER_JOIN
    if unavailable := unavailability(snapshot, offer):
        snapshot.wake(unavailable[0])
        return obstacles.OFFER_UNAVAILABLE
    return None


def _check_cap(
    snapshot: Snapshot, request: Request, candidate: Candidate, offer: Offer
) -> Obstacle | None:
    if not candidate.slots and not snapshot.within_cap(offer, request.scheduling_class.nodes):
        return obstacles.CAP
    hold = None if request.task.kept_room else snapshot.cap_holds.get(offer.pool)
    if hold and not _may_backfill(hold, request, candidate, offer.shape.gpus):
        return obstacles.CAP_HELD
    return None


def _check_data_and_money(
    snapshot: Snapshot, request: Request, candidate: Candidate
) -> Obstacle | None:
    """Check the links, the time that the data takes to move, and the budgets, in that order."""
    if snapshot.config.links and link_refusal(snapshot, request, candidate):
        return obstacles.LINK_FULL
    transfer = candidate.transfer
    may_wait = transfer.in_s and not is_paused_to_its_limit(snapshot, request)
    if may_wait and transfer.in_s + transfer.out_s >= _wait_beside_data(snapshot, request):
        return obstacles.SLOW_TRANSFER
    if candidate.rates or candidate.fixed_cost:
        candidate.shortfall = snapshot.funds.shortfall(
            request.payer, candidate.rates, candidate.fixed_cost
        )
    return obstacles.BUDGET if candidate.shortfall else None


def is_paused_to_its_limit(snapshot: Snapshot, request: Request) -> bool:
    """Return whether a pause has delayed a queued task for all of its lane's `max_wait`."""
    state, task = snapshot.state, request.task
    if not task.kept_room or task.id not in state.queue:
        return False
    return snapshot.now >= state.delayed_since(task) + request.eligibility.lane.max_wait


def unavailability(snapshot: Snapshot, offer: Offer) -> tuple[float, str, str] | None:
    """If the offer is not to be tried now, return until when, the cause, and the cause in words."""
    entries = snapshot.state.facts[topics.UNAVAILABLE_OFFERS].values
    if not entries:
        return None
    for scope in (EVERY_OFFER, offer.key, f"{offer.pool}/{offer.market}", offer.pool):
        if (entry := entries.get(scope)) and entry[0] > snapshot.now:
            return entry
    return None


def _quota_is_held(snapshot: Snapshot, request: Request, candidate: Candidate) -> bool:
    """Return whether the team's free quota is held for earlier work that this task would delay."""
    hold = snapshot.quota_holds.get(request.team)
    if hold is None or request.own_gpus or request.task.kept_room:
        return False
    return not _may_backfill(hold, request, candidate, candidate.gpus_each)


def _may_backfill(hold: Hold, request: Request, candidate: Candidate, gpus_each: int) -> bool:
    return not gpus_each or hold.admits(gpus_each * request.nodes, _known_end(request, candidate))


def _known_end(request: Request, candidate: Candidate) -> float:
    """Return when the task should end. With no estimate it may last, so it can't backfill."""
    return candidate.expected_end if request.work.known else math.inf


def _wait_beside_data(snapshot: Snapshot, request: Request) -> float:
    """Return how long the sub-queue would wait for a home that has its data.

    That is the most that moving the data could gain.
    """
    state, eligibility = snapshot.state, request.eligibility
    homes = [
        home
        for home in eligibility.homes
        if not transfer_to(state, request.scheduling_class, eligibility, home.pool).in_s
    ]
    opening = soonest_opening(snapshot, homes, request.nodes)
    if opening == math.inf:
        return opening
    snapshot.wake(opening)
    # Where nobody knows when home frees up, take what runs there to be as long as this task.
    first_s = opening - snapshot.now if opening > snapshot.now else request.work.seconds
    at_once = sum(home.at_once for home in homes)
    return first_s + request.work.seconds * (request.backlog - 1) / at_once
