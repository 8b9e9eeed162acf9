"""The part of a supervisor's orders that says how a workload's scripts are started."""

from burstlane.model.events import Job
from burstlane.model.wire import MemberSpec


def with_start(member: MemberSpec, job: Job, engine: str | None) -> MemberSpec:
    member["strict"] = job.strict_shell
    member["requirements"] = list(job.spec.requirements)
    member["paths"] = list(job.spec.paths)
    # A pod with no `image` runs in its pool's.
    member["in_an_image"] = job.spec.image is not None or engine == "kubernetes"
    if job.environment and job.origin and job.origin.folder:
        member["sent_from"] = job.origin.folder
    return member
