"""Step curves add up and are measured exactly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burstlane.planner import history
from burstlane.planner.history import Curve

JOBS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20), st.integers(1, 8)), min_size=1)


def curve_of(jobs):
    starts, durations, gpus = np.array(jobs, float).T
    return Curve.of_intervals(starts, starts + durations, gpus)


@settings(max_examples=60, deadline=None)
@given(JOBS)
def test_matches_counting_second_by_second(jobs):
    curve = curve_of(jobs)
    seconds = range(int(curve.start), int(curve.end))
    held = [sum(n for start, length, n in jobs if start <= t < start + length) for t in seconds]
    assert curve.at(np.array(seconds, float)).tolist() == held
    assert curve.peak == max(held)
    assert curve.mean == pytest.approx(sum(held) / len(held))
    floors = [n for n in range(max(held) + 1) if 10 * sum(h >= n for h in held) >= 7 * len(held)]
    assert curve.level_held(0.7) == max(floors)


def test_a_job_that_ends_as_another_starts_does_not_overlap_it():
    assert curve_of([(0.1, 0.2, 1), (0.3, 1, 1)]).peak == 1


def test_a_window_is_zero_beyond_the_curve():
    window = curve_of([(10, 10, 4)]).between(0, 15)
    assert (window.edges.tolist(), window.levels.tolist()) == ([0, 10, 15], [0, 4])


def test_public_names():
    names = "Curve History Jobs ReadOptions Series Source Traffic read_history summarise"
    assert history.__all__ == names.split()
