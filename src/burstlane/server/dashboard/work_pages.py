"""These pages show workloads, their results, and services."""

import time
from collections import Counter
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from sqlalchemy import Connection

from burstlane.books.use import use_over_time
from burstlane.db import expiries, queries, service_versions
from burstlane.db.books import audit_log
from burstlane.model.api.budgets import queue_sentence
from burstlane.model.api.runs import record_lines
from burstlane.model.events import Submission
from burstlane.model.keys import task_index
from burstlane.model.limits import MAX_TASKS
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Attempt, Workload
from burstlane.server.dashboard import charts
from burstlane.server.dashboard.pages import PAGE_ROWS, page, seconds_of
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes import workloads as workload_routes
from burstlane.server.routes.outputs import outputs_of_task
from burstlane.server.routes.runs import TrialState, record_view, require_task, trials_view
from burstlane.server.routes.use import Index
from burstlane.server.routes.views import workload_view
from burstlane.server.routes.workloads import Before, Search
from burstlane.server.rules import ReadWorkload, SeenWorkload, Viewer, closed_dataset
from burstlane.server.store_calls import ask_store

router = APIRouter(default_response_class=HTMLResponse)

_DECISION_ROWS, _BARS, _FILES_SHOWN, _METRICS_SHOWN = 5, 200, 100, 8


@router.get("/workloads")
def workloads(
    request: Request,
    installation: CurrentInstallation,
    caller: Viewer,
    search: Search = None,
    state: Annotated[str, Query(max_length=20)] = "",
    before: Before = None,
) -> HTMLResponse:
    """Show a page of workloads, newest first."""
    wanted: dict[str, Any] = {"search": search, "state": state or None, "before": before}
    found = workload_routes.list_workloads(installation, caller, True, PAGE_ROWS + 1, **wanted)
    rows = found[::-1][:PAGE_ROWS]
    older = rows[-1]["sequence"] if len(found) > PAGE_ROWS else None
    return page(request, "workloads", rows=rows, older=older, **wanted)


@router.get("/workloads/{name}")
def workload(
    request: Request,
    installation: CurrentInstallation,
    caller: Viewer,
    record: SeenWorkload,
    task: Index = None,
) -> HTMLResponse:
    """Show one workload: its record, last decision, attempts, use and audit rows.

    `task` narrows the attempts, the use, the log and the outputs to one task.
    """
    job, why, now = record.job, workload_routes.why(installation, record), time.time()
    if task is not None and not record.scaling:
        require_task(job, task)
    with installation.database.reading() as connection:
        attempts = queries.attempts_of(connection, [job.id])[job.id]
        events = audit_log.page(connection, 0, PAGE_ROWS, workload=job.id, newest=True)
        scaled = record.scaling and _scaling_summary(installation, connection, record, attempts)
        use = use_over_time(connection, job, now, task)
        versions = service_versions.of(connection, record) if scaled else []
    live_ids = [version.job.id for version in service_versions.live(versions)]
    view = workload_view(record, attempts, now, installation.gateways.url)
    chosen = [attempt for attempt in attempts if task in (None, task_index(attempt.task))]
    shown = _worth_drawing(chosen)
    start = job.submitted_at if len(shown) == len(chosen) else shown[0].started_at or now
    end, queue = record.ended_at or now, why.get("queue")
    closed = closed_dataset(installation.fleet.config, caller, job)
    is_member = caller.may(job.team, "member")
    is_retriable = job.spec.kind == "job" and not (job.adopted or job.probe)
    return page(
        request,
        "workload",
        workload=view,
        task=task,
        values=job.spec.trial(task) if task is not None and not (closed or scaled) else {},
        closed_dataset=closed,
        lines={} if closed else record_lines(record_view(job)),
        why=why,
        queue=queue and queue_sentence(queue),
        bars=charts.timeline(shown, start, end),
        times=[start, (start + end) / 2, end],
        hidden=len(chosen) - len(shown),
        took=end - seconds_of(view["submitted"] or ""),
        use=use,
        use_charts=charts.use_charts(use),
        events=events[::-1],
        scaled=scaled,
        # A button names the version that was shown, as things may move while its dialog is open.
        target=live_ids[0] if live_ids else job.id,
        may_cancel=is_member and record.ended_at is None and not record.cancelling,
        may_stop_update=is_member and len(live_ids) > 1 and job.id in live_ids,
        may_retry=is_member and record.ended_at is not None and is_retriable,
    )


def _worth_drawing(attempts: list[Attempt]) -> list[Attempt]:
    """Return as many attempts as a timeline holds, in order. Failed and live ones go in first."""
    ranked = sorted(attempts, key=lambda attempt: attempt.outcome in (None, "failed", "timeout"))
    kept = {attempt.id for attempt in ranked[-_BARS:]}
    return [attempt for attempt in attempts if attempt.id in kept]


@router.get("/workloads/{name}/results")
async def results(
    request: Request,
    installation: CurrentInstallation,
    record: ReadWorkload,
    task: Index = None,
    first: Annotated[int, Query(ge=0, le=MAX_TASKS)] = 0,
    state: TrialState = None,
) -> HTMLResponse:
    """Show a job's trials, and one task's outputs.

    The job's page fetches this by itself, so that a slow store holds up nothing else.
    """
    job = record.job
    require_task(job, task)
    has_tasks = job.spec.task_count > 1
    table = await trials_view(installation, record, first, PAGE_ROWS + 1, state)
    trials, later = table["trials"][:PAGE_ROWS], table["trials"][PAGE_ROWS:]
    reported = dict.fromkeys(name for trial in trials for name in trial["metrics"])
    metrics = list(reported)[:_METRICS_SHOWN]
    listed = task if has_tasks else 0
    return page(
        request,
        "results",
        job=job,
        task=task,
        first=first,
        state=state,
        trials=trials,
        later=later[0]["task"] if later else None,
        variables=list(dict.fromkeys(name for trial in trials for name in trial["values"])),
        metrics=metrics,
        metric_headers=[f"{name}#" for name in metrics],
        outputs=None if listed is None else await _outputs(installation, job, listed),
        # Only the command marks its downloads, so that a tier binds them if they are sent as code.
        tiers=tiers_of(installation.fleet.config, scheduling_class_of(job)),
    )


async def _outputs(installation: Installation, job: Submission, task: int) -> dict[str, Any]:
    """Return the first of a task's output files with their sizes, or say that they have expired."""

    def read_records() -> tuple[str | None, list[Attempt]]:
        with installation.database.reading() as connection:
            attempts = reversed(queries.attempts_with_kept(connection, job))
            own = [attempt for attempt in attempts if task_index(attempt.task) == task]
            return expiries.of(connection, job).get("outputs"), own

    expired, attempts = await run_in_threadpool(read_records)
    if expired or not attempts:
        return {"expired": expired, "files": []}
    store = await run_in_threadpool(installation.files_of, job)
    view, listing = await ask_store(
        store, partial(outputs_of_task, store, job.spec, task, attempts)
    )
    files = [
        (name.encode(errors="replace").decode(), stored["size"])
        for name, stored in listing.items()
        if not stored.get("folder") and stored["link"] is None
    ]
    files.sort(key=lambda file: (file[0].count("/"), file[0]))
    return {"expired": None, "files": files[:_FILES_SHOWN], "count": len(files), **view}


@router.get("/services")
def services(
    request: Request, installation: CurrentInstallation, caller: Viewer, before: Before = None
) -> HTMLResponse:
    """Show a page of the live services and workers, after those that have failed for good."""
    with installation.reading() as connection:
        found = queries.list_workloads(
            connection, False, PAGE_ROWS + 1, before, caller.teams, kinds=("service", "worker")
        )
        shown, live = found[::-1][:PAGE_ROWS], queries.live_attempts(connection)
        failed = service_versions.failed_for_good(connection, caller.teams, time.time())
        rows = [
            _scaling_summary(
                installation,
                connection,
                record,
                [attempt for _, attempt in live if attempt.workload == record.job.id],
            )
            for record in ([] if before else failed) + shown
        ]
    older = shown[-1].sequence if len(found) > PAGE_ROWS else None
    return page(request, "services", rows=rows, older=older, before=before)


def _scaling_summary(
    installation: Installation, connection: Connection, record: Workload, attempts: list[Attempt]
) -> dict[str, Any]:
    """Return what the pages show of a service or a worker: its replicas, load and last
    decisions.
    """
    assert record.scaling
    decisions = audit_log.page(
        connection, 0, _DECISION_ROWS, workload=record.job.id, action="scale", newest=True
    )
    running = [
        attempt for attempt in attempts if attempt.phase != "waiting" and not attempt.outcome
    ]
    places = Counter(attempt.market for attempt in running)
    return {
        "view": workload_view(record, running, time.time(), installation.gateways.url),
        "readings": () if record.ended_at else record.scaling.readings,
        "home": places["owned"] + len(record.scaling.own or ()),
        "spot": places["spot"],
        "on_demand": places["on-demand"],
        "decisions": decisions[::-1],
    }
