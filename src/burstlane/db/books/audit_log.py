"""This module appends to the audit log, in which each row's hash covers the row before it."""

import json
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, cast

from sqlalchemy import Column, Connection, MetaData, Table, insert, inspect, select, update

from burstlane.db import tables
from burstlane.model.api.books import AuditView
from burstlane.model.api.workloads import timestamp
from burstlane.model.audit_chain import Head, hash_of

# This is the actor of whatever the controller does by itself.
CONTROLLER = "burstlane"
MAX_TEXT = 20_000

_TEXTS = ("action", "message", "actor", "team", "workload", "pool", "node", "region", "country")
# One database or the other would refuse these characters, or change them after hashing.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")
_ROWS = tables.audit.c
_HEAD = select(tables.audit_head.c.rows, tables.audit_head.c.hash)
# Writers take turns, so rows commit in order and a reader that pages by id misses none.
_LOCKED_HEAD = _HEAD.with_for_update()
_INSERT, _MOVE_HEAD = insert(tables.audit), update(tables.audit_head)
_SET_ASIDE = Table(
    "audit_before_restore",
    MetaData(),
    *(Column(column.name, column.type) for column in _ROWS),
    prefixes=["TEMPORARY"],
)


def record(
    connection: Connection, action: str, message: str, *, at: float | None = None, **about: Any
) -> None:
    """Append one row from outside the control loop.

    It holds up other writers until the commit, so call it last in a transaction. `about` may have
    `actor`, `team`, `workload`, `pool`, `node`, `region`, `country` and `details`.
    """
    entry = {"at": time.time() if at is None else at, "action": action, "message": message}
    append(connection, [entry | about])


def append(connection: Connection, entries: Sequence[Mapping[str, Any]]) -> None:
    """Number the entries, chain their hashes to the log's last row, and store them."""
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
    """Return the number and hash of the log's last row."""
    return Head(*connection.execute(_HEAD).one())


def set_aside(connection: Connection) -> None:
    """Copy the log, if there is one, to a temporary table before a restore replaces it."""
    _SET_ASIDE.create(connection)
    if inspect(connection).has_table(tables.audit.name):
        connection.execute(insert(_SET_ASIDE).from_select(_ROWS.keys(), select(tables.audit)))


def put_back_later_rows(connection: Connection) -> None:
    """Append the rows that were set aside and come after the restored log's last.

    Nothing is kept of a log that lacks that row, such as another installation's.
    """
    old, (number, last_hash) = _SET_ASIDE.c, head(connection)
    shared = select(old.id).where(old.id == number, old.hash == last_hash)
    if connection.execute(shared).first():
        later = select(_SET_ASIDE).where(old.id > number)
        connection.execute(_INSERT.from_select(_ROWS.keys(), later))
        last = connection.execute(select(old.id, old.hash).order_by(old.id.desc()).limit(1)).one()
        connection.execute(_MOVE_HEAD, {"rows": last.id, "hash": last.hash})
    _SET_ASIDE.drop(connection)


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
    named: str | None = None,
    actor: str | None = None,
    since: float | None = None,
    until: float | None = None,
) -> list[AuditView]:
    """Return up to `limit` matching rows with an id above `after`, oldest first.

    They are the first that match or, with `newest`, the last. `workload` is an id, `named` the name
    of any number of workloads, and `actor` a part of one, in any case.
    """
    query = select(tables.audit).where(_ROWS.id > after).limit(limit)
    if before is not None:
        query = query.where(_ROWS.id < before)
    if workload:
        query = query.where(_ROWS.workload == workload)
    if named:
        ids = select(tables.workloads.c.id).where(tables.workloads.c.name == named)
        query = query.where(_ROWS.workload.in_(ids))
    if action:
        query = query.where(_ROWS.action == action.strip().lower())
    if actor:
        query = query.where(_ROWS.actor.icontains(actor.strip(), autoescape=True))
    if since is not None:
        query = query.where(_ROWS.at >= since)
    if until is not None:
        query = query.where(_ROWS.at < until)
    if teams is not None:
        query = query.where(_ROWS.team.in_(teams))
    found = connection.execute(query.order_by(_ROWS.id.desc() if newest else _ROWS.id))
    rows = [_view(row._asdict()) for row in found]
    return rows[::-1] if newest else rows


def head_at(connection: Connection, number: int) -> Head:
    """Return the number and hash of one row. The hash is empty if there is no such row."""
    found = connection.execute(select(_ROWS.hash).where(_ROWS.id == number)).scalar()
    return Head(number, found or "")


def has_rows(connection: Connection, team: str) -> bool:
    return bool(connection.execute(select(_ROWS.id).where(_ROWS.team == team).limit(1)).first())


def every_row(
    connection: Connection, after: int | None = None, limit: int | None = None
) -> Iterator[AuditView]:
    """Yield the rows in order, without holding them all in memory."""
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
    """Return the text as both databases will store it, so that its hash still matches later."""
    return text and _UNSTORABLE.sub("\ufffd", text[:MAX_TEXT])
