"""Lists every place where a task could run now, with what each would cost.

`checks` then gives each candidate the obstacle that is in its way, if there is one.
"""

import math

from burstlane.model.fleet import Offer
from burstlane.model.money import charge
from burstlane.model.plan import Slot
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.data_paths import sends_home
from burstlane.policy.eligibility.pools import OfferFit
from burstlane.policy.money.checkpoint_egress import (
    egress_cost_home,
    expected_size,
    reserve_still_needed,
)
from burstlane.policy.money.estimates import (
    Transfer,
    checkpoint_egress,
    expected_saves,
    seconds_on_spot,
    transfer_to,
)
from burstlane.policy.money.funds import TimedRate
from burstlane.policy.money.node_statistics import interruption_rate
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.checks import check_burst, check_home
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.scheduler.spot_spread import spread_over_zones
from burstlane.policy.scheduler.time_limits import leased_too_briefly, least_lease_end
from burstlane.policy.state import topics

# This keeps hopeless estimates, such as a month on spot with no checkpoint, within the calendar.
_LONGEST_RUN_S = 100 * 365 * 24 * HOUR


def home_candidates(snapshot: Snapshot, request: Request) -> list[Candidate]:
    """Return a candidate for each group of owned nodes that the task is eligible for.

    Owned nodes are paid for, so a candidate costs only what moving data to it costs.
    """
    task = request.task
    if task.kept_room and _has_quota_or_budget(snapshot, request) and task.id in snapshot.rooms:
        with snapshot.rooms_lifted([task.id]):
            return home_candidates(snapshot, request)
    state, workload, candidates = snapshot.state, request.workload, []
    for home in request.eligibility.homes:
        transfer = transfer_to(state, request.scheduling_class, request.eligibility, home.pool)
        end = snapshot.now + transfer.in_s + request.work.seconds
        cost = fixed_cost = transfer.cost
        if workload.checkpoint_size:
            # The task's egress reserve was held for fetching its checkpoint, so that pays first.
            fetch = checkpoint_egress(snapshot.config, workload, request.task, home.pool)
            fixed_cost += max(
                fetch - (state.facts[topics.CHECKPOINT_EGRESS_RESERVES].get(request.task.id) or 0),
                0,
            )
        candidate = Candidate(home.pool, "owned", transfer, end, cost, fixed_cost, home=home)
        candidate.obstacle = check_home(snapshot, request, candidate, home)
        candidates.append(candidate)
    return candidates


def _has_quota_or_budget(snapshot: Snapshot, request: Request) -> bool:
    """Return whether room that is kept could stand in the task's way at home, where no cap does."""
    team = snapshot.config.teams.get(request.team)
    return bool((team and team.gpu_quota is not None) or snapshot.state.rules.limits(request.payer))


def burst_candidates(snapshot: Snapshot, request: Request) -> list[Candidate]:
    """Return a candidate for each offer that the task is eligible for."""
    if request.task.kept_room and request.task.id in snapshot.rooms:
        with snapshot.rooms_lifted([request.task.id]):
            return burst_candidates(snapshot, request)
    scheduling_class = request.scheduling_class
    candidates = [_burst_candidate(snapshot, request, fit) for fit in request.eligibility.fits]
    # These two refusals compare candidates with each other, so they come after the checks.
    if scheduling_class.market == "spot" and scheduling_class.traits.serves:
        spread_over_zones(snapshot, request, candidates)
    if scheduling_class.nodes > 1 and scheduling_class.market == "auto":
        _refuse_expensive_spot_gangs(candidates)
    return candidates


def _refuse_expensive_spot_gangs(candidates: list[Candidate]) -> None:
    """Refuse spot where restarts outweigh its discount, since one reclaim stops the whole gang."""
    # A reservation is left out, as spot is wanted just when that is full.
    on_demand_cost = min(
        (other.cost for other in candidates if other.market != "spot" and not other.is_prepaid),
        default=math.inf,
    )
    for candidate in candidates:
        would_rent_spot = candidate.market == "spot" and not candidate.slots
        if would_rent_spot and candidate.obstacle is None and candidate.cost > on_demand_cost:
            candidate.obstacle = obstacles.GANG_ON_SPOT


def _burst_candidate(snapshot: Snapshot, request: Request, fit: OfferFit) -> Candidate:
    """Work out when the task would end on this offer and what it would cost, and check it."""
    state, scheduling_class, offer = snapshot.state, request.scheduling_class, fit.offer
    nodes, payer = scheduling_class.nodes, request.payer

    # 1. Estimate how long it would hold its nodes, with restarts and transfers.
    transfer = transfer_to(state, scheduling_class, request.eligibility, offer.pool)
    seconds = request.work.seconds
    if offer.market == "spot":
        rate = interruption_rate(state, offer)
        seconds = seconds_on_spot(scheduling_class, request.work, rate, offer.boot_s)
    seconds = min(seconds + transfer.in_s + transfer.out_s, _LONGEST_RUN_S)

    # 2. Price that time on nodes that are rented already, or else on new ones.
    capacity, price = snapshot.rented_capacity(payer, offer), offer.price + offer.disk_price
    unsafe = leased_too_briefly(snapshot, request, offer, capacity.free) if capacity else ()
    slots = capacity.find(fit.resources, nodes, unsafe) if capacity else ()
    if len(slots) == nodes:
        end = max(snapshot.node_ready_at(slot.node) for slot in slots) + seconds
        node_cost = charge(price, seconds) * nodes // fit.per_node
    else:
        slots, end = (), snapshot.now + offer.boot_s + seconds
        # The GPUs that it leaves idle are its own cost, unless like tasks are ready to fill them.
        node_cost = charge(price, offer.boot_s + seconds) * nodes
        node_cost //= min(fit.per_node, request.bursting)

    # 3. Add the cost of moving its data and checkpoints.
    saves = scheduling_class.resumable
    if saves_at_home := saves and sends_home(snapshot.config, offer.pool):
        transfer = _with_saves_sent_home(snapshot, request, fit, transfer)
    fetch = checkpoint_egress(snapshot.config, request.workload, request.task, offer.pool)
    fixed_cost = transfer.cost + fetch
    cost = node_cost + fixed_cost
    candidate = Candidate(
        offer.pool, offer.market, transfer, end, cost, fixed_cost, slots=slots, fit=fit
    )

    # 4. Under a budget, note the most that it could spend, with its checkpoint's way home.
    if state.rules.limits(payer):
        until = end if slots else max(end, least_lease_end(snapshot, request, offer, snapshot.now))
        candidate.rates = _rates_to_cover(snapshot, offer, nodes, slots, until)
        if saves_at_home or (saves and request.eligibility.homes):
            egress = egress_cost_home(state, offer.pool, _checkpoint_size(request, fit))
            candidate.egress_reserve = reserve_still_needed(state, request.task.id, egress)
            candidate.fixed_cost += candidate.egress_reserve

    candidate.obstacle = check_burst(snapshot, request, candidate, fit)
    return candidate


def _rates_to_cover(
    snapshot: Snapshot, offer: Offer, nodes: int, slots: tuple[Slot, ...], end: float
) -> tuple[TimedRate, ...]:
    """Return the node time until `end` for which no money has been reserved yet."""
    if not slots:
        return (TimedRate(offer.most_per_hour * nodes, snapshot.now, end),)
    # A node that is up already is reserved at its own price ceiling, not at today's.
    return tuple(
        TimedRate(snapshot.most_per_hour(slot.node, offer), snapshot.covered_until(slot.node), end)
        for slot in slots
    )


def _checkpoint_size(request: Request, fit: OfferFit) -> int:
    gpus, memory = fit.resources.gpus * request.nodes, fit.resources.memory * request.nodes
    return expected_size(request.workload, fit.offer.shape, gpus, memory)


def _with_saves_sent_home(
    snapshot: Snapshot, request: Request, fit: OfferFit, transfer: Transfer
) -> Transfer:
    """Add the checkpoints of a pool that has no bucket, each of which leaves the cloud."""
    offer, size = fit.offer, _checkpoint_size(request, fit)
    if request.workload.checkpoint_size is None:
        # The guess is already the most that it could be, and short work has less state.
        sent = round(size * min(request.work.seconds / HOUR, 1))
    else:
        rate = (
            snapshot.config.burst_pool(offer.pool).interruption_rate
            if offer.market == "spot"
            else 0
        )
        sent = size * expected_saves(request.scheduling_class, request.task, request.work, rate)
    cost = egress_cost_home(snapshot.state, offer.pool, sent)
    return transfer._replace(egress_cost=transfer.egress_cost + cost, cost=transfer.cost + cost)
