"""Counts the tasks that wait, whether or not other tasks of their workload run."""

from collections.abc import Collection, Iterable, Sequence
from heapq import nsmallest
from typing import NamedTuple

from burstlane.policy.state.records import Attempt, Workload
from burstlane.policy.state.view import StateView


class WaitingWorkload(NamedTuple):
    """A workload with tasks that wait. It is a copy, so any thread may read it."""

    id: str
    name: str
    team: str
    tasks: int
    reason: str
    ready_at: float
    """Since when a task that has never run has waited."""
    interrupted: frozenset[str]
    """The ids of its waiting tasks if all of them have run before, and otherwise none."""

    def since(self, attempts: Sequence[Attempt]) -> float:
        """Return when its longest wait began, given its attempts in the order of their starts."""
        last_ends = {attempt.task: attempt.ended_at for attempt in attempts}
        began = (last_ends.get(task) or self.ready_at for task in self.interrupted)
        return min(began, default=self.ready_at)


class Backlog(NamedTuple):
    """How many tasks wait and in how many workloads, and the oldest of those workloads."""

    tasks: int
    workloads: int
    oldest: list[WaitingWorkload]


def count_waiting(workload: Workload, attempts: Iterable[Attempt]) -> int:
    """Return how many of a workload's tasks have neither ended nor an attempt that has started."""
    if workload.ended_at is not None:
        return 0
    if workload.scaling:
        live = len(workload.scaling.tasks)
    else:
        live = workload.job.spec.task_count - sum(workload.ended_tasks.values())
    return max(live - workload.tasks_at_home - len(_started_tasks(attempts)), 0)


def backlog(state: StateView, teams: Collection[str] | None, limit: int) -> Backlog:
    """Return what waits in these teams, or in all, with the oldest `limit` workloads."""
    counted = [
        (workload, count)
        for name, workload in state.workloads.items()
        if (teams is None or workload.job.team in teams)
        and (count := count_waiting(workload, state.attempts.of_workload(name)))
    ]
    oldest = nsmallest(limit, counted, key=lambda entry: entry[0].sequence)
    return Backlog(
        sum(count for _, count in counted),
        len(counted),
        [_describe(state, workload, count) for workload, count in oldest],
    )


def _describe(state: StateView, workload: Workload, count: int) -> WaitingWorkload:
    job, started = workload.job, _started_tasks(state.attempts.of_workload(workload.job.id))
    tasks = [
        task
        for task in state.tasks.of(workload)
        if task.id not in started and not task.runs_at_home
    ]
    asked_at = min((task.asked_at for task in tasks), default=0)
    reason = workload.decision.summary if workload.decision else ""
    if started and all(workload.holds_back(task.index) for task in tasks):
        reason = f"`max_parallel` lets only {job.spec.max_parallel} run at once."
    have_all_run = all(task.attempts for task in tasks)
    return WaitingWorkload(
        *(job.id, job.name, job.team, count, reason),
        ready_at=max(workload.ready_at or job.submitted_at, asked_at),
        interrupted=frozenset(task.id for task in tasks if have_all_run),
    )


def _started_tasks(attempts: Iterable[Attempt]) -> set[str]:
    return {attempt.task for attempt in attempts if attempt.phase not in ("waiting", "ended")}
