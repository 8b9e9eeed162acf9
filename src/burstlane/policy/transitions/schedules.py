"""Keeps the schedules of jobs that recur. The server submits their runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from burstlane.model.workload.routine import ScheduleCameDue, ScheduleRemoved, ScheduleSet
from burstlane.policy.state import topics
from burstlane.policy.state.state import State

_WORDS = {
    "submitted": "submitted a run",
    "skipped": "skipped a run",
    "refused": "could not submit a run",
    "stopped": "has stopped",
}


def _set(state: State, event: ScheduleSet) -> None:
    schedules, new = state.facts[topics.SCHEDULES], event.schedule
    if (old := schedules.get(new.key)) and old.set_at >= new.set_at:
        return
    # A run of the schedule that it replaces still counts as an overlap.
    schedules.set(new.key, replace(new, last_run=old.last_run) if old else new)
    message = f"schedule {new.name} set to {new.cron}"
    state.log.audit(event.at, "schedule", message, team=new.team, actor=new.owner)


def _came_due(state: State, event: ScheduleCameDue) -> None:
    schedules = state.facts[topics.SCHEDULES]
    schedule = schedules.get(event.key)
    if schedule is None or schedule.set_at != event.set_at or event.at <= schedule.done_until:
        return
    # A refusal that repeats every minute is announced once.
    is_news = event.outcome in ("refused", "stopped") and event.why != schedule.note
    schedules.set(
        event.key,
        replace(
            schedule,
            done_until=event.at,
            last_run=event.workloads or schedule.last_run,
            note=event.why,
            is_stopped=event.outcome == "stopped",
        ),
    )
    message = f"schedule {schedule.name} {_WORDS[event.outcome]}"
    message += f": {event.why}" if event.why else ""
    details = {"workloads": list(event.workloads)}
    state.log.audit(event.at, "schedule", message, team=schedule.team, details=details)
    if is_news:
        key = f"cron/{event.key}/{event.at:.0f}"
        state.log.announce(key, event.at, "cron", f"The {message}", team=schedule.team)


def _removed(state: State, event: ScheduleRemoved) -> None:
    schedules = state.facts[topics.SCHEDULES]
    if (schedule := schedules.get(event.key)) and schedule.set_at <= event.at:
        schedules.forget(event.key)
        message = f"schedule {schedule.name} removed"
        state.log.audit(event.at, "schedule", message, team=schedule.team, actor=event.actor)


HANDLERS: dict[type, Callable[[State, Any], None]] = {
    ScheduleSet: _set,
    ScheduleCameDue: _came_due,
    ScheduleRemoved: _removed,
}
