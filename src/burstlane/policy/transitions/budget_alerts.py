"""Raises each budget's alerts, at most once a month each, and audits every change to a budget."""

import math
from decimal import Decimal

from burstlane.model.api.budgets import THRESHOLDS
from burstlane.model.calendar import month_of
from burstlane.model.money import decimal_string, format_money, to_micros
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.payers import (
    EVERYONE,
    BudgetScope,
    Limit,
    budget_holders,
    lease_alert_key,
)
from burstlane.policy.money.budget_report import Position, position_of
from burstlane.policy.state import topics
from burstlane.policy.state.nodes import payer_of_node
from burstlane.policy.state.records import CLOSED_BY_LEASE
from burstlane.policy.state.state import State

_LEAST_PAUSE_S = 0.25


def watch(state: State, now: float) -> float:
    """Raise the alerts that are due, and return when to look again.

    A booking or a rent makes the next look due at once.
    """
    month, again = month_of(now, state.fleet.config.time_zone)[0], math.inf
    for limit in state.rules.budgets:
        position = position_of(state, limit.scope, now)
        if not position.spent and not position.reserved:
            continue
        # Nodes stop just short of the limit, so spending alone would never show it reached.
        used_up = _ran_out(state, limit.scope, month)
        for percent in THRESHOLDS:
            to_go = limit.amount * percent // 100 - position.spent
            if to_go <= 0 or used_up:
                _threshold(state, limit, position, month, percent, now)
            elif position.per_hour:
                again = min(
                    again, now + min(max(to_go / position.per_hour * HOUR, _LEAST_PAUSE_S), HOUR)
                )
        if position.forecast > limit.amount and not state.facts[topics.ALERTED].get(
            _key(limit.scope, month, 100)
        ):
            message = (
                f"{_sentence(limit)} of {_money(state, limit.amount)} is forecast to be overrun in "
                f"{month}: {_money(state, position.spent)} is spent, and at this pace the month "
                f"comes to {_money(state, position.forecast)}."
            )
            _raise(
                state,
                limit,
                position,
                _key(limit.scope, month, "forecast"),
                "forecast",
                message,
                now,
            )
    return again


def record_changes(state: State, now: float) -> None:
    """Audit the budgets that differ from the stored terms, also across a restart."""
    config, known = state.fleet.config, state.facts[topics.BUDGET_TERMS]
    terms = {
        name: {
            "budget": decimal_string(to_micros(holder.budget)),
            "kept_for_services": decimal_string(to_micros(holder.kept_for_services or Decimal(0))),
            "alerts_only": name in config.teams and config.teams[name].alerts_only,
        }
        for name, holder in budget_holders(config).items()
        if holder.budget is not None
    }
    for name in sorted(terms.keys() | known.values.keys()):
        before, after = known.get(name), terms.get(name)
        if before == after:
            continue
        subject = _sentence(Limit(BudgetScope(name), 0))
        message = f"{subject} went from {_terms(state, before)} to {_terms(state, after)}"
        team = None if name == EVERYONE else name
        state.log.audit(now, "budget", message, team=team, details={"from": before, "to": after})
        if after:
            known.set(name, after)
        else:
            known.forget(name)
        _rearm(state, BudgetScope(name), now)


def _rearm(state: State, scope: BudgetScope, now: float) -> None:
    """Clear the alerts that do not hold under a budget's new terms, so they can be raised again."""
    month = month_of(now, state.fleet.config.time_zone)[0]
    position = position_of(state, scope, now)
    amount = next((limit.amount for limit in state.rules.budgets if limit.scope == scope), math.inf)
    if position.spent + position.reserved < amount:
        for part in (scope, scope._replace(jobs_only=True)):
            state.log.clear_alert(lease_alert_key(part, month))
        for percent in THRESHOLDS:
            if position.spent < amount * percent / 100:
                state.log.clear_alert(_key(scope, month, percent))
    if position.forecast <= amount:
        state.log.clear_alert(_key(scope, month, "forecast"))


def _ran_out(state: State, scope: BudgetScope, month: str) -> bool:
    """Return whether a node has just drained because this budget could not renew its lease."""
    return lease_alert_key(scope, month) in state.facts[topics.ALERTED].values and any(
        node.closed == CLOSED_BY_LEASE
        and node.phase == "gone"
        and scope.includes(payer_of_node(node))
        for node in state.recorder.journal.nodes.values()
    )


def _threshold(
    state: State, limit: Limit, position: Position, month: str, percent: int, now: float
) -> None:
    """Raise the alert that this percentage of the budget has been spent."""
    team = state.fleet.config.teams.get(limit.scope.team)
    reserved = f" and {_money(state, position.reserved)} reserved" if position.reserved else ""
    consequence = ""
    if percent == 100:
        consequence = (
            " Burst work goes back to the home queue until it is raised or the month ends."
        )
    if team and team.alerts_only:
        consequence = " It is set to alerts only, so nothing is stopped."
    message = (
        f"{_sentence(limit)} for {month} has reached {percent}%: "
        f"{_money(state, position.spent)} is spent{reserved}, "
        f"of {_money(state, limit.amount)}.{consequence}"
    )
    _raise(
        state, limit, position, _key(limit.scope, month, percent), "budget", message, now, percent
    )


def _raise(
    state: State,
    limit: Limit,
    position: Position,
    key: str,
    kind: str,
    message: str,
    now: float,
    percent: int | None = None,
) -> None:
    """Raise an alert about a budget, with the budget's figures as its details."""
    amounts = {"budget": limit.amount, **position._asdict()}
    details = {name: decimal_string(amount) for name, amount in amounts.items()}
    about = {"currency": state.fleet.config.currency, "percent": percent}
    team = None if limit.scope.team == EVERYONE else limit.scope.team
    state.log.alert(key, now, kind, message, team=team, details=details | about)


def _key(scope: BudgetScope, month: str, what: int | str) -> str:
    return f"budget/{scope.name}/{month}/{what}"


def _sentence(limit: Limit) -> str:
    """Return the budget's name as it begins a sentence."""
    words = limit.describe()
    return words[0].upper() + words[1:]


def _terms(state: State, terms: dict[str, object] | None) -> str:
    """Put a budget's stored terms into words."""
    if terms is None:
        return "none"
    budget, kept = (
        format_money(str(terms[key]), state.fleet.config.currency)
        for key in ("budget", "kept_for_services")
    )
    if terms["alerts_only"]:
        return f"{budget} (alerts only)"
    return budget if terms["kept_for_services"] == "0.00" else f"{budget} ({kept} for services)"


def _money(state: State, micros: int) -> str:
    return format_money(decimal_string(micros), state.fleet.config.currency)
