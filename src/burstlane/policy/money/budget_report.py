"""Reports how each budget stands: what is spent, what is reserved, and where the month is going."""

import math
from typing import NamedTuple

from burstlane.model.api.budgets import BudgetsView, BudgetView, CapView
from burstlane.model.calendar import month_bounds, month_of
from burstlane.model.money import decimal_string, to_micros
from burstlane.policy.eligibility.payers import EVER, EVERYONE, BudgetScope, payer_of
from burstlane.policy.money.funds import booked, held, nodes_in
from burstlane.policy.money.ledger_rows import new_meter
from burstlane.policy.money.metering import DAY_S, offer_now
from burstlane.policy.state import topics
from burstlane.policy.state.view import StateView

FORECAST_DAYS = 7


class Position(NamedTuple):
    """How one budget stands, in millionths.

    `spent` includes what running nodes have cost since their last booking.
    """

    spent: int
    reserved: int
    forecast: int
    per_hour: int


def position_of(state: StateView, scope: BudgetScope, now: float) -> Position:
    """Return how the scope stands this month, or over its whole life if it is a workload's cap."""
    zone = state.fleet.config.time_zone
    month = EVER if scope.workload else month_of(now, zone)[0]
    first, last = (-math.inf, now) if scope.workload else month_bounds(month, zone)
    accrued = per_hour = 0
    for node in nodes_in(state, scope):
        offer, since, until = node.offer, max(node.booked_until, first), min(now, node.lease_end)
        if now < node.lease_end:
            per_hour += offer_now(node).price + offer.disk_price
        if node.phase != "launching" and since < until:
            meter = node.meter or new_meter(node)
            accrued += meter.cost(since, until) + meter.cost_at(meter.disk_price, since, until)
    spent = booked(state, scope, month) + accrued
    reserved = max(held(state, scope, month) - accrued, 0)
    first_day = int(now // DAY_S) - FORECAST_DAYS
    recent = accrued + sum(
        state.facts[topics.SPENT_BY_DAY].get(f"{team}/{day}") or 0
        for team in (state.fleet.config.team_names if scope.team == EVERYONE else [scope.team])
        for day in range(first_day, first_day + FORECAST_DAYS + 1)
    )
    at_that_pace = round(recent * (last - now) / (now - first_day * DAY_S))
    return Position(spent, reserved, spent + max(reserved, at_that_pace), per_hour)


def budget_report(state: StateView, now: float) -> BudgetsView:
    config = state.fleet.config
    return BudgetsView(
        currency=config.currency,
        month=month_of(now, config.time_zone)[0],
        time_zone=config.time_zone,
        installation=_budget(state, EVERYONE, now),
        teams=[_budget(state, team, now) for team in sorted(config.team_names)],
        workloads=[_cap(state, name, now) for name in _capped(state)],
    )


def _budget(state: StateView, name: str, now: float) -> BudgetView:
    """Report on the budget of the named team, or of the whole installation."""
    config = state.fleet.config
    team = config.teams.get(name)
    owner = config if name == EVERYONE else team
    budget = None if owner is None or owner.budget is None else to_micros(owner.budget)
    kept = to_micros(owner.kept_for_services) if owner and owner.kept_for_services else 0
    position = position_of(state, BudgetScope(name), now)
    left = for_jobs = None if budget is None else budget - position.spent - position.reserved
    if budget is not None and left is not None and kept:
        jobs = position_of(state, BudgetScope(name, jobs_only=True), now)
        for_jobs = min(left, budget - kept - jobs.spent - jobs.reserved)
    return BudgetView(
        team=None if name == EVERYONE else name,
        budget=None if budget is None else decimal_string(budget),
        kept_for_services=decimal_string(kept),
        enforced=budget is not None and not (team and team.alerts_only),
        spent=decimal_string(position.spent),
        reserved=decimal_string(position.reserved),
        left=None if left is None else decimal_string(max(left, 0)),
        left_for_jobs=None if for_jobs is None else decimal_string(max(for_jobs, 0)),
        forecast=decimal_string(position.forecast),
        per_hour=decimal_string(position.per_hour),
        gpus=sum(state.attempts.gpus_by_team.values())
        if name == EVERYONE
        else state.attempts.gpus_by_team[name],
        gpu_quota=team.gpu_quota if team else None,
    )


def _capped(state: StateView) -> list[str]:
    """Return the ids of the workloads that have a `max_cost` and are not queued, oldest first."""
    capped = [
        workload for workload in state.workloads.values() if workload.job.spec.max_cost is not None
    ]
    return [
        workload.job.id
        for workload in sorted(capped, key=lambda workload: workload.sequence)
        if workload.state != "queued"
    ]


def _cap(state: StateView, name: str, now: float) -> CapView:
    job = state.workloads[name].job
    _, cap = payer_of(job).capped or (name, 0)
    position = position_of(state, BudgetScope(job.team, workload=name), now)
    return CapView(
        id=job.id,
        name=job.name,
        team=job.team,
        max_cost=decimal_string(cap),
        spent=decimal_string(position.spent),
        reserved=decimal_string(position.reserved),
    )
