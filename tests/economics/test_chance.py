"""The Poisson tail says how surprising a count of interruptions is."""

import math

import pytest

from burstlane.economics.chance import poisson_tail


@pytest.mark.parametrize(
    ("count", "expected", "chance"),
    [
        (0, 3, math.exp(-3)),
        (1, 3, 4 * math.exp(-3)),
        (3, 1, 1 - 2.5 / math.e),
        (0, 0, 1),
        (1, 0, 0),
        (5, 1e9, 0),
    ],
)
def test_tails(count, expected, chance):
    assert poisson_tail(count, expected) == pytest.approx(chance)


def test_the_approximation_for_large_counts_joins_the_exact_sum():
    assert poisson_tail(2001, 1871) == pytest.approx(poisson_tail(2000, 1870), rel=0.15)
