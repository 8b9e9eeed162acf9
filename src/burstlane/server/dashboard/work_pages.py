"""These pages show the overview, workloads and services."""

import time
from collections import Counter
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse
from sqlalchemy import Connection

from burstlane.db import queries
from burstlane.db.books import alerts, audit_log, gpu_history
from burstlane.model.calendar import month_bounds
from burstlane.model.units import parse_duration
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt, Workload
from burstlane.policy.state.topics import EVERY_OFFER
from burstlane.server.dashboard import charts
from burstlane.server.dashboard.pages import page, seconds_of
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes import budgets as budget_routes
from burstlane.server.routes import costs
from burstlane.server.routes import workloads as workload_routes
from burstlane.server.routes.views import workload_view
from burstlane.server.routes.workloads import Before, Search
from burstlane.server.rules import SeenWorkload, Viewer

router = APIRouter(default_response_class=HTMLResponse)

PAGE_ROWS = 50
_QUEUE_ROWS, _DECISION_ROWS, _BARS, _STEPS = 10, 5, 200, 120
_Span = Literal["1m", "10m", "1h", "24h", "7d"]
_SPANS = get_args(_Span)
# Nothing clears these when their cause has passed, so the month's end does.
_MONTHLY_ALERTS = ("budget", "forecast", "lease", "max-cost")


@router.get("/")
def overview(
    request: Request, installation: CurrentInstallation, caller: Viewer, span: _Span | None = None
) -> HTMLResponse:
    """Show the GPUs in use, the queue, the budgets, and the alerts and findings that are open."""
    budgets, now = budget_routes.budgets(installation, caller), time.time()
    month_began = month_bounds(budgets["month"], budgets["time_zone"])[0]
    with installation.reading() as connection:
        first_at = queries.first_submitted_at(connection)
        spans = (name for name in _SPANS[:3] if now - (first_at or now) < parse_duration(name))
        shown = span or next(spans, "24h")
        series = gpu_history.gpus_in_use(
            connection, now, parse_duration(shown), _STEPS, caller.teams
        )
        waiting, queue = queries.waiting_workloads(connection, _QUEUE_ROWS, caller.teams)
        raised_at = queries.facts_on(connection, topics.ALERTED)
        paused = "paused" in queries.facts_on(connection, topics.RECOVERY)
        stopped = EVERY_OFFER in queries.facts_on(connection, topics.UNAVAILABLE_OFFERS)
        raised = alerts.newest(connection, caller.teams, 200)
    # Of a budget's thresholds, only the last that was reached is news.
    latest = {
        (alert["team"],) if alert["kind"] == "budget" else alert["key"]: alert for alert in raised
    }
    still_open = [
        alert
        for alert in reversed(latest.values())
        if raised_at.get(alert["key"], -1)
        >= (month_began if alert["kind"] in _MONTHLY_ALERTS else 0)
    ]
    return page(
        request,
        "overview",
        fresh=first_at is None,
        spans=_SPANS,
        span=shown,
        times=[now - parse_duration(shown) * part for part in (1, 0.5, 0)],
        stack=charts.stack(series, _STEPS),
        in_use={market: round(series.get(market, [0])[-1]) for market in charts.MARKETS},
        owned=sum(node.shape.gpus for nodes in installation.fleet.owned.values() for node in nodes),
        away=installation.fleet.away,
        paused=paused,
        stopped=stopped,
        waiting=waiting,
        queue=[(workload_view(queued, [], now), now - queued.job.submitted_at) for queued in queue],
        budgets=budgets,
        spent=sum(float(team["spent"]) for team in budgets["teams"]),
        alerts=still_open,
        findings=costs.list_findings(installation, caller),
    )


@router.get("/workloads")
def workloads(
    request: Request,
    installation: CurrentInstallation,
    caller: Viewer,
    search: Search = None,
    state: Annotated[str, Query(max_length=20)] = "",
    before: Before = None,
) -> HTMLResponse:
    """Show a page of workloads, newest first."""
    wanted: dict[str, Any] = {"search": search, "state": state or None, "before": before}
    found = workload_routes.list_workloads(installation, caller, True, PAGE_ROWS + 1, **wanted)
    rows = found[::-1][:PAGE_ROWS]
    older = rows[-1]["sequence"] if len(found) > PAGE_ROWS else None
    return page(request, "workloads", rows=rows, older=older, **wanted)


@router.get("/workloads/{name}")
def workload(
    request: Request, installation: CurrentInstallation, caller: Viewer, record: SeenWorkload
) -> HTMLResponse:
    """Show one workload: its attempts on a timeline, its last decision and its audit rows."""
    job, why, now = record.job, workload_routes.why(installation, record), time.time()
    with installation.database.reading() as connection:
        attempts = queries.attempts_of(connection, [job.id])[job.id]
        events = audit_log.page(connection, 0, PAGE_ROWS, workload=job.id, newest=True)
        scaled = record.scaling and _scaling_summary(installation, connection, record, attempts)
    shown, view = attempts[-_BARS:], workload_view(record, attempts, now, installation.gateways.url)
    start = job.submitted_at if len(shown) == len(attempts) else shown[0].started_at or now
    end = record.ended_at or now
    return page(
        request,
        "workload",
        workload=view,
        spec=job.spec,
        why=why,
        bars=charts.timeline(shown, start, end),
        times=[start, (start + end) / 2, end],
        hidden=len(attempts) - len(shown),
        took=end - seconds_of(view["submitted"] or ""),
        events=events[::-1],
        scaled=scaled,
        may_cancel=record.ended_at is None and caller.may(job.team, "member"),
    )


@router.get("/services")
def services(
    request: Request, installation: CurrentInstallation, caller: Viewer, before: Before = None
) -> HTMLResponse:
    """Show a page of the live services and workers."""
    with installation.reading() as connection:
        found = queries.list_workloads(
            connection, False, PAGE_ROWS + 1, before, caller.teams, kinds=("service", "worker")
        )
        shown, live = found[::-1][:PAGE_ROWS], queries.live_attempts(connection)
        rows = [
            _scaling_summary(
                installation,
                connection,
                record,
                [attempt for _, attempt in live if attempt.workload == record.job.id],
            )
            for record in shown
        ]
    older = shown[-1].sequence if len(found) > PAGE_ROWS else None
    return page(request, "services", rows=rows, older=older, before=before)


def _scaling_summary(
    installation: Installation, connection: Connection, record: Workload, attempts: list[Attempt]
) -> dict[str, Any]:
    """Return what the pages show of a service or a worker: its replicas, load and last
    decisions.
    """
    assert record.scaling
    decisions = audit_log.page(
        connection, 0, _DECISION_ROWS, workload=record.job.id, action="scale", newest=True
    )
    running = [
        attempt for attempt in attempts if attempt.phase != "waiting" and not attempt.outcome
    ]
    places = Counter(attempt.market for attempt in running)
    return {
        "view": workload_view(record, running, time.time(), installation.gateways.url),
        "readings": () if record.ended_at else record.scaling.readings,
        "home": places["owned"] + len(record.scaling.own or ()),
        "spot": places["spot"],
        "on_demand": places["on-demand"],
        "decisions": decisions[::-1],
    }
