"""Random jobs on random windows of the traces, at random prices."""

import math
import random
from typing import NamedTuple

import numpy as np

from burstlane.model.units import HOUR
from scripts.fit_spot.replay import PRIOR, ZONE
from scripts.fit_spot.traces import Family

CHANGEOVERS_H = (0.025, 0.05, 0.1, 0.2, 0.2, 0.2, 0.4, 0.4, 0.8)
# Spare time as a share of the work. Each band counts alike in the fit.
SPARE_BANDS = (
    (0.01, 0.06),
    (0.06, 0.18),
    (0.15, 0.3),
    (0.2, 0.3),
    (0.2, 0.45),
    (0.4, 0.6),
    (0.5, 1.2),
)


class Case(NamedTuple):
    up: np.ndarray
    prices: np.ndarray
    zones: np.ndarray
    beliefs: np.ndarray
    watched: bool
    start: int
    tick_s: int
    work_h: float
    deadline_h: float
    changeover_h: float
    on_demand: float
    egress: float


def draw_case(rng: random.Random, family: Family, band: int, several: bool) -> Case:
    count = len(family.zones)
    size = rng.choice((count, rng.randint(2, count))) if several else 1
    picked = rng.sample(family.zones, size)
    work_h = rng.choice((_log_uniform(rng, 3, 80), rng.uniform(30, 60)))
    changeover_h = rng.choice(CHANGEOVERS_H) * _log_uniform(rng, 0.85, 1.18)
    deadline_h = work_h * (1 + rng.uniform(*SPARE_BANDS[band])) + changeover_h
    ticks = math.ceil(deadline_h * HOUR / family.tick_s)
    start = rng.randrange(min(len(zone.up) for zone in picked) - ticks)
    window = slice(start, start + ticks)

    prices = np.array([zone.prices[window] for zone in picked])
    on_demand = min(zone.on_demand for zone in picked)
    if not several or rng.random() < 0.3:
        # Other prices, so that the fit can't learn which zones happen to be cheap and steady.
        spread = rng.choice((0.1, 0.3, 0.6))
        prices[:] = [[_log_uniform(rng, 1, 1 + spread)] for _ in picked]
        on_demand = max(_log_uniform(rng, 1.8, 6), 1.1 * prices.max())
    regions = [zone.region for zone in picked]
    has_history = rng.random() < 0.65
    return Case(
        up=np.array([zone.up[window] for zone in picked]),
        prices=prices,
        zones=np.array([(0.0, 0.0, regions.index(region), False) for region in regions], ZONE),
        beliefs=np.array(
            [zone.beliefs[start if has_history else 0] for zone in picked], PRIOR.dtype
        ),
        watched=not several and rng.random() < 0.8,
        start=start,
        tick_s=family.tick_s,
        work_h=work_h,
        deadline_h=deadline_h,
        changeover_h=changeover_h,
        on_demand=float(on_demand),
        egress=rng.choice((1.0, 1.0, _log_uniform(rng, 0.05, 5))),
    )


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()
