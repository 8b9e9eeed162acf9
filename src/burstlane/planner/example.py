"""Makes up a company's history, for `burstlane plan --example`."""

from typing import NamedTuple

import numpy as np

from burstlane.model.units import HOUR
from burstlane.planner.history import History, Jobs, Source

NAME = "the example"
ASSUMPTIONS = """\
fleet: 128
country: GB
latency: tolerant
tier: open
teams:
  research: {checkpoint: yes, data_size: 2TB, cloud_copy: yes, output_size: 20GB}
  evaluation: {checkpoint: no, data_size: 5GB, output_size: 100MB}
  serving: {latency: critical}
  clinical: {tier: on-prem}
"""

_DAY = 24 * HOUR
_DAYS = 56
_FIRST_MONDAY = 1767571200.0  # This is 2026-01-05.


class _Habit(NamedTuple):
    """The kind of jobs that one made-up team submits."""

    team: str
    jobs: int
    typical_hours: float
    sizes: tuple[int, ...]
    utilisation: float
    deadlines: tuple[int, ...] = ()  # A third of its jobs crowd in before these days.


_HABITS = (
    _Habit("research", 900, 5, (1, 1, 2, 4, 4, 8, 8, 16), 0.71, deadlines=(18, 46)),
    _Habit("evaluation", 1400, 1, (1, 1, 1, 2, 4), 0.48, deadlines=(19, 32, 47)),
    _Habit("clinical", 160, 4, (1, 1, 2), 0.63),
)


def example_history() -> History:
    random = np.random.default_rng(0)
    jobs = Jobs.joined([_serving(), *(_batch(habit, random) for habit in _HABITS)])
    return History(
        jobs=jobs.take(np.argsort(jobs.submit, kind="stable")),
        sources=(Source(NAME, "generated jobs", len(jobs), {}),),
        warnings=("This history is made up: eight weeks of four teams, with two busy spells.",),
    )


def _serving() -> Jobs:
    """Return three nodes of replicas, which are redeployed every week."""
    weeks = np.repeat(np.arange(_DAYS // 7), 3)
    count = len(weeks)
    return _jobs("serving", weeks * 7 * _DAY, np.full(count, 7 * _DAY), np.full(count, 8), 0.35)


def _batch(habit: _Habit, random: np.random.Generator) -> Jobs:
    """Return a team's jobs, submitted on weekdays and mostly in the afternoon."""
    day = random.integers(_DAYS // 7, size=habit.jobs) * 7 + random.integers(5, size=habit.jobs)
    if habit.deadlines:
        rushed = habit.jobs // 3
        day[:rushed] = random.choice(habit.deadlines, rushed) - random.integers(4, size=rushed)
    submit = day * _DAY + random.normal(14, 3.5, habit.jobs).clip(0, 24) * HOUR
    duration = (habit.typical_hours * random.lognormal(0, 1, habit.jobs)).clip(0.05, 48) * HOUR
    gpus = random.choice(habit.sizes, habit.jobs)
    return _jobs(habit.team, submit.round(), duration.round(), gpus, habit.utilisation)


def _jobs(
    team: str, offsets: np.ndarray, duration: np.ndarray, gpus: np.ndarray, utilisation: float
) -> Jobs:
    """Return A100 jobs that start as they are submitted, at offsets from the first Monday."""
    count, submit = len(offsets), _FIRST_MONDAY + offsets
    unknown = np.full(count, "", dtype=object)
    return Jobs(
        submit=submit,
        start=submit,
        duration=duration,
        gpus=gpus.astype(float),
        nodes=np.ones(count, dtype=np.int64),
        running=np.zeros(count, dtype=bool),
        utilisation=np.full(count, utilisation),
        team=np.full(count, team, dtype=object),
        workload_type=unknown,
        gpu_model=np.full(count, "A100", dtype=object),
        job_id=unknown,
        name=unknown,
        user=unknown,
        time_limit=np.full(count, np.nan),
    )
