"""These routes show the audit log and the alerts. A caller sees only their teams' rows."""

from typing import Annotated

from fastapi import APIRouter, Query

from burstlane.db import queries
from burstlane.db.books import alerts, audit_log, dataset_locations
from burstlane.model.api import books as views
from burstlane.model.audit_chain import KEPT_HEAD, parse_head, verify
from burstlane.model.calendar import day_bounds
from burstlane.model.errors import InputError, NotFoundError, near_miss
from burstlane.model.limits import MAX_PAGE
from burstlane.server.installation import CurrentInstallation
from burstlane.server.routes.costs import Name
from burstlane.server.routes.workloads import Before
from burstlane.server.rules import ADMIN, AUDITOR, Viewer

router = APIRouter()

Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]


@router.get("/audit")
def audit(
    installation: CurrentInstallation,
    caller: Viewer,
    after: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    limit: Limit = MAX_PAGE,
    workload: Name = None,
    team: Name = None,
    action: Name = None,
    newest: bool = False,
    before: Before = None,
    actor: Name = None,
    since: Name = None,
    until: Name = None,
) -> list[views.AuditView]:
    """Return the first rows after the id `after`, or else the `newest` rows, oldest first.

    A `workload` is an id, or a name, which stands for all that have had it. `actor` is a part of
    one. `since` and `until` are days in the config's time zone, and both are included.
    """
    zone = installation.fleet.config.time_zone
    if team is not None:
        caller.require(team, "viewer")
    teams = caller.teams if team is None else [team]
    with installation.reading() as connection:
        # To an auditor, an empty answer for a mistyped name would say that nothing had happened.
        known = installation.fleet.config.team_names
        if team is not None and team not in known and not audit_log.has_rows(connection, team):
            hint = near_miss(team, filter(caller.may, known))
            raise InputError(f"There is no team {team[:80]!r}. {hint}")
        found = queries.find_workload(connection, workload, among=teams).job if workload else None
        is_id = found is not None and found.id == workload
        return audit_log.page(
            connection,
            after,
            limit,
            workload=workload if is_id else None,
            named=None if is_id else workload,
            action=action,
            teams=teams,
            newest=newest,
            before=before,
            actor=actor,
            since=_bounds_of(since, zone)[0] if since else None,
            until=_bounds_of(until, zone)[1] if until else None,
        )


def _bounds_of(day: str, zone: str) -> tuple[float, float]:
    try:
        return day_bounds(day.strip(), zone)
    except (ValueError, OverflowError):
        raise InputError(f"{day[:40]!r} is not a day. Write it like 2026-01-31.") from None


@router.get("/audit/head", dependencies=[AUDITOR])
def head(installation: CurrentInstallation) -> dict[str, str]:
    """Return the log's head. Keep it where the database's owner can't change it."""
    with installation.reading() as connection:
        return {"head": str(audit_log.head(connection))}


@router.get("/audit/verify", dependencies=[AUDITOR])
def verify_log(
    installation: CurrentInstallation,
    head: Name = None,
    after: Annotated[int | None, Query(gt=-(2**63), lt=2**63)] = None,
    limit: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
) -> views.VerdictView:
    """Verify the whole log, or `limit` rows of it.

    With `limit`, call again with `after` set to the last row, until fewer rows come back.
    """
    kept = {} if head is None else {KEPT_HEAD: parse_head(head)}
    with installation.reading() as connection:
        heads = {"the database's own head": audit_log.head(connection)} | kept
        start = None if after is None else audit_log.head_at(connection, after)
        return verify(audit_log.every_row(connection, after, limit), heads, start, limit)


@router.get("/audit/residency/{dataset}", dependencies=[AUDITOR])
def residency(installation: CurrentInstallation, dataset: str) -> views.ResidencyView:
    """Return every place where the dataset, its views or anything made from them has been."""
    config, family = installation.fleet.config, [dataset]
    while (entry := config.datasets.get(family[-1])) and entry.view and entry.view not in family:
        family.append(entry.view)
    with installation.reading() as connection:
        places = dataset_locations.places(connection, config, family)
    if dataset not in config.datasets and not places:
        hint = near_miss(dataset, config.datasets)
        raise NotFoundError(f"There is no dataset {dataset[:80]!r}. {hint}")
    tier = config.datasets[dataset].tier if dataset in config.datasets else None
    return views.ResidencyView(dataset=dataset, tier=tier, places=places)


@router.get("/alerts")
def list_alerts(
    installation: CurrentInstallation, caller: Viewer, limit: Limit = 100
) -> list[views.AlertView]:
    """List the newest alerts, oldest first."""
    with installation.reading() as connection:
        found = alerts.newest(connection, caller.teams, limit)
    for delivery in (sent for alert in found for sent in alert["deliveries"]):
        # A failure may name the server's own files and hosts.
        delivery["error"] = delivery["error"] if caller.is_admin else None
    return found


@router.post("/alerts/test", dependencies=[ADMIN])
def try_alerts(installation: CurrentInstallation) -> list[views.DeliveryView]:
    """Send one test message to every channel."""
    return installation.alert_sender.try_channels()
