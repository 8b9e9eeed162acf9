"""Every place a task could go now, each with its expected cost or the reason against it."""

import math
from dataclasses import dataclass
from typing import Literal

from burstlane.model.fleet import Market
from burstlane.model.limits import MAX_JOIN_FAILURES
from burstlane.model.money import charge
from burstlane.model.plan import Slot
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.data_paths import sends_home
from burstlane.policy.eligibility.payers import Payer, payer_of
from burstlane.policy.eligibility.pools import Eligibility, OfferFit, OwnedFit
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.money.checkpoint_egress import expected_size, fare_of, not_yet_held
from burstlane.policy.money.estimates import (
    RemainingWork,
    Transfer,
    checkpoint_egress,
    expected_saves,
    seconds_on_spot,
    transfer_to,
)
from burstlane.policy.money.funds import Shortfall, TimedRate
from burstlane.policy.money.learning import interruption_rate
from burstlane.policy.scheduler import links
from burstlane.policy.scheduler.openings import held_nodes, soonest_opening
from burstlane.policy.scheduler.prepaid import reservation_obstacle
from burstlane.policy.scheduler.snapshot import Hold, Snapshot
from burstlane.policy.scheduler.spot_spread import spread
from burstlane.policy.state.cluster_state import EVERY_OFFER
from burstlane.policy.state.records import Task, Workload

# Shards and trials up to this long go to spot even with no checkpoint: little is lost with one.
SHORT_TASK_S = HOUR

# Finer than the reason codes that users see; `explain` puts each into words.
Obstacle = Literal[
    "full",
    "held",
    "queued",
    "engine-away",
    "clearing",
    "team-quota",
    "quota-kept",
    "cap-kept",
    "slow-transfer",
    "link",
    "needs-cover",
    "crowded-zone",
    "unprotected",
    "no-progress",
    "gang-on-spot",
    "deadline",
    "set-aside",
    "never-joins",
    "reservation-full",
    "reservation-ends",
    "cap",
    "budget",
]


@dataclass(slots=True)
class Request:
    """One task's request, with what is known about it."""

    workload: Workload
    task: Task
    demand: SchedulingClass
    route: Eligibility
    work: RemainingWork
    # Tasks of its line, itself included: those in the queue, and those ready to burst.
    backlog: int = 1
    bursting: int = 1
    # The GPUs that its ticket holds of the team's quota.
    own_gpus: int = 0
    # A shared pool whose engine has left it waiting, although there seemed to be room.
    passed_over_by: str | None = None

    @property
    def payer(self) -> Payer:
        return payer_of(self.workload.job)


@dataclass(slots=True)
class Candidate:
    pool: str
    market: Market
    transfer: Transfer
    expected_end: float
    # What choosing it should add to the bill, and the part of that which is transfers.
    cost: int
    lump: int
    obstacle: Obstacle | None = None
    # Room on nodes that exist; empty if they would have to be rented.
    slots: tuple[Slot, ...] = ()
    home: OwnedFit | None = None
    fit: OfferFit | None = None
    # Where a budget applies: the nodes' time that it has to cover, and what it lacks.
    rates: tuple[TimedRate, ...] = ()
    shortfall: Shortfall | None = None
    # The part of `lump` that is only held, in case its checkpoint has to go home.
    fare: int = 0

    @property
    def is_prepaid(self) -> bool:
        return self.fit is not None and self.fit.offer.prepaid is not None

    @property
    def is_at_hand(self) -> bool:
        """Whether it is rented or reserved already. Such places go before new rentals."""
        return bool(self.slots) or self.is_prepaid

    @property
    def gpus_each(self) -> int:
        place = self.home or self.fit
        return place.resources.gpus if place else 0


def home_candidates(draft: Snapshot, ask: Request) -> list[Candidate]:
    demand, candidates = ask.demand, []
    for home in ask.route.homes:
        transfer = transfer_to(draft.state, demand, ask.route, home.pool)
        end = draft.now + transfer.in_s + ask.work.seconds
        it = Candidate(home.pool, "owned", transfer, end, transfer.cost, transfer.cost, home=home)
        if ask.workload.checkpoint_size:
            fetch = checkpoint_egress(draft.config, ask.workload, ask.task, home.pool)
            it.lump += max(fetch - (draft.state.fares.get(ask.task.id) or 0), 0)
        rooms = draft.home_rooms(home)
        slots = rooms.find(home.resources, demand.nodes)
        if len(slots) < demand.nodes:
            it.obstacle = "full"
        elif held := held_nodes(draft, home.pool, end if ask.work.known else math.inf):
            slots = rooms.find(home.resources, demand.nodes, held)
            it.obstacle = "held" if len(slots) < demand.nodes else None
        if home.pool in draft.state.shared:
            it.obstacle = _shared_obstacle(draft, ask, it)
        if not draft.within_quota(demand, home.resources.gpus, ask.own_gpus):
            it.obstacle = "team-quota"
        elif (
            draft.quota_holds and it.obstacle in (None, "queued") and _quota_is_kept(draft, ask, it)
        ):
            it.obstacle = "quota-kept"
        elif it.obstacle is None:
            it.slots, it.obstacle = slots, _money_or_time_obstacle(draft, ask, it)
        candidates.append(it)
    return candidates


def _shared_obstacle(draft: Snapshot, ask: Request, it: Candidate) -> Obstacle | None:
    """`queued` means that a ticket is all that it can get there."""
    if it.pool in draft.state.fleet.away:
        return "engine-away"
    ticket = draft.state.tickets.get(ask.task.id)
    if ticket and ticket.request.pool == it.pool:
        shut_out = ticket.withdrawing or (ticket.due_at or math.inf) <= draft.now
    else:
        shut_out = draft.queued_at_engines()[it.pool] >= draft.config.pools[it.pool].max_queued
    if it.obstacle or shut_out or ask.passed_over_by == it.pool:
        return _money_or_time_obstacle(draft, ask, it) or "queued"
    return None


def burst_candidates(draft: Snapshot, ask: Request) -> list[Candidate]:
    payer = ask.payer
    candidates = [_burst_candidate(draft, ask, fit, payer) for fit in ask.route.fits]
    if ask.demand.market == "spot" and ask.demand.kind == "service":
        spread(draft, ask, candidates)
    if ask.demand.nodes > 1 and ask.demand.market == "auto":
        # One reclaim stops the whole gang. If that outweighs the discount, spot is no fallback.
        # A reservation is left out, as spot is wanted just when that is full.
        rented = (other for other in candidates if other.market != "spot" and not other.is_prepaid)
        steady = min((other.cost for other in rented), default=math.inf)
        for it in candidates:
            if it.market == "spot" and it.obstacle is None and not it.slots and it.cost > steady:
                it.obstacle = "gang-on-spot"
    return candidates


def _burst_candidate(draft: Snapshot, ask: Request, fit: OfferFit, payer: Payer) -> Candidate:
    demand, offer, now = ask.demand, fit.offer, draft.now
    transfer = transfer_to(draft.state, demand, ask.route, offer.pool)
    seconds = ask.work.seconds
    if offer.market == "spot":
        rate = interruption_rate(draft.state, offer)
        seconds = seconds_on_spot(demand, ask.work, rate, offer.boot_s)
    seconds = min(seconds + transfer.in_s + transfer.out_s, _NEVER_S)
    rooms, price = draft.rented_rooms(payer, offer), offer.price + offer.disk_price
    slots = rooms.find(fit.resources, demand.nodes) if rooms else ()
    if len(slots) == demand.nodes:
        end = max(_ready_at(draft, slot.node) for slot in slots) + seconds
        cost = charge(price, seconds) * demand.nodes // fit.per_node
    else:
        slots, end = (), now + offer.boot_s + seconds
        # The GPUs that it leaves idle are its own cost, unless like tasks are ready to fill them.
        cost = charge(price, offer.boot_s + seconds) * demand.nodes
        cost //= min(fit.per_node, ask.bursting)
    saves = demand.checkpoints and demand.kind == "job"
    if saves_at_home := saves and sends_home(draft.config, offer.pool):
        transfer = _with_saves_sent_home(draft, ask, fit, transfer)
    lump = transfer.cost + checkpoint_egress(draft.config, ask.workload, ask.task, offer.pool)
    it = Candidate(offer.pool, offer.market, transfer, end, cost + lump, lump, None, slots, fit=fit)
    if draft.state.limits(payer):
        # A node that is up already is reserved at its own ceiling, not at today's.
        it.rates = tuple(
            TimedRate(draft.most_per_hour(slot.node, offer), draft.covered_until(slot.node), end)
            for slot in slots
        ) or (TimedRate(offer.most_per_hour * demand.nodes, now, end),)
        if saves_at_home or (saves and ask.route.homes):
            size = _checkpoint_size(ask, fit)
            it.fare = not_yet_held(draft.state, ask.task.id, fare_of(draft.state, offer.pool, size))
            it.lump += it.fare
    it.obstacle = _burst_obstacle(draft, ask, it, fit)
    return it


def _checkpoint_size(ask: Request, fit: OfferFit) -> int:
    gpus, memory = fit.resources.gpus * ask.demand.nodes, fit.resources.memory * ask.demand.nodes
    return expected_size(ask.workload, fit.offer.shape, gpus, memory)


def _with_saves_sent_home(
    draft: Snapshot, ask: Request, fit: OfferFit, transfer: Transfer
) -> Transfer:
    """Add the checkpoints of a pool that has no bucket, each of which leaves the cloud."""
    offer, size = fit.offer, _checkpoint_size(ask, fit)
    if ask.workload.checkpoint_size is None:
        # The guess is already the most that it could be, and short work has less state.
        sent = round(size * min(ask.work.seconds / HOUR, 1))
    else:
        rate = draft.config.pools[offer.pool].interruption_rate if offer.market == "spot" else 0
        sent = size * expected_saves(ask.demand, ask.task, ask.work, rate)
    cost = fare_of(draft.state, offer.pool, sent)
    return transfer._replace(egress_cost=transfer.egress_cost + cost, cost=transfer.cost + cost)


# Keeps hopeless estimates, such as a month on spot with no checkpoint, within the calendar.
_NEVER_S = 100 * 365 * 24 * HOUR


def _burst_obstacle(draft: Snapshot, ask: Request, it: Candidate, fit: OfferFit) -> Obstacle | None:
    demand = ask.demand
    if it.market == "spot":
        if demand.off_spot:
            return "no-progress"
        if not may_use_spot(demand, ask.work):
            return "unprotected"
    if not draft.within_quota(demand, fit.resources.gpus, ask.own_gpus):
        return "team-quota"
    if draft.quota_holds and _quota_is_kept(draft, ask, it):
        return "quota-kept"
    if (away := draft.state.fleet.away) and draft.config.engine_pool(it.pool) in away:
        return "engine-away"
    if fit.offer.prepaid:
        must_finish = demand.kind == "job" and not demand.checkpoints
        new_nodes, end = 0 if it.slots else demand.nodes, it.expected_end
        if obstacle := reservation_obstacle(
            draft, fit.offer, new_nodes, end, must_finish=must_finish
        ):
            return obstacle
    if not it.slots:
        if (draft.state.join_failures.get(it.pool) or 0) >= MAX_JOIN_FAILURES:
            return "never-joins"
        if aside := set_aside(draft, fit):
            draft.wake(aside[0])
            return "set-aside"
        if not draft.within_cap(fit.offer, demand.nodes):
            return "cap"
    if (hold := draft.cap_holds.get(it.pool)) and not _passes(hold, ask, it, fit.offer.shape.gpus):
        return "cap-kept"
    return _money_or_time_obstacle(draft, ask, it)


def _quota_is_kept(draft: Snapshot, ask: Request, it: Candidate) -> bool:
    hold = draft.quota_holds.get(ask.demand.team)
    return hold is not None and not ask.own_gpus and not _passes(hold, ask, it, it.gpus_each)


def _passes(hold: Hold, ask: Request, it: Candidate, gpus_each: int) -> bool:
    end = it.expected_end if ask.work.known else math.inf
    return not gpus_each or hold.admits(gpus_each * ask.demand.nodes, end)


def may_use_spot(demand: SchedulingClass, work: RemainingWork) -> bool:
    short_task = demand.one_of_many and work.seconds <= SHORT_TASK_S
    return demand.checkpoints or short_task or demand.market == "spot"


def set_aside(draft: Snapshot, fit: OfferFit) -> tuple[float, str, str] | None:
    """Until when, why and in whose words the offer is not to be tried."""
    entries, offer = draft.state.set_aside.values, fit.offer
    if not entries:
        return None
    for scope in (EVERY_OFFER, offer.key, f"{offer.pool}/{offer.market}", offer.pool):
        if (entry := entries.get(scope)) and entry[0] > draft.now:
            return entry
    return None


def link_refusal(draft: Snapshot, ask: Request, it: Candidate) -> str | None:
    return links.refusal(draft, ask.task.id, ask.demand, it.pool, it.transfer.stagings)


def _money_or_time_obstacle(draft: Snapshot, ask: Request, it: Candidate) -> Obstacle | None:
    if draft.config.links and link_refusal(draft, ask, it):
        return "link"
    if it.transfer.in_s and it.transfer.in_s + it.transfer.out_s >= wait_beside_data(draft, ask):
        return "slow-transfer"
    if it.rates or it.lump:
        it.shortfall = draft.funds.shortfall(ask.payer, it.rates, it.lump)
    return "budget" if it.shortfall else None


def wait_beside_data(draft: Snapshot, ask: Request) -> float:
    """How long the line would wait for a home that has the data: all that moving it can gain."""
    homes = [
        home
        for home in ask.route.homes
        if not transfer_to(draft.state, ask.demand, ask.route, home.pool).in_s
    ]
    opening = soonest_opening(draft, homes, ask.demand.nodes)
    if opening == math.inf:
        return opening
    draft.wake(opening)
    # Where nobody knows when home frees up, take what runs there to be as long as this task.
    first_s = opening - draft.now if opening > draft.now else ask.work.seconds
    return first_s + ask.work.seconds * (ask.backlog - 1) / sum(home.at_once for home in homes)


def _ready_at(draft: Snapshot, name: str) -> float:
    if name in draft.ready_at:
        return draft.ready_at[name]
    node = draft.state.nodes[name]
    return draft.now if node.joined else max(draft.now, node.rented_at + node.offer.boot_s)
