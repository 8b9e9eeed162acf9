"""This module stores alerts, and tracks their delivery to each channel."""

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
    """Store new alerts, with a pending delivery for each of their channels.

    Call it in the transaction that marks them as raised, so a crash neither loses nor repeats one.
    """
    for entry in entries:
        row = {
            "at": entry.at,
            "key": entry.key,
            "kind": entry.kind,
            "message": entry.message,
            "team": entry.team,
        }
        details = json.dumps(
            {"workload": entry.workload, "pool": entry.pool} | (entry.details or {})
        )
        statement = insert(tables.alerts).returning(_ALERTS.id)
        number = connection.execute(statement, row | {"details": details}).scalar_one()
        waiting = {"alert": number, "state": "pending", "tries": 0, "due_at": 0.0}
        if channels := settings.channels_for(entry.team, (entry.details or {}).get("channel")):
            rows = [waiting | {"channel": name} for name in channels]
            connection.execute(insert(tables.deliveries), rows)


def newest(connection: Connection, teams: Collection[str] | None, limit: int) -> list[AlertView]:
    """Return the newest `limit` alerts, oldest first. If `teams` is given, return only theirs."""
    query = select(tables.alerts).order_by(_ALERTS.id.desc()).limit(limit)
    rows = connection.execute(
        query if teams is None else query.where(_ALERTS.team.in_(teams))
    ).all()
    sent = defaultdict(list)
    their_deliveries = select(tables.deliveries).where(
        _DELIVERIES.alert.in_([row.id for row in rows])
    )
    for delivery in connection.execute(their_deliveries.order_by(_DELIVERIES.channel)):
        sent[delivery.alert].append(
            DeliveryView(
                channel=delivery.channel,
                state=delivery.state,
                tries=delivery.tries,
                error=delivery.error,
            )
        )
    return [view(row, sent[row.id]) for row in reversed(rows)]


def due(connection: Connection, now: float, limit: int, but: Collection[str]) -> list[Any]:
    """Return the deliveries that are due, other than those to the channels in `but`.

    Each is an alert's row, with the delivery's `channel` and `tries` added.
    """
    query = select(tables.alerts, _DELIVERIES.channel, _DELIVERIES.tries).where(
        _DELIVERIES.state == "pending",
        _DELIVERIES.due_at <= now,
        _DELIVERIES.channel.not_in(but),
        _DELIVERIES.alert == _ALERTS.id,
    )
    return list(connection.execute(query.order_by(_ALERTS.id).limit(limit)))


def claim(connection: Connection, row: Any, until: float) -> bool:
    """Return whether this server is the one to make the delivery's next try.

    If it dies meanwhile, another server tries at `until`.
    """
    untried = _update_of_delivery(row).where(
        _DELIVERIES.tries == row.tries, _DELIVERIES.state == "pending"
    )
    return bool(connection.execute(untried.values(tries=row.tries + 1, due_at=until)).rowcount)


def settle(connection: Connection, row: Any, state: str, error: str | None, due_at: float) -> None:
    """Record how a try ended, and when the next one is due."""
    connection.execute(_update_of_delivery(row).values(state=state, error=error, due_at=due_at))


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


def _update_of_delivery(row: Any) -> Any:
    """Return an UPDATE of the one delivery that a row from `due` stands for."""
    which = (_DELIVERIES.alert == row.id, _DELIVERIES.channel == row.channel)
    return update(tables.deliveries).where(*which)
