"""Searches for the cheapest tuning that keeps the goal, with CMA-ES (Hansen, 2016)."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from burstlane.policy.scaling.forecast import Tuning
from scripts.fit_scaler.replay import replay
from scripts.fit_scaler.traffic import DAY_S, TICK_S, Traffic, vary

with warnings.catch_warnings(action="ignore"):  # It says that it could plot with Matplotlib.
    import cma

START_UPS_S = (120, 300, 900)
# Every fit begins here. These round figures come from fits to all the days, so a fit that leaves
# some out still owes a little to them.
FIRST_GUESS = Tuning(
    quick_s=105.0,
    quick_trend_s=150.0,
    level_per_start=0.47,
    trend_s=1400.0,
    surge_discount=0.1,
    slow_climb=0.00015,
    surge_s=880.0,
    error_s=23000.0,
    noise=0.012,
    for_error=7.0,
    reach_power=0.4,
    less_when_high=0.8,
    free_budget=0.27,
    strain_gain=1.7,
    for_strain=0.11,
    while_new=1.2,
)
# The goal allows 1% to be late. The aim is for the hardest of thousands of cases, so a usual one
# has far fewer. A first day, which one spike can spoil, gets a wider margin.
_AIM, _FIRST_DAY_AIM = 0.0094, 0.004
# One case that passes the aim by 0.1% of its requests is as bad as 2% more rent in all of them.
_PRICE_OF_MISSES = 20.0
# A service has only one first day, so its rent counts for little beside its misses.
_FIRST_DAYS, _FIRST_DAY_PRICE_OF_MISSES = 96, 12_000.0
# The steps shrink on a schedule. Left alone, noise lengthens them, and the search then backs far
# away from the penalty's edge.
_FIRST_STEP, _LAST_STEP = 0.05, 0.015
_POPULATION = 16
_DAY, _HOUR = DAY_S // TICK_S, DAY_S // TICK_S // 24


class _Case(NamedTuple):
    """One replay, with the series and the shift that its traffic was made from."""

    series: int
    start_s: int
    shift: int
    traffic: Traffic


def fit(series, rounds, say=lambda _: None):
    """Return the tuning for these series of rates."""
    dice = np.random.default_rng(0)
    tuning = _fit_later_days([rates for rates in series if len(rates) > _DAY], rounds, dice, say)
    tuning = _fit_first_day(series, tuning, dice)
    return Tuning(*(float(f"{value:.3g}") for value in tuning))


def _fit_later_days(series, rounds, dice, say):
    """Return the tuning with the least mean rent whose hardest cases keep the aim.

    Each round meets new noise and shifts. It also replays the hardest case so far of each series
    and start-up, and that case again with new noise, since the goal must hold in every case.
    """

    def case(number, start_s, shift):
        return _Case(number, start_s, shift, vary(series[number], shift, dice))

    def hardest_of_all_hours(number, start_s):
        tried = (case(number, start_s, at) for at in range(0, len(series[number]), _HOUR))
        return max(tried, key=lambda c: replay(c.traffic, start_s, FIRST_GUESS)[0])

    kinds = [(number, start_s) for number in range(len(series)) for start_s in START_UPS_S]
    options = {"seed": 1, "verbose": -9, "popsize": _POPULATION}
    search = cma.CMAEvolutionStrategy(np.zeros(len(FIRST_GUESS) - 1), _FIRST_STEP, options)
    hardest, means = [hardest_of_all_hours(*kind) for kind in kinds], []
    for done in range(rounds):
        step = _FIRST_STEP * (_LAST_STEP / _FIRST_STEP) ** (done / rounds)
        search.sigma *= step / math.exp(np.log(search.stds).mean())
        fresh = [
            case(number, start_s, dice.integers(len(series[number]))) for number, start_s in kinds
        ]
        nearby = [
            case(hard.series, hard.start_s, hard.shift + dice.integers(-_HOUR, _HOUR))
            for hard in hardest
        ]
        cases, points = [*fresh, *hardest, *nearby], search.ask()
        scores = [[replay(c.traffic, c.start_s, _tuning_at(at)) for c in cases] for at in points]
        missed, rented = np.moveaxis(scores, -1, 0)
        losses = np.log(rented[:, : len(fresh)] + 0.1).mean(axis=1)
        losses += _PRICE_OF_MISSES * np.maximum(missed - _AIM, 0).sum(axis=1)
        search.tell(points, list(losses))
        means.append(search.mean.copy())
        # The cases come in blocks of one order, so a column holds one series and start-up.
        blocks = np.median(missed, axis=0).reshape(-1, len(fresh)).argmax(axis=0)
        hardest = [cases[block * len(fresh) + place] for place, block in enumerate(blocks)]
        say(f"Round {done + 1} of {rounds}: the median loss is {np.median(losses):.3f}.")
    # One round's traffic pulls the search about, which the mean of the last third evens out.
    return _tuning_at(np.mean(means[2 * rounds // 3 :], axis=0))


def _tuning_at(point):
    """Return the tuning at a point of the search, which leaves out the last constant."""
    return Tuning(*map(float, FIRST_GUESS * np.exp([*point, 0])))


def _fit_first_day(series, tuning, dice):
    """Return the tuning with the best headroom for a new service, tried on single days."""
    days = []
    for turn in range(_FIRST_DAYS):
        rates = series[turn % len(series)]
        first = dice.integers(len(rates) // _DAY) * _DAY
        days.append(vary(rates[first : first + _DAY], dice.integers(_DAY), dice))

    def loss(tried):
        scores = [replay(day, start_s, tried) for day in days for start_s in START_UPS_S]
        missed, rented = np.transpose(scores)
        excess = np.maximum(missed - _FIRST_DAY_AIM, 0)
        return np.mean(np.log(rented + 0.1) + _FIRST_DAY_PRICE_OF_MISSES * excess)

    return min((tuning._replace(while_new=tenths / 10) for tenths in range(5, 16)), key=loss)
