"""This module compares the jobs that people submit straight to a cluster with their records."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from burstlane.control.timers import Timers
from burstlane.engines.engine import Run
from burstlane.model import events
from burstlane.model.config.config import Config, require_known
from burstlane.model.config.pools import DEFAULT_START_WITHIN_S
from burstlane.model.errors import InputError, near_miss
from burstlane.model.events import Event, Submission
from burstlane.model.fleet import Fleet
from burstlane.model.survey import NativeJob, Survey
from burstlane.model.workload.spec import WorkloadSpec, plain_name
from burstlane.model.yaml.documents import KeyProblem
from burstlane.policy.eligibility.pools import eligibility_for
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.scheduler.admission import admit
from burstlane.policy.state import topics
from burstlane.policy.state.view import StateView
from burstlane.policy.transitions.native_jobs import LEFT_ALONE, METER_EVERY_S

# A job's mark may give these workload keys. The rest come from the job itself.
MARK_KEYS = (
    "team",
    "type",
    "stage",
    "latency",
    "tier",
    "datasets",
    "paths",
    "checkpoint",
    "duration",
    "deadline",
    "market",
    "priority",
)
UNASSIGNED = "unassigned"
# An engine may show a job as running for a moment after it was put back on hold.
_SETTLE_S = 10


class KnownJobs(NamedTuple):
    """This is a copy of what the state knows of one pool's native jobs."""

    # For each native id, this says whether its workload is live, or None if it was left alone.
    adoptions: dict[str, bool | None]
    # For each team, this says since when it has held how many GPUs and millicpus.
    usage: dict[str, tuple[float, int, int]]


def known_jobs(state: StateView, pool: str) -> KnownJobs:
    def of_pool(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if key.startswith(f"{pool}/"):
                yield key.partition("/")[2], value

    adoptions = {
        job: None if workload == LEFT_ALONE else workload in state.workloads
        for job, workload in of_pool(state.facts[topics.ADOPTIONS].values)
    }
    return KnownJobs(adoptions, dict(of_pool(state.facts[topics.USAGE].values)))


class NativeJobTracker:
    """This class adopts one pool's marked jobs, and meters those that it only observes."""

    def __init__(self, pool: str, timers: Timers) -> None:
        self._pool, self._timers = pool, timers
        self._judge_at: dict[str, float] = {}
        # Adopted jobs that outlive their workload, as after `burstlane cancel`.
        self.unwanted: list[Run] = []

    def compare(
        self, survey: Survey, fleet: Fleet, known: KnownJobs, live: Collection[Run], now: float
    ) -> list[Event]:
        """Return the events for what has changed among the survey's native jobs."""
        config = fleet.config
        observed = [
            job
            for job in survey.jobs
            if not config.enforces(_team(job, config)) and known.adoptions.get(job.id) is None
        ]
        marked = [job for job in survey.jobs if job.keys is not None and job.state == "held"]
        return [
            *self._follow(survey, config, known, live, now),
            *(self._adopt(job, fleet, now) for job in marked if job.id not in known.adoptions),
            *self._meter(observed, config, known, now),
            *self._judge(observed, fleet, now),
        ]

    def _follow(
        self, survey: Survey, config: Config, known: KnownJobs, live: Collection[Run], now: float
    ) -> Iterator[Event]:
        """Yield the adoptions that have ended, and note the jobs that outlive their workloads."""
        jobs, runs = {job.id: job for job in survey.jobs}, {run.adopted: run for run in live}
        self.unwanted = []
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
                    team = _team(job, config)
                    self.unwanted.append(Run(_digest(name), team, job.nodes, (), name))
            elif job.state == "running" and self._timers.overdue(("taken", name), _SETTLE_S):
                yield events.AdoptionEnded(now, self._pool, name)

    def _adopt(self, native: NativeJob, fleet: Fleet, now: float) -> Event:
        try:
            job = self._as_job(native, fleet.config, secrets.token_hex(6))
            job = replace(job, warnings=admit(fleet, job))
        except InputError as error:
            return events.AdoptionRefused(now, self._pool, native.id, str(error)[:2000])
        return events.Adopted(now, job)

    def _meter(
        self, jobs: list[NativeJob], config: Config, known: KnownJobs, now: float
    ) -> Iterator[Event]:
        """Yield each team's observed use when it has changed, or is due to be booked."""
        gpus, millicpus = Counter[str](), Counter[str]()
        for job in jobs:
            if job.state == "running":
                team = _team(job, config)
                gpus[team] += job.nodes * job.gpus.number
                millicpus[team] += 0 if job.gpus.number else job.nodes * job.millicpus
        for team in sorted({*gpus, *known.usage}):
            since, *before = known.usage.get(team, (now, 0, 0))
            if before != [gpus[team], millicpus[team]] or now - since >= METER_EVERY_S:
                yield events.UsageSeen(now, self._pool, team, gpus[team], millicpus[team])

    def _judge(self, jobs: list[NativeJob], fleet: Fleet, now: float) -> Iterator[Event]:
        """Report each queued job once, when it has waited as long as its lane would have let it."""
        before, self._judge_at = self._judge_at, {}
        pool = fleet.config.pools[self._pool]
        least_s = pool.start_within if pool.owned else DEFAULT_START_WITHIN_S
        for native in jobs:
            if native.state != "queued":
                continue
            at = self._judge_at[native.id] = before.get(native.id, native.submitted_at + least_s)
            if now < at:
                continue
            self._judge_at[native.id] = float("inf")
            try:
                job = self._as_job(native, fleet.config, _digest(f"{self._pool}/{native.id}"))
            except InputError:
                continue  # It has no team, so no lane says what would have become of it.
            at = job.submitted_at + eligibility_for(fleet, scheduling_class_of(job)).lane.max_wait
            if now < at:
                self._judge_at[native.id] = at
            else:
                yield events.JobWaited(now, job)

    def _as_job(self, native: NativeJob, config: Config, identity: str) -> Submission:
        """Return a native job as a submission. Raises InputError if its mark is not valid."""
        given: dict[str, Any] = dict(native.keys or {})
        for key in sorted(given.keys() - set(MARK_KEYS)):
            raise InputError(f"{key[:60]!r} is not a key for a mark. {near_miss(key, MARK_KEYS)}")
        for key in given.keys() & {"datasets", "paths"}:
            given[key] = [part for part in given[key].strip("[]").split(",") if part]
        own: dict[str, Any] = {
            "run": f"# job {native.id}",
            "nodes": native.nodes,
            "gpus": str(native.gpus),
        }
        own |= {"cpus": max(native.millicpus, 1) / 1000, "memory": f"{native.memory}B"}
        if native.time_limit_s:
            own["duration"] = f"{native.time_limit_s:.0f}s"
        team = _team(native, config)
        try:
            spec = WorkloadSpec.model_validate(own | given | {"team": None})
            require_known(("team",), "team", team, config.team_names)
            require_known(("datasets",), "dataset", spec.datasets, config.datasets)
            require_known(("tier",), "tier", spec.tier, config.tier_names)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"].removeprefix("Value error, ")
            raise InputError(f"{'.'.join(map(str, first['loc'][:1]))}: {problem}") from None
        except KeyProblem as problem:
            raise InputError(str(problem)) from None
        name = plain_name(native.name)
        origin = (self._pool, native.id)
        return Submission(
            identity, name, team, spec, native.submitted_at, user=native.user, adopted=origin
        )


def _team(job: NativeJob, config: Config) -> str:
    """Return a job's team.

    Its account or namespace outranks its mark, so that nobody can charge another team.
    """
    teams = config.team_names
    if job.team is not None and job.team in teams:
        return job.team
    if named := (job.keys or {}).get("team"):
        return named
    only_one = not config.teams or (len(teams) == 1 and job.keys is not None)
    return next(iter(teams)) if only_one else job.team or UNASSIGNED


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
