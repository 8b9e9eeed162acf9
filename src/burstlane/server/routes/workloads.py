"""These routes show workloads and their logs, and cancel them. A `name` may also be an id."""

import time
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query
from fastapi.responses import Response

from burstlane.books.use import add_gpu_use
from burstlane.db import expiries, queries, service_versions
from burstlane.model import keys
from burstlane.model.api.workloads import DecisionView, WorkloadView
from burstlane.model.errors import InputError, NotFoundError
from burstlane.model.events import CancelRequested
from burstlane.model.limits import MAX_PAGE
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Workload
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.budgets import queue_view
from burstlane.server.routes.views import add_starts, why_view, workload_view
from burstlane.server.rules import Member, OwnWorkload, ReadWorkload, SeenWorkload, Viewer
from burstlane.server.store_calls import ask_store
from burstlane.storage.logs import log_sizes, read_log, times_key
from burstlane.storage.store import Store

router = APIRouter(prefix="/workloads")

Offset = Annotated[int, Query(ge=0, lt=2**62)]
Before = Annotated[int | None, Query(ge=0, lt=2**62)]
Search = Annotated[str | None, Query(max_length=200, description="Part of a name, id or team.")]
Stream = Annotated[str, Path(pattern=r"^\d{1,9}(\.\d{1,9}){2}$")]
_BYTES = "application/octet-stream"


def _files(installation: CurrentInstallation, workload: ReadWorkload) -> Store:
    return installation.files_of(workload.job)


def _logs(installation: CurrentInstallation, workload: ReadWorkload) -> Store:
    with installation.database.reading() as connection:
        expiries.require(connection, workload.job, "logs")
    return _files(installation, workload)


Logs = Annotated[Store, Depends(_logs)]


@router.get("")
def list_workloads(
    installation: CurrentInstallation,
    caller: Viewer,
    ended_too: Annotated[bool, Query(alias="all")] = False,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = MAX_PAGE,
    before: Before = None,
    search: Search = None,
    state: Annotated[str | None, Query(max_length=20)] = None,
) -> list[WorkloadView]:
    """List the newest `limit` workloads whose `sequence` is below `before`, oldest first."""
    with installation.reading() as connection:
        workloads = queries.list_workloads(
            connection, ended_too, limit, before, caller.teams, search=search, state=state
        )
        attempts = queries.attempts_of(connection, [workload.job.id for workload in workloads])
        now, gateway = time.time(), installation.gateways.url
        views = [
            workload_view(workload, attempts[workload.job.id], now, gateway)
            for workload in workloads
        ]
        add_gpu_use(connection, views)
    return views


@router.get("/{name}")
def get_workload(installation: CurrentInstallation, caller: Viewer, name: str) -> WorkloadView:
    """Return one workload, with its tiers, its datasets and whatever of it has expired."""
    with installation.reading() as connection:
        workload = queries.find_workload(connection, name, among=caller.teams)
        expired = {} if workload.ended_at is None else expiries.of(connection, workload.job)
        attempts = queries.attempts_of(connection, [workload.job.id])[workload.job.id]
        if "workloads" in expired:
            raise NotFoundError(expired["workloads"])
        view = workload_view(workload, attempts, time.time(), installation.gateways.url)
        add_gpu_use(connection, [view])
    job = workload.job
    view["tiers"] = list(tiers_of(installation.fleet.config, scheduling_class_of(job)))
    view["datasets"] = sorted({*(job.spec.datasets or ()), *job.inherited_datasets})
    if expired:
        view["expired"] = {str(part): words for part, words in expired.items()}
    return view


@router.post("/{name}/cancel")
def cancel(
    installation: CurrentInstallation,
    caller: Member,
    workload: OwnWorkload,
    name: str,
    earlier_too: bool = False,
) -> WorkloadView:
    """Cancel a workload. Its running attempts have their grace period.

    A service's name stands for all its versions. The id of an update stops only that update, or
    with `earlier_too` the whole service, unless a later version has been submitted.
    """
    if workload.scaling and earlier_too:
        workload = _live_version_up_to(installation, workload)
    event = CancelRequested(time.time(), workload.job.id, caller.actor)
    if workload.scaling and (earlier_too or name != workload.job.id):
        event = replace(event, versions="all")
    installation.loop.inbox.append([event])
    return get_workload(installation, caller, workload.job.id)


def _live_version_up_to(installation: Installation, seen: Workload) -> Workload:
    """Return a live version to cancel by. Raises InputError if any is later than the one seen."""
    installation.loop.inbox.wait_until_handled()
    with installation.reading() as connection:
        live = service_versions.live(service_versions.of(connection, seen))
    if live and live[0].sequence > seen.sequence:
        raise InputError(
            f"Version {live[0].job.id} of {seen.job.name} has come after {seen.job.id}. Nothing "
            "was cancelled. To end that too, cancel again."
        )
    return live[0] if live else seen


@router.get("/{name}/why")
def why(installation: CurrentInstallation, workload: SeenWorkload) -> DecisionView:
    """Return the last decision on a workload, and its place in the queue."""
    view = why_view(workload, installation.fleet.config.currency)
    view["queue"] = queue_view(installation, workload)
    if workload.scaling:
        with installation.reading() as connection:
            add_starts(view, queries.attempts_of(connection, [workload.job.id])[workload.job.id])
    return view


@router.get("/{name}/logs")
async def log_streams(files: Logs, workload: ReadWorkload) -> dict[str, int]:
    """Return the size of each log. A log is named `task.attempt.rank`."""
    return await ask_store(files, lambda: log_sizes(files, keys.logs_key(workload.job.id)))


@router.get("/{name}/logs/{stream}")
async def read_stream(
    files: Logs,
    workload: ReadWorkload,
    stream: Stream,
    offset: Offset = 0,
    times: bool = False,
) -> Response:
    """Return a log's bytes from `offset` on.

    With `times`, read its list of times in the same way. Each line of that has an offset in the
    log, and the Unix time at which the bytes from there on were read.
    """
    key = f"{keys.logs_key(workload.job.id)}/{stream}"
    key = times_key(key) if times else key
    return Response(await ask_store(files, lambda: read_log(files, key, offset)), media_type=_BYTES)
