"""Reads the cost of each floor straight off the duration curve.

Work is taken as a fluid here: it fills the owned GPUs first, never waits, and comes home the moment
there is capacity. That is quick enough to search with. Replay then adds what it leaves out.
"""

import math
from dataclasses import dataclass

from burstlane.planner.duration import DurationCurve

HOURS_PER_MONTH = 730.0


@dataclass(frozen=True)
class GpuHourRates:
    """The cost of a GPU-hour that is owned, and of one that is rented."""

    owned: float  # It is paid for every hour, used or not.
    burst: float  # It is for a useful hour, and includes checkpoints, lost work and egress.

    @property
    def break_even(self) -> float:
        """Return the duty cycle above which a GPU is cheaper to own than to rent."""
        return self.owned / self.burst


def monthly_cost(curve: DurationCurve, floor: float, rates: GpuHourRates) -> float:
    """Return the cost of owning `floor` GPUs and renting all the demand above them."""
    return (floor * rates.owned + curve.above(floor) * rates.burst) * HOURS_PER_MONTH


def cheapest_floor(curve: DurationCurve, rates: GpuHourRates, at_least: int = 0) -> int:
    """Return the floor that costs least.

    It owns each GPU that would be busy for more than the break-even share of the time.
    """
    level = max(curve.level_held(rates.break_even), at_least)
    # Cost is convex in the floor, so the best whole number is next to the best level.
    nearest = (math.floor(level), math.ceil(level))
    return min(nearest, key=lambda floor: monthly_cost(curve, floor, rates))
