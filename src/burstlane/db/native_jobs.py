"""This module finds the workloads that stand for a cluster's own jobs."""

from sqlalchemy import Connection, func, select

from burstlane.db import tables
from burstlane.db.codec import decode_workload
from burstlane.policy.state.records import Workload

# An ended workload is found by its job's id only while it is among this many of the newest.
_RECENT = 10_000
_MOST_FOUND = 2_000


def workloads_of_job(connection: Connection, name: str) -> list[Workload]:
    """Return the workloads for a job, for a task of an array or for a whole array, newest first."""
    found = _mentioning(connection, f'"{name}')
    return [workload for workload in found if any(map(name.__eq__, ids_of(workload)))]


def workloads_of_user(connection: Connection, user: str) -> list[Workload]:
    """Return the live workloads for a user's jobs, newest first."""
    found = _mentioning(connection, f'"user":"{user}"', live_only=True)
    return [workload for workload in found if workload.job.user == user and workload.job.native]


def ids_of(workload: Workload) -> set[str]:
    """Return the ids of the workload's jobs in their cluster, and that of their array."""
    ids = workload.job.native.ids if workload.job.native else ()
    return {*ids, *(name.partition("_")[0] for name in ids[:1])}


def _mentioning(connection: Connection, text: str, *, live_only: bool = False) -> list[Workload]:
    rows = tables.workloads.c
    newest = select(func.max(rows.sequence)).scalar_subquery()
    among = rows.live if live_only else rows.live | (rows.sequence > newest - _RECENT)
    query = select(rows.job, rows.data).where(
        among, rows.job.contains('"native":{'), rows.job.contains(text, autoescape=True)
    )
    newest_first = query.order_by(rows.sequence.desc()).limit(_MOST_FOUND)
    return [decode_workload(*row) for row in connection.execute(newest_first)]
