"""Keeps fair shares, closes months and checks budgets, after each plan and each new config."""

import math

from burstlane.model.calendar import month_bounds, month_of
from burstlane.model.plan import Plan
from burstlane.policy.money import fair_share, metering, node_statistics
from burstlane.policy.money.budget_report import FORECAST_DAYS
from burstlane.policy.state import topics
from burstlane.policy.state.state import State
from burstlane.policy.transitions import budget_alerts


def after_plan(state: State, plan: Plan) -> float:
    """Do the upkeep that is due, and return when more will be."""
    if state.rules.fair_share:
        fair_share.account(state, plan)
    if not state.audited:
        return math.inf
    node_statistics.count_gpus_in_use(state, plan.at)
    for key, kind, message, about in plan.alerts:
        state.log.alert(key, plan.at, kind, message, **about)
    if plan.at >= state.month_ends_at:
        _close_months(state, plan.at)
        _forget_the_past(state, plan.at)
        state.month_ends_at = month_of(plan.at, state.fleet.config.time_zone)[1]
        state.next_budget_check_at = 0
    if plan.at >= state.next_budget_check_at:
        state.next_budget_check_at = budget_alerts.watch(state, plan.at)
    return (
        min(state.next_budget_check_at, state.month_ends_at)
        if state.nodes or state.attempts
        else math.inf
    )


def configured(state: State, at: float) -> None:
    _reprice_home(state, at)
    budget_alerts.record_changes(state, at)


def _close_months(state: State, now: float) -> None:
    """Book whatever runs up to the start of this month, so that the last one is complete."""
    zone = state.fleet.config.time_zone
    began = month_bounds(month_of(now, zone)[0], zone)[0]
    for node in state.nodes.values():
        if node.phase != "launching" and node.booked_until < min(began, node.lease_end):
            metering.book_rental(state, node, min(began, node.lease_end), now)
    for attempt in state.attempts.values():
        if attempt.market == "owned" and attempt.meters and attempt.booked_until < began:
            metering.book_owned(state, attempt, began, now)


def _reprice_home(state: State, at: float) -> None:
    """Apply the config's chargeback rates from this moment on, to running work too."""
    for attempt in state.attempts.values():
        if attempt.market != "owned":
            continue
        job, config = state.workloads[attempt.workload].job, state.fleet.config
        price = metering.gang_price_at_home(config, job, attempt.pool, attempt.slots)
        if attempt.price != price:
            state.attempts.edit(attempt).price = price
            for meter in attempt.meters:
                meter.prices += (
                    (max(at, attempt.booked_until, meter.prices[-1][0]), attempt.price),
                )


def _forget_the_past(state: State, now: float) -> None:
    """Drop the spend that is too old for a forecast, and the facts about work that has ended."""
    first_day = now // metering.DAY_S - FORECAST_DAYS
    capped = {*state.workloads, *(node.capped[0] for node in state.nodes.values() if node.capped)}
    for facts, is_past in (
        (state.facts[topics.SPENT_BY_DAY], lambda key: int(key.rpartition("/")[2]) < first_day),
        (
            state.facts[topics.SPENT_BY_SCOPE],
            lambda key: key[0] == "#" and key[1:].rpartition("/")[0] not in capped,
        ),
        (state.facts[topics.CHECKPOINT_EGRESS_RESERVES], lambda key: key not in state.tasks),
    ):
        for key in list(filter(is_past, facts.values)):
            facts.forget(key)
