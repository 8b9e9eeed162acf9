"""Puts a selection into words, as the record that `why`, `ps` and the audit log show."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from burstlane.economics.interruptions import interruption_odds
from burstlane.model.calendar import format_moment, month_of
from burstlane.model.money import charge, decimal_string, format_money
from burstlane.model.providers.unpriced import with_missing_prices
from burstlane.model.reasons import Decision, Option, Reason, RefusalReason, Verdict
from burstlane.model.units import format_duration
from burstlane.policy.eligibility.payers import EVER
from burstlane.policy.money.metering import home_price
from burstlane.policy.scheduler import obstacles
from burstlane.policy.scheduler.checks import unavailability
from burstlane.policy.scheduler.links import link_refusal
from burstlane.policy.scheduler.obstacles import Obstacle
from burstlane.policy.scheduler.patience import Weighing
from burstlane.policy.scheduler.request import Candidate, Request
from burstlane.policy.scheduler.selection import BurstTrigger, Selection
from burstlane.policy.scheduler.snapshot import Snapshot
from burstlane.policy.scheduler.time_limits import leased_limit_s

# Each of these continues "It waits because". A summary is rewritten only when a code changes, so
# they give no figures.
REFUSAL_CLAUSES: Mapping[RefusalReason, str] = {
    "residency": "its data may not go to {pools}",
    "access": "it is not permitted to run in {pools}",
    "lane": "its lane does not include {pools}",
    "latency": "its `latency` does not let it run in {pools}",
    "budget": "the budget does not cover running it in {pools}",
    "quota": "there is not enough GPU quota for it in {pools}",
    "cap": "no more may be rented for it in {pools}",
    "no-fit": "no node in {pools} suits it",
    "no-capacity": "there is no free capacity for it in {pools}",
    "not-spot-safe": "spot in {pools} is too risky for it",
    "market": "it does not use {market} nodes in {pools}",
    "transfer": "moving its data to {pools} is ruled out or too slow",
    "deadline": "its deadline leaves no time for a spot interruption in {pools}",
    "baseline": "its baseline replicas may not run in {pools}",
    "link": "a shared link has no bandwidth left for it in {pools}",
    "spread": "more spot replicas in {pools} would put the service at risk",
    "stays-home": "nothing may be rented for it in {pools} just now",
}

_TRIGGER_CLAUSES: Mapping[BurstTrigger, str] = {
    "no-home": "no owned pool can run it",
    "waited": "home has no capacity for it and the lane's wait is over",
    "home-busy": "home can't start it within the lane's wait",
    "not-worth-it": "waiting for home would cost more in delay than it would save",
    "paid-for": "a reservation that is paid for has nodes free",
    "deadline": "its deadline does not let it wait for home",
}


def explain(
    snapshot: Snapshot, request: Request, selection: Selection, *, acted_on: bool
) -> Decision:
    """Return the verdict on the best candidate of each pool and market, and a summary.

    Without `acted_on`, the task is behind others in the queue, and nothing is chosen for it yet.
    """

    def best_first(candidate: Candidate) -> tuple[bool, bool, bool, int]:
        is_refused = candidate.obstacle is not None
        return (
            candidate is not selection.choice,
            is_refused,
            not candidate.is_at_hand,
            candidate.cost,
        )

    best: dict[tuple[str, str], Candidate] = {}
    for candidate in sorted(selection.candidates, key=best_first):
        best.setdefault((candidate.pool, candidate.market), candidate)
    eligibility = request.eligibility
    options = [
        _option(snapshot, request, selection, candidate, acted_on) for candidate in best.values()
    ]
    options += eligibility.refusals
    pool_order = {name: index for index, name in enumerate(snapshot.config.pools)}
    options.sort(key=lambda option: (pool_order[option.pool], option.market != "spot"))

    if selection.preempting:
        summary = "It waits while other work checkpoints to free capacity for it."
    elif selection.choice is None:
        summary = _why_it_waits(snapshot, request, selection, options)
    elif not acted_on:
        summary = "It waits behind earlier work."
    else:
        summary = _where_it_goes(snapshot, request, selection, selection.choice)
    if selection.warning:
        summary += f" {selection.warning}"
    return Decision(snapshot.now, summary, tuple(options), eligibility.lane.name, eligibility.tiers)


# The summary.


def _where_it_goes(
    snapshot: Snapshot, request: Request, selection: Selection, choice: Candidate
) -> str:
    """Return the summary for a task that starts or moves."""
    if selection.trigger == "move":
        zone = f", {choice.fit.offer.zone}" if choice.fit else ""
        return f"It moves to {choice.pool} ({choice.market}{zone}). {selection.reason}"
    if not choice.fit:
        return f"It runs at {choice.pool}, where owned capacity is free."
    where = f"{choice.pool} ({choice.market})"
    if request.scheduling_class.traits.serves:
        price = _money(snapshot, choice.fit.offer.price * request.nodes)
        causes = {"stager": "to prepare for a scheduled event", "warm": "as `warm` asks"}
        cause = causes.get(request.task.role or "", "as no owned pool is free")
        return f"It overflows to {where} at {price} an hour, {cause}."
    guess = "" if request.work.known else f" if it takes {format_duration(request.work.seconds)}"
    reason = f" {selection.reason}" if selection.reason else ""
    if selection.weighing and selection.trigger == "not-worth-it":
        reason = f" {_both_sides(snapshot, selection.weighing)}{reason}"
    return (
        f"It bursts to {where} because {_TRIGGER_CLAUSES[selection.trigger or 'waited']}. "
        f"It should cost {_money(snapshot, choice.cost)}{guess}.{reason}"
    )


def _why_it_waits(
    snapshot: Snapshot, request: Request, selection: Selection, options: list[Option]
) -> str:
    """Return the summary for a task for which nothing was chosen."""
    if any(option.verdict == "possible" for option in options):
        if selection.reason:
            return f"It waits. {selection.reason}"
        if weighing := selection.weighing:
            latest = format_moment(selection.waits_until, snapshot.config.time_zone)
            both_sides = _both_sides(snapshot, weighing)
            return f"It waits for home. {both_sides} It bursts at {latest} at the latest."
        wait = format_duration(selection.waits_until - (request.workload.ready_at or 0))
        return f"It waits for home, up to {wait} in all, before it bursts."

    # Every option is refused. Pools that are refused alike share a clause.
    pools_by_clause: dict[str, list[str]] = {}
    for option in options:
        clause = REFUSAL_CLAUSES[cast("RefusalReason", option.reason)]
        pools = pools_by_clause.setdefault(clause.replace("{market}", option.market), [])
        if option.pool not in pools:
            pools.append(option.pool)
    clauses = [
        clause.format(pools=_listed(pools, " or ")) for clause, pools in pools_by_clause.items()
    ]
    return f"It waits because {_listed(clauses, ', and ') or 'there is no pool'}."


def _both_sides(snapshot: Snapshot, weighing: Weighing) -> str:
    """Return the sentence that weighs a wait in money."""
    saving, delay = (_money(snapshot, round(side)) for side in (weighing.saving, weighing.delay))
    return f"Running at home should save {saving}, against {delay} for the expected delay."


def _listed(items: Sequence[str], before_last: str) -> str:
    return f"{', '.join(items[:-1])}{before_last}{items[-1]}" if len(items) > 1 else "".join(items)


# The verdict on each option.


def _option(
    snapshot: Snapshot, request: Request, selection: Selection, candidate: Candidate, acted_on: bool
) -> Option:
    """Return one row of `why`. The cost of owned nodes includes what the team is charged."""
    verdict: Verdict
    reason: Reason
    if obstacle := candidate.obstacle:
        with_figures = _WORDS_WITH_FIGURES.get(obstacle)
        worded = with_figures(snapshot, request, candidate) if with_figures else None
        verdict, (reason, detail) = "refused", worded or (obstacle.reason, obstacle.words)
    elif candidate is selection.choice and acted_on and not selection.preempting:
        verdict, (reason, detail) = "chosen", _why_chosen(selection, candidate)
    else:
        verdict, (reason, detail) = "possible", _why_not_chosen(selection, candidate, acted_on)

    cost, offer = candidate.cost, candidate.fit.offer if candidate.fit else None
    if candidate.home:
        resources = candidate.home.resources
        price = home_price(snapshot.config, candidate.pool, resources.gpus, resources.millicpus)
        cost += charge(price * request.nodes, request.work.seconds)
    return Option(
        pool=candidate.pool,
        market=candidate.market,
        verdict=verdict,
        reason=reason,
        detail=detail,
        expected_cost=cost,
        type=offer.type if offer else None,
        zone=offer.zone if offer else None,
    )


def _why_chosen(selection: Selection, choice: Candidate) -> tuple[Reason, str]:
    """Return the code and the words for the candidate that was chosen."""
    spot_was_cheaper = any(
        other.market == "spot"
        and other.obstacle in (None, obstacles.DEADLINE)
        and other.cost < choice.cost
        for other in selection.candidates
    )
    if selection.reason and spot_was_cheaper and choice.market == "on-demand":
        return "deadline", "it needs on-demand to finish in time"
    stagings = choice.transfer.stagings
    views = [staging.given for staging in stagings if staging.given != staging.asked]
    with_views = f", with the view {', '.join(views)}" if views else ""
    if choice.home:
        return "home-first", f"owned capacity is free{with_views}"
    if choice.slots:
        return "reuse", f"a node that is already rented has capacity{with_views}"
    if choice.fit and choice.fit.offer.prepaid:
        return "cheapest", f"reservation {choice.fit.offer.prepaid.name} is paid for{with_views}"
    return "cheapest", f"it has the least expected cost to finish{with_views}"


def _why_not_chosen(
    selection: Selection, candidate: Candidate, acted_on: bool
) -> tuple[Reason, str]:
    """Return the code and the words for a candidate that has no obstacle but was not taken."""
    choice = selection.choice
    if selection.preempting:
        return "home-first", "other work is being preempted for it"
    if choice is None and selection.reason:
        return "deadline", "the deadline leaves time to wait for better"
    if choice is None:
        return "max-wait", "it may go here once the wait for home is over"
    if not acted_on:
        return "queue", "earlier work goes first"
    if choice.home and not candidate.home:
        return "home-first", "owned capacity is free"
    if selection.reason and candidate.cost < choice.cost and candidate.market == "spot":
        return "deadline", "it is not worth the spare time that a reclaim would use up"
    if choice.slots and not candidate.slots:
        return "reuse", "a node that is already rented has capacity"
    return "costs-more", "it is no cheaper to finish here than in the chosen place"


# Obstacles whose words have figures. Each function returns the code and the words, or None to
# leave both to the table in `obstacles`.

_Worded = tuple[RefusalReason, str] | None


def _budget(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    """Say how much the candidate needs, and how much the tightest budget has left."""
    if not candidate.shortfall:
        return None
    limit, month, needs, left = candidate.shortfall
    is_later = month not in (EVER, month_of(snapshot.now, snapshot.config.time_zone)[0])
    needed = _money(snapshot, needs) + (f" in {month}" if is_later else "")
    if candidate.egress_reserve:
        reserve = _money(snapshot, candidate.egress_reserve)
        needed += f", of which {reserve} would bring its checkpoint home"
    free = _money(snapshot, max(left, 0))
    words = f"it needs {needed}; {free} of {limit.describe()} is uncommitted"
    if kept := snapshot.rooms.of_budget(limit.scope):
        words += f", and paused jobs have {_money(snapshot, kept)} kept for them"
    if limit_s := leased_limit_s(request):
        native, remedy = request.workload.job.native, "a shorter --time"
        if native and native.terms.restartable:
            remedy += ", or a hint such as --comment='burstlane duration=2h',"
        words += (
            f". Its whole time limit of {format_duration(limit_s)} is what is reserved: "
            f"{remedy} lowers that"
        )
    return "budget", words


def _team_quota(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    team = snapshot.config.teams.get(request.team)
    words = obstacles.TEAM_QUOTA.words
    if kept := snapshot.rooms.of_quota(request.team):
        words += f", counting {kept} kept for its paused jobs"
    if not team or not team.borrow:
        return "quota", words
    if request.scheduling_class.resumable:
        return "quota", f"{words}, and no more can be borrowed"
    return "quota", f"{words}, and only jobs that checkpoint run on borrowed GPUs"


def _cap(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    pool = snapshot.config.burst_pool(candidate.pool)
    gpus, cpu_nodes = snapshot.rented(candidate.pool)
    kept, kept_cpu_nodes = snapshot.rooms.under_cap(candidate.pool)
    words = f"{gpus} of at most {pool.max_gpus} GPUs are rented"
    if not candidate.gpus_each:
        kept = kept_cpu_nodes
        words = f"{cpu_nodes} of at most {pool.max_cpu_nodes} CPU nodes are rented"
    return "cap", words + (f", and paused jobs have {kept} kept for them" if kept else "")


def _link_full(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    words = link_refusal(snapshot, request, candidate)
    return ("link", words) if words else None


def _cluster_queue(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    ticket = snapshot.state.tickets.get(request.task.id)
    if ticket and ticket.detail:
        return "no-capacity", f"{obstacles.CLUSTER_QUEUE.words} ({ticket.detail})"
    return None


def _engine_unreachable(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    home = snapshot.config.engine_pool(candidate.pool)
    return "no-capacity", f"pool {home} can't be used: {snapshot.state.fleet.away[home]}"


def _slow_transfer(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    duration = format_duration(candidate.transfer.in_s + candidate.transfer.out_s)
    return "transfer", f"moving the data takes {duration}, longer than waiting beside it"


def _no_checkpoint(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    rate = snapshot.config.burst_pool(candidate.pool).interruption_rate * request.nodes
    odds = interruption_odds(rate, request.work.seconds)
    risk = f"a {odds:.0%} chance of a reclaim" if odds >= 0.01 else "a reclaim would undo it"
    return "not-spot-safe", f"{obstacles.NO_CHECKPOINT.words}, and {risk}"


def _offer_unavailable(snapshot: Snapshot, request: Request, candidate: Candidate) -> _Worded:
    """Give the cloud's own words. The code says whether it lacked capacity or quota."""
    unavailable = unavailability(snapshot, candidate.fit.offer) if candidate.fit else None
    if not unavailable:
        return None
    _, cause, words = unavailable
    if cause == "halted":
        return "cap", words
    offers = snapshot.state.fleet.offers.get(candidate.pool, ())
    words = with_missing_prices(
        words, snapshot.config.pools[candidate.pool], offers, candidate.market
    )
    return ("quota" if cause == "quota" else "no-capacity"), words


_WORDS_WITH_FIGURES: Mapping[Obstacle, Callable[[Snapshot, Request, Candidate], _Worded]] = {
    obstacles.BUDGET: _budget,
    obstacles.TEAM_QUOTA: _team_quota,
    obstacles.CAP: _cap,
    obstacles.LINK_FULL: _link_full,
    obstacles.CLUSTER_QUEUE: _cluster_queue,
    obstacles.ENGINE_UNREACHABLE: _engine_unreachable,
    obstacles.SLOW_TRANSFER: _slow_transfer,
    obstacles.NO_CHECKPOINT: _no_checkpoint,
    obstacles.OFFER_UNAVAILABLE: _offer_unavailable,
}


def _money(snapshot: Snapshot, micros: int) -> str:
    return format_money(decimal_string(micros), snapshot.config.currency)
