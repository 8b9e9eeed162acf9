"""The one state of an installation, which is composed of parts that each have one job."""

from collections.abc import Iterable
from typing import Any, Final

from burstlane.model.events import Submission
from burstlane.model.fleet import Fleet
from burstlane.model.plan import Room, Slot
from burstlane.policy.eligibility.data_paths import with_findings
from burstlane.policy.eligibility.scheduling_class import SchedulingClass
from burstlane.policy.state import topics
from burstlane.policy.state.attempts import Attempts, Need
from burstlane.policy.state.audit_log import AuditLog, NullAuditLog
from burstlane.policy.state.durations import (
    RunKind,
    assumed_reload_s,
    learn_duration,
    learnt_duration,
    likely_left,
)
from burstlane.policy.state.facts import StoredFacts
from burstlane.policy.state.journal import Journal, Recorder
from burstlane.policy.state.nodes import Nodes
from burstlane.policy.state.owned import OwnedCapacity
from burstlane.policy.state.pauses import Pauses
from burstlane.policy.state.queue import TaskQueue, Wait
from burstlane.policy.state.records import Attempt, Node, Outcome, Task, Workload
from burstlane.policy.state.rules import FleetRules
from burstlane.policy.state.shared_pools import as_last_seen
from burstlane.policy.state.spot_markets import SpotMarkets
from burstlane.policy.state.tickets import Tickets
from burstlane.policy.state.workloads import Tasks, Workloads

# A job leaves spot after this many reclaims in a row with nothing new saved. One that has saved
# before gets longer: a few reclaims between two checkpoints are only bad luck.
MAX_RECLAIMS_WITHOUT_PROGRESS, _MAX_RECLAIMS_ONCE_SAVED = 2, 6


class State:
    """Everything that decisions are made on. `policy.transitions.apply` changes it.

    Each part keeps its own indexes and journals its own changes. The methods here are the few that
    involve several parts.
    """

    def __init__(self, fleet: Fleet, *, audited: bool = True) -> None:
        self.audited: Final = audited
        """A replay's state is not audited. It decides alike, but journals only records and burst
        spend, so it can't be restored."""
        self.recorder: Final = Recorder()
        self.facts: Final = StoredFacts(journalled=audited)
        self._durations: Final = self.facts[topics.DURATIONS].values
        log_class = AuditLog if audited else NullAuditLog
        self.log: Final = log_class(self.recorder, self.facts[topics.ALERTED])
        self.workloads: Final = Workloads(self.recorder)
        self.tasks: Final = Tasks(self.recorder)
        self.attempts: Final = Attempts(self.recorder)
        self.nodes: Final = Nodes(self.recorder)
        self.spot: Final = SpotMarkets(self.facts[topics.SPOT_HISTORY] if audited else None)
        self.reindex(fleet)

    @classmethod
    def restore(
        cls,
        fleet: Fleet,
        workloads: Iterable[Workload],
        tasks: Iterable[Task],
        attempts: Iterable[Attempt],
        nodes: Iterable[Node],
        facts: Iterable[tuple[str, str, Any]],
    ) -> "State":
        """Build a state from the live rows that earlier journals left in the database."""
        state = cls(fleet)
        state.workloads.load({workload.job.id: workload for workload in workloads})
        state.tasks.load({task.id: task for task in tasks})
        state.attempts.load({attempt.id: attempt for attempt in attempts})
        state.nodes.load({node.id: node for node in nodes})
        state.facts.load(facts)
        state.reindex()
        return state

    def reindex(self, fleet: Fleet | None = None) -> None:
        """Derive every index from the records, the facts and the fleet, or a new fleet if given."""
        facts = self.facts
        self.fleet: Fleet = with_findings(
            self._as_last_seen(fleet or self.fleet),
            facts[topics.STORE_PLACES].values,
            facts[topics.FAILED_CHECKS].values,
        )
        self.settled_until: float | None = None
        """There is nothing to decide before this time. None means that there may be now."""
        self.next_budget_check_at = self.month_ends_at = 0.0
        self.rules = FleetRules(self.fleet)
        self.tickets = Tickets(self.recorder, facts[topics.SAVED_TICKETS])
        self.owned = OwnedCapacity(self.fleet, self.rules.shared_pools, self.attempts.values())
        self.queue = TaskQueue()
        self.pauses = Pauses()

        self.spot.reindex(self.fleet.config)
        self.workloads.reindex()
        self.nodes.reindex(self.fleet.config)
        self.attempts.clear_indexes()
        for attempt in self.attempts.values():
            self._index_attempt(attempt)
        busy = {attempt.task for attempt in self.attempts.values()}
        for task in self.tasks.values():
            if task.kept_room:
                self.pauses.rooms[task.id] = task.kept_room
            workload = self.workloads[task.workload]
            if not (task.id in busy or workload.blocked or workload.holds_back(task.index)):
                self.enqueue(task)

    # These methods only read.

    def scheduling_class(self, task: Task) -> SchedulingClass:
        """Return the workload's scheduling class, narrowed by this task's role and history."""
        general = self.workloads.scheduling_classes[task.workload]
        if task.role:
            is_baseline = task.role == "baseline"
            return general._replace(baseline=is_baseline, rented_only=not is_baseline)
        if task.stays_home:
            return general._replace(stays_home=task.stays_home)
        if task.datasets_seen and general.accept_views:
            general = general._replace(datasets_seen=task.datasets_seen)
        insists_on_spot = general.market == "spot" and not general.checkpoints
        limit = _MAX_RECLAIMS_ONCE_SAVED if task.saved_s else MAX_RECLAIMS_WITHOUT_PROGRESS
        if task.reclaims_without_progress >= limit and not insists_on_spot:
            off_spot = general._replace(off_spot=True)
            eligibility = self.rules.eligibility(off_spot)
            if eligibility.homes or any(fit.offer.market != "spot" for fit in eligibility.fits):
                return off_spot
        return general

    def duration(self, workload: Workload) -> float | None:
        """Return the seconds that a task should take, as declared or as learnt, if known."""
        job = workload.job
        return job.spec.duration or self._durations.get(f"{job.team}/{job.name}")

    def likely_duration(self, workload: Workload) -> float:
        """Return the best guess at a task's seconds: its `duration`, or what like jobs took."""
        job, cache = workload.job, self.workloads.likely_durations
        if (seconds := cache.get(job.id)) is None:
            lengths = self.facts[topics.RUN_LENGTHS]
            seconds = self.duration(workload) or learnt_duration(lengths, RunKind.of(job))
            if self.workloads.get(job.id) is workload:  # A dry run's workload never ends.
                cache[job.id] = seconds
        return seconds

    def likely_left(self, attempt: Attempt, now: float) -> float:
        """Return the seconds that a running attempt is likely to go on for."""
        task = self.tasks[attempt.task]
        since = (task.step_s and attempt.checkpointed_at) or attempt.running_at or now
        return self._likely_left(task, max(now - since, 0))

    def delayed_since(self, task: Task) -> float:
        """Return the time from which the task, if it has no attempt, counts as delayed.

        Work that it has saved is no delay. That work's time includes its restarts, which are.
        """
        workload = self.workloads[task.workload]
        restarts_s = 0.0
        if task.attempts > 1:
            each_s = task.restart_s or assumed_reload_s(self.likely_duration(workload))
            restarts_s = (task.attempts - 1) * each_s
        return (workload.ready_at or 0) + max(task.saved_s - restarts_s, 0)

    def _likely_left(self, task: Task, unsaved_s: float) -> float:
        workload = self.workloads[task.workload]
        known_s = self.duration(workload)
        duration_s = known_s or self.likely_duration(workload)
        return likely_left(task, duration_s, is_known=known_s is not None, unsaved_s=unsaved_s)

    def recount_shared_pools(self) -> None:
        """Bring `owned` up to date for the shared pools. This only refreshes a cache."""
        self.owned.recount_stale_pools(self.fleet, self.attempts.values())

    # These methods change the state.

    def take_journal(self) -> Journal:
        """Return the changes since the last call, for the caller to write down."""
        journal = self.recorder.take()
        if self.audited:
            journal.facts = self.facts.take_changes()
        return journal

    def unsettle(self) -> None:
        """Make the next `decide` look at everything, as something may have changed."""
        self.settled_until = None

    def follow_surveys(self) -> None:
        """Update the fleet after a survey that changed no node's identity or shape."""
        self.fleet = self._as_last_seen(self.fleet)
        self.rules.follow(self.fleet)

    def enqueue(self, task: Task) -> None:
        if task.runs_at_home:
            return
        scheduling_class = self.scheduling_class(task)
        eligibility = self.rules.eligibility(scheduling_class)
        self.queue.add(self.workloads[task.workload], task, scheduling_class, eligibility)
        if terms := self.rules.wait_terms(scheduling_class):
            wait = Wait(self._likely_left(task, 0), self.delayed_since(task))
            self.queue.put_a_price_on(task.id, terms, wait)

    def learn_from_run(self, job: Submission, seconds: float) -> None:
        """Note how long a task of this job took, for the estimates of later ones."""
        key = f"{job.team}/{job.name}"
        self.facts[topics.DURATIONS].set(key, ((self._durations.get(key) or seconds) + seconds) / 2)
        learn_duration(self.facts, RunKind.of(job), seconds)
        self.workloads.likely_durations.clear()

    def keep_room(self, task: Task, room: Room) -> None:
        self.tasks.edit(task).kept_room = self.pauses.rooms[task.id] = room

    def give_up_room(self, task: Task) -> None:
        self.tasks.edit(task).kept_room = None
        del self.pauses.rooms[task.id]

    def add_attempt(self, attempt: Attempt) -> None:
        """Add a new attempt, and book its slots."""
        self.attempts.add(attempt)
        self._index_attempt(attempt)

    def place_attempt(self, attempt: Attempt, slots: tuple[Slot, ...]) -> None:
        """Give an attempt in a shared pool the slots that the cluster has chosen for it."""
        self.owned.unbook(attempt)
        self.attempts.set_slots(attempt, slots)
        self.owned.book(attempt)

    def reorder_ranks(self, attempt: Attempt, nodes: Iterable[str]) -> None:
        """Put the attempt's slots in the order in which its engine has ranked their nodes."""
        by_node = {slot.node: slot for slot in attempt.slots}
        slots = tuple(by_node[node] for node in nodes)
        if attempt.market == "owned":
            self.place_attempt(attempt, slots)
        else:
            self.attempts.set_slots(attempt, slots)

    def end_attempt(self, attempt: Attempt, outcome: Outcome, at: float) -> None:
        """End a launched attempt, and free its slots."""
        self.attempts.end(attempt, outcome, at)
        self._remove_attempt(attempt, at)

    def withdraw_attempt(self, attempt: Attempt, at: float) -> None:
        """Remove an attempt that was never launched, and free its slots. It leaves no row."""
        assert attempt.phase == "waiting"
        self._remove_attempt(attempt, at)

    def _index_attempt(self, attempt: Attempt) -> None:
        """Enter the attempt in every index, and book its slots on owned or rented nodes."""
        scheduling_class = self.workloads.scheduling_classes[attempt.workload]
        self.attempts.index(attempt, scheduling_class.team)
        if attempt.market == "owned":
            self.owned.book(attempt)
            terms = self.rules.wait_terms(scheduling_class) if scheduling_class.resumable else None
            if terms and terms.rent and self._is_pausable(attempt):
                self.pauses.pausable[attempt.id] = attempt, terms
            return
        self.nodes.book(attempt)
        if attempt.phase == "waiting":
            need = self._need(self.scheduling_class(self.tasks[attempt.task]))
            if need.homes:
                self.attempts.index_pending_burst(attempt, need)
        if scheduling_class.checkpoints and (need := self._need(scheduling_class)).homes:
            self.attempts.index_repatriation_candidate(attempt, need)

    def _remove_attempt(self, attempt: Attempt, at: float) -> None:
        scheduling_class = self.workloads.scheduling_classes[attempt.workload]
        self.attempts.remove(attempt, scheduling_class.team)
        if attempt.market == "owned":
            self.owned.unbook(attempt)
            self.pauses.pausable.pop(attempt.id, None)
            self.owned.hand_over_moved_devices(attempt, self.attempts.values())
            return
        self.nodes.unbook(attempt, at)
        if self.attempts.repatriation_candidates:
            self.attempts.remove_repatriation_candidate(attempt, self._need(scheduling_class))

    def _is_pausable(self, attempt: Attempt) -> bool:
        """Return whether its owner and its pool let an attempt on owned nodes be paused.

        A shared cluster would give the freed nodes to whoever is first in its own queue.
        """
        job = self.workloads[attempt.workload].job
        return job.spec.pausable and not job.adopted and attempt.pool not in self.rules.shared_pools

    def _need(self, scheduling_class: SchedulingClass) -> Need:
        homes = self.rules.eligibility(scheduling_class).homes
        return Need(tuple(homes), scheduling_class.nodes)

    def _as_last_seen(self, fleet: Fleet) -> Fleet:
        facts = self.facts
        return as_last_seen(fleet, facts[topics.SURVEYS].values, facts[topics.OUTAGES].values)
