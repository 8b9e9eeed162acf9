"""This module keeps what each calling key has used of each service, by month."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from burstlane.db import tables
from burstlane.db.upserts import add_up
from burstlane.model.calendar import month_of
from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.served import Served

_SUMS = ("requests", "tokens", "busy_s")
_ROWS = tables.key_use.c


class KeyUse(NamedTuple):
    """This is what one key used of one service in a month."""

    month: str
    team: str
    service: str
    key: str = ""
    requests: int = 0
    tokens: int = 0
    busy_s: float = 0


def store(
    connection: Connection, counts: Iterable[Served], jobs: Mapping[str, Submission], config: Config
) -> None:
    """Add the requests to their keys' sums. Those that came with no key are under the empty one."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    for served in counts:
        if (job := jobs.get(served.workload)) and job.spec.kind == "service":
            month = month_of(served.at, config.time_zone)[0]
            names = {"month": month, "team": job.team, "service": job.name, "key": served.key}
            row = rows.setdefault(tuple(names.values()), names | dict.fromkeys(_SUMS, 0))
            row |= {name: row[name] + getattr(served, name) for name in _SUMS}
    if rows:
        connection.execute(add_up(tables.key_use, connection.dialect.name, _SUMS), [*rows.values()])


def read(
    connection: Connection, first: str, last: str, teams: Collection[str] | None
) -> list[KeyUse]:
    """Return the rows of the months from `first` to `last`, in the order of their names."""
    query = select(tables.key_use).where(_ROWS.month >= first, _ROWS.month <= last)
    query = query if teams is None else query.where(_ROWS.team.in_(teams))
    rows = connection.execute(query.order_by(*tables.key_use.primary_key))
    return [KeyUse(**row) for row in rows.mappings()]


def all_services(connection: Connection) -> set[tuple[str, str]]:
    """Return the team and the name of each service that there has been."""
    rows = tables.workloads.c
    query = select(rows.team, rows.name).where(rows.kind == "service").distinct()
    return {(team, name) for team, name in connection.execute(query)}
