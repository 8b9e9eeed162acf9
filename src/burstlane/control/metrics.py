"""This module counts what this process's loop does, for monitoring, from zero at each start."""

import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from burstlane.policy.state.journal import Journal
from burstlane.policy.state.view import StateView

TURN_BOUNDS_S = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5, 30)
WAIT_BOUNDS_S = (1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 48 * 3600)

log = logging.getLogger("burstlane.events")


@dataclass
class BucketCounts:
    """These are a histogram's counts: how many values fell under each bound, and their sum."""

    bounds: tuple[float, ...]
    counts: Counter[int] = field(default_factory=Counter)  # by the index of the upper bound
    total: float = 0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class LoopMetrics:
    """These are the loop's turn times, jobs' waits and attempts' outcomes."""

    def __init__(self, now: float) -> None:
        self.turns, self.failed_turns = BucketCounts(TURN_BOUNDS_S), 0
        self.waits: defaultdict[str, BucketCounts] = defaultdict(
            lambda: BucketCounts(WAIT_BOUNDS_S)
        )  # by team
        self.endings: Counter[tuple[str, str]] = Counter()  # attempts, by pool and outcome
        self._since = now
        self._counted: set[str] = set()

    def committed(self, state: StateView, journal: Journal) -> None:
        """Count a committed journal's starts and endings, and log its audit entries."""
        for attempt in filter(None, journal.attempts.values()):
            began = attempt.running_at or 0
            if attempt.number == 1 and began >= self._since and attempt.id not in self._counted:
                workload = state.workloads.get(attempt.workload)
                workload = workload or journal.workloads.get(attempt.workload)
                if workload and workload.job.spec.kind == "job" and workload.ready_at is not None:
                    self.waits[workload.job.team].add(max(began - workload.ready_at, 0))
                    self._counted.add(attempt.id)
            if attempt.outcome and attempt.phase == "ended":
                self._counted.discard(attempt.id)
                self.endings[attempt.pool, attempt.outcome] += 1
        for entry in journal.audit if log.isEnabledFor(logging.INFO) else ():
            about = ("action", "team", "workload", "pool", "node")
            log.info(entry.message, extra={"about": {key: getattr(entry, key) for key in about}})
