"""This module loads `State` from its rows, and writes its changes back. Only the loop writes."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Executable, Table, bindparam, delete, insert, select, update

from burstlane.db import tables
from burstlane.db.books.bookkeeper import write_books
from burstlane.db.codec import decode, decode_fact, decode_workload, encode, encode_fact
from burstlane.db.upserts import upsert
from burstlane.model.fleet import Fleet
from burstlane.policy.state.journal import Journal
from burstlane.policy.state.records import Attempt, Node, Task, Workload
from burstlane.policy.state.state import State
from burstlane.policy.state.topics import BY_STORED_NAME

_UPDATE_WORKLOAD = update(tables.workloads).where(tables.workloads.c.id == bindparam("which"))
_WITHDRAW = delete(tables.attempts).where(tables.attempts.c.id == bindparam("which"))
_FORGET = delete(tables.facts).where(
    tables.facts.c.topic == bindparam("of"), tables.facts.c.key == bindparam("which")
)


def load_state(connection: Connection, fleet: Fleet) -> State:
    """Return the state that the live rows and the stored facts describe."""

    def live(table: Table) -> Iterable[Any]:
        return connection.execute(select(table).where(table.c.live).order_by(table.c.id))

    return State.restore(
        fleet,
        [decode_workload(row.job, row.data) for row in live(tables.workloads)],
        [decode(Task, row.data) for row in live(tables.tasks)],
        [decode(Attempt, row.data) for row in live(tables.attempts)],
        [decode(Node, row.data) for row in live(tables.nodes)],
        [
            (fact.topic, fact.key, decode_fact(BY_STORED_NAME[fact.topic], fact.value))
            for fact in connection.execute(select(tables.facts))
        ],
    )


def write_journal(connection: Connection, journal: Journal, state: State, now: float) -> None:
    """Write every change in the journal: records first, then facts, then the books."""

    _write_workloads(connection, journal)
    _write_tasks_and_attempts(connection, journal)
    nodes = [_row(node, node.phase != "gone") for node in journal.nodes.values()]
    _execute(connection, upsert(tables.nodes, connection.dialect.name), nodes)
    _write_facts(connection, journal)
    write_books(connection, journal, state, now)


def _write_workloads(connection: Connection, journal: Journal) -> None:
    new_ids = {workload.job.id for workload in journal.accepted}
    new = [_identity(workload) | _status(workload) for workload in journal.accepted]
    changed = [
        {"which": name} | _status(workload)
        for name, workload in journal.workloads.items()
        if name not in new_ids
    ]
    _execute(connection, insert(tables.workloads), new)
    _execute(connection, _UPDATE_WORKLOAD, changed)


def _write_tasks_and_attempts(connection: Connection, journal: Journal) -> None:
    """Write the changed tasks and attempts. An attempt that is None was withdrawn."""
    tasks = [
        _row(task, task.ending is None) | {"workload": task.workload}
        for task in journal.tasks.values()
    ]
    attempts, withdrawn = [], []
    for name, attempt in journal.attempts.items():
        if attempt is None:
            withdrawn.append({"which": name})
        else:
            row = _row(attempt, attempt.phase != "ended")
            attempts.append(row | {"workload": attempt.workload})
    _execute(connection, upsert(tables.tasks, connection.dialect.name), tasks)
    _execute(connection, upsert(tables.attempts, connection.dialect.name), attempts)
    _execute(connection, _WITHDRAW, withdrawn)


def _write_facts(connection: Connection, journal: Journal) -> None:
    """Write the changed facts. One whose value is None was forgotten."""
    changed, forgotten = [], []
    for (topic, key), value in journal.facts.items():
        if value is None:
            forgotten.append({"of": topic, "which": key})
        else:
            changed.append(
                {"topic": topic, "key": key, "value": encode_fact(BY_STORED_NAME[topic], value)}
            )
    _execute(connection, upsert(tables.facts, connection.dialect.name), changed)
    _execute(connection, _FORGET, forgotten)


def _execute(connection: Connection, statement: Executable, rows: list[dict[str, Any]]) -> None:
    """Run the statement for each row. Given no rows, SQLAlchemy would run it once without any."""
    if rows:
        connection.execute(statement, rows)


def _identity(workload: Workload) -> dict[str, Any]:
    """Return the columns of a workload that never change."""
    job = workload.job
    names = {"id": job.id, "name": job.name, "team": job.team, "kind": job.spec.kind}
    return names | {"sequence": workload.sequence, "job": encode(job)}


def _status(workload: Workload) -> dict[str, Any]:
    """Return the columns of a workload that change as it runs."""
    end = {"live": workload.ended_at is None, "ended_at": workload.ended_at}
    return end | {"state": workload.state, "data": encode(workload)}


def _row(record: Task | Attempt | Node, live: bool) -> dict[str, Any]:
    return {"id": record.id, "live": live, "data": encode(record)}
