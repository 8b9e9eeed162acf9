"""For operators: the servers, and the pause after a restore."""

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
def list_servers(here: CurrentInstallation) -> list[PeerView]:
    """Answers even while no server leads."""
    with here.database.reading() as connection:
        lead, rows = servers.lead(connection), servers.listing(connection)

    def role(row: Any) -> str:
        if here.leadership and row.silent_s >= servers.SILENCE_S:
            return "silent"
        return "standby" if here.leadership and row.id != lead.leader else "leader"

    return [
        PeerView(
            role=role(it),
            url=it.url,
            host=it.host,
            pid=it.pid,
            version=it.version,
            config=it.config,
        )
        for it in rows
    ]


@router.get("/recovery", dependencies=[AUDITOR])
def recovery(here: CurrentInstallation) -> RecoveryView:
    """Whether the installation is paused, and what was found since it was last restored."""
    with here.database.reading() as connection:
        return _view(here, queries.facts_on(connection, topics.RECOVERY))


@router.post("/recovery/resume")
def resume(
    here: CurrentInstallation, caller: Admin, force: Annotated[bool, Body(embed=True)] = False
) -> RecoveryView:
    """After one more look at everything. If a look fails, it stays paused unless forced."""
    with here.database.writing() as connection:
        message = "asked to resume" + (", by force" if force else "")
        record(connection, "resume-request", message, actor=caller.actor)
    here.loop.inbox.append([ResumeRequested(time.time(), secrets.token_hex(8), force)])
    deadline = time.monotonic() + _RESUME_WITHIN_S
    while time.monotonic() < deadline:
        with here.reading() as connection:
            facts = queries.facts_on(connection, topics.RECOVERY)
        if "resume" not in facts:
            return _view(here, facts)
        time.sleep(0.1)
    raise BurstlaneError(
        f"It is still reconciling after {_RESUME_WITHIN_S}s, and resumes by itself if that goes "
        "well. Follow it with `burstlane resume --dry-run`."
    )


def _view(here: Installation, facts: dict[str, Any]) -> RecoveryView:
    paused, looks = facts.get("paused"), []
    for name in sources(here.fleet.config):
        look = facts.get(f"source/{name}", {})
        if look or paused:
            at, notes = timestamp(look.get("at")), look.get("notes", [])
            looks.append(LookView(source=name, at=at, error=look.get("error"), notes=notes))
    taken = timestamp(paused["taken_at"]) if paused else None
    return RecoveryView(paused=bool(paused), backup_taken=taken, looks=looks)
