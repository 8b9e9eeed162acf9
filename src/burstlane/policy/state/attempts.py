"""The part of the state that holds the live attempts."""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

from burstlane.model.plan import Slot
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.eligibility.pools import OwnedFit
from burstlane.policy.state.editors import AttemptEditor
from burstlane.policy.state.phases import ATTEMPT_LIFECYCLE, AttemptPhase
from burstlane.policy.state.records import Attempt, Outcome
from burstlane.policy.state.table import RecordTable


class Need(NamedTuple):
    """The owned capacity that some work would take. Many scheduling classes share one need."""

    homes: tuple[OwnedFit, ...]
    nodes: int


class Attempts(RecordTable[Attempt]):
    """The attempts that have not ended, by id.

    `State` adds and removes them, because it also has to book and free their slots.
    """

    def clear_indexes(self) -> None:
        """Empty the indexes, so that every attempt can be indexed afresh."""
        self.by_team: defaultdict[str, dict[str, Attempt]] = defaultdict(dict)
        self.gpus_by_team: Counter[str] = Counter()
        self.unlaunched: dict[str, Attempt] = {}
        """The attempts in the phase `waiting`."""
        self.to_stop: dict[str, Attempt] = {}
        """The attempts that have to stop, and have not been told so."""
        self.pending_bursts: dict[Need, set[str]] = {}
        """The ids of the unlaunched attempts on rented nodes that an owned pool could run."""
        self.repatriation_candidates: dict[Need, dict[str, Attempt]] = {}
        """The attempts on rented nodes that checkpoint, and that an owned pool could run."""
        self.with_transfers: dict[str, Attempt] = {}
        """The attempts that began with money reserved for transfers. It may since be spent."""
        self.reviews: list[tuple[float, str]] = []
        """When the scheduler has to look at an attempt again, and its id, soonest first."""
        self._by_workload: dict[str, dict[str, Attempt]] = {}

    def of_workload(self, workload: str) -> Collection[Attempt]:
        """Return the live attempts of the workload with this id."""
        attempts = self._by_workload.get(workload)
        return attempts.values() if attempts else ()

    def successor(self, attempt: Attempt) -> Attempt | None:
        """Return the attempt that waits to take over from this one, if there is one."""
        return self.get(f"{attempt.task}.{attempt.number + 1}")

    def predecessor(self, attempt: Attempt) -> Attempt | None:
        """Return the attempt from which this one is to take over, if that is still live."""
        return self.get(f"{attempt.task}.{attempt.number - 1}")

    def edit(self, attempt: Attempt) -> AttemptEditor:
        """Journal the attempt, and return it with its fields open to assignment."""
        self._recorder.journal.attempts[attempt.id] = attempt
        return attempt  # type: ignore[return-value]

    def set_phase(self, attempt: Attempt, phase: AttemptPhase) -> None:
        ATTEMPT_LIFECYCLE.check(attempt.id, attempt.phase, phase)
        self._writable(attempt).phase = phase
        if phase == "starting":
            self._stop_waiting(attempt)
        elif phase == "stopping":
            self.to_stop.pop(attempt.id, None)

    def mark_to_stop(self, attempt: Attempt, reason: StopReason) -> None:
        """Mark a launched attempt, so that the next plan stops it."""
        self._writable(attempt).stop_reason = reason
        self.to_stop[attempt.id] = attempt

    def set_review(self, attempt: Attempt, at: float | None) -> None:
        """Set when the scheduler has to look at the attempt again. None means never."""
        if attempt.review_at is not None:
            del self.reviews[bisect_left(self.reviews, (attempt.review_at, attempt.id))]
        if at is not None:
            insort(self.reviews, (at, attempt.id))
        self._writable(attempt).review_at = at

    def record_past(self, attempt: Attempt) -> None:
        """Journal an attempt that had already ended when it was first heard of."""
        self._writable(attempt)

    # Only `State` calls the methods below.

    def add(self, attempt: Attempt) -> None:
        self._put(attempt.id, attempt)
        self._writable(attempt)

    def set_slots(self, attempt: Attempt, slots: tuple[Slot, ...]) -> None:
        self._writable(attempt).slots = slots

    def end(self, attempt: Attempt, outcome: Outcome, at: float) -> None:
        self.set_phase(attempt, "ended")
        writable = self._writable(attempt)
        writable.outcome, writable.ended_at = outcome, at

    def index(self, attempt: Attempt, team: str) -> None:
        """Enter the attempt in the indexes that do not depend on where else it could run."""
        name = attempt.id
        self._by_workload.setdefault(attempt.workload, {})[name] = attempt
        self.by_team[team][name] = attempt
        self.gpus_by_team[team] += attempt.gpus
        if attempt.ingress_cost or attempt.egress_cost:
            self.with_transfers[name] = attempt
        if attempt.phase == "waiting":
            self.unlaunched[name] = attempt
        elif attempt.stop_reason and attempt.phase != "stopping":
            self.to_stop[name] = attempt
        if attempt.review_at is not None:
            insort(self.reviews, (attempt.review_at, name))

    def index_pending_burst(self, attempt: Attempt, need: Need) -> None:
        self.pending_bursts.setdefault(need, set()).add(attempt.id)

    def index_repatriation_candidate(self, attempt: Attempt, need: Need) -> None:
        self.repatriation_candidates.setdefault(need, {})[attempt.id] = attempt

    def remove(self, attempt: Attempt, team: str) -> None:
        """Remove an attempt that has ended, or withdraw one that was never launched."""
        name = attempt.id
        self._delete(name)
        siblings = self._by_workload[attempt.workload]
        del siblings[name], self.by_team[team][name]
        if not siblings:
            del self._by_workload[attempt.workload]
        self.gpus_by_team[team] -= attempt.gpus
        self.with_transfers.pop(name, None)
        self.to_stop.pop(name, None)
        if attempt.review_at is not None:
            self.set_review(attempt, None)
        if attempt.phase == "waiting":
            self._stop_waiting(attempt)
            self._recorder.journal.attempts[name] = None

    def remove_repatriation_candidate(self, attempt: Attempt, need: Need) -> None:
        if candidates := self.repatriation_candidates.get(need):
            candidates.pop(attempt.id, None)
            if not candidates:
                del self.repatriation_candidates[need]

    def _writable(self, attempt: Attempt) -> Any:
        """Journal the attempt, and return it with every field open to assignment."""
        self._recorder.journal.attempts[attempt.id] = attempt
        return attempt

    def _stop_waiting(self, attempt: Attempt) -> None:
        del self.unlaunched[attempt.id]
        if attempt.market == "owned":
            return
        for need, names in self.pending_bursts.items():
            if attempt.id in names:
                names.remove(attempt.id)
                if not names:
                    del self.pending_bursts[need]
                return
