"""These pages show pools, costs, datasets and the audit log."""

import time
from collections import defaultdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse, Response

from burstlane.formats.tabular.spreadsheets import (
    QUANTITIES,
    STATEMENT_COLUMNS,
    focus_csv,
    money_csv,
    statement_rows,
)
from burstlane.model.calendar import month_bounds, month_of
from burstlane.policy.eligibility.permissions import may_read
from burstlane.server.dashboard.pages import page, seconds_of
from burstlane.server.dashboard.work_pages import PAGE_ROWS
from burstlane.server.installation import CurrentInstallation
from burstlane.server.routes import audit as audit_routes
from burstlane.server.routes import costs as cost_routes
from burstlane.server.routes import fleet
from burstlane.server.routes.costs import Month, Name
from burstlane.server.routes.workloads import Before
from burstlane.server.rules import AUDITOR, Viewer

router = APIRouter(default_response_class=HTMLResponse)

_NODES_SHOWN = 200
_BREAKDOWN = ("day", "team", "type", "pool", "market", "part")


@router.get("/nodes")
def nodes(
    request: Request, installation: CurrentInstallation, caller: Viewer, pool: Name = None
) -> HTMLResponse:
    by_pool, now = defaultdict(list), time.time()
    for node in fleet.nodes(installation, caller, owned_too=True):
        left_s = node["lease_end"] and max(seconds_of(node["lease_end"]) - now, 0)
        by_pool[node["pool"]].append({**node, "left_s": left_s})
    pools = {
        name: by_pool[name] for name in installation.fleet.config.pools if pool in (None, "", name)
    }
    limit = None if pool else _NODES_SHOWN // len(pools) + 1
    return page(request, "nodes", pools=pools, limit=limit, away=installation.fleet.away)


@router.get("/costs")
def costs(
    request: Request,
    installation: CurrentInstallation,
    caller: Viewer,
    month: Month = None,
    team: Name = None,
) -> HTMLResponse:
    """Show a month's spending, statement and unit costs."""
    zone = installation.fleet.config.time_zone
    this_month = month_of(time.time(), zone)[0]
    month = month or this_month
    began, ended = month_bounds(month, zone)
    return page(
        request,
        "costs",
        month=month,
        team=team,
        earlier=month_of(began - 1, zone)[0],
        later=month_of(ended, zone)[0] if month < this_month else None,
        report=cost_routes.cost(installation, caller, month, team),
        statement=cost_routes.statement(installation, caller, month, team),
        units=cost_routes.units(installation, caller, month, team),
    )


@router.get("/costs/download")
def download(
    installation: CurrentInstallation,
    caller: Viewer,
    what: Annotated[Literal["statement", "breakdown", "focus"], Query()] = "statement",
    month: Month = None,
    team: Name = None,
) -> Response:
    """Return a month's statement, breakdown or FOCUS rows as a CSV file."""
    month = month or month_of(time.time(), installation.fleet.config.time_zone)[0]
    currency = installation.fleet.config.currency
    if what == "statement":
        rows = statement_rows(cost_routes.statement(installation, caller, month, team))
        text = money_csv([*STATEMENT_COLUMNS, "amount"], rows, currency)
    elif what == "focus":
        text = focus_csv(cost_routes.focus(installation, caller, month, team))
    else:
        slices = cost_routes.cost_breakdown(
            installation, caller, ",".join(_BREAKDOWN), month, team, 10**6
        )
        rows = [{**cost_slice["keys"], **cost_slice} for cost_slice in slices]
        text = money_csv([*_BREAKDOWN, *QUANTITIES, "cost"], rows, currency)
    name = {"Content-Disposition": f'attachment; filename="burstlane-{what}-{month}.csv"'}
    return Response(text, headers=name, media_type="text/csv")


@router.get("/datasets")
def datasets(request: Request, installation: CurrentInstallation, caller: Viewer) -> HTMLResponse:
    config = installation.fleet.config
    seen = {
        name: dataset
        for name, dataset in config.datasets.items()
        if caller.teams is None or any(may_read(config, team, name) for team in caller.teams)
    }
    return page(request, "datasets", datasets=seen)


@router.get("/datasets/{dataset}", dependencies=[AUDITOR])
def residency(request: Request, installation: CurrentInstallation, dataset: str) -> HTMLResponse:
    return page(request, "dataset", residency=audit_routes.residency(installation, dataset))


@router.get("/audit")
def audit(
    request: Request,
    installation: CurrentInstallation,
    caller: Viewer,
    workload: Name = None,
    team: Name = None,
    action: Name = None,
    before: Before = None,
) -> HTMLResponse:
    """Show a page of the audit log, newest first."""
    wanted: dict[str, Any] = {"workload": workload, "team": team, "action": action}
    wanted = {key: value or None for key, value in wanted.items()} | {"before": before}
    found = audit_routes.audit(installation, caller, 0, PAGE_ROWS + 1, newest=True, **wanted)
    rows = found[::-1][:PAGE_ROWS]
    older = rows[-1]["id"] if len(found) > PAGE_ROWS else None
    return page(request, "audit", rows=rows, older=older, **wanted)
