"""Tests whether a count of interruptions is more than chance would explain."""

import math

_EXACT_UP_TO = 2000


def poisson_tail(count: int, expected: float) -> float:
    """Return the chance of a count at least this far from `expected`, on the side where it lies."""
    if expected <= 0:
        return 0.0 if count else 1.0
    if count > _EXACT_UP_TO:
        # The square root of a large Poisson count is close to normal, with a deviation of 1/2.
        return math.erfc(math.sqrt(2) * abs(math.sqrt(count) - math.sqrt(expected))) / 2
    term = math.exp(count * math.log(expected) - expected - math.lgamma(count + 1))
    total, upwards = 0.0, count > expected
    while term > total * 1e-12:
        total += term
        term *= expected / (count + 1) if upwards else count / expected
        count += 1 if upwards else -1
    return min(total, 1.0)
