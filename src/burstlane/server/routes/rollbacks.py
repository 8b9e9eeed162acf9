"""This route takes a service or a worker back to its version before."""

import time

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool

from burstlane.db import service_versions
from burstlane.model.api.workloads import SubmissionView
from burstlane.model.errors import InputError
from burstlane.model.events import CancelRequested
from burstlane.model.roles import Caller
from burstlane.operations.intake.retries import Retry
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replica_records import Scaling
from burstlane.policy.state.replicas import scaling_of
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.submit import SubmitRequest, hand_in, not_uploaded
from burstlane.server.rules import Member, OwnWorkload

router = APIRouter(prefix="/workloads")


@router.post("/{name}/rollback")
async def rollback(
    installation: CurrentInstallation,
    caller: Member,
    workload: OwnWorkload,
    name: str,
    request: Request,
) -> SubmissionView:
    """Stop an update that is under way, or else roll the version before the live one out again.

    An id names the version to leave, and a name means the newest. If that version has already
    stopped, or another has come after it, nothing changes. The reply's `id` is the one that stays.
    """
    earlier = await run_in_threadpool(
        _stop_or_find_earlier, installation, caller, workload, by_id=name == workload.job.id
    )
    job = earlier.job
    if earlier.scaling and earlier.scaling.ending is None:
        return SubmissionView(id=job.id, ids=[], urls=[], warnings=[])
    if await not_uploaded(installation, [job.code, job.environment]):
        raise InputError(f"The code of version {job.id} has expired. Submit its file again.")
    unchanged = SubmitRequest.model_validate({"text": ""})
    return await hand_in(installation, caller, unchanged, request, Retry(earlier))


def _stop_or_find_earlier(
    installation: Installation, caller: Caller, workload: Workload, *, by_id: bool
) -> Workload:
    """Return the version to go back to. If it is still live, stop the update that replaces it.

    The version to leave is `workload` if the caller gave its id, and otherwise the newest.
    """
    name = workload.job.name
    if workload.scaling is None:
        raise InputError(f"{name} is a job, which has no versions. See `burstlane retry`.")
    versions = _versions_now(installation, workload)
    leaving = workload if by_id else versions[0]
    _require_in_charge(leaving, versions)
    if len(service_versions.live(versions)) > 1:
        event = CancelRequested(time.time(), leaving.job.id, caller.actor, versions="update")
        installation.loop.inbox.append([event])
        # The update may have finished just before that was heard.
        versions = _versions_now(installation, workload)
        live = service_versions.live(versions)
        if live and live[0].sequence < leaving.sequence:
            return live[0]
        _require_in_charge(leaving, versions)
    for version in versions:
        if _was_replaced_after_working(scaling_of(version)):
            return version
    raise InputError(f"{name} has no earlier version that has worked. Submit the file you want.")


def _require_in_charge(leaving: Workload, versions: list[Workload]) -> None:
    """Raise InputError unless this is the newest live version, as the caller believes it is."""
    job, live = leaving.job, service_versions.live(versions)
    if not live:
        raise InputError(
            f"{job.name} has ended, so there is nothing to roll back. Submit it again."
        )
    if (newest := live[0].job.id) == job.id:
        return
    if live[0].sequence > leaving.sequence:
        moved = f"Version {newest} of {job.name} has come after {job.id}"
    else:
        moved = f"The update of {job.name} to {job.id} has already stopped, and {newest} goes on"
    raise InputError(
        f"{moved}. Nothing was changed. To leave {newest}, run `burstlane rollback {newest}`."
    )


def _versions_now(installation: Installation, workload: Workload) -> list[Workload]:
    installation.loop.inbox.wait_until_handled()
    with installation.reading() as connection:
        return service_versions.of(connection, workload)


def _was_replaced_after_working(scaling: Scaling) -> bool:
    # A service may have worked on the team's own replicas alone.
    has_worked = scaling.proven or any(replica.healthy for replica in scaling.own or ())
    return has_worked and scaling.ending == "succeeded"
