"""These queries find the versions of a service or a worker, including those that have ended."""

from collections.abc import Collection

from sqlalchemy import Connection, exists, select

from burstlane.db import tables
from burstlane.db.codec import decode_workload
from burstlane.policy.state.records import Workload

MAX_VERSIONS = 100
FAILURE_SHOWN_S = 7 * 86400

_ROWS = tables.workloads.c
_NEWEST_FIRST = select(_ROWS.job, _ROWS.data).order_by(_ROWS.sequence.desc()).limit(MAX_VERSIONS)


def of(connection: Connection, workload: Workload) -> list[Workload]:
    """Return the latest versions of this service or worker, newest first."""
    job, lineage = workload.job, workload.scaling and workload.scaling.lineage
    rows = connection.execute(_NEWEST_FIRST.where(_ROWS.name == job.name, _ROWS.team == job.team))
    named = (decode_workload(*row) for row in rows)
    return [version for version in named if version.scaling and version.scaling.lineage == lineage]


def live(versions: list[Workload]) -> list[Workload]:
    """Return the versions that are not ending. There are several during an update."""
    return [version for version in versions if version.scaling and not version.scaling.ending]


def failed_for_good(
    connection: Connection, teams: Collection[str] | None, now: float
) -> list[Workload]:
    """Return the services and workers that failed in the last week, and that nothing has replaced.

    An update that failed is not among them, as the version before it went on.
    """
    other = tables.workloads.alias().c
    same = (other.name == _ROWS.name, other.team == _ROWS.team)
    replaced = exists().where(*same, other.live | (other.sequence > _ROWS.sequence))
    wanted = [_ROWS.kind.in_(("service", "worker")), _ROWS.state == "failed", ~replaced]
    wanted += [] if teams is None else [_ROWS.team.in_(teams)]
    found = (decode_workload(*row) for row in connection.execute(_NEWEST_FIRST.where(*wanted)))
    return [
        workload
        for workload in found
        if workload.scaling and "failed" in workload.scaling.alerts
        if now - (workload.ended_at or now) < FAILURE_SHOWN_S
    ]
