"""The queue: one line for each demand, so that a blocked line is passed over at its head."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from burstlane.policy.eligibility.pools import Eligibility
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.state.records import Task, Workload


class QueueEntry(NamedTuple):
    """Sorts by priority, then age. A task that restarts keeps its place."""

    lateness: int
    ready_at: float
    sequence: int
    position: int
    task: str


def lateness_of(priority: int, *, serves: bool = False) -> int:
    """A service goes before a job of equal priority, or what it displaces would come back."""
    return -2 * priority - serves


@dataclass(slots=True)
class SubQueue:
    key: Hashable
    demand: SchedulingClass
    route: Eligibility
    has_deadline: bool
    places: list[QueueEntry] = field(default_factory=list)
    # The head's verdicts when the line was last explained, and who has joined since.
    verdicts: Hashable = None
    unexplained: dict[str, str] = field(default_factory=dict)


class TaskQueue:
    def __init__(self) -> None:
        self.lines: dict[Hashable, SubQueue] = {}
        self._where: dict[str, tuple[SubQueue, QueueEntry]] = {}

    def __contains__(self, task: str) -> bool:
        return task in self._where

    def __len__(self) -> int:
        return len(self._where)

    def line_of(self, task: str) -> SubQueue:
        return self._where[task][0]

    def add(
        self, workload: Workload, task: Task, demand: SchedulingClass, route: Eligibility
    ) -> None:
        spec = workload.job.spec
        # Within a line the head must be the first to run out of patience. A deadline breaks
        # that, and so does a higher priority that came later, so each gets its own line.
        own = None if spec.deadline is None else task.id if task.attempts else task.workload
        if spec.max_cost is not None and (task.attempts or spec.task_count > 1):
            own = own or task.workload  # What its cap has left says nothing of the others'.
        key = (demand, spec.priority, own, spec.max_cost)
        line = self.lines.get(key)
        if line is None:
            line = self.lines[key] = SubQueue(key, demand, route, spec.deadline is not None)
        lateness = lateness_of(spec.priority, serves=spec.kind == "service")
        place = QueueEntry(lateness, workload.ready_at or 0, workload.sequence, task.index, task.id)
        insort(line.places, place)
        line.unexplained.setdefault(task.workload, task.id)
        self._where[task.id] = line, place

    def remove(self, task: Task) -> None:
        line, place = self._where.pop(task.id)
        position = bisect_left(line.places, place)
        del line.places[position]
        line.unexplained.pop(task.workload, None)
        if not line.places:
            del self.lines[line.key]
        elif position < len(line.places) and line.places[position].sequence == place.sequence:
            # The workload's latest decision is about to be a start; say why the rest still waits.
            line.unexplained[task.workload] = line.places[position].task
