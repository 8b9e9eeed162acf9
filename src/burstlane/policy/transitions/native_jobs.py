"""Adopts and follows the jobs that were submitted straight to a cluster."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from burstlane.model import events
from burstlane.model.events import Submission
from burstlane.model.native import NativeJobLeft, NativeTasksSeen
from burstlane.model.reasons import Decision
from burstlane.policy.state import topics
from burstlane.policy.state.records import Task
from burstlane.policy.state.state import State
from burstlane.policy.transitions import tickets, workloads

# These stand in place of a workload's id: for a marked job that is not adopted, and for a job that
# is to be ended because its workload was cancelled.
LEFT_ALONE, CANCELLED = "", "!"
_NOT_YET_JUDGED = "its cluster has yet to say why it waits"
# A job that has lost this many rented nodes is sent to no more.
_MAX_LOSSES = 3


def name_key(pool: str, user: str | None, name: str) -> str:
    """Return the key under which a user's jobs of one name are kept at home."""
    return f"{pool}/{user}/{name}"


def workload_key(pool: str, workload: str) -> str:
    """Return the key under which one workload's tasks are kept at home."""
    return f"{pool}/#{workload}"


def adopted(state: State, event: events.Adopted) -> None:
    """Accept a cluster's own job as a workload, unless it has been adopted already."""
    job, adoptions = event.job, state.facts[topics.ADOPTIONS]
    assert job.adopted
    pool, name = job.adopted
    keys = [f"{pool}/{one}" for one in (job.native.ids if job.native else (name,))]
    if any(map(adoptions.get, keys)):
        return
    for key in keys:
        adoptions.set(key, job.id)
    workloads.submit(state, events.Submitted(event.at, job))
    message = f"{job.name} is job {name} of {job.user or 'an unknown user'}"
    state.log.audit(event.at, "adopt", message, team=job.team, workload=job.id, pool=pool)
    if job.native:
        workload = state.workloads[job.id]
        if not job.native.terms.held:  # Its wait for home began in the cluster's queue.
            state.workloads.edit(workload).ready_at = min(job.submitted_at, event.at)
        for task in state.tasks.of(workload):
            _set_standing(state, task, _NOT_YET_JUDGED, event.at, runs_at_home=False)


def adoption_refused(state: State, event: events.AdoptionRefused) -> None:
    """Record, once, why a marked job is not adopted."""
    if state.facts[topics.ADOPTIONS].get(key := f"{event.pool}/{event.job}") is None:
        state.facts[topics.ADOPTIONS].set(key, LEFT_ALONE)
        message = f"job {event.job} stays held: {event.reason}"
        state.log.audit(event.at, "adopt", message, pool=event.pool)


def adoption_ended(state: State, event: events.AdoptionEnded) -> None:
    """Cancel the workload of a job that its owner has ended or released in the cluster."""
    key = f"{event.pool}/{event.job}"
    workload = state.workloads.get(state.facts[topics.ADOPTIONS].get(key) or "")
    if workload and not workload.job.native:  # The tasks of the others end one by one.
        state.workloads.edit(workload).message = "its owner ended or released it in the cluster"
        workloads.cancel(state, events.CancelRequested(event.at, workload.job.id))
    state.facts[topics.ADOPTIONS].forget(key)


def note_cancellation(state: State, event: events.CancelRequested) -> None:
    """Have the cluster's jobs ended too. No other end of their workload does that."""
    workload, adoptions = state.workloads.get(event.workload), state.facts[topics.ADOPTIONS]
    if workload and (job := workload.job).native and job.adopted:
        for name in job.native.ids:
            if adoptions.get(key := f"{job.adopted[0]}/{name}") == job.id:
                adoptions.set(key, CANCELLED)


def tasks_seen(state: State, event: NativeTasksSeen) -> None:
    """Take in which tasks may not burst just now, and which their cluster has started at home."""
    for name, stays_home, runs_at_home in event.standings:
        if task := state.tasks.get(name):
            words = stays_home or _kept_home(state, state.workloads[task.workload].job)
            _set_standing(state, task, words, event.at, runs_at_home=runs_at_home)


def job_left(state: State, event: NativeJobLeft) -> None:
    """End a task whose job has ended in its cluster, or is to be followed no longer."""
    task = state.tasks.get(event.task)
    if task is None:
        return
    workload = state.workloads[task.workload]
    if f"{task.id}.{task.attempts}" in state.attempts:
        return  # The attempt's own end is heard first, and then this is said again.
    if waiting := state.attempts.get(f"{task.id}.{task.attempts + 1}"):
        workloads.request_stop(state, waiting, "moved", event.at)
    _set_standing(state, task, _NOT_YET_JUDGED, event.at, runs_at_home=False)
    state.facts[topics.ADOPTIONS].forget(f"{event.pool}/{event.job}")
    editor, job = state.workloads.edit(workload), workload.job
    ending, code, seconds = event.ending or ("cancelled", None, 0)
    if event.ending is None:
        editor.message = "burstlane follows it no longer, since it was changed in the cluster"
    elif ending == "cancelled":
        editor.message = "its owner ended it in the cluster"
    elif ending == "failed":
        editor.exit_code, editor.message = code, f"job {event.job} failed at home (code {code})"
    elif seconds:
        state.learn_from_run(job, seconds)
    workloads.end_task(state, task, ending, event.at)


def before_exit(state: State, event: events.MemberExited) -> events.MemberExited:
    """Return an exit as it should count, and keep at home what has gone wrong on a rented node.

    A job that could not be started there has not failed, and goes back to waiting.
    """
    attempt = state.attempts.get(event.attempt)
    if attempt is None or attempt.market == "owned" or attempt.phase == "waiting":
        return event
    job = state.workloads[attempt.workload].job
    if job.native is None or job.adopted is None:
        return event
    pool, name = job.adopted[0], job.native.ids[state.tasks[attempt.task].index]
    if event.error and event.code is None:
        _keep_home(state, workload_key(pool, job.id), f"its burst failed: {event.error}", event.at)
        return replace(event, error=None, stopped="moved")
    losses = state.tasks[attempt.task].losses_without_progress + 1
    if job.native.terms.held:
        return event
    if event.stopped == "lost" and losses >= _MAX_LOSSES:
        words = f"it has lost {_MAX_LOSSES} rented nodes"
        _keep_home(state, workload_key(pool, job.id), words, event.at)
    elif event.stopped == "timeout" or (event.code and not event.stopped):
        words = f"job {name} of the same name failed on a rented node; another name may burst"
        _keep_home(state, name_key(pool, job.user, job.name), words, event.at)
    return event


def _keep_home(state: State, key: str, words: str, at: float) -> None:
    """Remember why some jobs stay at home, and hold back at once those that are live."""
    if state.facts[topics.KEPT_HOME].get(key):
        return
    state.facts[topics.KEPT_HOME].set(key, (at, words))
    for workload in list(state.workloads.values()):
        if workload.job.native and _kept_home(state, workload.job) == words:
            workloads.warn(state, workload, f"No more is rented for it, because {words}.", at)
            for task in state.tasks.of(workload):
                _set_standing(state, task, words, at, runs_at_home=task.runs_at_home)


def _kept_home(state: State, job: Submission) -> str | None:
    assert job.adopted and job.native
    kept, pool = state.facts[topics.KEPT_HOME], job.adopted[0]
    found = kept.get(workload_key(pool, job.id))
    if not found and not job.native.terms.held:
        found = kept.get(name_key(pool, job.user, job.name))
    return found[1] if found else None


def _set_standing(
    state: State, task: Task, stays_home: str | None, at: float, *, runs_at_home: bool
) -> None:
    """Put a task in the queue as it stands now, and call off a burst that it may not make."""
    workload = state.workloads[task.workload]
    attempts = (state.attempts.get(f"{task.id}.{task.attempts + step}") for step in (0, 1))
    for attempt in filter(None, attempts) if stays_home or runs_at_home else ():
        # An attempt that the cluster has been given is left to say for itself where it started.
        is_unstarted = attempt.phase == "starting" and not runs_at_home and not attempt.exits
        is_burst = attempt.market != "owned"
        if (attempt.phase == "waiting" and (is_burst or runs_at_home)) or (
            is_burst and is_unstarted
        ):
            workloads.request_stop(state, attempt, "moved", at)
    is_idle = task.id in state.queue or (
        task.runs_at_home and f"{task.id}.{task.attempts}" not in state.attempts
    )
    if task.id in state.queue:
        state.queue.remove(task)
    if runs_at_home != task.runs_at_home:
        state.workloads.edit(workload).tasks_at_home += 1 if runs_at_home else -1
    editor = state.tasks.edit(task)
    editor.stays_home, editor.runs_at_home = stays_home, runs_at_home
    if runs_at_home:
        tickets.withdraw(state, task.id)
        workloads.record_decision(state, workload, Decision(at, "It runs at home.", ()))
    if is_idle:
        state.enqueue(task)
    workloads.refresh(state, workload)


HANDLERS: dict[type, Callable[[State, Any], None]] = {
    events.Adopted: adopted,
    events.AdoptionRefused: adoption_refused,
    events.AdoptionEnded: adoption_ended,
    NativeTasksSeen: tasks_seen,
    NativeJobLeft: job_left,
}
