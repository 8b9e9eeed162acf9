"""These pages show pools, costs, datasets and the audit log."""

import time
from collections import Counter, defaultdict
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import HTMLResponse, Response

from burstlane.books.costs import cost_report
from burstlane.books.reader import Books
from burstlane.books.statements import statement_of, statement_view
from burstlane.db import queries
from burstlane.db.books import dataset_locations
from burstlane.formats.tabular.spreadsheets import (
    QUANTITIES,
    STATEMENT_COLUMNS,
    focus_csv,
    money_csv,
    statement_rows,
)
from burstlane.model.api.charges import steps_to_statement
from burstlane.model.api.workloads import hourly_burn
from burstlane.model.calendar import month_bounds, month_of
from burstlane.model.errors import InputError, NotFoundError
from burstlane.policy.eligibility.permissions import may_read
from burstlane.server.dashboard.pages import PAGE_ROWS, page, seconds_of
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
    """Show each pool's nodes and their prices. Of other teams' nodes, only the GPUs are counted."""
    by_pool, now = defaultdict(list), time.time()
    seen = fleet.nodes(installation, caller, owned_too=True)
    others: Counter[str] = Counter()
    if caller.teams is not None:
        with installation.reading() as connection:
            for rented in queries.live_nodes(connection):
                if not caller.may(rented.team):
                    others[rented.offer.pool] += rented.offer.shape.gpus
    for node in seen:
        left_s = node["lease_end"] and max(seconds_of(node["lease_end"]) - now, 0)
        by_pool[node["pool"]].append({**node, "left_s": left_s})
    pools = {
        name: by_pool[name] for name in installation.fleet.config.pools if pool in (None, "", name)
    }
    return page(
        request,
        "nodes",
        pools=pools,
        limit=None if pool else _NODES_SHOWN // len(pools) + 1,
        away=installation.fleet.away,
        others=others,
        burn=hourly_burn(seen),
        burns={name: hourly_burn(node for node in seen if node["pool"] == name) for name in pools},
    )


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
    # This comes first, as it refuses a team that the caller may not see.
    units = cost_routes.units(installation, caller, month, team)
    with installation.reading() as connection:
        # Running nodes cost more with each moment, so both reports are drawn up for the same one.
        books = Books(connection, installation.fleet, time.time(), [team] if team else caller.teams)
        report = cost_report(books, month)
        statement = statement_view(statement_of(books, month), report["currency"])
    return page(
        request,
        "costs",
        month=month,
        team=team,
        earlier=month_of(began - 1, zone)[0],
        later=month_of(ended, zone)[0] if month < this_month else None,
        report=report,
        statement=statement,
        steps=steps_to_statement(report, statement),
        units=units,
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
    """List the datasets. Viewers of every team also see which have been outside their tier."""
    config = installation.fleet.config
    seen = {
        name: dataset
        for name, dataset in config.datasets.items()
        if caller.teams is None or any(may_read(config, team, name) for team in caller.teams)
    }
    with installation.reading() as connection:
        places = dataset_locations.places(connection, config) if caller.teams is None else []
    return page(
        request,
        "datasets",
        datasets=seen,
        outside=Counter(place["dataset"] for place in places if not place["inside"]),
        to_remove=Counter(place["dataset"] for place in places if place["remove"]),
    )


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
    actor: Name = None,
    since: Name = None,
    until: Name = None,
    before: Before = None,
) -> HTMLResponse:
    """Show a page of the audit log, newest first."""
    wanted: dict[str, Any] = {"workload": workload, "team": team, "action": action}
    wanted |= {"actor": actor, "since": since, "until": until}
    wanted = {key: (value or "").strip() or None for key, value in wanted.items()}
    wanted["before"] = before
    problem = None
    try:
        found = audit_routes.audit(installation, caller, 0, PAGE_ROWS + 1, newest=True, **wanted)
    except NotFoundError:
        raise
    except InputError as error:  # The form stays, so that a typo can be mended.
        found, problem = [], str(error)
    rows = found[::-1][:PAGE_ROWS]
    older = rows[-1]["id"] if len(found) > PAGE_ROWS else None
    return page(request, "audit", rows=rows, older=older, problem=problem, **wanted)
