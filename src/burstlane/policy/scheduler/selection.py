"""The choice for one task: home first, then patience, then the least expected cost."""

import math
from dataclasses import dataclass
from typing import Literal

from burstlane.model.plan import Rent, Slot, Start
from burstlane.model.reasons import Decision
from burstlane.policy.scheduler.candidates import (
    Candidate,
    Request,
    burst_candidates,
    home_candidates,
    may_use_spot,
)
from burstlane.policy.scheduler.deadlines import at_risk_s, choose_burst, doubt, poll_s, timing
from burstlane.policy.scheduler.leases import first_lease
from burstlane.policy.scheduler.openings import soonest_opening
from burstlane.policy.scheduler.snapshot import Snapshot

# Spare time is also what makes spot usable, so only this share of it is spent waiting for home.
_STAKE_ON_HOME = 0.5

Urge = Literal["no-home", "waited", "home-busy", "deadline", "move"]


@dataclass(slots=True)
class Selection:
    candidates: list[Candidate]
    choice: Candidate | None = None
    # Why it may burst now; None while it waits for home.
    urge: Urge | None = None
    patient_until: float = 0
    # The deadline policy's or a move's own sentence, and why the deadline is in doubt.
    reason: str | None = None
    doubt: str | None = None
    # Other work is being stopped to make room for it.
    clearing: bool = False


def select(draft: Snapshot, ask: Request, *, thorough: bool) -> Selection:
    """`thorough` also prices the options that can't be chosen, for an explanation."""
    weighing = _weigh(draft, ask, thorough)
    if ask.workload.job.spec.deadline is not None:
        weighing.doubt = doubt(draft, ask, weighing.candidates, weighing.choice)
        if weighing.doubt:
            draft.warn(ask.workload, weighing.doubt)
    return weighing


def _weigh(draft: Snapshot, ask: Request, thorough: bool) -> Selection:
    weighing = Selection(home_candidates(draft, ask))
    # Owned GPUs are paid for, so among homes only the data's journey counts.
    at_home = [it for it in weighing.candidates if it.obstacle is None]
    if at_home:
        weighing.choice = min(at_home, key=lambda it: (it.cost, it.transfer.in_s))
        if thorough:
            weighing.candidates += burst_candidates(draft, ask)
        return weighing

    last_call = _last_call(draft, ask)
    patient_until = (ask.workload.ready_at or 0) + ask.route.lane.max_wait
    weighing.patient_until = min(patient_until, last_call)
    weighing.urge = _urge(draft, ask, patient_until, last_call)
    draft.wake(weighing.patient_until)
    draft.wake(last_call)
    if weighing.urge or thorough:
        bursts = burst_candidates(draft, ask)
        weighing.candidates += bursts
        if weighing.urge:
            _choose_burst(draft, ask, bursts, weighing)
    return weighing


def _urge(draft: Snapshot, ask: Request, patient_until: float, last_call: float) -> Urge | None:
    if not ask.route.homes:
        return "no-home"
    if draft.now >= patient_until:
        return "waited"
    if draft.now >= last_call:
        return "deadline"
    if not ask.route.fits:
        return None
    until = min(patient_until, last_call)
    if soonest_opening(draft, ask.route.homes, ask.demand.nodes, until) == math.inf:
        return "home-busy" if patient_until <= last_call else "deadline"
    return None


def _last_call(draft: Snapshot, ask: Request) -> float:
    """How long the deadline lets it wait for home."""
    if ask.workload.job.spec.deadline is None or not ask.route.fits:
        return math.inf
    last_call = draft.now + timing(draft, ask).spare_s
    ready_at = ask.workload.ready_at or 0
    if may_use_spot(ask.demand, ask.work) and any(f.offer.market == "spot" for f in ask.route.fits):
        return min(last_call, ready_at + _STAKE_ON_HOME * (last_call - ready_at))
    return last_call


def _choose_burst(
    draft: Snapshot, ask: Request, bursts: list[Candidate], weighing: Selection
) -> None:
    if ask.workload.job.spec.deadline is not None and bursts:
        times = timing(draft, ask)
        if times.spare_s < times.changeover_s + at_risk_s(draft, ask) and any(
            it.market == "on-demand" and it.obstacle is None for it in bursts
        ):
            for it in bursts:
                it.obstacle = it.obstacle or ("deadline" if it.market == "spot" else None)
        # With no idea how long it takes, there is no spare time to gamble with.
        if ask.work.known:
            weighing.choice, weighing.reason = choose_burst(draft, ask, bursts)
            if weighing.choice is None and any(it.obstacle is None for it in bursts):
                draft.wake(draft.now + poll_s(draft, ask))
            return
    weighing.choice = min(
        (it for it in bursts if it.obstacle is None),
        key=lambda it: (not it.is_at_hand, it.cost, it.expected_end),
        default=None,
    )


# Turning a choice into actions.


def place(draft: Snapshot, ask: Request, it: Candidate, decision: Decision | None) -> None:
    team, slots, transfer = ask.demand.team, it.slots, it.transfer
    if it.lump:
        draft.reserve(ask.payer, it.lump)
    if ask.own_gpus:
        draft.count_gpus(team, draft.state.tickets[ask.task.id].request.slots, -1)
    if it.home:
        draft.book_home(
            team, it.home, (it.expected_end if ask.work.known else 0, ask.task.id, slots)
        )
    elif it.fit:
        offer, take, payer = it.fit.offer, it.fit.resources, ask.payer
        if not slots:
            lease_end, drain_s = first_lease(draft, ask, it, offer.most_per_hour * ask.demand.nodes)
            names = draft.add_nodes(payer, offer, ask.demand.nodes, max(lease_end, it.expected_end))
            draft.plan.actions.append(Rent(names, offer, ask.task.id, lease_end, drain_s))
            slots = tuple(Slot(name, tuple(range(take.gpus)), *take[1:]) for name in names)
            draft.wake((draft.now + lease_end) / 2)
        for slot in slots:
            draft.cover(payer, slot.node, draft.most_per_hour(slot.node, offer), it.expected_end)
        draft.book_rented(payer, offer, slots)
    where = (ask.task.id, it.pool, it.market, slots, it.expected_end)
    draft.plan.actions.append(Start(*where, transfer.stagings, transfer.egress_cost, decision))
