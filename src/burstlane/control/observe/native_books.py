"""This module charges native jobs to their teams and users, and counts the GPUs that they hold.

The books of a pool are complete up to a stored moment. Each booking carries them on from there, so
what ran while no server was up is filled in, and nothing is booked twice.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from burstlane.control.observe.native_records import KnownJobs
from burstlane.control.observe.native_submissions import team_named, team_of
from burstlane.engines.engine import Engine, JudgesJobs
from burstlane.model.calendar import day_of
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import Event, UsageSeen
from burstlane.model.native import NativeUse, NativeUseBooked, ObservedRun, UseSum
from burstlane.model.survey import Survey

# The books stay this far behind, to give a cluster time to record what has just happened.
_LAG_S = 3
# With no job ending, running ones are booked this often.
_EVERY_S = 60
# A booking makes a row for each user. This pause for each row bounds the ledger's growth.
_PAUSE_PER_ROW_S, _LONGEST_PAUSE_S = 2, 900
_RETRY_S = 5
_LONGEST_PERIOD_S, _SHORTEST_PERIOD_S = 24 * 3600, 600

log = logging.getLogger(__name__)


class NativeBooks:
    """This class keeps one pool's books for the work that burstlane did not start."""

    def __init__(self, pool: str) -> None:
        self._pool = pool
        # These are the uses that have been seen and are not wholly booked, by id and start.
        self._uses: dict[tuple[str, float], NativeUse] = {}
        self._seen_at = self._not_before = 0.0
        self._period_s = float(_LONGEST_PERIOD_S)
        self._caught_up = False
        self._error = ""

    def held(self, survey: Survey, config: Config, known: KnownJobs, now: float) -> Iterator[Event]:
        """Take in a survey, and yield the teams whose native jobs hold other GPUs than is known."""
        uses = survey.uses
        if uses is None:
            uses = tuple(self._uses_of_running_jobs(survey, config, known, now))
        # A use that has vanished lasted until this look, unless nobody has looked for a while.
        vanished_at = min(now, self._seen_at + 2 * _EVERY_S)
        seen = {(use.id, use.start): use for use in uses}
        for key, use in self._uses.items():
            if key not in seen:
                seen[key] = use if use.end is not None else replace(use, end=vanished_at)
        self._uses, self._seen_at = seen, now
        gpus = defaultdict[str, float](float)
        for use in uses:
            if use.end is None:
                gpus[team_named(use.team, config)] += use.gpus
        for team in sorted({*gpus, *known.gpus_by_team}):
            if (whole := math.ceil(round(gpus[team], 6))) != known.gpus_by_team.get(team, 0):
                yield UsageSeen(now, self._pool, team, whole, 0)

    def book(self, engine: Engine, config: Config, known: KnownJobs, now: float) -> list[Event]:
        """Return the next booking, if one is due."""
        since = known.booked_until
        if since is None:
            return [NativeUseBooked(now, self._pool, now // 1, now // 1)]
        self._uses = {key: use for key, use in self._uses.items() if (use.end or math.inf) > since}
        latest = (now - _LAG_S) // 1
        has_ended = any((use.end or math.inf) <= latest for use in self._uses.values())
        is_due = has_ended or not self._caught_up or latest - since >= _EVERY_S
        if not is_due or latest <= since or now < self._not_before:
            return []
        until = min(latest, since + self._period_s, day_of(since, config.time_zone)[1])
        try:
            history = engine.history(since, until) if isinstance(engine, JudgesJobs) else None
        except BurstlaneError as error:
            if str(error) != self._error:
                log.warning("Pool %s's books wait for its accounts: %s", self._pool, error)
            # A long period may be what the accounts could not answer for in time.
            self._period_s = max(self._period_s / 2, _SHORTEST_PERIOD_S)
            self._error, self._not_before = str(error), now + _RETRY_S
            return []
        uses = self._uses.values() if history is None else history
        sums, observed = _summed(uses, config, since, until, known.would_burst)
        self._error, self._caught_up = "", until == latest
        pause_s = min(len(sums) * _PAUSE_PER_ROW_S, _LONGEST_PAUSE_S)
        self._not_before = now + pause_s if self._caught_up else now
        return [NativeUseBooked(now, self._pool, since, until, sums, observed)]

    def _uses_of_running_jobs(
        self, survey: Survey, config: Config, known: KnownJobs, now: float
    ) -> Iterator[NativeUse]:
        """Yield each running job's use, from when it was first seen to run."""
        starts = {use.id: use.start for use in self._uses.values() if use.end is None}
        for job in survey.jobs:
            if job.state == "running" and known.adoptions.get(job.id) is None:
                team, start = team_of(job, config), starts.get(job.id, now)
                if not self._seen_at and team in known.gpus_by_team:
                    # The server before this one saw the team at work, and had yet to book that.
                    start = max(job.submitted_at, now - 2 * _EVERY_S)
                held = (job.nodes * job.gpus.number, job.nodes * job.millicpus)
                yield NativeUse(job.id, team, job.user, *held, start)


def _summed(
    uses: Iterable[NativeUse],
    config: Config,
    since: float,
    until: float,
    would_burst: Collection[str],
) -> tuple[tuple[UseSum, ...], tuple[ObservedRun, ...]]:
    """Return each user's use in the period, and the runs of the jobs that would have burst."""
    gpu_s, cpu_s = (defaultdict[tuple[str, str], float](float) for _ in range(2))
    observed = []
    for use in uses:
        end = math.inf if use.end is None else use.end
        seconds = min(end, until) - max(use.start, since)
        if use.id in would_burst and seconds >= 0:
            observed.append(ObservedRun(use.id, use.start, seconds, end <= until))
        if seconds > 0:
            whose = (team_named(use.team, config), use.user or "")
            gpu_s[whose] += use.gpus * seconds
            cpu_s[whose] += 0 if use.gpus else use.millicpus / 1000 * seconds
    return tuple(UseSum(*whose, gpu_s[whose], cpu_s[whose]) for whose in sorted(gpu_s)), tuple(
        observed
    )
