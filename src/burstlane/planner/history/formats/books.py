"""Reads burstlane's own record: its database, or the output of `burstlane ps --all --json`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.findings import Findings
from burstlane.planner.history.formats.documents import objects_at, table_of_records, text_of
from burstlane.planner.history.formats.job_tables import read_jobs
from burstlane.planner.history.options import ReadOptions

Json = dict[str, Any]

_SQLITE = b"SQLite format 3\x00"
_EVERY_ROW = 2**62


def database_in(folder: Path) -> Path | None:
    """Return the folder's database, if the folder is a BURSTLANE_HOME."""
    database = AppFolder(str(folder.absolute())).database
    return database if database.is_file() else None


def is_database(path: Path) -> bool:
    # Looking into a pipe would use up its first bytes.
    if path.is_file():
        with suppress(OSError), path.open("rb") as file:
            return file.read(len(_SQLITE)) == _SQLITE
    return False


def is_workload(record: Json) -> bool:
    return isinstance(record.get("attempts"), list) and {"kind", "team", "state"} <= record.keys()


def read_database(path: Path, options: ReadOptions) -> Findings:
    findings = Findings(str(path))
    workloads, last_entry = _load(path)
    read_workloads(workloads, options, findings, last_entry)
    return findings


def read_workloads(
    workloads: list[Json], options: ReadOptions, findings: Findings, last_entry: float = 0
) -> None:
    rows = [row for workload in workloads for row in _rows(workload)]
    if not rows:
        raise InputError(f"{findings.name} records no work yet. Plan from it once some has run.")
    table = table_of_records(findings.name, rows, line_word="attempt")
    options = replace(options.for_fixed_format(), utilisation_unit="fraction")
    read_jobs(Sheet(table, options, findings), seen_until=last_entry)
    findings.format, findings.columns = "burstlane's books", {}
    findings.note("Each attempt counts as a job, submitted when its task's previous one ended.")


def _rows(workload: Json) -> list[Json]:
    """Return a job's row for each of a workload's attempts, or one waiting row if it has none."""
    common = {key: workload.get(key) for key in ("team", "type", "name", "user", "time_limit_s")}
    rows: list[Json] = []
    free_since: Json = {}
    for attempt in objects_at(workload, "attempts"):
        task, nodes = text_of(attempt.get("task")), attempt.get("nodes")
        share = attempt.get("gpu_use")
        rows.append(
            {
                **common,
                "id": attempt.get("id"),
                "submit": free_since.get(task) or workload.get("submitted"),
                "start": attempt.get("started"),
                "end": attempt.get("ended"),
                "gpus": attempt.get("gpus"),
                "nodes": len(nodes) if isinstance(nodes, list) else 1,
                **({"gpu_util": share} if isinstance(share, int | float) else {}),
            }
        )
        free_since[task] = attempt.get("ended")
    waiting = {"submit": workload.get("submitted"), "start": None, "end": None, "gpus": None}
    return rows or [common | waiting]


def _load(path: Path) -> tuple[list[Json], float]:
    """Return the workloads as `ps` lists them, and the time of the last entry, writing nothing."""
    import sqlite3

    from sqlalchemy import NullPool, create_engine, func, select, text
    from sqlalchemy.exc import DBAPIError

    from burstlane.db import queries, tables
    from burstlane.db.books import use
    from burstlane.db.database import HEAD_REVISION
    from burstlane.model.api.workloads import timestamp
    from burstlane.model.keys import task_index

    # With no log beside it no server has it open, and even a reader would leave a log behind.
    file = path.resolve()
    mode = "mode=ro" if Path(f"{file}-wal").exists() else "immutable=1"
    engine = create_engine(
        "sqlite://",
        creator=lambda: sqlite3.connect(f"{file.as_uri()}?{mode}", uri=True, isolation_level=None),
        poolclass=NullPool,
    )
    try:
        with engine.connect() as connection:
            connection.exec_driver_sql("BEGIN")
            revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
            if revision != HEAD_REVISION:
                raise InputError(
                    f"{path} is from another version of burstlane. "
                    "Give the output of `burstlane ps --all --json` instead."
                )
            workloads = queries.list_workloads(connection, True, _EVERY_ROW, None)
            attempts = queries.attempts_of(connection, [each.job.id for each in workloads])
            gpu_use = use.mean_gpu_use(connection, attempts)
            logs = (tables.audit, tables.ledger)
            last_entry = max(connection.scalar(select(func.max(log.c.at))) or 0 for log in logs)
    except DBAPIError as error:
        raise InputError(
            f"{path} can't be read as burstlane's database: {error.orig}. "
            "If it is another program's, export its jobs as CSV."
        ) from None
    return [
        {
            "type": workload.job.spec.type,
            "team": workload.job.team,
            "name": workload.job.name,
            "user": workload.job.user,
            "time_limit_s": workload.job.spec.timeout,
            "submitted": timestamp(workload.job.submitted_at),
            "attempts": [
                {
                    "id": attempt.id,
                    "task": task_index(attempt.task),
                    "nodes": [slot.node for slot in attempt.slots],
                    "gpus": attempt.gpus,
                    "gpu_use": gpu_use.get(attempt.id),
                    "started": timestamp(attempt.started_at),
                    "ended": timestamp(attempt.ended_at),
                }
                for attempt in attempts.get(workload.job.id, [])
            ],
        }
        for workload in workloads
    ], last_entry
