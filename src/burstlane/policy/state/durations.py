"""Learns how long jobs take from their team's, user's and name's earlier runs.

These estimates are for weighing one choice against another. Promises, such as a backfill or a
deadline, rest only on `State.duration`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from burstlane.model.events import Submission
from burstlane.model.units import HOUR
from burstlane.policy.state import topics
from burstlane.policy.state.facts import StoredFacts
from burstlane.policy.state.records import Task

# This is assumed for work that gives no `duration` and has never run.
ASSUMED_DURATION_S = HOUR
# A reload is assumed to take this long until it has been measured.
_ASSUMED_RELOAD_S = 300
# Until like jobs have run, one with a time limit is taken to use this share of it.
_SHARE_OF_LIMIT = 1 / 3
# A mean follows about this many of the latest runs.
_RUNS_REMEMBERED = 50
# Work that has outlived its estimate is taken to have this share of its age still to go.
_OVERRUN_SHARE = 0.3
# Runs of one series are usually told apart by a number, as in `bert-17` or `train_2026_03_01`.
_NUMBERS = re.compile(r"[\W_]*\d+")


class RunKind(NamedTuple):
    """What is known of a job before it runs, and tells it from other jobs."""

    team: str
    user: str | None
    name: str
    gpus: int
    limit_s: float | None = None
    """Its `timeout`. People who give the same limit tend to run for about as long."""

    @classmethod
    def of(cls, job: Submission) -> "RunKind":
        spec = job.spec
        gpus = spec.gpus[0].number * spec.nodes if spec.gpus else 0
        return cls(job.team, job.user or job.actor, job.name, gpus, spec.timeout)

    def groups(self) -> Sequence[str]:
        """Return the groups of runs that it belongs to, from the widest to the narrowest."""
        key = f"{self.team}/{self.gpus.bit_length()}"  # Sizes within a factor of two are alike.
        if self.limit_s:
            key += f"/<{int(self.limit_s).bit_length()}"
        keys = [key]
        if self.user:
            keys.append(key := f"{key}/@{self.user}")
        if not self.name.isdigit():
            keys.append(f"{key}/{_NUMBERS.sub('#', self.name)}")
        return keys


class _RunLengths(Protocol):
    def get(self, key: str) -> tuple[float, int] | None: ...


def learn_duration(facts: StoredFacts, kind: RunKind, seconds: float) -> None:
    """Add a finished run to the mean of each group that it belongs to."""
    lengths = facts[topics.RUN_LENGTHS]
    for key in kind.groups():
        mean_s, runs = lengths.get(key) or (0.0, 0)
        runs = min(runs + 1, _RUNS_REMEMBERED)
        lengths.set(key, (mean_s + (seconds - mean_s) / runs, runs))


def learnt_duration(lengths: _RunLengths, kind: RunKind) -> float:
    """Return the seconds that such a job should take, given `facts[topics.RUN_LENGTHS]`.

    Each wider group's estimate counts as one more run in the next, so a few runs of a name
    outweigh its team's many, and a single odd run does not decide alone.
    """
    seconds = kind.limit_s * _SHARE_OF_LIMIT if kind.limit_s else ASSUMED_DURATION_S
    for key in kind.groups():
        mean_s, runs = lengths.get(key) or (0.0, 0)
        seconds = (seconds + mean_s * runs) / (1 + runs)
    return min(seconds, kind.limit_s or seconds)


def likely_left(task: Task, duration_s: float, *, is_known: bool, unsaved_s: float = 0) -> float:
    """Return the seconds of a task that are likely to be left, revised for how long it has run."""
    if task.step_s and task.steps_left is not None:
        return max(task.step_s * task.steps_left - unsaved_s, task.step_s)
    done_s = task.saved_s + unsaved_s
    # Lengths are heavy-tailed: with nothing else to go by, work lasts as long again as it has.
    return max(duration_s - done_s, done_s * _OVERRUN_SHARE if is_known else done_s)


def assumed_reload_s(duration_s: float) -> float:
    """Return how long a reload is taken to last. Work under an hour is taken to have less state."""
    return _ASSUMED_RELOAD_S * min(duration_s / HOUR, 1)
