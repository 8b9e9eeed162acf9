"""This module makes a schedule of a file that has `cron`. The whole file recurs."""

from collections.abc import Mapping, Sequence

from burstlane.model.api.runs import ScheduleView
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError
from burstlane.model.events import Submission
from burstlane.model.roles import Caller
from burstlane.model.workload.routine import MAX_SCHEDULES, JobSchedule, next_time


def schedule_of(
    jobs: Sequence[Submission], request: str, caller: Caller, existing: Mapping[str, JobSchedule]
) -> JobSchedule:
    """Return the schedule of a file's checked workloads, named after the first that has `cron`."""
    first, *others = (job for job in jobs if job.spec.cron)
    if other := next((job for job in others if job.spec.cron != first.spec.cron), None):
        raise InputError(
            f"A file recurs as a whole, but {first.name} and {other.name} differ in `cron`. "
            "Keep one, or split the file."
        )
    if endless := next((job for job in jobs if job.spec.kind != "job"), None):
        raise InputError(
            f"{endless.name} is a {endless.spec.kind}, which can't recur with {first.name}. "
            "Give it a file of its own."
        )
    archives = {digest for job in jobs for digest in (job.code, job.environment) if digest}
    schedule = JobSchedule(
        name=first.name,
        team=first.team,
        cron=first.spec.cron or "",
        request=request,
        archives=tuple(sorted(archives)),
        owner=caller.actor,
        token=caller.digest,
        user=first.user,
        set_at=first.submitted_at,
        done_until=first.submitted_at,
    )
    count = sum(other.team == first.team for other in existing.values())
    if schedule.key not in existing and count >= MAX_SCHEDULES:
        raise InputError(
            f"Team {first.team} has {MAX_SCHEDULES} schedules, which is the limit. Remove one "
            "with `burstlane schedules --remove NAME`."
        )
    return schedule


def schedule_view(schedule: JobSchedule, zone: str) -> ScheduleView:
    next_at = None if schedule.is_stopped else next_time(schedule.cron, zone, schedule.done_until)
    return ScheduleView(
        name=schedule.name,
        team=schedule.team,
        cron=schedule.cron,
        time_zone=zone,
        owner=schedule.owner,
        next=timestamp(next_at),
        last_run=list(schedule.last_run),
        note=schedule.note,
    )
