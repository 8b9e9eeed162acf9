"""This module reports what work really uses, beside what it has been allocated."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from sqlalchemy import Connection, Row

from burstlane.books.costs import hours
from burstlane.db import queries
from burstlane.db.books import use
from burstlane.db.books.use_series import Period, combine
from burstlane.model.api.use import Allocation, MemberUseView, UsePoint, UseView
from burstlane.model.api.workloads import WorkloadView, timestamp
from burstlane.model.events import Submission
from burstlane.model.keys import task_index
from burstlane.model.limits import MAX_PAGE
from burstlane.policy.state.records import Attempt

HISTORY_POINTS = 120
# A live member's last reading no longer says what it is doing after this long.
_STALE_S = 150


def current_use(
    connection: Connection, now: float, teams: Collection[str] | None = None
) -> list[MemberUseView]:
    """Return each member of these teams' running attempts, with its latest reading."""
    live = [
        (team, attempt)
        for team, attempt in queries.live_attempts(connection)
        if attempt.started_at is not None and (teams is None or team in teams)
    ]
    live.sort(key=lambda entry: (entry[1].started_at, len(entry[1].id), entry[1].id))
    names = queries.workload_names(connection, {attempt.workload for _, attempt in live})
    rows = use.summaries(connection, [attempt.id for _, attempt in live])
    return [
        _member_view(
            names[attempt.workload], team, attempt, rank, rows.get((attempt.id, rank)), now
        )
        for team, attempt in live
        for rank in range(len(attempt.slots))
    ]


def use_over_time(
    connection: Connection,
    job: Submission,
    now: float,
    task: int | None = None,
    rank: int | None = None,
) -> UseView:
    """Return the history of a workload's use, or that of one of its tasks or ranks."""
    attempts = [
        attempt
        for attempt in queries.attempts_of(connection, [job.id])[job.id]
        if task in (None, task_index(attempt.task))
    ]
    ids = [attempt.id for attempt in attempts]
    rows = {
        key: row for key, row in use.summaries(connection, ids).items() if rank in (None, key[1])
    }
    members = [
        (attempt, own_rank)
        for attempt in attempts
        for own_rank in range(len(attempt.slots))
        if rank in (None, own_rank)
    ]
    step_s, history = 0.0, list[Period]()
    if rows:
        first = min(attempt.running_at or attempt.started_at or now for attempt in attempts)
        last = max(row.at for row in rows.values())
        periods = use.periods(connection, ids, rank)
        step_s, history = combine(periods, round(first), round(last), HISTORY_POINTS)
    return UseView(
        id=job.id,
        name=job.name,
        step_s=round(step_s, 3),
        history=[_point(period) for period in history],
        members=[
            _member_view(job.name, job.team, attempt, own, rows.get((attempt.id, own)), now)
            for attempt, own in members[-MAX_PAGE:]
        ],
        measured_gpu_hours=hours(sum(row.measured_gpu_s for row in rows.values())),
        busy_gpu_hours=hours(sum(row.busy_gpu_s for row in rows.values())),
    )


def add_gpu_use(connection: Connection, workloads: Sequence[WorkloadView]) -> None:
    """Give each attempt whose GPUs were measured its `gpu_use`."""
    means = use.mean_gpu_use(connection, (workload["id"] for workload in workloads))
    for workload in workloads:
        for attempt in workload["attempts"]:
            if attempt["id"] in means:
                attempt["gpu_use"] = means[attempt["id"]]


def sums_by_team_and_pool(members: Iterable[MemberUseView]) -> dict[str, Counter[tuple[str, str]]]:
    """Add up the members' latest readings, each beside the allocation that it is a part of."""
    sums: dict[str, Any] = {
        f"{resource}_{which}": Counter()
        for resource in ("gpus", "gpu_memory", "cpus", "memory")
        for which in ("measured", "used")
    }
    for member in members:
        if (latest := member["latest"]) is None:
            continue
        held = member["allocated"]
        busy_gpus = None if latest["gpu"] is None else latest["gpu"] * held["gpus"]
        for resource, used, allocated in (
            ("gpus", busy_gpus, held["gpus"]),
            ("gpu_memory", latest["gpu_memory"], held["gpu_memory"]),
            ("cpus", latest["cpus"], held["cpus"]),
            ("memory", latest["memory"], held["memory"]),
        ):
            if used is not None:
                sums[f"{resource}_used"][member["team"], member["pool"]] += used
                sums[f"{resource}_measured"][member["team"], member["pool"]] += allocated or 0
    return sums


def _member_view(
    name: str, team: str, attempt: Attempt, rank: int, row: Row[Any] | None, now: float
) -> MemberUseView:
    slot, live, latest = attempt.slots[rank], attempt.ended_at is None, None
    if row and not (live and now - row.at > _STALE_S):
        latest = UsePoint(
            at=timestamp(row.at),
            gpu=_tidy(row.gpu),
            gpu_memory=row.gpu_memory,
            cpus=_tidy(row.cpus),
            memory=row.memory,
        )
    return MemberUseView(
        workload=attempt.workload,
        name=name,
        team=team,
        pool=attempt.pool,
        node=slot.node,
        task=task_index(attempt.task),
        attempt=attempt.number,
        rank=rank,
        live=live,
        allocated=Allocation(
            gpus=len(slot.devices),
            gpu_memory=row.gpu_memory_total if row else None,
            cpus=slot.millicpus / 1000 or None,
            memory=slot.memory or None,
        ),
        latest=latest,
        mean_gpu=_tidy(row.busy_gpu_s / row.measured_gpu_s) if row and row.measured_gpu_s else None,
    )


def _point(period: Period) -> UsePoint:
    def in_bytes(megabytes: float | None) -> int | None:
        return None if megabytes is None else round(megabytes) * use.MEGABYTE

    return UsePoint(
        at=timestamp(period.end),
        gpu=_tidy(period.gpu),
        gpu_memory=in_bytes(period.gpu_memory_mb),
        cpus=_tidy(period.cpus),
        memory=in_bytes(period.memory_mb),
    )


def _tidy(figure: float | None) -> float | None:
    return None if figure is None else round(figure, 3)
