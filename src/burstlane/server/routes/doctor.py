"""`burstlane doctor` calls these routes. A failure stored here keeps restricted data off a path."""

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Body, Query
from pydantic import BaseModel, Field

from burstlane.control.act.enrolment import is_bridged
from burstlane.control.context import contact_for
from burstlane.control.stores.pool_stores import as_found
from burstlane.db import queries
from burstlane.model.api.doctor import ExamView, Level, finding
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.events import PathChecked
from burstlane.operations.doctor import checks
from burstlane.operations.doctor.bridge_health import health
from burstlane.operations.doctor.direct_health import check_direct_pools
from burstlane.operations.doctor.join_health import check_joining
from burstlane.operations.doctor.setup_report import describe_setup
from burstlane.policy.state import topics
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import AUDITOR, Admin

router = APIRouter(prefix="/doctor")

# The checks on which the safety of data depends. A missing quota or price puts none at risk.
_OF_A_PATH = ("bridge", "network", "store", "node", "isolation")
_BOOT_LOG_CHARACTERS = 200_000
_OF_THE_BRIDGE = {"server": "tls", "engine": "list"}


class CheckResult(BaseModel):
    """This is the outcome of one check, in one pool or for the installation."""

    check: str = Field(max_length=100)
    pool: str | None = Field(max_length=200)
    level: Level
    detail: str


@router.post("/exam")
def examine(installation: CurrentInstallation, caller: Admin) -> ExamView:
    """Run every check that needs no job."""
    stores, adapters = installation.stores, installation.loop.adapters
    places = installation.maintenance.locate(stores)
    with installation.reading() as connection:
        fleet = as_found(connection, adapters.fleet)
    config, contact = (
        fleet.config,
        contact_for(installation.database, installation.home, installation.url, ""),
    )
    bridge = health(installation.database, config, contact, time.time())
    findings = [
        *checks.of_clouds(adapters.clouds),
        *checks.of_nodes(fleet),
        *checks.timed(check_joining(fleet, adapters.engines)),
        *checks.timed(checks.of_stores(fleet, stores, places)),
        *checks.timed(check_direct_pools(config)),
    ]
    broken = " ".join(result.detail for result in bridge if result.level == "failure")
    as_one = finding("bridge", None, "failure" if broken else "ok", broken)
    _store(
        installation,
        caller.actor,
        (CheckResult.model_validate(result) for result in [*findings, as_one]),
    )
    findings += [
        finding(
            _OF_THE_BRIDGE.get(result.check, result.check),
            None,
            result.level,
            result.detail,
            result.fix,
        )
        for result in bridge
    ]
    findings += [
        finding("config", None, "warning", warning, "Change the config, and run `burstlane up`.")
        for warning in config.warnings()
    ]
    most = {name: team.most_gpus(may_borrow=False) for name, team in config.teams.items()}
    return ExamView(
        findings=findings,
        pools=[*checks.probe_pools(fleet)],
        teams=[team for team in config.team_names if config.enforces(team)],
        quotas={name: gpus for name, gpus in most.items() if gpus is not None},
        currency=config.currency,
        setup=describe_setup(config),
    )


@router.get("/boot-log")
def boot_log(
    installation: CurrentInstallation, caller: Admin, node: Annotated[str, Query(max_length=200)]
) -> str:
    """Return the end of what a direct node said as it failed to start, or "" if it left no log."""
    # Looked up among those that exist, so that a name can't lead out of the folder.
    logs = {file.stem: file for file in installation.home.boot_logs.glob("*.log")}
    with suppress(KeyError, FileNotFoundError):
        return logs[node].read_text(errors="replace")[-_BOOT_LOG_CHARACTERS:]
    return ""


@router.post("/results")
def report(
    installation: CurrentInstallation,
    caller: Admin,
    results: Annotated[list[CheckResult], Body(max_length=10_000)],
) -> dict[str, str]:
    """Store what the probes found, and answer as `/doctor/failures` does. A pass clears a
    failure.
    """
    if unknown := {result.pool for result in results} - {None, *installation.fleet.config.pools}:
        raise InputError(f"There is no pool {min(map(str, unknown))!r}. Run `doctor` again.")
    _store(installation, caller.actor, results)
    return failures(installation)


@router.get("/failures", dependencies=[AUDITOR])
def failures(installation: CurrentInstallation) -> dict[str, str]:
    """Return the failed checks by `pool/check`. Those pools take no restricted data."""
    with installation.reading() as connection:
        failed = queries.facts_on(connection, topics.FAILED_CHECKS)
    pools = installation.fleet.config.pools
    return {key: detail for key, detail in failed.items() if key.partition("/")[0] in pools}


def _store(installation: Installation, actor: str, results: Iterable[CheckResult]) -> None:
    """Tell the loop the outcome of each check on which the safety of data depends."""
    verdicts: dict[tuple[str, str | None], str | None] = {}
    for result in results:
        if result.check in _OF_A_PATH and result.level in ("ok", "failure"):
            failure = result.detail[:500] if result.level == "failure" else None
            verdicts[result.check, result.pool] = (
                verdicts.get((result.check, result.pool)) or failure
            )
    config, now = installation.fleet.config, time.time()
    installation.loop.inbox.append(
        [
            PathChecked(now, check, _pools_behind(config, check, pool), failure, actor)
            for (check, pool), failure in verdicts.items()
        ]
    )


def _pools_behind(config: Config, check: str, pool: str | None) -> tuple[str, ...]:
    """Return the pools whose data depends on this check."""
    if check == "bridge":
        return tuple(name for name in config.pools if is_bridged(config, name))
    if check == "isolation":  # Rented nodes are on their cluster's network too.
        return tuple(name for name in config.pools if config.engine_pool(name) == pool)
    if pool is None:
        return tuple(name for name, settings in config.pools.items() if not settings.store)
    return (pool,)
