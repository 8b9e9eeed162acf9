"""These routes run a job again."""

from dataclasses import asdict

from fastapi import APIRouter, Request
from pydantic import Field

from burstlane.model.api.workloads import OriginView, SubmissionView
from burstlane.model.errors import InputError
from burstlane.operations.intake.retries import Retry, require_retriable
from burstlane.server.installation import CurrentInstallation
from burstlane.server.routes.submit import SubmitRequest, hand_in, not_uploaded
from burstlane.server.rules import Member, OwnWorkload

router = APIRouter(prefix="/workloads")


class RetryRequest(SubmitRequest):
    """This asks to run a job again. Without `text` it keeps its keys, and without `code`
    its code.
    """

    text: str = Field("", description="The workload file as it is now.")
    failed: bool = Field(False, description="Run only the tasks that did not succeed.")
    fresh: bool = Field(False, description="Leave the job's checkpoints behind.")


@router.get("/{name}/origin")
def origin(caller: Member, workload: OwnWorkload) -> OriginView:
    """Return the folder and the file that a retry is to send again, but only to the submitter."""
    job = workload.job
    # Otherwise a teammate could name any folder of the caller's, and have it sent to their job.
    known = asdict(job.origin) if job.origin and job.actor == caller.actor else {}
    overrides = (known and job.overrides) or {}
    return OriginView(
        id=job.id, folder=known.get("folder"), file=known.get("file"), overrides=overrides
    )


@router.post("/{name}/retry")
async def retry(
    installation: CurrentInstallation,
    caller: Member,
    workload: OwnWorkload,
    body: RetryRequest,
    request: Request,
) -> SubmissionView:
    """Make a new job of the same name. The status is 409 if its code has yet to be uploaded."""
    if body.resume_from is not None:
        raise InputError("A retry starts from the job's own checkpoints. Remove `resume_from`.")
    if body.overrides:
        raise InputError("A retry keeps the job's own options. Remove `overrides`.")
    retried = Retry(workload, body.failed, body.fresh, body.code is not None)
    require_retriable(retried)
    job = workload.job
    reused = [None if retried.resent else job.code, None if body.text else job.environment]
    if await not_uploaded(installation, reused):
        raise InputError(
            f"The code or the environment of {job.name} is no longer in the store. Submit it "
            f"again, with `--resume-from {job.id}` to keep its progress."
        )
    return await hand_in(installation, caller, body, request, retried)
