"""The formulas for the cost of interruptions agree with a simulation."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from burstlane.economics.advice import paid_time
from burstlane.economics.interruptions import (
    best_interval,
    interruption_odds,
    overhead_factor,
    time_without_checkpoints,
)


def simulate(rate, interval_s, checkpoint_s, restart_s, intervals):
    """Return the seconds spent on each thing, with interruptions drawn one by one."""
    rng = random.Random(1)
    spent = dict.fromkeys(("useful", "writing", "lost", "restarting"), 0.0)
    for _ in range(intervals):
        while (life := rng.expovariate(rate / 3600)) < interval_s + checkpoint_s:
            spent["lost"] += life
            while (life := rng.expovariate(rate / 3600)) < restart_s:
                spent["restarting"] += life
            spent["restarting"] += restart_s
        spent["useful"] += interval_s
        spent["writing"] += checkpoint_s
    return spent


@pytest.mark.parametrize(
    "job", [(0.06, 3200, 90, 0), (0.48, 1100, 90, 300), (3.84, 353, 90, 300), (0.48, 120, 90, 300)]
)
def test_monte_carlo_agrees_with_the_formula(job):
    spent = simulate(*job, intervals=100_000)
    paid = sum(spent.values())
    assert paid / spent["useful"] - 1 == pytest.approx(overhead_factor(*job) - 1, rel=0.02)
    for use, seconds in spent.items():
        assert seconds / paid == pytest.approx(getattr(paid_time(*job), use), abs=0.003)


def test_monte_carlo_agrees_without_checkpoints():
    paid = sum(simulate(0.06, 36_000, 0, 300, intervals=50_000).values()) / 50_000
    assert paid == pytest.approx(time_without_checkpoints(0.06, 36_000, 300), rel=0.01)


@given(st.floats(1e-4, 100), st.floats(0.001, 3600))
def test_no_neighbouring_interval_is_better(rate, checkpoint_s):
    best = best_interval(rate, checkpoint_s)
    least = overhead_factor(rate, best, checkpoint_s, 0)
    assert least < overhead_factor(rate, best * 0.97, checkpoint_s, 0)
    assert least < overhead_factor(rate, best * 1.03, checkpoint_s, 0)


def test_the_rules_of_thumb():
    assert interruption_odds(0.06, 36_000) == pytest.approx(0.451, abs=5e-4)
    assert interruption_odds(-math.log(0.94), 36_000) == pytest.approx(0.461, abs=5e-4)
    assert best_interval(0.06, 0.12) == pytest.approx(120, rel=0.01)
    assert 1 - paid_time(0.06, 120, 90, 0).useful == pytest.approx(0.43, abs=0.005)
