"""The audit log and the alerts. A caller sees only their teams' rows."""

from typing import Annotated

from fastapi import APIRouter, Query

from burstlane.db import queries
from burstlane.db.books import alerts, audit_log, dataset_locations
from burstlane.model.api import books as views
from burstlane.model.audit_chain import KEPT_HEAD, parse_head, verify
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
    here: CurrentInstallation,
    caller: Viewer,
    after: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    limit: Limit = MAX_PAGE,
    workload: Name = None,
    team: Name = None,
    action: Name = None,
    newest: bool = False,
    before: Before = None,
) -> list[views.AuditView]:
    """Oldest first: the first rows after the id `after`, or the `newest`."""
    if team is not None:
        caller.require(team, "viewer")
    teams = caller.teams if team is None else [team]
    with here.reading() as connection:
        # To an auditor, an empty answer for a mistyped name would say that nothing had happened.
        known = here.fleet.config.team_names
        if team is not None and team not in known and not audit_log.has_rows(connection, team):
            hint = near_miss(team, filter(caller.may, known))
            raise InputError(f"There is no team {team[:80]!r}. {hint}")
        about = workload and queries.find_workload(connection, workload, among=teams).job.id
        return audit_log.page(
            connection,
            after,
            limit,
            workload=about,
            action=action,
            teams=teams,
            newest=newest,
            before=before,
        )


@router.get("/audit/head", dependencies=[AUDITOR])
def head(here: CurrentInstallation) -> dict[str, str]:
    """Keep it where the database's owner can't change it."""
    with here.reading() as connection:
        return {"head": str(audit_log.head(connection))}


@router.get("/audit/verify", dependencies=[AUDITOR])
def verify_log(
    here: CurrentInstallation,
    head: Name = None,
    after: Annotated[int | None, Query(gt=-(2**63), lt=2**63)] = None,
    limit: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
) -> views.VerdictView:
    """The whole log, or `limit` rows of it: then go on `after` the last, until fewer come back."""
    kept = {} if head is None else {KEPT_HEAD: parse_head(head)}
    with here.reading() as connection:
        heads = {"the database's own head": audit_log.head(connection)} | kept
        start = None if after is None else audit_log.head_at(connection, after)
        return verify(audit_log.every_row(connection, after, limit), heads, start, limit)


@router.get("/audit/residency/{dataset}", dependencies=[AUDITOR])
def residency(here: CurrentInstallation, dataset: str) -> views.ResidencyView:
    """Every place where the dataset, its views or anything made from them has been."""
    config, family = here.fleet.config, [dataset]
    while (it := config.datasets.get(family[-1])) and it.view and it.view not in family:
        family.append(it.view)
    with here.reading() as connection:
        places = dataset_locations.places(connection, config, family)
    if dataset not in config.datasets and not places:
        hint = near_miss(dataset, config.datasets)
        raise NotFoundError(f"There is no dataset {dataset[:80]!r}. {hint}")
    tier = config.datasets[dataset].tier if dataset in config.datasets else None
    return views.ResidencyView(dataset=dataset, tier=tier, places=places)


@router.get("/alerts")
def list_alerts(
    here: CurrentInstallation, caller: Viewer, limit: Limit = 100
) -> list[views.AlertView]:
    """The newest, oldest first."""
    with here.reading() as connection:
        found = alerts.newest(connection, caller.teams, limit)
    for delivery in (it for alert in found for it in alert["deliveries"]):
        # A failure may name the server's own files and hosts.
        delivery["error"] = delivery["error"] if caller.is_admin else None
    return found


@router.post("/alerts/test", dependencies=[ADMIN])
def try_alerts(here: CurrentInstallation) -> list[views.DeliveryView]:
    """Sends a test message to every channel, once."""
    return here.courier.try_channels()
