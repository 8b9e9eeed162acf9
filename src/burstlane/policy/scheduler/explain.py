"""A weighing, put into the record that `why` shows."""

from burstlane.economics.interruptions import interruption_odds
from burstlane.model.calendar import month_of
from burstlane.model.limits import MAX_JOIN_FAILURES
from burstlane.model.money import charge, decimal_string, format_money
from burstlane.model.providers.unpriced import with_missing_prices
from burstlane.model.reasons import Decision, Option, Reason
from burstlane.model.units import format_duration
from burstlane.policy.eligibility.payers import EVER
from burstlane.policy.money.metering import home_price
from burstlane.policy.scheduler.candidates import (
    Candidate,
    Obstacle,
    Request,
    link_refusal,
    set_aside,
)
from burstlane.policy.scheduler.selection import Selection
from burstlane.policy.scheduler.snapshot import Snapshot, can_be_recalled
from burstlane.policy.state.cluster_state import BARREN_RECLAIMS

_FIXED_WORDS: dict[Obstacle, tuple[Reason, str]] = {
    "full": ("no-capacity", "no node has enough free"),
    "held": ("no-capacity", "the free room is kept for earlier work that has nowhere else to go"),
    "team-quota": ("quota", "the team holds its whole GPU quota"),
    "clearing": ("no-capacity", "other work is checkpointing to make room for it"),
    "quota-kept": ("quota", "the team's free quota is kept for its earlier, larger work"),
    "cap-kept": ("cap", "what the cap has left is kept for earlier work"),
    "no-progress": ("not-spot-safe", f"reclaimed {BARREN_RECLAIMS} times or more without progress"),
    "gang-on-spot": ("not-spot-safe", "with restarts, this gang costs more than on-demand"),
    "deadline": ("deadline", "the deadline leaves no room for a reclaim"),
    "needs-cover": ("spread", "the service's spot replicas need on-demand cover first"),
    "crowded-zone": ("spread", "another zone has fewer of the service's spot replicas"),
    "reservation-full": ("no-capacity", "the reservation's nodes are all in use"),
    "reservation-ends": ("no-capacity", "the reservation ends too soon"),
    "never-joins": (
        "no-capacity",
        f"{MAX_JOIN_FAILURES} nodes in a row never joined; mend the pool, then run `burstlane up`",
    ),
}
_CANNOT_BORROW = "only jobs that checkpoint run on borrowed GPUs"
_URGES = {
    "no-home": "no owned pool can run it",
    "waited": "home has no room and the lane's wait is over",
    "home-busy": "home can't start it within the lane's wait",
    "deadline": "its deadline needs it",
}


def explain(draft: Snapshot, ask: Request, weighing: Selection, *, acted_on: bool) -> Decision:
    """Without `acted_on`, the task is behind others and nothing is chosen for it yet."""
    best: dict[tuple[str, str], Candidate] = {}
    for it in sorted(weighing.candidates, key=lambda it: _rank(it, weighing)):
        best.setdefault((it.pool, it.market), it)
    options = [_option(draft, ask, weighing, it, acted_on) for it in best.values()]
    options += ask.route.refusals
    order = {name: index for index, name in enumerate(draft.config.pools)}
    options.sort(key=lambda option: (order[option.pool], option.market != "spot"))
    summary = _summary(draft, ask, weighing, options, acted_on)
    if weighing.doubt:
        summary += f" {weighing.doubt}"
    return Decision(draft.now, summary, tuple(options), ask.route.lane.name, ask.route.tiers)


def _rank(it: Candidate, weighing: Selection) -> tuple[bool, bool, bool, int]:
    return it is not weighing.choice, it.obstacle is not None, not it.is_at_hand, it.cost


def _option(
    draft: Snapshot, ask: Request, weighing: Selection, it: Candidate, acted_on: bool
) -> Option:
    cost, choice = it.cost, weighing.choice
    if it.home:
        price = home_price(
            draft.config, it.pool, it.home.resources.gpus, it.home.resources.millicpus
        )
        cost += charge(price * ask.demand.nodes, ask.work.seconds)
    about = (cost, it.fit.offer.type, it.fit.offer.zone) if it.fit else (cost, None, None)
    if it.obstacle:
        return Option(
            it.pool, it.market, "refused", *_obstacle(draft, ask, it, it.obstacle), *about
        )
    reason: Reason
    if weighing.clearing:
        reason, detail = "home-first", "room is being made for it"
    elif choice is None and weighing.reason:
        reason, detail = "deadline", "the deadline leaves time to wait for better"
    elif choice is None:
        reason, detail = "max-wait", "once the wait for home is over"
    elif not acted_on:
        reason, detail = "queue", "earlier work goes first"
    elif it is choice:
        forced = weighing.reason and any(
            other.market == "spot" and other.obstacle in (None, "deadline") and other.cost < it.cost
            for other in weighing.candidates
        )
        if forced and it.market == "on-demand":
            return Option(it.pool, it.market, "chosen", "deadline", "to finish in time", *about)
        return Option(it.pool, it.market, "chosen", *_merit(it), *about)
    elif choice.home and not it.home:
        reason, detail = "home-first", "owned capacity is free"
    elif weighing.reason and it.cost < choice.cost and it.market == "spot":
        reason, detail = "deadline", "not worth the spare time that a reclaim would use up"
    elif choice.slots and not it.slots:
        reason, detail = "reuse", "a node that is already rented has room"
    else:
        reason, detail = "costs-more", "no cheaper to finish than the chosen one"
    return Option(it.pool, it.market, "possible", reason, detail, *about)


def _merit(it: Candidate) -> tuple[Reason, str]:
    views = [staging.given for staging in it.transfer.stagings if staging.given != staging.asked]
    with_views = f", with the view {', '.join(views)}" if views else ""
    if it.home:
        return "home-first", f"owned capacity is free{with_views}"
    if it.slots:
        return "reuse", f"a node that is already rented has room{with_views}"
    if it.fit and it.fit.offer.prepaid:
        return "cheapest", f"reservation {it.fit.offer.prepaid.name} is paid for{with_views}"
    return "cheapest", f"least expected cost to finish{with_views}"


def _obstacle(
    draft: Snapshot, ask: Request, it: Candidate, obstacle: Obstacle
) -> tuple[Reason, str]:
    pool = draft.config.pools[it.pool]
    if obstacle == "budget" and it.shortfall:
        limit, month, needs, left = it.shortfall
        later = month not in (EVER, month_of(draft.now, draft.config.time_zone)[0])
        needed = _money(draft, needs) + (f" in {month}" if later else "")
        if it.fare:
            needed += f", of which {_money(draft, it.fare)} would bring its checkpoint home"
        free = _money(draft, max(left, 0))
        return "budget", f"needs {needed}; {free} of {limit.describe()} is uncommitted"
    team = draft.config.teams.get(ask.demand.team)
    if obstacle == "team-quota" and team and team.borrow:
        why = "no more can be borrowed" if can_be_recalled(ask.demand) else _CANNOT_BORROW
        return "quota", f"{_FIXED_WORDS[obstacle][1]}, and {why}"
    if obstacle == "link":
        return "link", link_refusal(draft, ask, it) or "a link is full"
    if obstacle == "queued":
        ticket = draft.state.tickets.get(ask.task.id)
        said = f" ({ticket.detail})" if ticket and ticket.detail else ""
        return "no-capacity", f"work waits in the cluster's own queue{said}"
    if obstacle == "engine-away":
        home = draft.config.engine_pool(it.pool)
        return "no-capacity", f"pool {home} can't be used: {draft.state.fleet.away[home]}"
    if obstacle == "cap":
        gpus, cpu_nodes = draft.rented(it.pool)
        if it.fit and it.fit.resources.gpus:
            return "cap", f"{gpus} of at most {pool.max_gpus} GPUs are rented"
        return "cap", f"{cpu_nodes} of at most {pool.max_cpu_nodes} CPU nodes are rented"
    if obstacle == "slow-transfer":
        took = format_duration(it.transfer.in_s + it.transfer.out_s)
        return "transfer", f"moving the data takes {took}, longer than waiting beside it"
    if obstacle == "unprotected":
        odds = interruption_odds(pool.interruption_rate * ask.demand.nodes, ask.work.seconds)
        chance = f"a {odds:.0%} chance of a reclaim" if odds >= 0.01 else "a reclaim would undo it"
        return "not-spot-safe", f"no checkpoint, and {chance}"
    if obstacle == "set-aside" and it.fit and (aside := set_aside(draft, it.fit)):
        if aside[1] == "halted":
            return "cap", aside[2]
        offers = draft.state.fleet.offers.get(it.pool, ())
        detail = with_missing_prices(aside[2], pool, offers, it.market)
        return ("quota" if aside[1] == "quota" else "no-capacity"), detail
    return _FIXED_WORDS[obstacle]


def _summary(
    draft: Snapshot, ask: Request, weighing: Selection, options: list[Option], acted_on: bool
) -> str:
    choice = weighing.choice
    if weighing.clearing:
        return "Waits while other work checkpoints to make room for it."
    if choice and not acted_on:
        return "Waits behind earlier work."
    if choice and weighing.urge == "move":
        zone = f", {choice.fit.offer.zone}" if choice.fit else ""
        return f"Moves to {choice.pool} ({choice.market}{zone}). {weighing.reason}"
    if choice and ask.demand.kind == "service" and choice.fit:
        price = _money(draft, choice.fit.offer.price * ask.demand.nodes)
        cause = "for a scheduled event" if ask.demand.stager else "no owned pool has room"
        return f"Overflows to {choice.pool} ({choice.market}) at {price} an hour: {cause}."
    if choice and choice.home:
        return f"Runs at {choice.pool}: owned capacity is free."
    if choice:
        reason = f" {weighing.reason}" if weighing.reason else ""
        guess = "" if ask.work.known else f" if it takes {format_duration(ask.work.seconds)}"
        return (
            f"Bursts to {choice.pool} ({choice.market}): {_URGES[weighing.urge or 'waited']}. "
            f"Expected cost {_money(draft, choice.cost)}{guess}.{reason}"
        )
    if any(option.verdict == "possible" for option in options):
        if weighing.reason:
            return f"Waits. {weighing.reason}"
        wait = format_duration(weighing.patient_until - (ask.workload.ready_at or 0))
        return f"Waits for home, up to {wait} in all, before it bursts."
    reasons = dict.fromkeys(f"{option.pool} ({option.reason})" for option in options)
    return f"Waits: {', '.join(reasons)}."


def _money(draft: Snapshot, micros: int) -> str:
    return format_money(decimal_string(micros), draft.config.currency)
