"""These routes list the servers, and end the pause after a restore."""

import secrets
import time
from typing import Annotated, Any

from fastapi import APIRouter, Body

from burstlane.db import queries, servers
from burstlane.db.books.audit_log import record
from burstlane.model.api.workloads import LookView, PeerView, RecoveryView, timestamp
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import ResumeRequested
from burstlane.policy.state import topics
from burstlane.policy.transitions.recovery import sources
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import AUDITOR, Admin

router = APIRouter()

_RESUME_WITHIN_S = 75


@router.get("/servers", dependencies=[AUDITOR])
def list_servers(installation: CurrentInstallation) -> list[PeerView]:
    """List the servers with their roles. This answers even while no server leads."""
    with installation.database.reading() as connection:
        lead, rows = servers.lead(connection), servers.listing(connection)

    def role(row: Any) -> str:
        if installation.leadership and row.silent_s >= servers.SILENCE_S:
            return "silent"
        return "standby" if installation.leadership and row.id != lead.leader else "leader"

    return [
        PeerView(
            role=role(row),
            url=row.url,
            host=row.host,
            pid=row.pid,
            version=row.version,
            config=row.config,
        )
        for row in rows
    ]


@router.get("/recovery", dependencies=[AUDITOR])
def recovery(installation: CurrentInstallation) -> RecoveryView:
    """Return whether the installation is paused, and what was found since it was last restored."""
    with installation.database.reading() as connection:
        return _view(installation, queries.facts_on(connection, topics.RECOVERY))


@router.post("/recovery/resume")
def resume(
    installation: CurrentInstallation,
    caller: Admin,
    force: Annotated[bool, Body(embed=True)] = False,
) -> RecoveryView:
    """Compare the clouds and the store with the records once more, and then resume.

    If one of them can't be read, the installation stays paused unless `force` is given.
    """
    with installation.database.writing() as connection:
        message = "asked to resume" + (", by force" if force else "")
        record(connection, "resume-request", message, actor=caller.actor)
    installation.loop.inbox.append([ResumeRequested(time.time(), secrets.token_hex(8), force)])
    deadline = time.monotonic() + _RESUME_WITHIN_S
    while time.monotonic() < deadline:
        with installation.reading() as connection:
            facts = queries.facts_on(connection, topics.RECOVERY)
        if "resume" not in facts:
            return _view(installation, facts)
        time.sleep(0.1)
    raise BurstlaneError(
        f"It is still reconciling after {_RESUME_WITHIN_S}s, and resumes by itself if that goes "
        "well. Follow it with `burstlane resume --dry-run`."
    )


def _view(installation: Installation, facts: dict[str, Any]) -> RecoveryView:
    paused, looks = facts.get("paused"), []
    for name in sources(installation.fleet.config):
        comparison = facts.get(f"source/{name}", {})
        if comparison or paused:
            at, notes = timestamp(comparison.get("at")), comparison.get("notes", [])
            looks.append(LookView(source=name, at=at, error=comparison.get("error"), notes=notes))
    taken = timestamp(paused["taken_at"]) if paused else None
    return RecoveryView(paused=bool(paused), backup_taken=taken, looks=looks)
