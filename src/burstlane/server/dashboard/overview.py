"""This page sums up the installation, in the figures of `nodes`, `ps`, `budgets` and `cost`."""

import time
from collections import Counter
from typing import Any, Literal, get_args

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from sqlalchemy import Connection

from burstlane.db import queries
from burstlane.db.books import alerts, gpu_history
from burstlane.model.api.books import AlertView
from burstlane.model.api.budgets import BudgetsView, is_heading_over, percent_to_warn_of
from burstlane.model.api.workloads import NodeView, hourly_burn
from burstlane.model.calendar import month_bounds
from burstlane.model.roles import Caller
from burstlane.model.units import parse_duration
from burstlane.policy.state import topics
from burstlane.policy.state.topics import EVERY_OFFER
from burstlane.policy.views.waiting import backlog
from burstlane.server.dashboard import charts
from burstlane.server.dashboard.pages import page
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes import budgets as budget_routes
from burstlane.server.routes import costs, fleet
from burstlane.server.rules import Viewer

router = APIRouter(default_response_class=HTMLResponse)

_QUEUE_ROWS, _STEPS = 10, 120
_Span = Literal["1m", "10m", "1h", "24h", "7d"]
_SPANS = get_args(_Span)
# These alerts hold the figures of the moment when they were sent, so the page makes its own.
_BUDGET_ALERTS = ("budget", "forecast")
# Nothing clears these when their cause has passed, so the month's end does.
_MONTHLY_ALERTS = ("lease", "max-cost")
_SPENDERS_SEARCHED, _SPENDERS_NAMED = 100, 3


@router.get("/")
def overview(
    request: Request, installation: CurrentInstallation, caller: Viewer, span: _Span | None = None
) -> HTMLResponse:
    """Show the GPUs in use, the queue, the budgets, and the alerts and findings that are open."""
    budgets, now = budget_routes.budgets(installation, caller), time.time()
    nodes = fleet.nodes(installation, caller, owned_too=True)
    waiting = installation.loop.ask(
        lambda controller: backlog(controller.state, caller.teams, _QUEUE_ROWS)
    )
    with installation.reading() as connection:
        first_at = queries.first_submitted_at(connection)
        spans = (name for name in _SPANS[:3] if now - (first_at or now) < parse_duration(name))
        shown = span or next(spans, "24h")
        series = gpu_history.gpus_in_use(
            connection, now, parse_duration(shown), _STEPS, caller.teams
        )
        attempts = queries.attempts_of(
            connection, [workload.id for workload in waiting.oldest if workload.interrupted]
        )
        paused = "paused" in queries.facts_on(connection, topics.RECOVERY)
        stopped = EVERY_OFFER in queries.facts_on(connection, topics.UNAVAILABLE_OFFERS)
        still_open = _open_alerts(connection, caller, budgets)
    return page(
        request,
        "overview",
        fresh=first_at is None,
        spans=_SPANS,
        span=shown,
        times=[now - parse_duration(shown) * part for part in (1, 0.5, 0)],
        stack=charts.stack(series, _STEPS),
        gpus=_count_gpus(nodes),
        ours_at_home=round(series.get("owned", [0])[-1]),
        burn=hourly_burn(nodes),
        report=costs.cost(installation, caller),
        away=installation.fleet.away,
        paused=paused,
        stopped=stopped,
        waiting=waiting,
        queue=[(queued, now - queued.since(attempts[queued.id])) for queued in waiting.oldest],
        budgets=budgets,
        strained=_strained_budgets(installation, caller, budgets),
        alerts=still_open,
        findings=costs.list_findings(installation, caller),
    )


def _count_gpus(nodes: list[NodeView]) -> Counter[str]:
    """Count the GPUs of each market, those in use at home, and the rented ones that boot."""
    gpus: Counter[str] = Counter()
    for node in nodes:
        gpus[node["market"]] += node["gpus"]
        if node["market"] == "owned":
            gpus["at_home"] += node["gpus_in_use"]
        elif node["state"] in ("launching", "booting"):
            gpus["booting"] += node["gpus"]
    return gpus


def _open_alerts(connection: Connection, caller: Caller, budgets: BudgetsView) -> list[AlertView]:
    """Return the alerts that have not been cleared, newest first, without those about budgets."""
    month_began = month_bounds(budgets["month"], budgets["time_zone"])[0]
    raised_at = queries.facts_on(connection, topics.ALERTED)
    latest = {alert["key"]: alert for alert in alerts.newest(connection, caller.teams, 200)}
    return [
        alert
        for alert in reversed(latest.values())
        if alert["kind"] not in _BUDGET_ALERTS
        and raised_at.get(alert["key"], -1)
        >= (month_began if alert["kind"] in _MONTHLY_ALERTS else 0)
    ]


def _strained_budgets(
    installation: Installation, caller: Caller, budgets: BudgetsView
) -> list[dict[str, Any]]:
    """Return the budgets that are nearly spent or heading over, each with what spent the most."""
    strained = [
        budget
        for budget in (*budgets["teams"], budgets["installation"])
        if budget and (percent_to_warn_of(budget) or is_heading_over(budget))
    ]
    if not strained:
        return []
    # One breakdown serves all the budgets, as each would take about as long as this does.
    slices = costs.cost_breakdown(
        installation, caller, "team,workload,market", None, None, _SPENDERS_SEARCHED
    )
    rented = [
        cost_slice["keys"] | {"cost": cost_slice["cost"]}
        for cost_slice in slices
        if cost_slice["keys"]["name"] and cost_slice["keys"]["market"] != "owned"
    ]
    return [
        {
            **budget,
            "percent": percent_to_warn_of(budget),
            "is_heading_over": is_heading_over(budget),
            "spenders": [row for row in rented if budget["team"] in (None, row["team"])][
                :_SPENDERS_NAMED
            ],
        }
        for budget in strained
    ]
