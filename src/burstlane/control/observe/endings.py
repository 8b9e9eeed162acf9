"""This module works out how a run's members ended.

A supervisor's own report counts where there is one, and otherwise the engine's word does.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from burstlane.control.reports import SupervisorReport
from burstlane.model.events import Event, MemberExited, MemberStarted
from burstlane.model.survey import MemberState
from burstlane.model.wire.nodes import StopReason
from burstlane.storage.store import MissingObjectError, Store
from burstlane.supervisor.attempt.results import result_key

# A supervisor exits with one of these when it is signalled, or stands down.
_SIGNALLED = (None, 0, 137, 143)


def endings(
    store: Store | None,
    attempt: str,
    members: Sequence[MemberState],
    known: Collection[int],
    stop_reason: StopReason | None,
    now: float,
) -> list[Event]:
    """Return the events for the ranks that have ended, other than the `known` ones.

    `store` is None for an adopted job, which has no supervisor to leave a result.
    """
    events: list[Event] = []
    blamed = any(member.error for member in members)
    # An adopted job that can't be moved is left to finish, so an exit code is then its own.
    was_stopped = stop_reason not in (None, "moved")
    for rank, member in enumerate(members):
        if member.state != "ended" or rank in known:
            continue
        at = min(member.ended_at or now, now)
        if store and (told := _reported_events(store, attempt, rank, member, now)):
            events += told[:-1]
            events.append(_with_cause(told, member, blamed, stop_reason))
        elif member.error:
            events.append(MemberExited(at, attempt, rank, member.code, None, member.error[:2000]))
        elif blamed:
            events.append(MemberExited(now, attempt, rank, stopped="peer"))
        elif store is None and member.code is not None and not (member.stopped or was_stopped):
            events.append(MemberExited(at, attempt, rank, member.code))
        else:
            events.append(_silent(attempt, rank, member, stop_reason, at))
    # A member's own failure has to be heard before the signal that it brought on its peers.
    return sorted(events, key=lambda event: event.at)


def _reported_events(
    store: Store, attempt: str, rank: int, member: MemberState, now: float
) -> list[Event]:
    """Return the supervisor's reports if they end with its exit, from the engine or the store."""
    spooled = _as_events(member.reports, attempt, rank, now)
    # With no exit code the engine may only be guessing, because the node's disk has gone.
    if spooled and member.reports[-1].get("code") is not None:
        return spooled
    try:
        stored = json.loads(store.get(result_key(attempt, rank)))["reports"]
    except (MissingObjectError, ValueError, KeyError, TypeError):
        return spooled  # The job may write there too, so it may be anything.
    return _as_events(stored, attempt, rank, now) or spooled


def _as_events(reports: Sequence[Any], attempt: str, rank: int, now: float) -> list[Event]:
    """Return the reports as events, or nothing unless they are valid and end with an exit."""
    try:
        told = [
            SupervisorReport.model_validate(report).event(attempt, rank, now) for report in reports
        ]
    except (ValidationError, TypeError):
        return []
    return told if told and isinstance(told[-1], MemberExited) else []


def _with_cause(
    reports: list[Event], member: MemberState, blamed: bool, stop_reason: StopReason | None
) -> Event:
    """Return the supervisor's exit, corrected by what the engine knows of its cause.

    To a supervisor, every signal from its cluster looks like a preemption.
    """
    told = reports[-1]
    assert isinstance(told, MemberExited)
    began = any(isinstance(report, MemberStarted) for report in reports)
    if told.stopped == "peer" and told.code is None and began:
        # It never answered our stop, so it had died first, and that is why its peer failed.
        return replace(told, stopped="lost")
    if told.stopped != "preempted" or stop_reason:
        return told
    if member.error:
        return replace(told, stopped=None, error=member.error[:2000])
    return replace(told, stopped="peer" if blamed else member.stopped or "preempted")


def _silent(
    attempt: str, rank: int, member: MemberState, stop_reason: StopReason | None, now: float
) -> MemberExited:
    """Return the exit of a member whose supervisor left no report."""
    if stop_reason == "peer":
        # Its peer failed and it never answered our stop: its node's death was the cause.
        return MemberExited(now, attempt, rank, stopped="lost")
    if member.stopped or stop_reason or member.code in _SIGNALLED:
        stopped = "lost" if member.stopped == "lost" else stop_reason or member.stopped or "lost"
        return MemberExited(now, attempt, rank, stopped=stopped)
    where = f" on {member.node}" if member.node else ""
    error = f"its supervisor could not run{where} (exit code {member.code}); see the cluster's logs"
    return MemberExited(now, attempt, rank, member.code, None, error)
