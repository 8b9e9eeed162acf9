"""What it takes to do without bursting. Against the peak, any spike makes bursting look good."""

import math
from collections.abc import Collection

import numpy as np

from burstlane.planner.duration import NEARLY_ALL, DurationCurve
from burstlane.planner.work import JobColumns

STEADY_DUTY_CYCLE = 0.9
# The share of jobs that should find room at once: over 95%, as one that queues delays others.
_FIND_ROOM = 0.97


def fleet_for_nearly_all(work: JobColumns, groups: Collection[int], curve: DurationCurve) -> int:
    """`curve` is those groups' demand. Even their largest job fits."""
    return max(curve.fleet_for(NEARLY_ALL), work.least_fleet(groups))


def is_steady(work: JobColumns, groups: Collection[int], curve: DurationCurve) -> bool:
    return curve.duty_cycle(fleet_for_nearly_all(work, groups, curve)) >= STEADY_DUTY_CYCLE


def fleet_with_short_waits(work: JobColumns, groups: Collection[int]) -> int:
    """It holds nearly all of those groups' work, and has room for nearly every job on arrival."""
    demand, picked = work.demand_of(groups), work.jobs_of(groups)
    curve = DurationCurve.of(demand)
    fleet = fleet_for_nearly_all(work, groups, curve)
    if not groups or is_steady(work, groups, curve):
        return fleet
    on_arrival = demand.at(work.submit[picked] + np.minimum(work.duration[picked] / 2, 1e-3))
    return max(fleet, math.ceil(np.quantile(on_arrival, _FIND_ROOM)))
