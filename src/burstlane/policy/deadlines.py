"""Puts a task's real options before the deadline policy, and warns of deadlines in doubt."""

import math
from collections.abc import Sequence

from burstlane.model.fleet import Offer
from burstlane.policy.candidates import Ask, Candidate
from burstlane.policy.crowding import rivals_need_s
from burstlane.policy.draft import Draft
from burstlane.policy.estimates import checkpoint_egress
from burstlane.policy.learning import market_of, zone_of
from burstlane.policy.openings import soonest_opening
from burstlane.policy.records import Attempt
from burstlane.policy.spot.deadline import Place, Situation, choose
from burstlane.policy.timing import at_risk_s, deadline_of, poll_s, timing, waves

# Spot with one of these obstacles may open up, so it can be worth waiting for.
_PASSING = (None, "set-aside", "cap", "cap-kept", "team-quota", "quota-kept")

TOO_LITTLE_TIME = "It is expected to miss its deadline: more work is left than time."
_OVER_BUDGET = (
    "Its deadline is not assured: the team's budget does not cover finishing on on-demand. "
    "Raise the budget, or allow more time."
)
_KEPT_HOME = {
    "residency": "It is expected to miss its deadline: home is busy and its tier keeps it there.",
    None: "It is expected to miss its deadline: home is busy and it can't burst. See `why`.",
}
_NO_NODES = "It is expected to miss its deadline: no node can be had in time. See `why`."


def choose_burst(
    draft: Draft, ask: Ask, bursts: Sequence[Candidate], running: Attempt | None = None
) -> tuple[Candidate | None, str]:
    """The place that the task should have, or None to wait, and why. It may be `running`'s own."""
    here = draft.state.nodes[running.slots[0].node].offer.key if running else None
    options, places = {}, []
    for it in bursts:
        if it.fit and (it.fit.offer.key == here or it.market != "spot" or it.obstacle in _PASSING):
            options[it.fit.offer.key] = it
            places.append(_place(draft, ask, it, it.fit.offer, it.fit.per_node, here))
    scale, times = ask.route.time_scale, timing(draft, ask)
    at_risk = unsaved = at_risk_s(draft, ask)
    if running and running.checkpointed_at:
        unsaved = draft.now - running.checkpointed_at
    situation = Situation(
        now=draft.now * scale,
        work_s=times.work_s * scale,
        time_left_s=times.time_left_s * scale,
        changeover_s=times.changeover_s * scale,
        poll_s=poll_s(draft, ask) * scale,
        at_risk_s=at_risk * scale,
        unsaved_s=unsaved * scale,
        running=here,
        time_scale=scale,
    )
    choice = choose(situation, places)
    if choice.place is None:
        steady = options[here] if here else _last_resort(bursts)
        # The others may go first, but only while it could wait for them all and still be in time.
        rivals_s = rivals_need_s(draft, ask, steady.fit) if steady and steady.fit else 0
        if rivals_s and rivals_s > times.spare_s - poll_s(draft, ask):
            return steady, "Other work needs the same cap or quota, so it does not wait for spot."
        return None, choice.reason
    chosen = options[choice.place.name]
    if not running and not chosen.is_at_hand:
        # A node that is up already needs no boot, and can't be refused.
        ready = (it for it in bursts if it.slots and not it.obstacle and it.market == chosen.market)
        chosen = min(ready, key=lambda it: it.cost, default=chosen)
    return chosen, choice.reason


def _place(
    draft: Draft, ask: Ask, it: Candidate, offer: Offer, per_node: int, here: str | None
) -> Place:
    return Place(
        name=offer.key,
        market=offer.market,
        price=offer.price * ask.demand.nodes / min(per_node, ask.bursting),
        egress=it.transfer.cost + checkpoint_egress(draft.config, ask.workload, ask.task, it.pool),
        region=offer.pool,
        belief=market_of(draft.state, offer.pool).belief(zone_of(offer), draft.now),
        refused=it.obstacle is not None and offer.key != here,
    )


def hold_last_resort(draft: Draft, ask: Ask, candidates: Sequence[Candidate]) -> None:
    """While a task waits for spot, work behind it may not spend the money that it needs."""
    if it := _last_resort(candidates):
        draft.funds.take(ask.payer, it.rates, it.lump)


def _last_resort(candidates: Sequence[Candidate]) -> Candidate | None:
    steady = (it for it in candidates if it.market == "on-demand" and it.obstacle is None)
    return min(steady, key=lambda it: it.cost, default=None)


def doubt(
    draft: Draft, ask: Ask, candidates: Sequence[Candidate], choice: Candidate | None
) -> str | None:
    """Why the deadline of a task in the queue may not be met. Margins play no part in this."""
    if not ask.work.known:
        return None
    work_s = ask.work.seconds * waves(draft, ask, at_home=True)
    start_by = deadline_of(ask) - work_s
    draft.wake(math.nextafter(start_by, math.inf))
    at_home = choice is not None and choice.home is not None
    steady = [it.obstacle for it in candidates if it.market == "on-demand"]
    if not at_home and "budget" in steady and None not in steady:
        return _OVER_BUDGET
    if choice:
        return TOO_LITTLE_TIME if draft.now > start_by else None
    if ask.route.fits:
        return _NO_NODES if draft.now > start_by else None
    if max(soonest_opening(draft, ask.route.homes, ask.demand.nodes), draft.now) <= start_by:
        return None
    tiered = any(option.reason == "residency" for option in ask.route.refusals)
    return _KEPT_HOME["residency" if tiered else None]
