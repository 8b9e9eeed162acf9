"""This module keeps the ledger's roll-ups, so that reports need not scan the ledger.

They are written in the same transactions as the ledger's rows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Table, delete, func, select, update

from burstlane.db import tables
from burstlane.db.books.postings import MEASURES, Capacity, Key, Postings, Sums, Totals, dollars_of
from burstlane.db.upserts import add_up, upsert
from burstlane.model.config.config import Config
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.records import Node

RENTAL_MEASURES = ("amount", "dollars", "gpu_s")
_CAPACITY = select(*(tables.capacity.c[name] for name in Capacity._fields))


def store(connection: Connection, by_day: Totals) -> None:
    """Add sums to the totals by day and by month, and to each workload's own."""
    shared: defaultdict[Key, Sums] = defaultdict(Sums)
    for key, sums in by_day.items():
        for period in (key.period, key.period[:7]):
            shared[key._replace(period=period, workload="")].add(sums)
    own = {key: sums for key, sums in by_day.items() if key.workload}
    for table, rows in ((tables.totals, shared), (tables.workload_totals, own)):
        if rows:
            connection.execute(
                add_up(table, connection.dialect.name, MEASURES),
                [key._asdict() | _measures(sums) for key, sums in rows.items()],
            )


def read(
    connection: Connection,
    first: str,
    last: str,
    *,
    daily: bool,
    teams: Collection[str] | None = None,
) -> Totals:
    """Return the totals by day or by month, for the periods from `first` to `last`."""
    rows = tables.totals.c
    length = func.length(rows.period) == (10 if daily else 7)
    conditions = [*_within(tables.totals, first, last, teams), length]
    query = select(*(rows[name] for name in (*Key._fields[:-1], *MEASURES))).where(*conditions)
    width = len(Key._fields) - 1
    return {Key(*row[:width]): Sums(*row[width:]) for row in connection.execute(query).all()}


def read_workloads(
    connection: Connection,
    first: str,
    last: str,
    teams: Collection[str] | None,
    workloads: Collection[str],
) -> Totals:
    """Return these workloads' totals by day, for the periods from `first` to `last`."""
    table = tables.workload_totals
    query = select(*(table.c[name] for name in (*Key._fields, *MEASURES)))
    query = query.where(*_within(table, first, last, teams), table.c.workload.in_(workloads))
    width = len(Key._fields)
    return {Key(*row[:width]): Sums(*row[width:]) for row in connection.execute(query)}


def most_expensive_workloads(
    connection: Connection, first: str, last: str, teams: Collection[str] | None, limit: int
) -> list[str]:
    """Return the ids of the workloads that cost most in these periods, the costliest first."""
    rows = tables.workload_totals.c
    query = select(rows.workload).where(*_within(tables.workload_totals, first, last, teams))
    query = query.group_by(rows.workload).order_by(func.sum(rows.amount).desc(), rows.workload)
    return list(connection.execute(query.limit(limit)).scalars())


def capacities(connection: Connection) -> list[Capacity]:
    return [Capacity(*row) for row in connection.execute(_CAPACITY)]


def mark_capacity(connection: Connection, postings: Postings, config: Config, now: float) -> None:
    """Post each owned pool's cost up to now, if its size, price or other users have changed."""
    marks = {capacity.pool: capacity for capacity in capacities(connection)}
    owned = {name for name, pool in config.pools.items() if pool.owned}
    for pool in sorted(owned | marks.keys()):
        before = marks.get(pool)
        since = max(now, before.since) if before else now
        after = postings.capacity_now(pool, since) if pool in owned else None
        if before and after and before[2:] == after[2:]:
            continue
        if before:
            postings.add_capacity(before, since)
        if after:
            connection.execute(upsert(tables.capacity, connection.dialect.name), after._asdict())
        else:
            connection.execute(delete(tables.capacity).where(tables.capacity.c.pool == pool))


def forget_prices(connection: Connection) -> None:
    """Zero all prices for a change of currency, which is allowed while the ledger has no money."""
    connection.execute(update(tables.capacity).values(price=0, on_demand=0))
    for table in (tables.totals, tables.workload_totals):
        connection.execute(update(table).values(amount=0, on_demand=0, compared=0))


def rental_rows(
    config: Config, entries: Iterable[LedgerEntry], nodes: Mapping[str, Node]
) -> list[dict[str, Any]]:
    """Sum the rental and disk entries into one row for each node and month."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for entry in entries:
        if entry.kind not in ("rental", "storage") or entry.node is None:
            continue
        start = entry.at if entry.start is None else entry.start
        if (row := rows.get((entry.month, entry.node))) is None:
            node, pool = nodes.get(entry.node), config.pools.get(entry.pool)
            row = rows[entry.month, entry.node] = {
                "month": entry.month,
                "node": entry.node,
                "team": entry.team,
                "pool": entry.pool,
                "cloud": pool and pool.cloud,
                "start": start,
                # A machine that had no record is booked under its own id.
                "machine": node.machine if node else entry.node,
                "job_id": node and node.tags.get("job_id"),
                "gpus": node.offer.shape.gpus if node else 0,
                **dict.fromkeys(RENTAL_MEASURES, 0),
            }
        row["start"] = min(row["start"], start)
        row["amount"] += entry.amount
        row["dollars"] += dollars_of(config, entry)
        row["gpu_s"] += entry.gpu_s if entry.kind == "rental" else 0
    return list(rows.values())


def store_rentals(connection: Connection, rows: Sequence[dict[str, Any]]) -> None:
    if rows:
        connection.execute(add_up(tables.rentals, connection.dialect.name, RENTAL_MEASURES), rows)


def _measures(sums: Sums) -> dict[str, Any]:
    return {name: getattr(sums, name) for name in MEASURES}


def _within(
    table: Table, first: str, last: str, teams: Collection[str] | None
) -> list[ColumnElement[bool]]:
    # A month's days sort after the month itself, and before this.
    conditions = [table.c.period >= first, table.c.period <= f"{last}~"]
    return conditions if teams is None else [*conditions, table.c.team.in_(teams)]
