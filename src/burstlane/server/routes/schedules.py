"""These routes list and remove the schedules that `cron` makes."""

import time
from typing import Annotated

from fastapi import APIRouter, Query

from burstlane.db import queries
from burstlane.model.api.runs import ScheduleView
from burstlane.model.errors import InputError, NotFoundError, near_miss
from burstlane.model.roles import Caller
from burstlane.model.workload.routine import JobSchedule, ScheduleRemoved
from burstlane.operations.intake.schedules import schedule_view
from burstlane.policy.state import topics
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import Member, Viewer

router = APIRouter(prefix="/schedules")


@router.get("")
def list_schedules(installation: CurrentInstallation, caller: Viewer) -> list[ScheduleView]:
    """List the schedules of the caller's teams."""
    zone = installation.fleet.config.time_zone
    return [schedule_view(schedule, zone) for schedule in _seen(installation, caller)]


@router.delete("/{name}")
def remove_schedule(
    installation: CurrentInstallation,
    caller: Member,
    name: str,
    team: Annotated[str | None, Query(max_length=200)] = None,
) -> ScheduleView:
    """Remove a schedule. A run that it has already submitted goes on."""
    seen = [other for other in _seen(installation, caller) if team in (None, other.team)]
    named = [schedule for schedule in seen if schedule.name == name]
    if not named:
        hint = near_miss(name, {schedule.name for schedule in seen})
        raise NotFoundError(f"There is no schedule {name[:80]!r}. {hint}")
    if len(named) > 1:
        raise InputError(f"Several teams have a schedule {name}. Name one with --team.")
    caller.require(named[0].team, "member")
    installation.loop.inbox.append([ScheduleRemoved(time.time(), named[0].key, caller.actor)])
    return schedule_view(named[0], installation.fleet.config.time_zone)


def _seen(installation: Installation, caller: Caller) -> list[JobSchedule]:
    with installation.reading() as connection:
        schedules = queries.facts_on(connection, topics.SCHEDULES)
    return [schedules[key] for key in sorted(schedules) if caller.may(schedules[key].team)]
