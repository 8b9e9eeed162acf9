"""Runs the production policy on a virtual clock, with engines and clouds that only pretend."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from heapq import heappop, heappush
from typing import Any, NamedTuple

from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.model import events
from burstlane.model.wire.nodes import StopReason
from burstlane.policy.scheduler.decide import decide
from burstlane.policy.state.journal import Journal
from burstlane.policy.state.records import Attempt, Node
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply


class Pace(NamedTuple):
    """The seconds that an attempt spends on anything but its work."""

    before_s: float = 0  # It fetches data and loads a checkpoint before it starts.
    interval_s: float = math.inf  # It works for this long between two checkpoints.
    stall_s: float = 0  # Each checkpoint holds it up for this long.
    after_s: float = 0  # It sends its outputs home at the end.

    def time_for(self, work_s: float) -> float:
        checkpoints = max(math.ceil(work_s / self.interval_s) - 1, 0)
        return self.before_s + work_s + checkpoints * self.stall_s + self.after_s

    def progress(self, elapsed_s: float) -> tuple[float, float]:
        """Return the seconds of work done after that long, and how many are in a checkpoint."""
        cycles, rest_s = divmod(max(elapsed_s - self.before_s, 0), self.interval_s + self.stall_s)
        saved_s = cycles * self.interval_s if cycles else 0
        return saved_s + min(rest_s, self.interval_s), saved_s


FREE = Pace()


class _Run(NamedTuple):
    """An attempt that is running: when it began, the work that it has to do, and its pace."""

    began: float
    work_s: float
    pace: Pace


class World:
    """Carries out the policy's plans, and feeds it the events that would follow.

    A task needs `run_time(attempt)` seconds of work, which it does at `pace(attempt)`. Told to
    stop, a task that checkpoints saves once more if it has the time to.
    """

    def __init__(
        self,
        state: State,
        markets: Mapping[str, SandboxMarket],
        run_time: Callable[[Attempt], float],
        on_journal: Callable[[Journal], None],
        now: float = 0,
        pace: Callable[[Attempt], Pace] = lambda _: FREE,
    ) -> None:
        self.state, self.markets, self.now = state, markets, now
        self.interruptions, self.lost_gpu_s = 0, 0.0
        self._run_time, self._on_journal, self._pace = run_time, on_journal, pace
        self._agenda: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._wake_at = math.inf
        self._runs: dict[str, _Run] = {}  # It is keyed by the attempt's id.
        self._stopping: set[str] = set()
        self._done_s: dict[str, float] = {}
        self._machines: dict[str, Node] = {}
        self._running: Counter[str] = Counter()

    def at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        """Schedule a call for a virtual time."""
        heappush(self._agenda, (when, next(self._order), action, arguments))

    def run(self, until: float = math.inf) -> None:
        """Advance the clock to `until`, or until nothing more will happen."""
        agenda = self._agenda
        while True:
            self._settle()
            following = min(agenda[0][0] if agenda else math.inf, self._wake_at)
            if following > until or following == math.inf:
                self.now = until if until < math.inf else self.now
                return
            self.now = max(self.now, following)
            while agenda and agenda[0][0] <= self.now:
                _, _, action, arguments = heappop(agenda)
                action(*arguments)

    def _settle(self) -> None:
        """Decide and carry out plans until the policy has nothing more to do at this moment."""
        state = self.state
        while state.settled_until is None or state.settled_until <= self.now:
            apply(state, decide(state, self.now, explained=state.audited))
            journal = state.take_journal()
            self._on_journal(journal)
            for node in journal.nodes.values():
                self._drive_node(node)
            for attempt in journal.attempts.values():
                if attempt is not None:
                    self._drive_attempt(attempt)
        self._wake_at = state.settled_until

    def _drive_attempt(self, attempt: Attempt) -> None:
        if attempt.phase == "starting" and attempt.id not in self._runs:
            work_s = max(self._run_time(attempt) - self._done_s.get(attempt.task, 0), 0)
            run = self._runs[attempt.id] = _Run(self.now, work_s, self._pace(attempt))
            self.at(self.now + run.pace.time_for(work_s), self._exit, attempt, None)
            apply(self.state, events.MemberStarted(self.now, attempt.id))
        elif attempt.phase == "stopping" and attempt.id not in self._stopping:
            self._stopping.add(attempt.id)
            self._stop(attempt)
        elif attempt.save_asked_at is not None and attempt.id in self._runs:
            self.at(self.now + self._runs[attempt.id].pace.stall_s, self._save, attempt)

    def _save(self, attempt: Attempt) -> None:
        """Commit the save that a running attempt was asked for, as the checkpoint library does."""
        if attempt.phase == "running" and attempt.save_asked_at is not None:
            stall_s = self._runs[attempt.id].pace.stall_s
            apply(self.state, events.Checkpointed(self.now, attempt.id, stall_s=stall_s))

    def _stop(self, attempt: Attempt) -> None:
        """Stop an attempt, and work out how much of its work is saved and how much is lost."""
        run = self._runs.get(attempt.id) or _Run(self.now, 0, FREE)
        done_s, saved_s = (
            min(seconds, run.work_s) for seconds in run.pace.progress(self.now - run.began)
        )
        warning_s, takes_s = attempt.grace_s, 0.0
        if attempt.market == "spot" and attempt.stop_reason != "moved":
            warning_s = min(warning_s, self.markets[attempt.pool].pool.notice)
        if not self.state.workloads.scheduling_classes[attempt.workload].checkpoints:
            saved_s = 0
        elif done_s:
            takes_s = min(run.pace.stall_s, warning_s)
            saved_s = done_s if run.pace.stall_s <= warning_s else saved_s
        if saved_s:
            self._done_s[attempt.task] = self._done_s.get(attempt.task, 0) + saved_s
            stall_s = run.pace.stall_s or None
            apply(self.state, events.Checkpointed(run.began + saved_s, attempt.id, stall_s=stall_s))
        self.interruptions += attempt.stop_reason != "moved"
        self.lost_gpu_s += (done_s - saved_s) * attempt.gpus
        if takes_s:
            self.at(self.now + takes_s, self._exit, attempt, attempt.stop_reason)
        else:
            self._exit(attempt, attempt.stop_reason)

    def _exit(self, attempt: Attempt, stopped: StopReason | None) -> None:
        # One that was told to stop does not reach its end, as its work has been counted.
        if attempt.phase == "ended" or (not stopped and attempt.id in self._stopping):
            return
        self._runs.pop(attempt.id, None)
        if stopped:
            self._stopping.discard(attempt.id)
        else:
            self._done_s.pop(attempt.task, None)
        for rank in range(len(attempt.slots)):
            apply(self.state, events.MemberExited(self.now, attempt.id, rank, 0, stopped))

    def _drive_node(self, node: Node) -> None:
        """Launch or end the machines that a node's phase asks for, and schedule their events."""
        if node.phase == "releasing":
            self._end_machine(node, "released")
        if node.phase != "launching":
            return
        market, offer = self.markets[node.offer.pool], node.offer
        try:
            market.check_launch(offer, len(node.gang), self._running, self.now)
        except LaunchRefusedError as refusal:
            apply(
                self.state, events.LaunchRefused(self.now, node.gang, refusal.cause, str(refusal))
            )
            return
        for name in node.gang:
            self._machines[name] = self.state.nodes[name]
            self._running[offer.key] += 1
            apply(self.state, events.NodeLaunched(self.now, name, name))
            booted = self.now + offer.boot_s
            self.at(booted, apply, self.state, events.NodeJoined(booted, name))
            if (notice := market.reclaim_time(offer, name, self.now)) is not None:
                self.at(notice, apply, self.state, events.NodeDraining(notice, name, "reclaimed"))

    def _end_machine(self, node: Node, reason: events.NodeEnd) -> None:
        if self._machines.pop(node.id, None):
            self._running[node.offer.key] -= 1
            apply(self.state, events.NodeGone(self.now, node.id, reason))
