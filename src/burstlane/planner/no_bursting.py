"""Sizes a fleet that does without bursting.

Owning the peak is no fair rival, since against that any spike makes bursting look good.
"""

import math
from collections.abc import Collection

import numpy as np

from burstlane.planner.duration import NEARLY_ALL, DurationCurve
from burstlane.planner.work import JobColumns

STEADY_DUTY_CYCLE = 0.9
# The share of jobs that should start at once: over 95%, as one that queues delays others.
_START_AT_ONCE = 0.97


def fleet_for_nearly_all(work: JobColumns, groups: Collection[int], curve: DurationCurve) -> int:
    """Return the GPUs that hold nearly all of the groups' work, and their largest job.

    `curve` is the demand of those groups.
    """
    return max(curve.fleet_for(NEARLY_ALL), work.least_fleet(groups))


def is_steady(work: JobColumns, groups: Collection[int], curve: DurationCurve) -> bool:
    """Return whether the groups would keep their own fleet so busy that bursting has no use."""
    return curve.duty_cycle(fleet_for_nearly_all(work, groups, curve)) >= STEADY_DUTY_CYCLE


def fleet_with_short_waits(work: JobColumns, groups: Collection[int]) -> int:
    """Return the GPUs that hold nearly all of the groups' work, and start most jobs at once."""
    demand, picked = work.demand_of(groups), work.jobs_of(groups)
    curve = DurationCurve.of(demand)
    fleet = fleet_for_nearly_all(work, groups, curve)
    if not groups or is_steady(work, groups, curve):
        return fleet
    on_arrival = demand.at(work.submit[picked] + np.minimum(work.duration[picked] / 2, 1e-3))
    return max(fleet, math.ceil(np.quantile(on_arrival, _START_AT_ONCE)))
