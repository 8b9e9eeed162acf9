"""Picks the next move of a job with a deadline, by the table's saving and a fitted correction.

Whatever the scores say, a job waits only with a poll to spare and launches spot only with a
changeover to spare, so on-demand can always finish it in time.

The fit compiles this module and those it calls with Numba, to replay the very code that runs in
production. So it keeps to floats, tuples and loops. Times are market hours, but for `now`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from burstlane.model.units import HOUR
from burstlane.policy.spot.belief import Belief, forecast_zone, recent_share
from burstlane.policy.spot.table import (
    BACK_TO_SPOT,
    HORIZON_H,
    LAUNCH_SPOT,
    START_ON_DEMAND,
    STEP_H,
    STOP_ON_DEMAND,
    saving,
    spell_state,
    state_of,
)

# This move follows the four that the table scores.
CHANGE_ZONE = 4
MOVES = ("launch spot", "back to spot", "start on-demand", "stop on-demand", "change zone")
# A job's place is one of these, or the index of a spot zone.
IDLE, ON_DEMAND = -2, -1
# With less work than this the table is too coarse to say anything, and too little is at stake.
LAST_STRETCH_H = 2 * STEP_H

SIGNALS = (
    "saving",
    "saving at the zone's usual share",
    "constant",
    "spare time",
    "work left",
    "spare share of the time left",
    "tightness",
    "changeover",
    "spot discount",
    "age of the spell",
    "last spell",
    "time unseen",
    "share up, hours",
    "share up, days",
    "share up, weeks",
    "falls, hours",
    "falls, days",
    "time of day",
    "price above the lowest",
    "price above the lowest, when tight",
    "egress",
    "neighbours down",
    "best supply",
    "total supply",
    "falls, when tight",
    "age, when tight",
    "little to spare for the work",
    "saving, with little to spare",
)

Weights = Sequence[Sequence[float]]  # by move, then by signal


class DeadlineJob(NamedTuple):
    """A `deadline.Situation` in hours. `place` is IDLE, ON_DEMAND or the index of a zone."""

    now: float
    place: int
    work_h: float
    spare_h: float  # This is the time left, less the work and one changeover.
    changeover_h: float
    at_risk_h: float
    poll_h: float
    on_demand_price: float


class Zone(NamedTuple):
    """One spot offer that the job could use. Zones with the same `region` tend to fail together."""

    price: float
    egress: float
    region: int
    refused: bool  # If it refused a launch just now, it is not worth asking again yet.


class Supply(NamedTuple):
    """The supply of all zones together. Each counts by its recent share and by what it saves."""

    lowest_price: float
    best_zone: int
    best: float
    total: float


def next_place(
    job: DeadlineJob,
    zones: Sequence[Zone],
    beliefs: Sequence[Belief],
    table: Sequence[float],
    weights: Weights,
) -> int:
    """Return where the job should be: IDLE, ON_DEMAND or the index of a zone.

    There must be at least one zone, and every zone must be cheaper than on-demand.
    """
    if job.place != IDLE and job.work_h < LAST_STRETCH_H:
        return job.place
    if job.place >= 0:
        zone = _best_zone(CHANGE_ZONE, job, zones, beliefs, table, weights)
        return zone if zone >= 0 else job.place
    if job.place == ON_DEMAND:
        zone = _best_zone(BACK_TO_SPOT, job, zones, beliefs, table, weights)
        if zone >= 0:
            return zone
        if not may_wait(job) or not _pays(STOP_ON_DEMAND, job, zones, beliefs, table, weights):
            return ON_DEMAND
    zone = _best_zone(LAUNCH_SPOT, job, zones, beliefs, table, weights)
    if zone >= 0:
        return zone
    if not may_wait(job) or _pays(START_ON_DEMAND, job, zones, beliefs, table, weights):
        return ON_DEMAND
    return IDLE


def may_wait(job: DeadlineJob) -> bool:
    return job.spare_h >= job.poll_h


def may_launch_spot(job: DeadlineJob) -> bool:
    return job.spare_h >= job.changeover_h + job.at_risk_h


def payback(job: DeadlineJob, price_now: float, zone: Zone) -> float:
    """Return what moving to `zone` would save, as a multiple of its restart and egress."""
    outlay = zone.price * job.changeover_h + zone.egress
    return (price_now - zone.price) * job.work_h / max(outlay, 1e-3 * price_now, 1e-12)


def _best_zone(
    move: int,
    job: DeadlineJob,
    zones: Sequence[Zone],
    beliefs: Sequence[Belief],
    table: Sequence[float],
    weights: Weights,
) -> int:
    """Return the zone where `move` scores highest, or IDLE if it is worth making in none."""
    best, best_score = IDLE, 0.0
    if not may_launch_spot(job):
        return best
    price_now = zones[job.place].price if job.place >= 0 else job.on_demand_price
    supply = Supply(0.0, -1, 0.0, 0.0)
    for index in range(len(zones)):
        if zones[index].refused:
            continue
        gain = payback(job, price_now, zones[index])
        if job.place != IDLE and gain <= 1:
            continue
        if job.work_h < LAST_STRETCH_H:
            paid_h = job.work_h + job.changeover_h
            score = (price_now - zones[index].price) * paid_h - zones[index].egress
        else:
            if supply.best_zone < 0:
                supply = supply_of(job, zones, beliefs)
            score = _dot(weights[move], signals(move, index, job, supply, zones, beliefs, table))
        if score > best_score:
            best, best_score = index, score
    return best


def _pays(
    move: int,
    job: DeadlineJob,
    zones: Sequence[Zone],
    beliefs: Sequence[Belief],
    table: Sequence[float],
    weights: Weights,
) -> bool:
    """Return whether to start or stop on-demand, judged by the zone most likely to come back."""
    if job.work_h < LAST_STRETCH_H:
        return False
    supply = supply_of(job, zones, beliefs)
    seen = signals(move, supply.best_zone, job, supply, zones, beliefs, table)
    return _dot(weights[move], seen) > 0


def supply_of(job: DeadlineJob, zones: Sequence[Zone], beliefs: Sequence[Belief]) -> Supply:
    """Return the lowest price, the zone with the best supply, and that and the total supply."""
    lowest = job.on_demand_price
    for index in range(len(zones)):
        lowest = min(lowest, zones[index].price)
    best_zone, best, total = 0, 0.0, 0.0
    for index in range(len(zones)):
        worth = (job.on_demand_price - zones[index].price) / (job.on_demand_price - lowest)
        supply = recent_share(beliefs[index], job.now) * worth**2
        total += supply
        if supply > best:
            best_zone, best = index, supply
    return Supply(lowest, best_zone, best, total)


def _neighbours_down(
    index: int, now: float, zones: Sequence[Zone], beliefs: Sequence[Belief]
) -> float:
    """Return the share of the other zones in its region that were lately seen down."""
    neighbours, down = 0, 0.0
    for other in range(len(zones)):
        if other != index and zones[other].region == zones[index].region:
            neighbours += 1
            if beliefs[other].known and not beliefs[other].up:
                down += 1 / (1 + max(now - beliefs[other].seen_at, 0.0) / HOUR)
    return down / max(neighbours, 1)


def signals(
    move: int,
    index: int,
    job: DeadlineJob,
    supply: Supply,
    zones: Sequence[Zone],
    beliefs: Sequence[Belief],
    table: Sequence[float],
) -> tuple[float, ...]:
    """Return the values of SIGNALS for a move to one zone, each scaled to vary by about one.

    The move pays if their weighted sum is positive.
    """
    zone = zones[index]
    forecast = forecast_zone(
        beliefs[index], job.now, move != START_ON_DEMAND and move != STOP_ON_DEMAND
    )
    # Beyond the horizon, a job is treated as a smaller one with the same share of spare time.
    shrink = min(1.0, HORIZON_H / (job.work_h + job.spare_h))
    work_h, spare_h = job.work_h * shrink, job.spare_h * shrink
    changeover_h = min(max(job.changeover_h + job.at_risk_h / 2, 0.02), 1.0)
    if move == CHANGE_ZONE:
        price_now = zones[job.place].price
        saves = min(math.log(payback(job, price_now, zone)), 6.0) - 2
        usually_saves = 5 * min(1 - zone.price / price_now, 0.5)
    else:
        saves = _squash(saving(table, move, state_of(forecast), work_h, spare_h))
        state = spell_state(forecast.age_h, forecast.share_days, forecast.falls_days)
        usually_saves = _squash(saving(table, move, state, work_h, spare_h))
    tight = 6 * changeover_h / (6 * changeover_h + spare_h)
    lowest = max(supply.lowest_price, 0.02 * job.on_demand_price)
    price = max(zone.price, lowest)
    above_lowest = 5 * math.log(price / lowest)
    age = math.log(min(forecast.age_h, 48.0) + 0.1) / 1.5
    falls = math.log(forecast.falls_days) + 1
    starved = 1 / (1 + (spare_h / (0.06 * work_h)) ** 2)
    return (
        saves,
        usually_saves,
        1.0,
        math.log(spare_h + 0.2) - 1,
        math.log(work_h + 0.2) - 2.5,
        5 * spare_h / (spare_h + work_h) - 1,
        3 * tight - 1,
        math.log(changeover_h / 0.2),
        2 * math.log(min(job.on_demand_price / lowest, 8.0) / 3),
        age,
        math.log(min(forecast.last_spell_h, 48.0) + 0.1) / 1.5,
        math.log1p(forecast.unseen_h),
        4 * (forecast.share_hours - 0.6),
        4 * (forecast.share_days - 0.6),
        math.log((forecast.share_weeks + 0.02) / (1.02 - forecast.share_weeks)) - 0.4,
        math.log(forecast.falls_hours) + 1,
        falls,
        8 * forecast.time_of_day,
        above_lowest,
        2 * above_lowest * tight,
        2 * math.log1p(zone.egress / price),
        3 * _neighbours_down(index, job.now, zones, beliefs),
        4 * (supply.best - forecast.share_hours),
        2 * math.log1p(min(supply.total - supply.best, 8.0)),
        2 * falls * tight,
        2 * age * tight,
        3 * starved,
        2 * saves * starved,
    )


def _dot(weights: Sequence[float], values: Sequence[float]) -> float:
    total = 0.0
    for index in range(len(values)):
        total += weights[index] * values[index]
    return total


def _squash(saving_h: float) -> float:
    """Bound a saving, so that the correction decides close calls and the table decides the rest."""
    return 0.8 * math.asinh(min(max(saving_h, -1.0), 1.0) / 0.02)
