"""Scores the production policy in one zone, between Uniform Progress and the optimum.

The job, the prices and the windows are those of the benchmarks' suite `single`.
"""

import math
import random
from collections import deque
from typing import NamedTuple

import numpy as np

from benchmarks.spot_policy import factory
from burstlane.model.units import HOUR
from scripts.fit_spot.traces import ON_DEMAND_PRICE, SPOT_PRICE, Family

WORK_S, DEADLINE_S, CHANGEOVER_S = 48 * 3600, 60 * 3600, 720
PRICES = {"spot": SPOT_PRICE, "on_demand": ON_DEMAND_PRICE}


class FamilyScore(NamedTuple):
    """The mean cost of a job under each policy. It is infinite if a deadline was missed."""

    uniform_progress: float
    policy: float
    optimum: float

    @property
    def gap_closed(self) -> float:
        gap = self.uniform_progress - self.optimum
        return (self.uniform_progress - self.policy) / gap if gap > 1e-9 else math.nan


def score(family: Family, windows: int) -> FamilyScore:
    """Run the job in that many windows of each zone, spread evenly over its record."""
    tick_s, costs = family.tick_s, []
    length = math.ceil(DEADLINE_S / tick_s)
    job = {
        "compute_s": WORK_S,
        "deadline_s": DEADLINE_S,
        "changeover_s": CHANGEOVER_S,
        "tick_s": tick_s,
        "spot_price": SPOT_PRICE,
        "on_demand_price": ON_DEMAND_PRICE,
    }
    for zone in family.zones:
        rng, record = random.Random(f"0/{family.name}/{zone.name}"), zone.up.tolist()
        for window in range(windows):
            first = int((window + rng.random()) * (len(record) - length + 1) / windows)
            up = record[first : first + length]
            policies = (lambda seen: _uniform_progress(seen, tick_s), factory(job, record[:first]))
            paid = [cost_under(policy, up, tick_s) for policy in policies]
            costs.append([*paid, least_cost(up, tick_s)])
    return FamilyScore(*np.mean(costs, axis=0).tolist())


def cost_under(policy, up: list[bool], tick_s: int) -> float:
    """Return what the job costs if the policy is asked at each tick where it should run."""
    market, starting_s, done_s, cost = None, 0, 0, 0.0
    for tick, has_spot in enumerate(up):
        if market == "spot" and not has_spot:
            market, starting_s = None, 0
        seen = {"elapsed_s": tick * tick_s, "progress_s": done_s, "running": market}
        wanted = policy(seen | {"changeover_left_s": starting_s, "spot_available": has_spot})
        if wanted != "on_demand" and not (wanted == "spot" and has_spot):
            market, starting_s = None, 0
            continue
        if wanted != market:
            market, starting_s = wanted, CHANGEOVER_S
        paid_s = min(tick_s, starting_s + WORK_S - done_s)
        cost += PRICES[market] * paid_s / HOUR
        done_s += max(paid_s - starting_s, 0)
        starting_s = max(starting_s - paid_s, 0)
        if done_s == WORK_S:
            return cost if tick * tick_s + paid_s <= DEADLINE_S else math.inf
    return math.inf


def _uniform_progress(seen: dict, tick_s: int) -> str:
    """Keep to a steady pace towards the deadline, as in Wu et al., NSDI 2024."""
    market, elapsed_s, done_s = seen["running"], seen["elapsed_s"], seen["progress_s"]
    spare_s = DEADLINE_S - elapsed_s - (WORK_S - done_s)
    lead_s = done_s * DEADLINE_S / WORK_S - elapsed_s
    if market != "spot" and spare_s < 2 * CHANGEOVER_S + tick_s:
        return "on_demand"
    if seen["spot_available"] and (market != "on_demand" or lead_s > 2 * CHANGEOVER_S):
        return "spot"
    return "on_demand" if market or lead_s < 0 else "wait"


def least_cost(up: list[bool], tick_s: int) -> float:
    """Return the least that the job could cost to someone who knew the future.

    Each array holds the least cost so far for each amount of time lost to waits and changeovers.
    """
    unit_s = math.gcd(tick_s, CHANGEOVER_S)
    ends_at = np.arange(WORK_S, DEADLINE_S + 1, unit_s)
    never = np.full(len(ends_at), math.inf)

    def after_losing(seconds: int, costs: np.ndarray) -> np.ndarray:
        return np.concatenate([never[: seconds // unit_s], costs])[: len(never)]

    launch_ticks, least = math.ceil(CHANGEOVER_S / tick_s), math.inf
    anywhere = np.concatenate([[0.0], never[1:]])
    running = dict.fromkeys(PRICES, never)
    launches = {market: deque(maxlen=launch_ticks) for market in PRICES}
    for tick, has_spot in enumerate(up):
        tick_end = (tick + 1) * tick_s
        ending = slice(*ends_at.searchsorted([tick_end - tick_s, tick_end], side="right"))
        for market, price in PRICES.items():
            if market == "spot" and not has_spot:
                running[market] = never
                launches[market].clear()
                continue
            rent = price * tick_s / HOUR
            costs = running[market] + rent
            launches[market].append(anywhere)
            if len(launches[market]) == launch_ticks:
                launched = after_losing(CHANGEOVER_S, launches[market][0]) + launch_ticks * rent
                costs = np.minimum(costs, launched)
            running[market] = costs
            unused = price * (tick_end - ends_at[ending]) / HOUR
            least = (costs[ending] - unused).min(initial=least)
        anywhere = np.minimum(after_losing(tick_s, anywhere), np.minimum(*running.values()))
    return float(least)
