"""The duration curve: how much of the time each level of demand is needed, whenever that was."""

import math
from dataclasses import dataclass

import numpy as np

from burstlane.planner.history.curve import Curve, Floats

# A fleet that holds this share of the work leaves out only spikes that could have queued.
NEARLY_ALL = 0.99


@dataclass(frozen=True, eq=False)
class DurationCurve:
    """Demand sorted by level, so that any floor's cost takes one search to find."""

    levels: Floats  # Each level of demand is here once, in rising order.
    # Each is the share of time spent at `levels[i]` or higher. A zero ends the array.
    time_from: Floats
    work_from: Floats  # Each is what that time adds to mean demand. A zero ends the array.

    @classmethod
    def of(cls, demand: Curve) -> "DurationCurve":
        levels, position = np.unique(demand.levels, return_inverse=True)
        shares = np.bincount(position, demand.widths, len(levels)) / (demand.span_s or 1)
        return cls(levels, _from_the_top(shares), _from_the_top(shares * levels))

    @property
    def peak(self) -> int:
        """Return the highest demand, rounded up to whole GPUs."""
        return math.ceil(float(self.levels.max(initial=0)))

    @property
    def mean(self) -> float:
        return float(self.work_from[0])

    def scaled(self, factor: float) -> "DurationCurve":
        return DurationCurve(self.levels * factor, self.time_from, self.work_from * factor)

    def above(self, floor: float) -> float:
        """Return the mean demand above `floor`, which is what a fleet of that size would rent."""
        first = np.searchsorted(self.levels, floor, side="right")
        return max(float(self.work_from[first] - floor * self.time_from[first]), 0.0)

    def time_above(self, floor: float) -> float:
        """Return the share of time in which demand is more than `floor`."""
        return float(self.time_from[np.searchsorted(self.levels, floor, side="right")])

    def level_held(self, share: float) -> float:
        """Return the highest level that is needed for at least `share` of the time."""
        held = self.levels[self.time_from[:-1] >= share * (1 - 1e-12)]
        return float(held.max(initial=0))

    def duty_cycle(self, fleet: float) -> float:
        """Return the share of a fleet's hours that this demand fills."""
        return (self.mean - self.above(fleet)) / fleet if fleet else 0.0

    def fleet_for(self, share_of_work: float) -> int:
        """Return the fewest whole GPUs that can do that share of the GPU-hours."""
        low, high = 0, self.peak
        while low < high:
            middle = (low + high) // 2
            if self.above(middle) <= (1 - share_of_work) * self.mean:
                high = middle
            else:
                low = middle + 1
        return low


def _from_the_top(values: Floats) -> Floats:
    """Return the sum of the values from each position on, followed by a zero."""
    return np.append(np.cumsum(values[::-1])[::-1], 0.0)
