"""Takes a replica from its request through ready and draining to its end, and ends its workload."""

from burstlane.model.events import (
    CancelRequested,
    MemberStarted,
    ReplicaLeaving,
    ReplicaReady,
    Submission,
)
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.state.phases import Ending
from burstlane.policy.state.records import Attempt, Task, Workload
from burstlane.policy.state.replica_records import Role
from burstlane.policy.state.replicas import (
    STABLE_AFTER_S,
    ReplicaStatus,
    family_of,
    in_force,
    replicas_of,
    scaling_of,
)
from burstlane.policy.state.state import State
from burstlane.policy.transitions import workloads
from burstlane.policy.transitions.workloads import abandon, end_task, refresh, request_stop

_FAILED = "failed"
# This is the subject of the alert about a replica from which no gateway gets a healthy answer.
UNREACHABLE = "unreachable"
_MAX_BACK_OFF_S = 300
# A replica that has worked for this long starts the count of failures anew.
_FAILURES_FORGIVEN_AFTER_S = 600
# After this many failures in a row, a version that has never worked is given up.
_MAX_FIRST_FAILURES = {"service": 5, "worker": 8}
_LOADS_REMEMBERED = 5
_IDS_SKIPPED = 100_000
# These may be the replica's own doing, so they are not repeated at full speed.
_SUSPECT_ENDS = ("succeeded", "lost", "preempted", "timeout", "cancelled")


def add(state: State, workload: Workload, role: Role | None, at: float) -> None:
    """Make a task for one more replica, and queue it."""
    scaling, name = state.workloads.edit_scaling(workload), workload.job.id
    task = Task(f"{name}.{scaling.tasks_made}", name, scaling.tasks_made, role=role, asked_at=at)
    scaling.tasks_made += 1
    scaling.tasks.append(task.id)
    state.tasks.add(task)
    state.enqueue(task)
    refresh(state, workload)


def skip_lost_ids(state: State, at: float) -> None:
    """Skip the ids of replicas made since a restored backup, whose names are in the store.

    It goes by the clock, so that a second restore of one backup also skips the first one's.
    """
    for workload in state.workloads.long_running.values():
        scaling, age_s = state.workloads.edit_scaling(workload), int(at - workload.job.submitted_at)
        scaling.tasks_made = max(scaling.tasks_made, _IDS_SKIPPED + age_s)


def note_start_phases(state: State, attempt: Attempt, event: MemberStarted) -> None:
    """Record how the time went from a replica's request to the start of its command."""
    launched_at, own = attempt.started_at or event.at, dict(event.phases)
    fetching_s = max(own.get("weights", 0), own.get("packages", 0))
    preparing_s = own.get("code", 0) + fetching_s + own.get("setup", 0)
    # An image is pulled before the supervisor runs, so it has the time that is unaccounted for.
    launch = "image" if state.workloads[attempt.workload].job.spec.image else "launch"
    state.attempts.edit(attempt).start_phases = (
        ("node", max(launched_at - state.tasks[attempt.task].asked_at, 0)),
        (launch, max(event.at - launched_at - preparing_s, 0)),
        *event.phases,
    )


def became_ready(state: State, event: ReplicaReady) -> None:
    """Record that a service's replica has passed its first health check."""
    attempt = state.attempts.get(event.attempt)
    if not attempt or attempt.phase == "waiting" or attempt.ready_at is not None:
        return
    workload = state.workloads[attempt.workload]
    if traits_of(workload.job.spec).serves:
        editor = state.attempts.edit(attempt)
        editor.url, editor.gated = event.url, event.gated
        state.workloads.edit_scaling(workload).proven = True
        mark_ready(state, attempt, event.at)


def mark_ready(state: State, attempt: Attempt, at: float) -> None:
    """Count the replica as able to work, and remember how long it took to get there."""
    workload = state.workloads[attempt.workload]
    scaling, load_s = (
        state.workloads.edit_scaling(workload),
        max(at - (attempt.started_at or at), 0),
    )
    state.attempts.edit(attempt).ready_at = at
    scaling.loads_s = (*scaling.loads_s, load_s)[-_LOADS_REMEMBERED:]
    refresh(state, workload)


def began_to_leave(state: State, event: ReplicaLeaving) -> None:
    if (attempt := state.attempts.get(event.attempt)) and attempt.url:
        state.attempts.edit(attempt).leaving = True


def retire(state: State, replica: ReplicaStatus, at: float) -> None:
    """Remove a replica. One that takes requests is only marked, and stops once it has drained."""
    task, attempt = replica
    if task.retired_at is not None:
        return
    state.tasks.edit(task).retired_at = at
    if attempt and attempt.url:
        return
    if attempt:
        stop(state, attempt, at)
    if not attempt or attempt.phase == "waiting":
        end_task(state, task, "cancelled", at)


def stop(state: State, attempt: Attempt, at: float) -> None:
    reason: StopReason = "cancelled" if state.workloads[attempt.workload].cancelling else "retired"
    request_stop(state, attempt, reason, at)


def wind_up(state: State, version: Workload, ending: Ending, why: str | None, at: float) -> None:
    """Retire all replicas of a version. The version ends when the last of them has."""
    scaling = scaling_of(version)
    if scaling.ending is not None:
        return
    for replica in replicas_of(state, version):
        retire(state, replica, at)
    for subject in [subject for subject in scaling.alerts if subject != _FAILED]:
        set_alert(state, version, subject, None, at)
    abandon(state, version, ending, why, at)


def cancel(state: State, workload: Workload, event: CancelRequested) -> None:
    """Cancel an update by itself, or else every version."""
    family = family_of(state, workload)
    is_update = any(version.sequence < workload.sequence for version in in_force(family))
    is_ending = scaling_of(workload).ending is not None
    if event.versions == "update" and (is_ending or not is_update):
        return
    workloads.cancel(state, event)
    is_alone = event.versions != "all" and (is_update or is_ending)
    for version in [workload] if is_alone else family:
        state.workloads.edit(version).cancelling = True
        wind_up(state, version, "cancelled", None, event.at)


def give_up(state: State, version: Workload, why: str, at: float) -> None:
    """Fail a version for good, with an alert that stays until the name is submitted again."""
    job, message = version.job, f"It has failed for good: {why.rstrip('.')}."
    if scaling_of(version).ending is not None:
        return
    for subject in list(scaling_of(version).alerts):
        set_alert(state, version, subject, None, at)
    state.workloads.edit_scaling(version).alerts[_FAILED] = message
    about = {"team": job.team, "workload": job.id}
    state.log.alert(failure_key(job), at, _FAILED, f"{job.name}: {message}", **about)
    wind_up(state, version, "failed", why, at)


def failure_key(job: Submission) -> str:
    return f"{_FAILED}/{job.team}/{job.name}"


def stop_update(state: State, version: Workload, cause: str, at: float) -> None:
    """Fail a new version, and leave a warning on the version that carries on."""
    job = version.job
    message = f"the update was stopped, and the version before it goes on: {cause}"
    about = {"team": job.team, "workload": job.id}
    state.log.alert(f"update/{job.id}", at, "update", f"{job.name}: {message}", **about)
    others = [other for other in in_force(family_of(state, version)) if other is not version]
    wind_up(state, version, "failed", message, at)
    if others:
        warning = f"The update to {job.id} was stopped: {cause}."
        state.workloads.edit_scaling(others[-1]).alerts["update"] = warning


def is_an_update(state: State, version: Workload) -> bool:
    """Return whether this version is taking over from an earlier one that is still in force."""
    return any(later is version for later in in_force(family_of(state, version))[1:])


def ended(state: State, attempt: Attempt, failure: tuple[int, str] | None, at: float) -> None:
    """End a replica's task with its attempt, and delay its replacement if it may be at fault.

    `failure` is its exit code and what went wrong. The replacement is a new task.
    """
    task, workload = state.tasks[attempt.task], state.workloads[attempt.workload]
    wanted = task.retired_at is None and scaling_of(workload).ending is None
    end_task(state, task, "failed" if failure else "cancelled" if wanted else "succeeded", at)
    if not wanted:
        return
    scaling = state.workloads.edit_scaling(workload)
    worked_s = -1 if attempt.ready_at is None else at - attempt.ready_at
    if attempt.outcome == "reclaimed":
        scaling.reclaimed_at = at
    if attempt.outcome == "succeeded" and traits_of(workload.job.spec).serves:
        failure = 1, "its command exited, and a service's has to go on listening on $PORT"
    did_work = worked_s >= STABLE_AFTER_S or attempt.tasks_done
    if not failure and (did_work or attempt.outcome not in _SUSPECT_ENDS):
        return
    if worked_s >= _FAILURES_FORGIVEN_AFTER_S or attempt.tasks_done:
        scaling.failures = 0
    # Replicas that were started together and fail alike are one try, not many.
    if (attempt.started_at or 0) >= scaling.failed_at or not scaling.failures:
        scaling.failures += 1
    scaling.failed_at = at
    scaling.retry_at = at + min(2 ** min(scaling.failures - 1, 10), _MAX_BACK_OFF_S)
    refresh(state, workload)
    if failure:
        _failed(state, workload, *failure, at)


def _failed(state: State, workload: Workload, code: int, cause: str, at: float) -> None:
    """Give up on a version whose replicas fail too often, or else raise an alert."""
    scaling, spec = scaling_of(workload), workload.job.spec
    if is_an_update(state, workload) and scaling.failures > spec.retries:
        state.workloads.edit(workload).exit_code = code
        stop_update(state, workload, cause, at)
    elif not scaling.proven and scaling.failures >= _MAX_FIRST_FAILURES[spec.kind] + spec.retries:
        state.workloads.edit(workload).exit_code = code
        why = f"it failed {scaling.failures} times in a row, and never worked: {cause}"
        give_up(state, workload, why, at)
    else:
        message = f"A replica failed: {cause}. It is started again, with a growing pause."
        set_alert(state, workload, "replica", message, at)


def set_alert(
    state: State, workload: Workload, subject: str, message: str | None, at: float
) -> None:
    """Send an alert once, and show it as a warning until a `message` of None clears it."""
    if scaling_of(workload).alerts.get(subject) == message:
        return
    job, alerts = workload.job, state.workloads.edit_scaling(workload).alerts
    key = f"{subject}/{job.id}"
    if message is None:
        del alerts[subject]
        state.log.clear_alert(key)
    else:
        alerts[subject] = message
        state.log.alert(key, at, subject, f"{job.name}: {message}", team=job.team, workload=job.id)
