"""Searches for the cheapest tuning that keeps the goal, with CMA-ES (Hansen, 2016)."""

import math
import warnings

import numpy as np

from burstlane.policy.scaling.forecast import Tuning
from scripts.fit_scaler.replay import replay
from scripts.fit_scaler.traffic import DAY_S, TICK_S, vary

with warnings.catch_warnings(action="ignore"):  # It says that it could plot with Matplotlib.
    import cma

START_UPS_S = (120, 300, 900)
# Every fit begins here. These round figures come from fits to all the days, so a fit that leaves
# some out still owes a little to them.
FIRST_GUESS = Tuning(
    quick_s=40.0,
    quick_trend_s=200.0,
    level_s=50.0,
    level_per_start=0.2,
    trend_s=6000.0,
    margin=0.03,
    surge_discount=0.2,
    slow_climb=0.0002,
    surge_s=800.0,
    least_error=0.06,
    recent_s=10000.0,
    usual_s=25000.0,
    for_recent=0.5,
    for_usual=3.5,
    less_when_high=0.4,
    caution_gain=0.3,
    caution_aim=0.15,
    sinking_s=60.0,
    while_new=1.0,
)
# The goal allows 1% to be late. The rest is a margin for traffic that the fit has not seen, and a
# first day, which one spike can spoil, gets more.
_AIM, _FIRST_DAY_AIM = 0.009, 0.004
# Passing the aim by 0.1% of the requests is as bad as 80% more rent.
_PRICE_OF_MISSES = 600.0
# A service has only one first day, so its rent counts for little.
_FIRST_DAY_WEIGHT = 0.05
_DRAWS_A_ROUND, _FIRST_DAYS_A_ROUND = 3, 8
# Noise makes the search lengthen its steps, and it then backs far away from the penalty's edge.
_LONGEST_STEP = 0.12


def fit(series, rounds, say=lambda _: None):
    """Return the tuning for these series of rates. Each round meets new noise and shifts."""
    dice, day = np.random.default_rng(0), DAY_S // TICK_S
    options = {"seed": 1, "verbose": -9, "CMA_diagonal": True, "maxstd": _LONGEST_STEP}
    search, means = cma.CMAEvolutionStrategy(np.zeros(len(FIRST_GUESS)), 0.1, options), []
    for number in range(rounds):
        cases = [vary(rates, dice) for rates in series * _DRAWS_A_ROUND if len(rates) > day]
        for turn in range(_FIRST_DAYS_A_ROUND):
            rates = series[-1 - turn % len(series)]
            cases.append(vary(np.roll(rates, -dice.integers(len(rates) // day) * day)[:day], dice))
        points = search.ask()
        losses = [_loss(_tuning_at(point), cases) for point in points]
        search.tell(points, losses)
        means.append(search.mean.copy())
        say(f"Round {number + 1} of {rounds}: the median loss is {np.median(losses):.3f}.")
    # One round's traffic pulls the search about, which the mean of the last third evens out.
    tuning = _tuning_at(np.mean(means[2 * rounds // 3 :], axis=0))
    return Tuning(*(float(f"{value:.3g}") for value in tuning))


def _tuning_at(point):
    return Tuning(*map(float, FIRST_GUESS * np.exp(point)))


def _loss(tuning, cases):
    """Return the mean logarithm of the rent, with a penalty for misses beyond the aim."""
    first_days, later = [], []
    for traffic in cases:
        is_first_day = len(traffic.rates) * TICK_S <= DAY_S
        for start_s in START_UPS_S:
            missed, rented = replay(traffic, start_s, tuning)
            rent = math.log(rented + 0.1)
            if is_first_day:
                excess = max(missed - _FIRST_DAY_AIM, 0)
                first_days.append(_FIRST_DAY_WEIGHT * rent + _PRICE_OF_MISSES * excess)
            else:
                later.append(rent + _PRICE_OF_MISSES * max(missed - _AIM, 0))
    return float(sum(np.mean(losses) for losses in (first_days, later) if losses))
