"""These routes show what a workload was run with, and how its trials did."""

import asyncio
import time
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal, cast

from fastapi import APIRouter, Path, Query
from fastapi.concurrency import run_in_threadpool

from burstlane.db import expiries
from burstlane.model.api.runs import GitView, InputView, RunRecordView, TrialsView, TrialView
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError
from burstlane.model.events import CancelRequested, Submission
from burstlane.model.limits import MAX_PAGE, MAX_TASKS
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.operations.trials import Metrics, read_metrics, trial_rows
from burstlane.policy.state.records import Attempt, Workload
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.outputs import outputs_of_task
from burstlane.server.rules import Member, OwnWorkload, ReadWorkload
from burstlane.server.store_calls import ask_store
from burstlane.storage.store import MissingObjectError, Store
from burstlane.storage.trees.tree import DamagedError

router = APIRouter(prefix="/workloads")

TrialState = Annotated[
    Literal["queued", "starting", "running", "stopping", "succeeded", "failed", "cancelled"] | None,
    Query(description="Only the tasks in this state."),
]

_TASKS_AT_ONCE = 8
_MAX_REMEMBERED = 2000
# The metrics of attempts that have ended, by store and attempt. They never change.
_remembered: dict[tuple[str, str], Metrics] = {}


@router.get("/{name}/record")
def record(workload: ReadWorkload) -> RunRecordView:
    """Return the command, variables, trials, image, commit and inputs that it was accepted with."""
    return record_view(workload.job)


@router.get("/{name}/trials")
async def trials(
    installation: CurrentInstallation,
    workload: ReadWorkload,
    first: Annotated[int, Query(ge=0, le=MAX_TASKS)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = MAX_PAGE,
    state: TrialState = None,
) -> TrialsView:
    """Return each task's values, state, cost and metrics, from the task `first` on."""
    return await trials_view(installation, workload, first, limit, state)


@router.post("/{name}/tasks/{task}/cancel")
async def cancel_task(
    installation: CurrentInstallation,
    caller: Member,
    workload: OwnWorkload,
    task: Annotated[int, Path(ge=0, le=MAX_TASKS)],
) -> TrialView:
    """Cancel one trial or shard of a job. Its running attempt has its grace period."""
    job = workload.job
    require_task(job, task)
    event = CancelRequested(time.time(), job.id, caller.actor, task)
    await run_in_threadpool(installation.loop.inbox.append, [event])
    [(row, _)], _ = await run_in_threadpool(_rows, installation, job, range(task, task + 1))
    return row


def require_task(job: Submission, task: int | None) -> None:
    """Raise InputError unless the workload is a job, and has this task if one is named."""
    if job.spec.kind != "job":
        raise InputError(f"{job.name} is a {job.spec.kind}, and only a job has trials or shards.")
    if task is not None and task >= job.spec.task_count:
        raise InputError(f"{job.name} has tasks 0 to {job.spec.task_count - 1}. Choose one.")


def record_view(job: Submission) -> RunRecordView:
    spec = job.spec
    return RunRecordView(
        id=job.id,
        name=job.name,
        team=job.team,
        submitted=timestamp(job.submitted_at),
        submitted_by=job.actor or job.user,
        schedule=job.schedule,
        command=spec.run,
        env=spec.env,
        secrets=list(spec.secrets),
        sweep={name: list(values) for name, values in spec.sweep.items()},
        trials=list(spec.trials),
        image=spec.image,
        requirements=list(spec.requirements),
        git=cast("GitView", asdict(job.git)) if job.git else None,
        code=job.code,
        inputs=[
            InputView(name=found.name, url=found.place.url, size=found.size, version=found.version)
            for found in job.inputs
        ],
        outputs_url=job.destination.url if job.destination else None,
        overrides=job.overrides or {},
        spec=spec.model_dump(mode="json", exclude_defaults=True),
    )


async def trials_view(
    installation: Installation,
    workload: Workload,
    first: int = 0,
    limit: int = MAX_PAGE,
    state: str | None = None,
) -> TrialsView:
    """Return one page of a job's table of trials. The caller has to be allowed its files."""
    job, turns = workload.job, asyncio.Semaphore(_TASKS_AT_ONCE)
    require_task(job, None)
    wanted = range(job.spec.task_count)[first : None if state else first + limit]
    rows, store = await run_in_threadpool(_rows, installation, job, wanted)
    rows = [(row, attempts) for row, attempts in rows if state in (None, row["state"])][:limit]

    async def add_metrics(row: TrialView, attempts: list[Attempt]) -> None:
        if store is None:
            row["problem"] = "its outputs have expired"
            return
        async with turns:
            read = partial(_metrics_of, store, job.spec, row["task"], attempts)
            found = _remembered.get((store.url, attempts[0].id)) or await ask_store(store, read)
        row["metrics"], row["problem"] = found
        if attempts[0].outcome:
            _remembered[store.url, attempts[0].id] = found
            if len(_remembered) > _MAX_REMEMBERED:
                del _remembered[next(iter(_remembered))]

    await asyncio.gather(*(add_metrics(row, attempts) for row, attempts in rows if attempts))
    return TrialsView(
        id=job.id,
        name=job.name,
        currency=installation.fleet.config.currency,
        tasks=job.spec.task_count,
        trials=[row for row, _ in rows],
    )


def _rows(
    installation: Installation, job: Submission, wanted: range
) -> tuple[list[tuple[TrialView, list[Attempt]]], Store | None]:
    """Return the rows, and the store with the job's outputs unless they have expired."""
    with installation.reading() as connection:
        rows = trial_rows(connection, job, wanted, time.time())
        has_expired = "outputs" in expiries.of(connection, job)
    return rows, None if has_expired else installation.files_of(job)


def _metrics_of(store: Store, spec: WorkloadSpec, task: int, attempts: list[Attempt]) -> Metrics:
    try:
        return read_metrics(store, outputs_of_task(store, spec, task, attempts)[1])
    except (MissingObjectError, DamagedError):
        return Metrics({}, "its outputs can't be read")
