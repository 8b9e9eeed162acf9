"""Works out by dynamic programming what each move saves, by time left, spare time and market.

Spare time is the time left, less the work left, less one changeover to on-demand. Waiting and
changeovers use it up, and at none the job must finish on on-demand. Costs are counted in hours of
the on-demand premium, so a table depends only on the changeover and the ratio of the two prices.
Both are rounded, so that jobs share tables.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from burstlane.policy.spot import fitted
from burstlane.policy.spot.belief import ZoneForecast

# The first two moves are judged in a zone with capacity, and the next two in one without.
LAUNCH_SPOT, BACK_TO_SPOT, START_ON_DEMAND, STOP_ON_DEMAND = range(4)

STEP_H = 1 / 6
HORIZON_H = 72.0
AGE_CUTS_H = (0.15, 0.3, 0.6, 1.4, 3.0, 7.0, 18.0)
SHARE_CUTS = (0.3, 0.6, 0.85)
# A zone flickers if it loses capacity this often for each hour in which it has some.
FLICKERING = 0.4
SPELL_STATES = (len(AGE_CUTS_H) + 1) * (len(SHARE_CUTS) + 1) * 2

# Both axes are logarithmic: minutes matter near the end, hours far from it.
_TIMES, _TIME_KNEE_H = 36, 2.0
_SPARES, _SPARE_KNEE_H = 64, 0.5
_TIME_PITCH = math.log1p(HORIZON_H / _TIME_KNEE_H) / (_TIMES - 1)
_SPARE_PITCH = math.log1p(HORIZON_H / _SPARE_KNEE_H) / (_SPARES - 1)

Transitions = Sequence[Mapping[int, int]]


def spell_state(age_h: float, share: float, falls: float) -> int:
    """Return the number of a spell's class, from its age and the zone's share and falls.

    A market state is this number, plus SPELL_STATES if the zone has capacity.
    """
    state = 0
    for cut in AGE_CUTS_H:
        state += (age_h >= cut) * (len(SHARE_CUTS) + 1)
    for cut in SHARE_CUTS:
        state += share >= cut
    return 2 * state + (falls >= FLICKERING)


def state_of(forecast: ZoneForecast) -> int:
    """Return the class of a zone's present spell, going mostly by the last hours."""
    return spell_state(
        forecast.age_h, 0.7 * forecast.share_hours + 0.3 * forecast.share_days, forecast.falls_days
    )


def saving(table: Sequence[float], move: int, state: int, work_h: float, spare_h: float) -> float:
    """Return what `move` saves over the best alternative, by interpolating in the table.

    The work and the spare time together must fit in HORIZON_H.
    """
    time = min(math.log1p((work_h + spare_h) / _TIME_KNEE_H) / _TIME_PITCH, _TIMES - 1.001)
    spare = min(math.log1p(spare_h / _SPARE_KNEE_H) / _SPARE_PITCH, _SPARES - 1.001)
    at = ((move * SPELL_STATES + state) * _TIMES + int(time)) * _SPARES + int(spare)
    near = table[at] + (table[at + 1] - table[at]) * (spare % 1)
    at += _SPARES
    far = table[at] + (table[at + 1] - table[at]) * (spare % 1)
    return near + (far - near) * (time % 1)


def table_for(changeover_h: float, spot_price: float, on_demand_price: float) -> Sequence[float]:
    """Return the table for a job with this changeover and these prices."""
    return shared_table(*table_key(changeover_h, spot_price, on_demand_price))


def table_key(changeover_h: float, spot: float, on_demand: float) -> tuple[float, float]:
    """Round the changeover, and the spot price over the premium, to one of a few values each."""
    changeover_h = min(max(changeover_h, 0.0125), 6.4)
    spot_over_premium = min(max(spot / (on_demand - spot), 0.125), 4.0)
    return (
        0.2 * 2 ** (round(2 * math.log2(changeover_h / 0.2)) / 2),
        2.0 ** round(math.log2(spot_over_premium)),
    )


@lru_cache(maxsize=12)  # 2.4 MB each
def shared_table(changeover_h: float, spot_over_premium: float) -> Sequence[float]:
    return solve(changeover_h, spot_over_premium, fitted.TRANSITIONS)


def solve(changeover_h: float, spot_over_premium: float, counts: Transitions) -> Sequence[float]:
    """Work back from the deadline, one step at a time, for every spare time and market state.

    A launch turns a changeover of spare time into work, so it leaves the time left as it is.
    """
    from array import array

    import numpy as np

    def multiply(left: Any, right: Any) -> Any:
        """Multiply in blocks too small for BLAS's threads, which stall on a busy machine."""
        return (left.reshape(-1, 16, len(right)) @ right).reshape(*left.shape[:-1], -1)

    states = 2 * SPELL_STATES
    down, up = slice(SPELL_STATES), slice(SPELL_STATES, states)
    market = np.zeros((states, states), np.float32)  # to, from
    for state, row in enumerate(counts):
        market[list(row), state] = list(row.values())
    market /= market.sum(axis=0)

    spares = _SPARE_KNEE_H * np.expm1(_SPARE_PITCH * np.arange(_SPARES))
    after_wait, after_launch = (
        np.array([np.interp(spares - used_h, spares, unit) for unit in np.eye(_SPARES)], "f").T
        for used_h in (STEP_H, changeover_h)
    )
    spare = spares.astype(np.float32)[:, None]
    no_wait = np.where(spare < STEP_H, np.inf, 0).astype(np.float32)
    no_spot = np.where(spare < changeover_h, np.inf, 0).astype(np.float32)
    committed = slice(int((spares < changeover_h).sum()))
    launch_fee = changeover_h * spot_over_premium

    kept_steps = _TIME_KNEE_H * np.expm1(_TIME_PITCH * np.arange(_TIMES)) / STEP_H
    savings = np.zeros((_TIMES, 4, _SPARES, SPELL_STATES), np.float32)
    cost = np.zeros((3, _SPARES, states), np.float32)  # idle, on spot, on on-demand
    for step in range(1, math.ceil(HORIZON_H / STEP_H) + 2):
        work = np.maximum(step * STEP_H - spare, 0)
        idle, spot, on_demand = multiply(cost, market)
        on_demand += np.minimum(work, STEP_H)
        wait = multiply(after_wait, idle)
        to_spot = multiply(after_launch, spot[:, up]) + launch_fee
        to_on_demand = multiply(after_launch, on_demand) + launch_fee
        to_on_demand[committed] = work[committed] + changeover_h + launch_fee
        safe_wait = wait + no_wait
        cost[0] = np.minimum(safe_wait, to_on_demand)
        cost[2] = np.minimum(safe_wait, on_demand)
        for kept in np.flatnonzero(abs(kept_steps - step) < 1):
            savings[kept] += (1 - abs(kept_steps[kept] - step)) * np.stack(
                [
                    cost[0, :, up] - to_spot,
                    on_demand[:, up] - to_spot,
                    wait[:, down] - to_on_demand[:, down],
                    on_demand[:, down] - wait[:, down],
                ]
            )
        cost[::2, :, up] = np.minimum(cost[::2, :, up], to_spot + no_spot)
        cost[1, :, down], cost[1, :, up] = cost[0, :, down], spot[:, up]
        cost *= work > 0
        cost += 1e-9  # keeps clear of subnormal floats, which are slow
    return array("f", savings.transpose(1, 3, 0, 2).tobytes())
