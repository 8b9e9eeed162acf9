"""Alerts, and what is left to do to deliver them."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from sqlalchemy import Connection, insert, select, update

from burstlane.db import tables
from burstlane.model.api.books import AlertView, DeliveryView
from burstlane.model.api.workloads import timestamp
from burstlane.model.config.books import Alerts
from burstlane.policy.state.journal import AlertEntry

_ALERTS, _DELIVERIES = tables.alerts.c, tables.deliveries.c


def store(connection: Connection, entries: Iterable[AlertEntry], settings: Alerts) -> None:
    """In the transaction that marks them as raised, so a crash neither loses nor repeats one."""
    for it in entries:
        row = {"at": it.at, "key": it.key, "kind": it.kind, "message": it.message, "team": it.team}
        details = json.dumps({"workload": it.workload, "pool": it.pool} | (it.details or {}))
        statement = insert(tables.alerts).returning(_ALERTS.id)
        number = connection.execute(statement, row | {"details": details}).scalar_one()
        waiting = {"alert": number, "state": "pending", "tries": 0, "due_at": 0.0}
        if channels := settings.channels_for(it.team):
            rows = [waiting | {"channel": name} for name in channels]
            connection.execute(insert(tables.deliveries), rows)


def newest(connection: Connection, teams: Collection[str] | None, limit: int) -> list[AlertView]:
    """Oldest first."""
    query = select(tables.alerts).order_by(_ALERTS.id.desc()).limit(limit)
    rows = connection.execute(
        query if teams is None else query.where(_ALERTS.team.in_(teams))
    ).all()
    sent = defaultdict(list)
    theirs = select(tables.deliveries).where(_DELIVERIES.alert.in_([row.id for row in rows]))
    for it in connection.execute(theirs.order_by(_DELIVERIES.channel)):
        sent[it.alert].append(
            DeliveryView(channel=it.channel, state=it.state, tries=it.tries, error=it.error)
        )
    return [view(row, sent[row.id]) for row in reversed(rows)]


def due(connection: Connection, now: float, limit: int, but: Collection[str]) -> list[Any]:
    """Alerts' rows, each with a `channel` that is not among `but`, and its `tries`."""
    query = select(tables.alerts, _DELIVERIES.channel, _DELIVERIES.tries).where(
        _DELIVERIES.state == "pending",
        _DELIVERIES.due_at <= now,
        _DELIVERIES.channel.not_in(but),
        _DELIVERIES.alert == _ALERTS.id,
    )
    return list(connection.execute(query.order_by(_ALERTS.id).limit(limit)))


def claim(connection: Connection, row: Any, until: float) -> bool:
    """Whether this server is the one to make the next try. If it dies, another does at `until`."""
    untried = _of(row).where(_DELIVERIES.tries == row.tries, _DELIVERIES.state == "pending")
    return bool(connection.execute(untried.values(tries=row.tries + 1, due_at=until)).rowcount)


def settle(connection: Connection, row: Any, state: str, error: str | None, due_at: float) -> None:
    connection.execute(_of(row).values(state=state, error=error, due_at=due_at))


def view(row: Any, deliveries: list[DeliveryView]) -> AlertView:
    return AlertView(
        id=row.id,
        key=row.key,
        at=timestamp(row.at),
        kind=row.kind,
        team=row.team,
        message=row.message,
        details=json.loads(row.details),
        deliveries=deliveries,
    )


def _of(row: Any) -> Any:
    which = (_DELIVERIES.alert == row.id, _DELIVERIES.channel == row.channel)
    return update(tables.deliveries).where(*which)
