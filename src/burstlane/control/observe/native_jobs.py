"""This module compares the jobs that people submit straight to a cluster with their records."""

import math
from collections import Counter
from collections.abc import Collection, Iterator

from burstlane.control.observe.native_adoption import Adopter, runs_at_home, staying_home
from burstlane.control.observe.native_books import NativeBooks
from burstlane.control.observe.native_records import KnownJobs, KnownTask
from burstlane.control.observe.native_submissions import digest, team_of
from burstlane.control.timers import Timers
from burstlane.engines.engine import Engine, JudgesJobs, Run, TellsJobs
from burstlane.model import events
from burstlane.model.config.config import Config
from burstlane.model.config.pools import DEFAULT_START_WITHIN_S
from burstlane.model.errors import InputError
from burstlane.model.events import Event, Submission
from burstlane.model.fleet import Fleet
from burstlane.model.native import NativeJobLeft, NativeTasksSeen, TaskStanding
from burstlane.model.reasons import Decision
from burstlane.model.survey import NativeJob, Survey
from burstlane.model.workload.spec import plain_name
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.eligibility.wait_terms import wait_terms
from burstlane.policy.scheduler.patience import longest_wait_s
from burstlane.policy.state.durations import ASSUMED_DURATION_S
from burstlane.policy.transitions.native_jobs import name_key, workload_key

# An engine may show a job as running for a moment after it was put back on hold.
_SETTLE_S = 10
_MAX_JUDGED_PER_LOOK = 50
_CHANGED = "it was changed in the cluster"
# A cluster may report a job's request now one way and now another. Each change calls off a burst
# whose node has to be paid for, so a job gets only this many.
_MAX_CHANGES = 3
_KEEPS_CHANGING = f"its request changed {_MAX_CHANGES} times after it had been placed"


class NativeJobTracker:
    """This class adopts and follows one pool's native jobs, and keeps their books."""

    def __init__(self, pool: str, timers: Timers) -> None:
        self._pool, self._timers = pool, timers
        self._adopter, self._books = Adopter(pool), NativeBooks(pool)
        self._judge_at: dict[str, float] = {}
        # These are how often each job has changed once placed, and the jobs that are so just now.
        self._changes, self._changed_now = Counter[str](), set[str]()
        # The last comparison leaves these for `carry_out`: the jobs to end, the marked jobs to
        # leave to their cluster, and what each job's owner should be told.
        self._unwanted: list[Run] = []
        self._to_hand_back: list[str] = []
        self._notes: dict[str, str] = {}

    def compare(
        self,
        engine: Engine,
        survey: Survey,
        fleet: Fleet,
        known: KnownJobs,
        live: Collection[Run],
        now: float,
    ) -> list[Event]:
        """Return the events for what has changed among the survey's native jobs."""
        config, jobs = fleet.config, {job.id: job for job in survey.jobs}
        news = list(self._adopter.adopt(survey.jobs, fleet, known, now))
        self._notes, self._unwanted, self._to_hand_back = self._adopter.notes, [], []
        if isinstance(engine, JudgesJobs):
            news += self._follow_tasks(engine, jobs, known, now)
            news += self._follow_leftovers(jobs, config, known, now)
        else:
            news += self._follow_whole_jobs(survey, jobs, config, known, live, now)
        news += self._books.held(survey, config, known, now)
        news += self._books.book(engine, config, known, now)
        if not all(map(config.enforces, config.team_names)):
            news += self._judge(survey.jobs, fleet, now)
        return news

    def carry_out(self, engine: Engine) -> None:
        """Make the changes in the cluster that the last comparison called for."""
        if isinstance(engine, JudgesJobs):
            if self._unwanted:
                engine.cancel_jobs([run.adopted for run in self._unwanted if run.adopted])
            for name in self._to_hand_back:
                engine.hand_back(name)
        else:
            for run in self._unwanted:
                engine.stop(run, "cancelled", 0)
        if isinstance(engine, TellsJobs):
            engine.tell(self._notes)

    def _follow_tasks(
        self, engine: JudgesJobs, jobs: dict[str, NativeJob], known: KnownJobs, now: float
    ) -> Iterator[Event]:
        """Yield the news of each live task: how it stands in its cluster, or that it has left."""
        standings, gone, notes = [], [], {}
        words_by_workload: dict[str, str] = {}
        changed_before, self._changed_now = self._changed_now, set()
        for name in self._changes.keys() - jobs.keys():
            del self._changes[name]
        for name, task in known.tasks.items():
            job, is_busy = jobs.get(name), task.launched or task.ticketed
            if job is None:
                if not is_busy:
                    gone.append(name)
                continue
            is_changed = job.state != "running" and job.judged and not (task.launched and job.run)
            is_changed = is_changed and self._adopter.request_of(job) != task.request
            if is_changed and task.placed:
                self._changed_now.add(name)
                self._changes[name] += name not in changed_before
            if is_changed and not task.launched:
                yield NativeJobLeft(now, self._pool, name, task.id)
                continue
            stays_home = _CHANGED if is_changed else self._stays_home(job, task, known)
            standing = TaskStanding(task.id, stays_home, runs_at_home(job))
            if job.judged and standing[1:] != (task.stays_home, task.runs_at_home):
                standings.append(standing)
            if standing.runs_at_home:
                notes[name] = "It runs at home."
            elif job.state != "running" and stays_home:
                notes[name] = staying_home(stays_home)
            elif task.placed:
                notes[name] = task.placed
            elif task.decision:
                if task.workload not in words_by_workload:
                    words_by_workload[task.workload] = _in_words(task.decision)
                notes[name] = words_by_workload[task.workload]
        self._notes = notes | self._notes  # These are told first.
        if standings:
            yield NativeTasksSeen(now, tuple(standings))
        endings = engine.endings(gone) if gone else {}
        for name in gone:
            yield NativeJobLeft(now, self._pool, name, known.tasks[name].id, endings.get(name))

    def _stays_home(self, job: NativeJob, task: KnownTask, known: KnownJobs) -> str | None:
        if job.state == "running":
            return task.stays_home
        if self._changes[job.id] >= _MAX_CHANGES:
            return _KEEPS_CHANGING
        if job.stays_home or not known.kept_home:
            return job.stays_home
        words = known.kept_home.get(workload_key(self._pool, task.workload))
        if words or (job.terms and job.terms.held):
            return words
        return known.kept_home.get(name_key(self._pool, job.user, plain_name(job.name)))

    def _follow_leftovers(
        self, jobs: dict[str, NativeJob], config: Config, known: KnownJobs, now: float
    ) -> Iterator[Event]:
        """Deal with the jobs whose tasks have ended. Only a cancellation ends such a job too."""
        for name in known.adoptions.keys() - known.tasks.keys():
            job = jobs.get(name)
            if job is None:
                yield events.AdoptionEnded(now, self._pool, name)
            elif name in known.cancelled:
                self._unwanted.append(Run(digest(name), team_of(job, config), job.nodes, (), name))
            elif known.adoptions[name] is False and job.state == "held":
                self._to_hand_back.append(name)

    def _follow_whole_jobs(
        self,
        survey: Survey,
        jobs: dict[str, NativeJob],
        config: Config,
        known: KnownJobs,
        live: Collection[Run],
        now: float,
    ) -> Iterator[Event]:
        """Yield the adoptions that have ended, and note the jobs that outlive their workloads."""
        runs = {run.adopted: run for run in live}
        for name, wanted in known.adoptions.items():
            job, run = jobs.get(name), runs.get(name)
            if job is None:
                members = survey.runs.get(run.key, ()) if run else ()
                if all(member.state == "ended" for member in members):
                    yield events.AdoptionEnded(now, self._pool, name)
            elif run or wanted is None:
                continue
            elif not wanted:
                if job.state == "held" or self._timers.overdue(("unwanted", name), _SETTLE_S):
                    team = team_of(job, config)
                    self._unwanted.append(Run(digest(name), team, job.nodes, (), name))
            elif job.state == "running" and self._timers.overdue(("taken", name), _SETTLE_S):
                yield events.AdoptionEnded(now, self._pool, name)

    def _judge(self, jobs: Collection[NativeJob], fleet: Fleet, now: float) -> Iterator[Event]:
        """Report each observed job once, when it has waited as long as its lane would let it."""
        before, self._judge_at, config, judged = self._judge_at, {}, fleet.config, 0
        pool = config.pools[self._pool]
        least_s = pool.start_within if pool.owned else DEFAULT_START_WITHIN_S
        for native in jobs:
            if native.state != "queued":
                continue
            at = self._judge_at[native.id] = before.get(native.id, native.submitted_at + least_s)
            if now < at or native.stays_home or judged >= _MAX_JUDGED_PER_LOOK:
                continue
            self._judge_at[native.id] = math.inf
            if config.enforces(team_of(native, config)):
                continue
            try:
                job = self._adopter.submission([native], fleet, digest(f"{self._pool}/{native.id}"))
            except InputError:
                continue  # It has no team, so no lane says what would have become of it.
            judged += 1
            at = job.submitted_at + _wait_s(fleet, job)
            if now < at:
                self._judge_at[native.id] = at
            else:
                yield events.JobWaited(now, job)


def _wait_s(fleet: Fleet, job: Submission) -> float:
    """Return how long the job's lane would have it wait, going by the job alone."""
    scheduling_class = scheduling_class_of(job)
    eligibility = eligibility_for(fleet, scheduling_class)
    if (terms := wait_terms(scheduling_class, eligibility)) is None:
        return eligibility.lane.max_wait
    seconds = job.spec.duration or ASSUMED_DURATION_S
    return longest_wait_s(terms, seconds)


def _in_words(decision: Decision) -> str:
    """Return a decision's summary and, if nothing may be rented, what each cloud pool lacks."""
    if any(option.verdict != "refused" for option in decision.options):
        return decision.summary
    rented = (option for option in decision.options if option.market == "on-demand")
    return " ".join([decision.summary, *(f"In {one.pool}, {one.detail}." for one in rented)])
