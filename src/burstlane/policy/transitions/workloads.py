"""Begins and ends workloads and their tasks."""

from dataclasses import asdict

from burstlane.model.events import CancelRequested, Submission, Submitted
from burstlane.model.reasons import Decision
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.state.phases import Ending
from burstlane.policy.state.records import Attempt, Task, Workload
from burstlane.policy.state.replica_records import Scaling
from burstlane.policy.state.state import State
from burstlane.policy.transitions import tickets
from burstlane.policy.transitions.announcements import announce_end
from burstlane.policy.transitions.remote_data import note_destination

_MAX_WARNINGS = 20


def submit(state: State, event: Submitted) -> None:
    """Accept a workload, and queue its tasks unless it has to wait for an earlier one."""
    job, endings = event.job, dict(event.ended)
    if job.id in state.workloads:
        return
    blocked_on = tuple(earlier for earlier in job.after if earlier in state.workloads)
    kept = job.continues.kept_by_task if job.continues.kept_attempts else ()
    long_running = traits_of(job.spec).long_running
    workload = Workload(
        job,
        state.facts.count("workloads"),
        blocked_on=blocked_on,
        ended_tasks={"succeeded": len(kept)} if kept else {},
        warnings=job.warnings,
        scaling=Scaling(job.id, job.spec.least_replicas) if long_running else None,
        awaits_checkpoints=job.continues.checkpoints_of is not None,
    )
    state.workloads.add(workload)
    for index in range(0 if long_running else job.spec.task_count):
        if index not in kept:
            state.tasks.add(Task(f"{job.id}.{index}", job.id, index))
    if job.spec.max_parallel:
        state.workloads.edit(workload).first_held_task = 0
        for _ in range(min(job.spec.max_parallel, job.spec.task_count)):
            _admit_next_task(state, workload)
    state.log.audit(event.at, "submit", f"{job.name} accepted", team=job.team, workload=job.id)
    if job.continues.retry_of or workload.awaits_checkpoints:
        _audit_continuation(state, job, event.at)
    note_destination(state, job, event.at)
    ended = (stage for stage in job.after if stage not in blocked_on)
    if not all(_may_follow(job, endings.get(stage)) for stage in ended):
        abandon(state, workload, "failed", "a stage before it did not succeed", event.at)
    elif blocked_on:
        names = ", ".join(state.workloads[earlier].job.name for earlier in blocked_on)
        until = "end" if job.spec.despite_failures else "succeed"
        record_decision(
            state, workload, Decision(event.at, f"It waits for {names} to {until}.", ())
        )
    elif source := job.continues.checkpoints_of:
        live = state.workloads.get(source)
        words = f"{live.job.name} to end" if live else "its copy of the checkpoints"
        record_decision(state, workload, Decision(event.at, f"It waits for {words}.", ()))
    else:
        make_ready(state, workload, event.at)


def _may_follow(job: Submission, ending: str | None) -> bool:
    """Return whether the job may start after a stage that has ended in this way."""
    return ending == "succeeded" or (ending == "failed" and job.spec.despite_failures)


def _admit_next_task(state: State, workload: Workload) -> None:
    """Give the next task that `max_parallel` holds back its turn, if there is one."""
    name, count = workload.job.id, workload.job.spec.task_count
    for index in range(workload.first_held_task or 0, count):
        state.workloads.edit(workload).first_held_task = index + 1
        if task := state.tasks.get(f"{name}.{index}"):
            if workload.ready_at is not None:
                state.enqueue(task)
            return


def _audit_continuation(state: State, job: Submission, at: float) -> None:
    """Record which job this one retries, and whose checkpoints it starts from."""
    retried, source = job.continues.retry_of, job.continues.checkpoints_of
    kept = len(job.continues.kept_attempts)
    message = f"{job.name} runs {retried} again and" if retried else job.name
    message += f" starts from the checkpoints of {source}" if source else " starts afresh"
    message += f"; {kept} of its {job.spec.task_count} tasks had succeeded" if kept else ""
    if job.spec.kind != "job":
        message = f"{job.name} is rolled back to version {retried}"
    details = {"retry_of": retried, "checkpoints_of": source, "tiers": list(job.inherited_tiers)}
    about = {"team": job.team, "workload": job.id, "actor": job.actor or job.user}
    state.log.audit(at, "retry" if retried else "resume-from", message, details=details, **about)


def cancel(state: State, event: CancelRequested) -> None:
    """Mark the workload as cancelled. For a job, also stop its attempts and end its idle tasks."""
    workload = state.workloads.get(event.workload)
    if workload is None or workload.cancelling:
        return
    job = workload.job
    if event.task is not None:
        _cancel_task(state, workload, event)
        return
    state.workloads.edit(workload).cancelling = True
    about = {"team": job.team, "workload": job.id, "actor": event.actor}
    state.log.audit(event.at, "cancel", f"{job.name} cancelled", **about)
    if workload.scaling:
        return  # Its replicas have to drain first, which `replicas.cancel` sees to.
    for attempt in list(state.attempts.of_workload(job.id)):
        request_stop(state, attempt, "cancelled", event.at)
    abandon(state, workload, "cancelled", None, event.at)


def _cancel_task(state: State, workload: Workload, event: CancelRequested) -> None:
    """Stop one task of a job for good, and leave the others."""
    job = workload.job
    task = state.tasks.get(f"{job.id}.{event.task}")
    if task is None or task.cancelling or workload.scaling:
        return
    state.tasks.edit(task).cancelling = True
    about = {"team": job.team, "workload": job.id, "actor": event.actor}
    state.log.audit(event.at, "cancel", f"{job.name}[{task.index}] cancelled", **about)
    own = [attempt for attempt in state.attempts.of_workload(job.id) if attempt.task == task.id]
    is_launched = any(attempt.phase != "waiting" for attempt in own)
    for attempt in own:
        request_stop(state, attempt, "cancelled", event.at)
    if not is_launched:
        end_task(state, task, "cancelled", event.at)


def request_stop(state: State, attempt: Attempt, reason: StopReason, at: float) -> None:
    """Withdraw an attempt that has not launched, or mark any other for `decide` to stop."""
    if attempt.phase == "waiting":
        state.withdraw_attempt(attempt, at)
        if state.attempts.predecessor(attempt) is None:
            state.enqueue(state.tasks[attempt.task])
        refresh(state, state.workloads[attempt.workload])
    elif attempt.stop_reason is None:
        state.attempts.mark_to_stop(attempt, reason)


def end_task(state: State, task: Task, ending: Ending, at: float) -> None:
    """End the task, and its workload too if this was its last."""
    for workload in _close_task(state, task, ending):
        _end_workloads(state, workload, at)


def refresh(state: State, workload: Workload) -> None:
    """Work out from its attempts whether a live workload is queued, starting or running."""
    attempts = state.attempts.of_workload(workload.job.id)
    if scaling := workload.scaling:
        # With no replica wanted, it still watches its queue or its gateways.
        resting = not (scaling.wanted or scaling.tasks or workload.blocked_on)
        running = resting or any(replica.healthy for replica in scaling.own or ())
        running = running or any(attempt.ready_at is not None for attempt in attempts)
    else:
        running = any(attempt.running_at is not None for attempt in attempts)
        running = running or workload.tasks_at_home > 0
    state.workloads.set_state(
        workload, "running" if running else "starting" if attempts else "queued"
    )


def warn(state: State, workload: Workload, message: str, at: float) -> None:
    """Add a warning to the workload, unless it has that one or too many already."""
    if message not in workload.warnings and len(workload.warnings) < _MAX_WARNINGS:
        job = workload.job
        state.workloads.edit(workload).warnings += (message,)
        state.log.audit(at, "warn", f"{job.name}: {message}", team=job.team, workload=job.id)


def record_decision(state: State, workload: Workload, decision: Decision) -> None:
    """Keep the decision as the workload's latest, and audit it if the verdicts have changed."""
    job, before = workload.job, workload.decision
    state.workloads.edit(workload).decision = decision
    if state.audited and (before is None or before.verdicts != decision.verdicts):
        message = f"{job.name}: {decision.summary}"
        about = {"team": job.team, "workload": job.id, "details": asdict(decision)}
        state.log.audit(decision.at, "decide", message, **about)


def make_ready(state: State, workload: Workload, at: float) -> None:
    """Put the tasks of a workload that waits for nothing more in the queue."""
    state.workloads.edit(workload).ready_at = at
    for task in state.tasks.of(workload):
        if not workload.holds_back(task.index):
            state.enqueue(task)


def abandon(state: State, workload: Workload, ending: Ending, why: str | None, at: float) -> None:
    """End the workload's tasks that have no attempt, and the workload too if no others are left."""
    for finished in _close_idle_tasks(state, workload, ending, why):
        _end_workloads(state, finished, at)


def _close_idle_tasks(
    state: State, workload: Workload, ending: Ending, why: str | None
) -> list[Workload]:
    """End the tasks that have no attempt. Return a list with the workload if it has none left."""
    state.workloads.edit(workload).message = why or workload.message
    if workload.scaling:
        state.workloads.edit_scaling(workload).ending = ending
        if not workload.scaling.tasks:
            return [workload]
    busy = {attempt.task for attempt in state.attempts.of_workload(workload.job.id)}
    idle = [task for task in state.tasks.of(workload) if task.id not in busy]
    return [finished for task in idle for finished in _close_task(state, task, ending)]


def _close_task(state: State, task: Task, ending: Ending) -> list[Workload]:
    """End the task. Return a list with its workload if that is now finished too."""
    workload = state.workloads[task.workload]
    tickets.withdraw(state, task.id)
    if task.kept_room:
        state.give_up_room(task)
    state.tasks.end(task, ending)
    if task.id in state.queue:
        state.queue.remove(task)
    if workload.scaling:
        scaling = state.workloads.edit_scaling(workload)
        scaling.tasks.remove(task.id)
        refresh(state, workload)
        return [workload] if scaling.ending and not scaling.tasks else []
    counts = state.workloads.edit(workload).ended_tasks
    counts[ending] = counts.get(ending, 0) + 1
    spec = workload.job.spec
    if task.cancelling and ending == "cancelled" and spec.has_trials and spec.shards == 1:
        state.workloads.edit(workload).dropped_trials += 1
    if spec.max_parallel and not workload.holds_back(task.index):
        _admit_next_task(state, workload)
    refresh(state, workload)
    return [workload] if sum(counts.values()) == spec.task_count else []


def _ending_of(workload: Workload) -> Ending:
    """Return how a workload ends, given that all its tasks have."""
    if workload.scaling and workload.scaling.ending:
        return workload.scaling.ending
    # A sweep is whole without a trial that was dropped, as a job is not without one of its shards.
    cancelled = workload.ended_tasks.get("cancelled", 0)
    if cancelled > workload.dropped_trials or cancelled == workload.job.spec.task_count:
        return "cancelled"
    return "failed" if "failed" in workload.ended_tasks else "succeeded"


def _end_workloads(state: State, first: Workload, at: float) -> None:
    """End a finished workload, and either release or end the stages that wait for it."""
    # This is a loop and not a recursion, as one failure may take a long pipeline with it.
    finished = [first]
    while finished:
        workload = finished.pop()
        job, ending = workload.job, _ending_of(workload)
        if ending == "succeeded":
            state.workloads.edit(workload).exit_code = 0
        dependants = state.workloads.end(workload, ending, at)
        state.log.audit(at, "end", f"{job.name} {ending}", team=job.team, workload=job.id)
        announce_end(state, workload, at)
        for name in dependants:
            if (later := state.workloads.get(name)) is None:
                continue
            if not _may_follow(later.job, ending):
                why = f"{job.name}, before it, {ending}"
                finished += _close_idle_tasks(state, later, ending, why)
                continue
            others = tuple(stage for stage in later.blocked_on if stage != job.id)
            state.workloads.edit(later).blocked_on = others
            if not later.blocked:
                make_ready(state, later, at)
