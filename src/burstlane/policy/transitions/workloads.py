"""How workloads and their tasks begin and end."""

from dataclasses import asdict

from burstlane.model.events import CancelRequested, Submission, Submitted
from burstlane.model.reasons import Decision
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Attempt, Ending, Task, Workload
from burstlane.policy.state.replica_records import Scaling
from burstlane.policy.transitions import tickets

_MAX_WARNINGS = 20


def submit(state: ClusterState, event: Submitted) -> None:
    job, ended = event.job, dict(event.ended)
    if job.id in state.workloads:
        return
    blocked_on = tuple(earlier for earlier in job.after if earlier in state.workloads)
    workload = Workload(job, state.count("workloads"), "queued", blocked_on, warnings=job.warnings)
    if job.spec.kind != "job":
        workload.scaling = Scaling(job.id, job.spec.least_replicas)
    workload.awaits_checkpoints = job.continues.checkpoints_of is not None
    kept = job.continues.kept_by_task if job.continues.kept_attempts else ()
    if kept:
        workload.ended_tasks["succeeded"] = len(kept)
    state.workloads[job.id] = state.journal.workloads[job.id] = workload
    state.journal.accepted.append(workload)
    state.index_workload(workload)
    for index in range(0 if workload.scaling else job.spec.task_count):
        if index not in kept:
            task = Task(f"{job.id}.{index}", job.id, index)
            state.tasks[task.id] = state.journal.tasks[task.id] = task
    state.audit(event.at, "submit", f"{job.name} accepted", team=job.team, workload=job.id)
    if job.continues.retry_of or workload.awaits_checkpoints:
        _audit_continuation(state, job, event.at)
    if any(ended.get(it) != "succeeded" for it in job.after if it not in blocked_on):
        abandon(state, workload, "failed", "a stage before it did not succeed", event.at)
    elif blocked_on:
        names = ", ".join(state.workloads[earlier].job.name for earlier in blocked_on)
        record_decision(state, workload, Decision(event.at, f"Waits for {names} to succeed.", ()))
    elif source := job.continues.checkpoints_of:
        live = state.workloads.get(source)
        words = f"{live.job.name} to end" if live else "its copy of the checkpoints"
        record_decision(state, workload, Decision(event.at, f"Waits for {words}.", ()))
    else:
        make_ready(state, workload, event.at)


def _audit_continuation(state: ClusterState, job: Submission, at: float) -> None:
    retried, source = job.continues.retry_of, job.continues.checkpoints_of
    kept = len(job.continues.kept_attempts)
    message = f"{job.name} runs {retried} again and" if retried else job.name
    message += f" starts from the checkpoints of {source}" if source else " starts afresh"
    message += f"; {kept} of its {job.spec.task_count} tasks had succeeded" if kept else ""
    details = {"retry_of": retried, "checkpoints_of": source, "tiers": list(job.inherited_tiers)}
    about = {"team": job.team, "workload": job.id, "actor": job.actor or job.user}
    state.audit(at, "retry" if retried else "resume-from", message, details=details, **about)


def cancel(state: ClusterState, event: CancelRequested) -> None:
    workload = state.workloads.get(event.workload)
    if workload is None or workload.cancelling:
        return
    job = workload.job
    workload.cancelling = True
    about = {"team": job.team, "workload": job.id, "actor": event.actor}
    state.audit(event.at, "cancel", f"{job.name} cancelled", **about)
    if workload.scaling:
        return  # Its replicas drain first: see `replica_changes.cancel`.
    for attempt in list(state.attempts_of[job.id].values()):
        request_stop(state, attempt, "cancelled", event.at)
    abandon(state, workload, "cancelled", None, event.at)


def request_stop(state: ClusterState, attempt: Attempt, reason: StopReason, at: float) -> None:
    """Withdraw an attempt that has not launched; mark any other for `decide` to stop."""
    if attempt.phase == "waiting":
        state.drop_attempt(attempt, at)
        state.journal.attempts[attempt.id] = None
        if state.predecessor(attempt) is None:
            state.enqueue(state.tasks[attempt.task])
        refresh(state, state.workloads[attempt.workload])
    elif attempt.stop_reason is None:
        attempt.stop_reason = reason
        state.doomed[attempt.id] = state.journal.attempts[attempt.id] = attempt


def end_task(state: ClusterState, task: Task, ending: Ending, at: float) -> None:
    for workload in _close_task(state, task, ending):
        _end_workloads(state, workload, at)


def refresh(state: ClusterState, workload: Workload) -> None:
    attempts = state.attempts_of[workload.job.id].values()
    if scaling := workload.scaling:
        # With no replica wanted, it still watches its queue or its gateways.
        resting = not (scaling.wanted or scaling.tasks or workload.blocked_on)
        running = resting or any(it.healthy for it in scaling.own or ())
        running = running or any(attempt.ready_at is not None for attempt in attempts)
    else:
        running = any(attempt.running_at is not None for attempt in attempts)
    workload.state = "running" if running else "starting" if attempts else "queued"
    state.journal.workloads[workload.job.id] = workload


def warn(state: ClusterState, workload: Workload, message: str, at: float) -> None:
    if message not in workload.warnings and len(workload.warnings) < _MAX_WARNINGS:
        job = workload.job
        workload.warnings += (message,)
        state.journal.workloads[job.id] = workload
        state.audit(at, "warn", f"{job.name}: {message}", team=job.team, workload=job.id)


def record_decision(state: ClusterState, workload: Workload, decision: Decision) -> None:
    """Keep it as the latest; it reaches the audit log if the verdicts have changed."""
    job, before = workload.job, workload.decision
    workload.decision = decision
    state.journal.workloads[job.id] = workload
    if state.audited and (before is None or before.verdicts != decision.verdicts):
        message = f"{job.name}: {decision.summary}"
        about = {"team": job.team, "workload": job.id, "details": asdict(decision)}
        state.audit(decision.at, "decide", message, **about)


def make_ready(state: ClusterState, workload: Workload, at: float) -> None:
    """Put the tasks of a workload that waits for nothing more in the queue."""
    workload.ready_at = at
    for task in state.tasks_of(workload):
        state.enqueue(task)


def abandon(
    state: ClusterState, workload: Workload, ending: Ending, why: str | None, at: float
) -> None:
    for over in _close_idle_tasks(state, workload, ending, why):
        _end_workloads(state, over, at)


def _close_idle_tasks(
    state: ClusterState, workload: Workload, ending: Ending, why: str | None
) -> list[Workload]:
    workload.message = why or workload.message
    state.journal.workloads[workload.job.id] = workload
    if workload.scaling:
        workload.scaling.ending = ending
        if not workload.scaling.tasks:
            return [workload]
    busy = {attempt.task for attempt in state.attempts_of[workload.job.id].values()}
    idle = [task for task in state.tasks_of(workload) if task.id not in busy]
    return [over for task in idle for over in _close_task(state, task, ending)]


def _close_task(state: ClusterState, task: Task, ending: Ending) -> list[Workload]:
    """Returns the workload if this was its last task."""
    workload = state.workloads[task.workload]
    task.ending = ending
    tickets.withdraw(state, task.id)
    state.journal.tasks[task.id] = state.tasks.pop(task.id)
    if task.id in state.queue:
        state.queue.remove(task)
    if scaling := workload.scaling:
        scaling.tasks.remove(task.id)
        refresh(state, workload)
        return [workload] if scaling.ending and not scaling.tasks else []
    workload.ended_tasks[ending] = workload.ended_tasks.get(ending, 0) + 1
    refresh(state, workload)
    return [workload] if sum(workload.ended_tasks.values()) == workload.job.spec.task_count else []


def _end_workloads(state: ClusterState, first: Workload, at: float) -> None:
    # A loop, not recursion: one failure may take a long pipeline with it.
    over = [first]
    while over:
        workload = over.pop()
        job, counts = workload.job, workload.ended_tasks
        ending: Ending = (
            "cancelled"
            if "cancelled" in counts
            else "failed"
            if "failed" in counts
            else "succeeded"
        )
        ending = (workload.scaling.ending if workload.scaling else None) or ending
        workload.state, workload.ended_at = ending, at
        if ending == "succeeded":
            workload.exit_code = 0
        state.drop_workload(workload)
        state.audit(at, "end", f"{job.name} {ending}", team=job.team, workload=job.id)
        for name in state.dependants.pop(job.id, ()):
            if (later := state.workloads.get(name)) is None:
                continue
            if ending != "succeeded":
                over += _close_idle_tasks(state, later, ending, f"{job.name}, before it, {ending}")
                continue
            later.blocked_on = tuple(it for it in later.blocked_on if it != job.id)
            state.journal.workloads[name] = later
            if not later.blocked:
                make_ready(state, later, at)
