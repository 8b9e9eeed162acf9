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
from burstlane.planner.replay.world import Pace, World
from burstlane.planner.waiting import waits_by_size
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

    As in production, the policy is told a job's name, user and time limit, but not how long it
    will run.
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
        self._waits = np.full(len(work), np.nan)  # A job's wait is NaN until it first runs.
        self._waiting_since = work.submit.copy()
        self._was_rented = np.zeros(len(work), bool)
        # A first attempt at home loses time only if it is told to save and stop.
        self._pace_at_home = Pace(stall_s=given.checkpoint_time)
        self._refused = 0
        self._spend: Counter[str] = Counter()  # It is keyed by the kind of ledger entry.
        self._rented_gpu_s = 0.0
        self._peak_rented = 0

    def run(self) -> Outcome:
        """Play the whole history, and return what was measured."""
        work, world = self._work, self._world
        world.at(float(work.submit[0]), self._submit, 0)
        world.run(work.window[1] + _GIVE_UP_AFTER_S)
        ran = ~np.isnan(self._waits)
        waits = self._waits[ran] if ran.any() else np.zeros(1)
        median, high = np.percentile(waits, [50, 95])
        stated_prices = np.array([group.profile.delay_cost or 0 for group in work.groups])
        busiest: dict[str, float] = {}
        for key, amount in self._state.facts[topics.SPENT].values.items():
            team = key.partition("/")[0]
            busiest[team] = max(busiest.get(team, 0), amount / MICROS)
        return Outcome(
            rent=self._spend["rental"] / MICROS,
            egress=self._spend["transfer"] / MICROS,
            wait_p50_s=float(median),
            wait_p95_s=float(high),
            wait_mean_s=float(waits.mean()),
            delay=float(waits.sum() / (work.duration[ran].sum() or 1)),
            waits_by_size=waits_by_size(work, self._waits),
            waiting_cost=float(np.nansum(self._waits * stated_prices[work.group])) / HOUR,
            share_rented=float(self._was_rented.mean()),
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
            apply(self._state, Submitted(now, self._submission(position, spec)))
        else:
            self._refused += 1
        if position + 1 < len(work):
            self._world.at(work.submit.item(position + 1), self._submit, position + 1)
        if self._report and position % _JOBS_PER_REPORT == 0:
            self._report(position)

    def _submission(self, position: int, spec: WorkloadSpec) -> Submission:
        """Return a job with its own name, user and time limit. Its id is its position."""
        work, job_id = self._work, str(position)
        if (limit_s := work.time_limit.item(position)) > 0:
            spec = spec.model_copy(update={"timeout": limit_s})
        name, user = work.name[position] or job_id, work.user[position] or None
        return Submission(job_id, name, spec.team or "", spec, self._world.now, user=user)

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
        """Return the seconds of work that an attempt's job needs, and add up its wait."""
        position = int(attempt.workload)
        waited_s = self._world.now - self._waiting_since.item(position)
        earlier_s = self._waits.item(position)
        self._waits[position] = waited_s + (0 if math.isnan(earlier_s) else earlier_s)
        if attempt.market != "owned":
            self._was_rented[position] = True
        return float(self._work.duration.item(position))

    def _pace(self, attempt: Attempt) -> Pace:
        """Return the time that an attempt spends on copying data and on checkpoints.

        A recorded duration already has in it whatever the job saved and loaded at home. The time
        before an attempt can work is added to its job's wait.
        """
        if attempt.market == "owned" and attempt.number == 1:
            return self._pace_at_home
        given, demand = self._given, self._state.workloads.scheduling_classes[attempt.workload]
        pool = self._scenario.fleet.config.pools[attempt.pool]
        before_s = sum(staging.seconds for staging in attempt.stagings)
        before_s += given.restart_time if attempt.number > 1 else 0
        self._waits[int(attempt.workload)] += before_s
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
        for attempt in journal.attempts.values():
            if attempt and attempt.ended_at is not None and attempt.running_at is not None:
                self._waiting_since[int(attempt.workload)] = attempt.ended_at
        if journal.nodes:
            self._peak_rented = max(self._peak_rented, self._state.nodes.gpus_by_pool.total())
