"""Runs one replay: each job is submitted when it was, and the production policy places it."""

import gc
import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from burstlane.economics.interruptions import best_interval
from burstlane.model.events import Submission, Submitted
from burstlane.model.gpus import Gpus
from burstlane.model.money import MICROS
from burstlane.model.units import HOUR
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.planner.assumptions import Assumptions
from burstlane.planner.options import Outcome
from burstlane.planner.replay.scenario import Scenario
from burstlane.planner.replay.world import FREE, Pace, World
from burstlane.planner.work import JobColumns
from burstlane.policy.scheduler.admission import NeverRunsError, admit
from burstlane.policy.state import topics
from burstlane.policy.state.journal import Journal
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply

# Work that no month's budget covers would be looked at again for ever.
_GIVE_UP_AFTER_S = 20 * 365 * 24 * HOUR
_JOBS_PER_REPORT = 1000


def replay(
    scenario: Scenario,
    work: JobColumns,
    given: Assumptions,
    report: Callable[[int], None] | None = None,
) -> Outcome:
    """Replay one scenario. `report` is told now and then how many jobs have been submitted."""
    # A replay leaves no cycles behind as it goes, and looking for them takes time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _Replay(scenario, work, given, report).run()
    finally:
        if collecting:
            gc.enable()


class _Replay:
    """One replay in progress, with the figures that it has gathered so far.

    The policy is not told how long a job will run, since in production it seldom knows.
    """

    def __init__(
        self,
        scenario: Scenario,
        work: JobColumns,
        given: Assumptions,
        report: Callable[[int], None] | None,
    ) -> None:
        self._scenario, self._work, self._given, self._report = scenario, work, given, report
        self._state = State(scenario.fleet, audited=False)
        self._world = World(
            self._state, scenario.markets, self._run_time, self._book, work.window[0], self._pace
        )
        self._specs: dict[tuple[int, int, int], WorkloadSpec | None] = {}
        self._started = np.full(len(work), np.nan)
        self._refused = 0
        self._spend: Counter[str] = Counter()  # It is keyed by the kind of ledger entry.
        self._rented_gpu_s = 0.0
        self._peak_rented = 0

    def run(self) -> Outcome:
        """Play the whole history, and return what was measured."""
        work, world = self._work, self._world
        world.at(float(work.submit[0]), self._submit, 0)
        world.run(work.window[1] + _GIVE_UP_AFTER_S)
        waits = (self._started - work.submit)[~np.isnan(self._started)]
        median, high = np.percentile(waits, [50, 95]) if len(waits) else (0, 0)
        busiest: dict[str, float] = {}
        for key, amount in self._state.facts[topics.SPENT].values.items():
            team = key.partition("/")[0]
            busiest[team] = max(busiest.get(team, 0), amount / MICROS)
        return Outcome(
            rent=self._spend["rental"] / MICROS,
            egress=self._spend["transfer"] / MICROS,
            wait_p50_s=float(median),
            wait_p95_s=float(high),
            interruptions=world.interruptions,
            lost_gpu_hours=world.lost_gpu_s / HOUR,
            rented_gpu_hours=self._rented_gpu_s / HOUR,
            peak_rented_gpus=self._peak_rented,
            unfinished_jobs=self._refused + len(self._state.workloads),
            busiest_month=busiest,
        )

    def _submit(self, position: int) -> None:
        """Submit one job, and schedule the submission of the next."""
        work, now = self._work, self._world.now
        shape = work.group.item(position), work.gpus.item(position), work.nodes.item(position)
        if shape not in self._specs:
            self._specs[shape] = self._admitted(*shape)
        if spec := self._specs[shape]:
            name = str(position)
            apply(self._state, Submitted(now, Submission(name, name, spec.team or "", spec, now)))
        else:
            self._refused += 1
        if position + 1 < len(work):
            self._world.at(work.submit.item(position + 1), self._submit, position + 1)
        if self._report and position % _JOBS_PER_REPORT == 0:
            self._report(position)

    def _admitted(self, group: int, gpus: int, nodes: int) -> WorkloadSpec | None:
        """Return the spec for a group's jobs of this size, or None if they could never run."""
        sizes = {"gpus": (Gpus(gpus // nodes),), "nodes": nodes}
        spec = self._scenario.specs[group].model_copy(update=sizes)
        try:
            admit(self._scenario.fleet, Submission("", "", spec.team or "", spec, 0))
        except NeverRunsError:
            return None
        return spec

    def _run_time(self, attempt: Attempt) -> float:
        """Return the seconds of work that an attempt's job needs, and note its first start."""
        position = int(attempt.workload)
        if attempt.number == 1:
            self._started[position] = self._world.now
        return float(self._work.duration.item(position))

    def _pace(self, attempt: Attempt) -> Pace:
        """Return the time that an attempt spends on copying data and on checkpoints.

        A recorded duration already has in it whatever the job saved and loaded at home.
        """
        if attempt.market == "owned" and attempt.number == 1:
            return FREE
        given, demand = self._given, self._state.workloads.scheduling_classes[attempt.workload]
        pool = self._scenario.fleet.config.pools[attempt.pool]
        before_s = sum(staging.seconds for staging in attempt.stagings)
        before_s += given.restart_time if attempt.number > 1 else 0
        after_s = 0 if pool.owned else demand.output_size / pool.bandwidth
        interval_s = math.inf
        if attempt.market == "spot" and demand.checkpoints and given.checkpoint_time:
            rate = self._scenario.fleet.config.burst_pool(attempt.pool).interruption_rate
            interval_s = best_interval(rate * demand.nodes, given.checkpoint_time)
        return Pace(before_s, interval_s, given.checkpoint_time, after_s)

    def _book(self, journal: Journal) -> None:
        for entry in journal.ledger:
            if entry.kind == "rental":
                self._rented_gpu_s += entry.gpus * entry.seconds
            self._spend[entry.kind] += entry.amount
        if journal.nodes:
            self._peak_rented = max(self._peak_rented, self._state.nodes.gpus_by_pool.total())
