"""The part of the state that holds the waiting tasks.

There is one sub-queue for each scheduling class. If the head of a sub-queue can't start, neither
can the tasks behind it, so the scheduler passes over them all at once.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from burstlane.policy.eligibility.pools import Eligibility
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.eligibility.wait_terms import WaitTerms
from burstlane.policy.state.records import Task, Workload


class QueueEntry(NamedTuple):
    """A waiting task. Entries sort by priority and then age, so a restart keeps its place."""

    lateness: int
    ready_at: float
    sequence: int
    position: int
    task: str


@dataclass(frozen=True, slots=True)
class Wait:
    """What a task's wait is weighed with, if its lane has a `delay_cost`."""

    seconds: float
    """How much of its work is likely to be left."""
    since: float
    """The time from this until now is its delay so far. Work that it has saved is no delay."""


class Standing(NamedTuple):
    """How a sub-queue with a deadline fared at its last visit. See `scheduler.standings`."""

    situation: Hashable
    """What was in its way. Sub-queues that share this fare alike."""
    task: str
    until: float
    needs_an_opening: bool
    """Whether it fares differently if home is not expected to open by `until`."""
    slowest_boot_s: float
    copies: int
    """How many copies of datasets there were."""
    learns: Workload | None
    """Its workload, if that declares no duration, so that one may be learnt."""
    duration_s: float | None


@dataclass(slots=True)
class Calm:
    """What a pass found that left every task content to wait. See `scheduler.queue_pass`."""

    until: float = -math.inf
    """When the first of them will stop being content, unless a task joins or leaves the queue."""
    backlogs: dict[tuple[str, bool], float] = field(default_factory=dict)
    backlog_s: dict[str, float] = field(default_factory=dict)


def lateness_of(priority: int, *, serves: bool = False) -> int:
    """Turn a priority into a sort key, of which the lowest goes first.

    A service goes before a job of equal priority, or else the job that it preempts would come back.
    """
    return -2 * priority - serves


@dataclass(slots=True)
class SubQueue:
    """The waiting tasks that are alike for the scheduler, in the order of their turns."""

    key: Hashable
    scheduling_class: SchedulingClass
    eligibility: Eligibility
    has_deadline: bool
    entries: list[QueueEntry] = field(default_factory=list)
    verdicts: Hashable = None
    """The verdicts on its head when its wait was last explained."""
    unexplained: dict[str, str] = field(default_factory=dict)
    """The workloads that have not been told why they wait, each with one of its tasks."""
    terms: WaitTerms | None = None
    """The prices that its waits are weighed with. Without them, its tasks have no `Wait`."""
    waiting_work_s: float = 0
    """The sum of the seconds in its tasks' `Wait`."""
    standing: Standing | None = None


class TaskQueue:
    """The tasks that are ready and have no attempt. It is derived from the records."""

    def __init__(self) -> None:
        self.sub_queues: dict[Hashable, SubQueue] = {}
        self.waits: dict[str, Wait] = {}
        """What each wait that has a price is weighed with, by its task."""
        self.newcomers: set[str] = set()
        """The tasks with a price on their wait that have joined since the last plan."""
        self.calm = Calm()
        self._where: dict[str, tuple[SubQueue, QueueEntry]] = {}

    def __contains__(self, task: str) -> bool:
        return task in self._where

    def __len__(self) -> int:
        return len(self._where)

    def sub_queue_of(self, task: str) -> SubQueue:
        return self._where[task][0]

    def position_of(self, task: str) -> int:
        sub_queue, entry = self._where[task]
        return bisect_left(sub_queue.entries, entry)

    def add(
        self,
        workload: Workload,
        task: Task,
        scheduling_class: SchedulingClass,
        eligibility: Eligibility,
    ) -> None:
        """Put the task in the sub-queue of the tasks that are like it, making one if needed."""
        spec = workload.job.spec
        # The head of a sub-queue must be the first to run out of patience. A deadline breaks that,
        # and so does a higher priority that came later, so each gets a sub-queue of its own.
        owner = None if spec.deadline is None else task.id if task.attempts else task.workload
        if spec.max_cost is not None and (task.attempts or spec.task_count > 1):
            owner = owner or task.workload  # What its cap has left says nothing of the others'.
        key = (scheduling_class, spec.priority, owner, spec.max_cost)
        sub_queue = self.sub_queues.get(key)
        if sub_queue is None:
            sub_queue = SubQueue(key, scheduling_class, eligibility, spec.deadline is not None)
            self.sub_queues[key] = sub_queue
        lateness = lateness_of(spec.priority, serves=traits_of(spec).serves)
        entry = QueueEntry(lateness, workload.ready_at or 0, workload.sequence, task.index, task.id)
        insort(sub_queue.entries, entry)
        sub_queue.unexplained.setdefault(task.workload, task.id)
        self._where[task.id] = sub_queue, entry
        self.calm.until = -math.inf

    def put_a_price_on(self, task: str, terms: WaitTerms, wait: Wait) -> None:
        """Have the wait of a task that has just been added weighed."""
        sub_queue = self._where[task][0]
        sub_queue.terms, self.waits[task] = terms, wait
        sub_queue.waiting_work_s += wait.seconds
        self.newcomers.add(task)

    def remove(self, task: Task) -> None:
        """Take the task out, and drop its sub-queue if that leaves it empty."""
        sub_queue, entry = self._where.pop(task.id)
        entries = sub_queue.entries
        position = bisect_left(entries, entry)
        del entries[position]
        self.calm.until = -math.inf
        if sub_queue.terms:
            sub_queue.waiting_work_s -= self.waits.pop(task.id).seconds
            self.newcomers.discard(task.id)
        sub_queue.unexplained.pop(task.workload, None)
        if not entries:
            del self.sub_queues[sub_queue.key]
        elif position < len(entries) and entries[position].sequence == entry.sequence:
            # The workload's latest decision is about to be a start; say why the rest still waits.
            sub_queue.unexplained[task.workload] = entries[position].task

    def mark_explained(self, key: Hashable, verdicts: Hashable) -> None:
        """Note that every workload in this sub-queue has been told why it waits."""
        if sub_queue := self.sub_queues.get(key):
            sub_queue.verdicts = verdicts
            sub_queue.unexplained.clear()

    def mark_unexplained(self, task: Task) -> None:
        """Have the next plan say afresh why this waiting task waits."""
        self.sub_queue_of(task.id).unexplained[task.workload] = task.id
