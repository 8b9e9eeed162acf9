"""Appending to the audit log, and reading it back."""

import json
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

from sqlalchemy import Connection, insert, select, update

from burstlane.db import tables
from burstlane.model.api.books import AuditView
from burstlane.model.api.workloads import timestamp
from burstlane.model.audit_chain import Head, hash_of

# The actor of what the controller does by itself.
CONTROLLER = "burstlane"
MAX_TEXT = 20_000

_TEXTS = ("action", "message", "actor", "team", "workload", "pool", "node", "region", "country")
# What one database or the other would refuse, or change after it had been hashed.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ROWS = tables.audit.c
_HEAD = select(tables.audit_head.c.rows, tables.audit_head.c.hash)
# Writers take turns, so rows commit in order and a reader that pages by id misses none.
_LOCKED_HEAD = _HEAD.with_for_update()
_INSERT, _MOVE_HEAD = insert(tables.audit), update(tables.audit_head)


def record(
    connection: Connection, action: str, message: str, *, at: float | None = None, **about: Any
) -> None:
    """One row, from outside the loop. It holds up other writers, so do it last in a transaction.

    `about` may have `actor`, `team`, `workload`, `pool`, `node`, `region`, `country`, `details`.
    """
    entry = {"at": time.time() if at is None else at, "action": action, "message": message}
    append(connection, [entry | about])


def append(connection: Connection, entries: Sequence[Mapping[str, Any]]) -> None:
    if not entries:
        return
    number, previous = connection.execute(_LOCKED_HEAD).one()
    rows = []
    for entry in entries:
        number += 1
        row: dict[str, Any] = {name: _storable(entry.get(name)) for name in _TEXTS}
        row["actor"] = row["actor"] or CONTROLLER
        details = json.dumps(entry["details"]) if entry.get("details") else None
        row |= {"id": number, "at": float(entry["at"]), "details": details, "previous": previous}
        row["hash"] = previous = hash_of(_view(row))
        rows.append(row)
    connection.execute(_INSERT, rows)
    connection.execute(_MOVE_HEAD, {"rows": number, "hash": previous})


def head(connection: Connection) -> Head:
    return Head(*connection.execute(_HEAD).one())


def page(
    connection: Connection,
    after: int,
    limit: int,
    *,
    workload: str | None = None,
    action: str | None = None,
    teams: Collection[str] | None = None,
    newest: bool = False,
    before: int | None = None,
) -> list[AuditView]:
    """Oldest first: the first `limit` that match, or the `newest`."""
    query = select(tables.audit).where(_ROWS.id > after).limit(limit)
    if before is not None:
        query = query.where(_ROWS.id < before)
    if workload:
        query = query.where(_ROWS.workload == workload)
    if action:
        query = query.where(_ROWS.action == action)
    if teams is not None:
        query = query.where(_ROWS.team.in_(teams))
    found = connection.execute(query.order_by(_ROWS.id.desc() if newest else _ROWS.id))
    rows = [_view(row._asdict()) for row in found]
    return rows[::-1] if newest else rows


def head_at(connection: Connection, number: int) -> Head:
    """With no such row its hash is empty, and nothing follows from that."""
    found = connection.execute(select(_ROWS.hash).where(_ROWS.id == number)).scalar()
    return Head(number, found or "")


def has_rows(connection: Connection, team: str) -> bool:
    return bool(connection.execute(select(_ROWS.id).where(_ROWS.team == team).limit(1)).first())


def every_row(
    connection: Connection, after: int | None = None, limit: int | None = None
) -> Iterator[AuditView]:
    query = select(tables.audit).order_by(_ROWS.id).limit(limit).execution_options(yield_per=2000)
    for row in connection.execute(query if after is None else query.where(_ROWS.id > after)):
        yield _view(row._asdict())


def _view(row: dict[str, Any]) -> AuditView:
    try:
        read = {"at": timestamp(row["at"]), "details": json.loads(row["details"] or "null")}
    except (ValueError, TypeError, OverflowError):
        # Only an edit can do this. The row is still shown, and no longer matches its hash.
        read = {"at": None, "details": {"unreadable": f"{row['at']} {row['details']}"}}
    return cast(AuditView, row | read)


def _storable(text: str | None) -> str | None:
    return text and _UNSTORABLE.sub("\ufffd", text[:MAX_TEXT])
