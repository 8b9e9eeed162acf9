"""A replica's life: asked for, ready, draining, ended. And how its service or worker ends."""

from burstlane.model.events import ReplicaLeaving, ReplicaReady
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Attempt, Ending, Task, Workload
from burstlane.policy.state.replica_records import Role
from burstlane.policy.state.replicas import (
    SOUND_AFTER_S,
    ReplicaStatus,
    family_of,
    in_force,
    replicas_of,
    scaling_of,
)
from burstlane.policy.transitions.workloads import abandon, end_task, refresh, request_stop

_MAX_BACK_OFF_S = 300
# A replica that has worked for this long starts the count of failures anew.
_STABLE_S = 600
# Failures in a row, after which a version that has never worked is given up.
_MAX_FIRST_FAILURES = {"service": 5, "worker": 8}
_LOADS_REMEMBERED = 5
_IDS_SKIPPED = 100_000
# These may be the replica's own doing, so they are not repeated at full speed.
_SUSPECT_ENDS = ("succeeded", "lost", "preempted", "timeout", "cancelled")


def add(state: ClusterState, workload: Workload, role: Role | None, at: float) -> None:
    scaling, name = scaling_of(workload), workload.job.id
    task = Task(f"{name}.{scaling.tasks_made}", name, scaling.tasks_made, role=role, asked_at=at)
    scaling.tasks_made += 1
    scaling.tasks.append(task.id)
    state.tasks[task.id] = state.journal.tasks[task.id] = task
    state.enqueue(task)
    refresh(state, workload)


def skip_lost_ids(state: ClusterState, at: float) -> None:
    """After a restore. Replicas made since the backup have left their names in the store.

    It goes by the clock, so that a second restore of one backup also skips the first one's.
    """
    for workload in state.standing.values():
        scaling, age_s = scaling_of(workload), int(at - workload.job.submitted_at)
        scaling.tasks_made = max(scaling.tasks_made, _IDS_SKIPPED + age_s)
        state.journal.workloads[workload.job.id] = workload


def became_ready(state: ClusterState, event: ReplicaReady) -> None:
    attempt = state.attempts.get(event.attempt)
    if not attempt or attempt.phase == "waiting" or attempt.ready_at is not None:
        return
    workload = state.workloads[attempt.workload]
    if workload.job.spec.kind == "service":
        attempt.url, scaling_of(workload).proven = event.url, True
        mark_ready(state, attempt, event.at)


def mark_ready(state: ClusterState, attempt: Attempt, at: float) -> None:
    workload = state.workloads[attempt.workload]
    scaling, load_s = scaling_of(workload), max(at - (attempt.started_at or at), 0)
    attempt.ready_at, state.journal.attempts[attempt.id] = at, attempt
    scaling.loads_s = (*scaling.loads_s, load_s)[-_LOADS_REMEMBERED:]
    refresh(state, workload)


def began_to_leave(state: ClusterState, event: ReplicaLeaving) -> None:
    if (attempt := state.attempts.get(event.attempt)) and attempt.url:
        attempt.leaving, state.journal.attempts[attempt.id] = True, attempt


def retire(state: ClusterState, replica: ReplicaStatus, at: float) -> None:
    """One that has had requests is only marked, and is stopped once it has drained."""
    task, attempt = replica
    if task.retired_at is not None:
        return
    task.retired_at, state.journal.tasks[task.id] = at, task
    if attempt and attempt.url:
        return
    if attempt:
        stop(state, attempt, at)
    if not attempt or attempt.phase == "waiting":
        end_task(state, task, "cancelled", at)


def stop(state: ClusterState, attempt: Attempt, at: float) -> None:
    reason: StopReason = "cancelled" if state.workloads[attempt.workload].cancelling else "retired"
    request_stop(state, attempt, reason, at)


def wind_up(
    state: ClusterState, version: Workload, ending: Ending, why: str | None, at: float
) -> None:
    """It ends when the last of its replicas has."""
    scaling = scaling_of(version)
    if scaling.ending is not None:
        return
    for replica in replicas_of(state, version):
        retire(state, replica, at)
    for subject in list(scaling.alerts):
        set_alert(state, version, subject, None, at)
    abandon(state, version, ending, why, at)


def cancel(state: ClusterState, workload: Workload, at: float) -> None:
    """Every version goes. To undo an update, the earlier file is submitted again."""
    for version in family_of(state, workload):
        version.cancelling = True
        wind_up(state, version, "cancelled", None, at)


def stop_update(state: ClusterState, version: Workload, cause: str, at: float) -> None:
    job = version.job
    message = f"the update was stopped, and the version before it goes on: {cause}"
    about = {"team": job.team, "workload": job.id}
    state.alert(f"update/{job.id}", at, "update", f"{job.name}: {message}", **about)
    earlier = [it for it in in_force(family_of(state, version)) if it is not version]
    wind_up(state, version, "failed", message, at)
    for it in earlier[-1:]:
        scaling_of(it).alerts["update"] = f"The update to {job.id} was stopped: {cause}."
        state.journal.workloads[it.job.id] = it


def is_an_update(state: ClusterState, version: Workload) -> bool:
    return any(it is version for it in in_force(family_of(state, version))[1:])


def ended(
    state: ClusterState, attempt: Attempt, failure: tuple[int, str] | None, at: float
) -> None:
    """`failure` is its exit code and what went wrong. The count is made good by a new task."""
    task, workload = state.tasks[attempt.task], state.workloads[attempt.workload]
    scaling, spec = scaling_of(workload), workload.job.spec
    wanted = task.retired_at is None and scaling.ending is None
    end_task(state, task, "failed" if failure else "cancelled" if wanted else "succeeded", at)
    if not wanted:
        return
    worked_s = -1 if attempt.ready_at is None else at - attempt.ready_at
    if attempt.outcome == "reclaimed":
        scaling.reclaimed_at = at
    if attempt.outcome == "succeeded" and spec.kind == "service":
        failure = 1, "its command exited, and a service's has to go on listening on $PORT"
    did_work = worked_s >= SOUND_AFTER_S or attempt.tasks_done
    if not failure and (did_work or attempt.outcome not in _SUSPECT_ENDS):
        return
    if worked_s >= _STABLE_S or attempt.tasks_done:
        scaling.failures = 0
    # Replicas that were started together and fail alike are one try, not many.
    if (attempt.started_at or 0) >= scaling.failed_at or not scaling.failures:
        scaling.failures += 1
    scaling.failed_at = at
    scaling.retry_at = at + min(2 ** min(scaling.failures - 1, 10), _MAX_BACK_OFF_S)
    refresh(state, workload)
    if failure:
        _failed(state, workload, *failure, at)


def _failed(state: ClusterState, workload: Workload, code: int, cause: str, at: float) -> None:
    scaling, spec = scaling_of(workload), workload.job.spec
    if is_an_update(state, workload) and scaling.failures > spec.retries:
        workload.exit_code = code
        stop_update(state, workload, cause, at)
    elif not scaling.proven and scaling.failures >= _MAX_FIRST_FAILURES[spec.kind] + spec.retries:
        workload.exit_code = code
        why = f"it failed {scaling.failures} times in a row, and never worked: {cause}"
        wind_up(state, workload, "failed", why, at)
    else:
        message = f"A replica failed: {cause}. It is started again, with a growing pause."
        set_alert(state, workload, "replica", message, at)


def set_alert(
    state: ClusterState, workload: Workload, subject: str, message: str | None, at: float
) -> None:
    """It is sent once, and shown as a warning until it is cleared with None."""
    job, alerts = workload.job, scaling_of(workload).alerts
    if alerts.get(subject) == message:
        return
    key, state.journal.workloads[job.id] = f"{subject}/{job.id}", workload
    if message is None:
        del alerts[subject]
        state.clear_alert(key)
    else:
        alerts[subject] = message
        state.alert(key, at, subject, f"{job.name}: {message}", team=job.team, workload=job.id)
