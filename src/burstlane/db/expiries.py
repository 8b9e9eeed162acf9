"""This module records which parts of ended workloads have expired.

An expiry is written down first, and the files are deleted later.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from itertools import product

from sqlalchemy import Connection, delete, exists, insert, select, update

from burstlane.db import queries, tables
from burstlane.db.books import audit_log
from burstlane.db.codec import decode, encode
from burstlane.db.event_names import STORED_NAMES
from burstlane.model.config.retention import PARTS, Part, Retention, in_words
from burstlane.model.errors import NotFoundError
from burstlane.model.events import Submission, Submitted
from burstlane.model.units import format_duration
from burstlane.policy.state.records import Workload

_ROWS, _WORKLOADS = tables.expiries.c, tables.workloads.c
# A later job needs these parts. Each set has `workloads`, whose attempts say where the files are.
_INPUTS: tuple[Part, ...] = ("outputs", "workloads")
_CHECKPOINTS: tuple[Part, ...] = ("checkpoints", "workloads")
_KEPT_BY_A_RETRY: tuple[Part, ...] = ("outputs", "checkpoints", "workloads")
# An expired workload's keys are blanked to these. It stays a valid workload, for the books, and
# for `recover` if a later stage names it.
_BLANK: dict[str, object] = {
    "run": "false",
    "setup": None,
    "requirements": (),
    "env": {},
    "sidecars": (),
}


def of(connection: Connection, job: Submission) -> dict[Part, str]:
    """Return a sentence for each part of the workload that has expired."""
    rows = connection.execute(select(_ROWS.part, _ROWS.at).where(_ROWS.workload == job.id))
    return {part: in_words(job.name, part, at) for part, at in rows}


def require(connection: Connection, job: Submission, part: Part) -> None:
    """Raise NotFoundError if this part of the workload has expired."""
    if words := of(connection, job).get(part):
        raise NotFoundError(words)


def why_gone(
    connection: Connection, workload: Workload, part: Part, retention: Retention, now: float
) -> str | None:
    """Return why new work can't rely on this part of a workload, or None if it can.

    A part that is past its period counts as gone even if that is not written down: a backup that
    has been restored does not know what was deleted after it was taken.
    """
    if words := of(connection, workload.job).get(part):
        return words
    period = retention.period(part)
    if period and workload.ended_at is not None and workload.ended_at + period <= now:
        return in_words(workload.job.name, part, workload.ended_at + period)
    return None


def due(connection: Connection, retention: Retention, now: float) -> list[str]:
    """Return the workloads with a part that is past its period but is not yet marked as expired."""
    found: set[str] = set()
    for part in PARTS:
        if period := retention.period(part):
            marked = exists().where(_ROWS.workload == _WORKLOADS.id, _ROWS.part == part)
            query = select(_WORKLOADS.id).where(_WORKLOADS.ended_at <= now - period, ~marked)
            found.update(connection.execute(query).scalars())
    return sorted(found)


def mark(
    connection: Connection,
    ids: Collection[str],
    retention: Retention,
    now: float,
    live: Iterable[Submission],
) -> None:
    """Mark the parts of these workloads that are past their period as expired, and audit that.

    A part is kept if live work, or a submission that is still in the inbox, is going to read it.
    """
    inbox_rows = select(tables.inbox.c.data).where(tables.inbox.c.kind == STORED_NAMES[Submitted])
    unread = [decode(Submitted, data).job for data in connection.execute(inbox_rows).scalars()]
    needed = _needed_by([*live, *unread]) | _kept_by_retries(connection, ids)
    marks = connection.execute(select(_ROWS.workload, _ROWS.part).where(_ROWS.workload.in_(ids)))
    marked, rows, entries = {tuple(row) for row in marks}, [], []
    columns = _WORKLOADS.id, _WORKLOADS.name, _WORKLOADS.team, _WORKLOADS.ended_at
    for workload in connection.execute(select(*columns).where(_WORKLOADS.id.in_(ids))).all():
        periods = {
            part: period
            for part in PARTS
            if (period := retention.period(part)) and workload.ended_at <= now - period
            if (workload.id, part) not in marked and (workload.id, part) not in needed
        }
        if not periods:
            continue
        rows += [
            {"workload": workload.id, "part": part, "at": now, "deleted": False} for part in periods
        ]
        what = "" if "workloads" in periods else f"the {' and '.join(periods)} of "
        details = {part: format_duration(period) for part, period in periods.items()}
        about = {"team": workload.team, "workload": workload.id, "details": details}
        entries.append(
            {"at": now, "action": "expire", "message": f"{what}{workload.name} expired"} | about
        )
    if rows:
        connection.execute(insert(tables.expiries), rows)
        audit_log.append(connection, entries)


def _needed_by(jobs: Iterable[Submission]) -> set[tuple[str, Part]]:
    """Return the workloads and parts that these jobs read, start from or keep."""
    needed: set[tuple[str, Part]] = set()
    for job in jobs:
        needed.update(product(job.after, _INPUTS))
        needed.update(product(job.continues.kept_jobs, _KEPT_BY_A_RETRY))
        if source := job.continues.checkpoints_of:
            needed.update(product([source], _CHECKPOINTS))
    return needed


def _kept_by_retries(connection: Connection, ids: Collection[str]) -> set[tuple[str, Part]]:
    """Return the parts that belong to a `retry --failed` too, and so last as long as its own."""
    # A retry has the name of the job that it runs again.
    names = select(_WORKLOADS.name).where(_WORKLOADS.id.in_(ids))
    keeps_some = _WORKLOADS.job.contains('"kept_attempts":["', autoescape=True)
    retries = select(_WORKLOADS.job).where(_WORKLOADS.name.in_(names), keeps_some)
    needed: set[tuple[str, Part]] = set()
    for data in connection.execute(retries).scalars().all():
        retry = decode(Submission, data)
        expired = of(connection, retry)
        parts = [part for part in _KEPT_BY_A_RETRY if part not in expired]
        needed.update(product(retry.continues.kept_jobs, parts))
    return needed


def undeleted(connection: Connection) -> dict[str, list[Part]]:
    """Return the parts that have expired but whose files are still there, by workload."""
    found: dict[str, list[Part]] = {}
    for name, part in connection.execute(select(_ROWS.workload, _ROWS.part).where(~_ROWS.deleted)):
        found.setdefault(name, []).append(part)
    return found


def finish(connection: Connection, workload: str, parts: Collection[Part]) -> None:
    """Record that these parts' files are deleted, and strip an expired workload's rows.

    Call it only once the files are gone, since the attempts' rows say where they are.
    """
    these = _ROWS.workload == workload, _ROWS.part.in_(parts)
    connection.execute(update(tables.expiries).where(*these), {"deleted": True})
    if "workloads" not in parts:
        return
    for table in (tables.tasks, tables.attempts, tables.member_use):
        connection.execute(delete(table).where(table.c.workload == workload))
    stored = queries.find_workload(connection, workload)
    job = replace(stored.job, spec=stored.job.spec.model_copy(update=_BLANK), warnings=())
    rest = replace(stored, decision=None, message=None, warnings=())
    row = update(tables.workloads).where(_WORKLOADS.id == workload)
    connection.execute(row, {"job": encode(job), "data": encode(rest)})
