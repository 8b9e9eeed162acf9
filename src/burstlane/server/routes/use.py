"""These routes show how much of their GPUs, CPUs and memory workloads really use."""

import time
from typing import Annotated

from fastapi import APIRouter, Query

from burstlane.books.use import current_use, use_over_time
from burstlane.model.api.use import MemberUseView, UseView
from burstlane.server.installation import CurrentInstallation
from burstlane.server.rules import SeenWorkload, Viewer

router = APIRouter()

Index = Annotated[int | None, Query(ge=0, lt=2**31)]


@router.get("/use")
def use_now(installation: CurrentInstallation, caller: Viewer) -> list[MemberUseView]:
    """Return the latest use of each node's part of each running attempt."""
    with installation.reading() as connection:
        return current_use(connection, time.time(), caller.teams)


@router.get("/workloads/{name}/use")
def workload_use(
    installation: CurrentInstallation,
    workload: SeenWorkload,
    task: Index = None,
    rank: Index = None,
) -> UseView:
    """Return a workload's use over time. `task` and `rank` narrow it."""
    with installation.database.reading() as connection:
        return use_over_time(connection, workload.job, time.time(), task, rank)
