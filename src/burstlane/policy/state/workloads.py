"""The parts of the state that hold the live workloads and their tasks."""

from collections import defaultdict
from typing import Any

from burstlane.policy.eligibility.scheduling_class import SchedulingClass, scheduling_class_of
from burstlane.policy.state.editors import ScalingEditor, TaskEditor, WorkloadEditor
from burstlane.policy.state.phases import WORKLOAD_LIFECYCLE, Ending, WorkloadState
from burstlane.policy.state.records import Task, Workload
from burstlane.policy.state.table import RecordTable


class Workloads(RecordTable[Workload]):
    """The workloads that have not ended, by id."""

    def reindex(self) -> None:
        self.scheduling_classes: dict[str, SchedulingClass] = {}
        """The scheduling class of each workload, by its id."""
        self.long_running: dict[str, Workload] = {}
        """The services and the workers."""
        self.dependants: defaultdict[str, list[str]] = defaultdict(list)
        """The ids of the workloads that wait for each workload to succeed. Some may have ended."""
        self.likely_durations: dict[str, float] = {}
        """A cache of `State.likely_duration`, which is emptied whenever a run is learnt from."""
        self.awaiting_checkpoints: dict[str, Workload] = {}
        """The workloads that have yet to get their copy of another's checkpoints."""
        for workload in self.values():
            self._index(workload)

    def add(self, workload: Workload) -> None:
        self._put(workload.job.id, workload)
        self._recorder.journal.accepted.append(workload)
        self._writable(workload)
        self._index(workload)

    def edit(self, workload: Workload) -> WorkloadEditor:
        """Journal the workload, and return it with its fields open to assignment."""
        self._recorder.journal.workloads[workload.job.id] = workload
        return workload  # type: ignore[return-value]

    def edit_scaling(self, workload: Workload) -> ScalingEditor:
        """Journal a long-running workload, and return its scaling open to assignment."""
        scaling: ScalingEditor = self._writable(workload).scaling
        return scaling

    def set_state(self, workload: Workload, after: WorkloadState) -> None:
        """Journal the workload, and give it this state if it has another."""
        writable: Any = workload
        self._recorder.journal.workloads[workload.job.id] = workload
        if after != workload.state:
            WORKLOAD_LIFECYCLE.check(workload.job.id, workload.state, after)
            writable.state = after

    def stop_awaiting_checkpoints(self, workload: Workload) -> None:
        self._writable(workload).awaits_checkpoints = False
        del self.awaiting_checkpoints[workload.job.id]

    def end(self, workload: Workload, ending: Ending, at: float) -> list[str]:
        """Remove the workload, and return the ids of the workloads that waited for it."""
        name = workload.job.id
        self.set_state(workload, ending)
        self._writable(workload).ended_at = at
        self._delete(name)
        del self.scheduling_classes[name]
        self.likely_durations.pop(name, None)
        self.long_running.pop(name, None)
        self.awaiting_checkpoints.pop(name, None)
        return self.dependants.pop(name, [])

    def _writable(self, workload: Workload) -> Any:
        """Journal the workload, and return it with every field open to assignment."""
        self._recorder.journal.workloads[workload.job.id] = workload
        return workload

    def _index(self, workload: Workload) -> None:
        name = workload.job.id
        self.scheduling_classes[name] = scheduling_class_of(workload.job)
        if workload.scaling:
            self.long_running[name] = workload
        if workload.awaits_checkpoints:
            self.awaiting_checkpoints[name] = workload
        for earlier in workload.blocked_on:
            self.dependants[earlier].append(name)


class Tasks(RecordTable[Task]):
    """The tasks that have not ended, by id."""

    def of(self, workload: Workload) -> list[Task]:
        """Return the workload's tasks that have not ended."""
        if workload.scaling:
            return [self[name] for name in workload.scaling.tasks]
        names = (f"{workload.job.id}.{index}" for index in range(workload.job.spec.task_count))
        return [self[name] for name in names if name in self]

    def add(self, task: Task) -> None:
        self._put(task.id, task)
        self.edit(task)

    def edit(self, task: Task) -> TaskEditor:
        """Journal the task, and return it with its fields open to assignment."""
        self._recorder.journal.tasks[task.id] = task
        return task  # type: ignore[return-value]

    def end(self, task: Task, ending: Ending) -> None:
        """Give the task its ending, and remove it."""
        self._delete(task.id)
        writable: Any = self.edit(task)
        writable.ending = ending
