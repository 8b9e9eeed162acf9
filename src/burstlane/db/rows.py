"""Between `State` and its rows. Only the loop writes them."""

import json
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Executable, Table, bindparam, delete, insert, select, update

from burstlane.db import tables
from burstlane.db.books.bookkeeper import write_books
from burstlane.db.codec import decode, decode_workload, encode
from burstlane.db.upserts import upsert
from burstlane.model.fleet import Fleet
from burstlane.policy.state.journal import Journal
from burstlane.policy.state.records import Attempt, Node, Task, Workload
from burstlane.policy.transitions.apply import State

_UPDATE_WORKLOAD = update(tables.workloads).where(tables.workloads.c.id == bindparam("which"))
_WITHDRAW = delete(tables.attempts).where(tables.attempts.c.id == bindparam("which"))
_FORGET = delete(tables.facts).where(
    tables.facts.c.topic == bindparam("of"), tables.facts.c.key == bindparam("which")
)


def load_state(connection: Connection, fleet: Fleet) -> State:
    def live(table: Table) -> Iterable[Any]:
        return connection.execute(select(table).where(table.c.live).order_by(table.c.id))

    return State.restore(
        fleet,
        [decode_workload(row.job, row.data) for row in live(tables.workloads)],
        [decode(Task, row.data) for row in live(tables.tasks)],
        [decode(Attempt, row.data) for row in live(tables.attempts)],
        [decode(Node, row.data) for row in live(tables.nodes)],
        [
            (it.topic, it.key, json.loads(it.value))
            for it in connection.execute(select(tables.facts))
        ],
    )


def write_journal(connection: Connection, journal: Journal, state: State, now: float) -> None:
    def write(statement: Executable, rows: list[dict[str, Any]]) -> None:
        if rows:
            connection.execute(statement, rows)

    dialect = connection.dialect.name
    new = {workload.job.id for workload in journal.accepted}
    write(insert(tables.workloads), [_identity(it) | _status(it) for it in journal.accepted])
    write(
        _UPDATE_WORKLOAD,
        [
            {"which": name} | _status(it)
            for name, it in journal.workloads.items()
            if name not in new
        ],
    )
    write(
        upsert(tables.tasks, dialect),
        [_row(it, it.ending is None) | {"workload": it.workload} for it in journal.tasks.values()],
    )
    attempts = [attempt for attempt in journal.attempts.values() if attempt]
    write(
        upsert(tables.attempts, dialect),
        [_row(it, it.phase != "ended") | {"workload": it.workload} for it in attempts],
    )
    write(_WITHDRAW, [{"which": name} for name, it in journal.attempts.items() if it is None])
    write(
        upsert(tables.nodes, dialect),
        [_row(it, it.phase != "gone") for it in journal.nodes.values()],
    )
    facts = journal.facts.items()
    write(
        upsert(tables.facts, dialect),
        [
            {"topic": t, "key": key, "value": json.dumps(it)}
            for (t, key), it in facts
            if it is not None
        ],
    )
    write(_FORGET, [{"of": topic, "which": key} for (topic, key), it in facts if it is None])
    write_books(connection, journal, state, now)


def _identity(workload: Workload) -> dict[str, Any]:
    job = workload.job
    names = {"id": job.id, "name": job.name, "team": job.team, "kind": job.spec.kind}
    return names | {"sequence": workload.sequence, "job": encode(job)}


def _status(workload: Workload) -> dict[str, Any]:
    end = {"live": workload.ended_at is None, "ended_at": workload.ended_at}
    return end | {"state": workload.state, "data": encode(workload)}


def _row(record: Task | Attempt | Node, live: bool) -> dict[str, Any]:
    return {"id": record.id, "live": live, "data": encode(record)}
