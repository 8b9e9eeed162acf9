"""This module stores what work has really used: each member's history, and sums by team and day."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Row, func, select

from burstlane.db import queries, tables
from burstlane.db.books.use_series import Period, extend
from burstlane.db.upserts import add_up, upsert
from burstlane.model.calendar import day_of
from burstlane.model.measurement import Measurement

MEGABYTE = 10**6

_MEMBERS, _DAYS = tables.member_use.c, tables.gpu_use.c
_SUMS = ("measured_gpu_s", "busy_gpu_s")
_SUMMARY = [column for column in _MEMBERS if column.name != "series"]

MemberKey = tuple[str, int]


def store(connection: Connection, measurements: Sequence[Measurement], time_zone: str) -> None:
    """Add measurements to the histories and the sums. No time is counted twice."""
    if not measurements:
        return
    attempts = sorted({measurement.attempt for measurement in measurements if measurement.attempt})
    known = {
        (row.attempt, row.rank): row._asdict()
        for some in queries.in_batches(attempts)
        for row in connection.execute(select(tables.member_use).where(_MEMBERS.attempt.in_(some)))
    }
    changed: dict[MemberKey, dict[str, Any]] = {}
    days: defaultdict[tuple[str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for measurement in measurements:
        if attempt := measurement.attempt:
            key = (attempt, measurement.rank)
            if key in known:
                if (unmeasured_s := measurement.at - known[key]["at"]) <= 0:
                    continue
                measurement = replace(measurement, seconds=min(measurement.seconds, unmeasured_s))
            known[key] = changed[key] = _updated(known.get(key) or _blank(*key), measurement)
        if measurement.gpu is not None:
            sums = days[day_of(measurement.at, time_zone)[0], measurement.team, measurement.pool]
            sums[0] += measurement.gpus * measurement.seconds
            sums[1] += measurement.gpus * measurement.seconds * measurement.gpu
    dialect = connection.dialect.name
    if changed:
        connection.execute(upsert(tables.member_use, dialect), list(changed.values()))
    if days:
        names = ("day", "team", "pool", *_SUMS)
        rows = [dict(zip(names, (*key, *sums), strict=True)) for key, sums in days.items()]
        connection.execute(add_up(tables.gpu_use, dialect, _SUMS), rows)


def summaries(connection: Connection, attempts: Sequence[str]) -> dict[MemberKey, Row[Any]]:
    """Return the latest figures and the sums of these attempts' members."""
    return {
        (row.attempt, row.rank): row
        for some in queries.in_batches(attempts)
        for row in connection.execute(select(*_SUMMARY).where(_MEMBERS.attempt.in_(some)))
    }


def periods(connection: Connection, attempts: Sequence[str], rank: int | None) -> Iterator[Period]:
    """Yield the history of these attempts' members, or of one rank of them."""
    query = select(_MEMBERS.series)
    query = query if rank is None else query.where(_MEMBERS.rank == rank)
    for some in queries.in_batches(attempts):
        for series in connection.execute(query.where(_MEMBERS.attempt.in_(some))).scalars():
            yield from map(Period._make, json.loads(series))


def mean_gpu_use(connection: Connection, workloads: Iterable[str]) -> dict[str, float]:
    """Return, by attempt, the share of the measured time in which these workloads' GPUs worked."""
    share = func.sum(_MEMBERS.busy_gpu_s) / func.sum(_MEMBERS.measured_gpu_s)
    query = select(_MEMBERS.attempt, share.label("mean")).where(_MEMBERS.measured_gpu_s > 0)
    query = query.group_by(_MEMBERS.attempt)
    return {
        row.attempt: round(row.mean, 4)
        for some in queries.in_batches(list(workloads))
        for row in connection.execute(query.where(_MEMBERS.workload.in_(some)))
    }


def gpu_seconds(
    connection: Connection, first: str, last: str, teams: Collection[str] | None = None
) -> list[Row[Any]]:
    """Return each `team`'s `measured` and `busy` GPU-seconds in each `pool`, in these months."""
    measured, busy = func.sum(_DAYS.measured_gpu_s), func.sum(_DAYS.busy_gpu_s)
    query = select(_DAYS.team, _DAYS.pool, measured.label("measured"), busy.label("busy"))
    # A month's days sort after the month itself, and before this.
    query = query.where(_DAYS.day >= first, _DAYS.day <= f"{last}~")
    query = query if teams is None else query.where(_DAYS.team.in_(teams))
    return list(connection.execute(query.group_by(_DAYS.team, _DAYS.pool)))


def _blank(attempt: str, rank: int) -> dict[str, Any]:
    names = {"attempt": attempt, "rank": rank, "workload": attempt.partition(".")[0]}
    return (
        names | {"series": "[]", "step_s": 0.0, "gpu_memory_total": None} | dict.fromkeys(_SUMS, 0)
    )


def _updated(row: dict[str, Any], measurement: Measurement) -> dict[str, Any]:
    """Return a member's row with one more measurement in it."""
    gpu, cpus = measurement.gpu, measurement.cpus
    sizes = (measurement.gpu_memory, measurement.memory)
    newest = Period._make(
        [round(measurement.at - measurement.seconds), round(measurement.at)]
        + [None if mean is None else round(mean, 3) for mean in (gpu, cpus)]
        + [None if size is None else round(size / MEGABYTE) for size in sizes]
    )
    series = list(map(Period._make, json.loads(row["series"])))
    step_s = extend(series, row["step_s"], newest)
    measured_s = 0 if gpu is None else measurement.gpus * measurement.seconds
    return row | {
        "at": measurement.at,
        "gpu": gpu,
        "gpu_memory": measurement.gpu_memory,
        "gpu_memory_total": measurement.gpu_memory_total or row["gpu_memory_total"],
        "cpus": cpus,
        "memory": measurement.memory,
        "measured_gpu_s": row["measured_gpu_s"] + measured_s,
        "busy_gpu_s": row["busy_gpu_s"] + measured_s * (gpu or 0),
        "step_s": step_s,
        "series": json.dumps(series, separators=(",", ":")),
    }
