"""Replays the production policy on a trace, tick by tick. Numba compiles it, if installed."""

import dataclasses
import inspect

import numpy as np

from burstlane.model.units import HOUR
from burstlane.policy.spot import belief, moves, table
from burstlane.policy.spot.belief import Belief, forecast_zone, observe
from burstlane.policy.spot.moves import (
    CHANGE_ZONE,
    IDLE,
    ON_DEMAND,
    SIGNALS,
    DeadlineJob,
    Zone,
    next_place,
    signals,
    supply_of,
)
from burstlane.policy.spot.table import (
    BACK_TO_SPOT,
    LAUNCH_SPOT,
    SPELL_STATES,
    START_ON_DEMAND,
    STOP_ON_DEMAND,
    state_of,
)
from scripts.compiling import IS_COMPILED, njit, register_jitable

for _module in (belief, moves, table):
    for _function in vars(_module).values():
        if inspect.isfunction(_function) and _function.__module__ == _module.__name__:
            register_jitable(_nrt=False, error_model="numpy")(_function)


def _record_type(fields):
    """Return the type of records with attributes, which can stand in for the policy's classes."""
    plain = np.dtype(list(fields.items()), align=True)
    # Numba gives any record attributes, and NumPy only an `np.record`.
    return plain if IS_COMPILED else np.dtype((np.record, plain))


BELIEF, ZONE = _record_type(Belief.__annotations__), _record_type(Zone.__annotations__)
PRIOR = np.array([dataclasses.astuple(Belief())], BELIEF)
RUN = _record_type(
    {"place": int, "region": int, "cost": float, "work_h": float, "starting_h": float}
)

ON_DEMAND_MOVES = (START_ON_DEMAND, STOP_ON_DEMAND)
MOST_FORKS, NUDGE_LASTS_H, DONE_H = 64, 1.5, 1e-9


@njit
def watch(up, tick_s, prior):
    """For a zone seen at every tick: the belief before each tick, and the market state in it."""
    before, states = np.empty(len(up), prior.dtype), np.empty(len(up), np.int64)
    current = prior.copy()
    for tick in range(len(up)):
        before[tick] = current[0]
        observe(current[0], float(tick * tick_s), up[tick], False)
        view = forecast_zone(current[0], float(tick * tick_s), up[tick])
        states[tick] = int(up[tick]) * SPELL_STATES + state_of(view)
    return before, states


@njit
def what_ifs(case, savings, weights, nudged):
    """Wherever `nudged` would choose otherwise, follow it for a while and see what that costs.

    Returns each fork's extra cost, its move, and the direction in which weights lead to it.
    """
    run, zones, beliefs = _begin(case)
    fork, fork_zones, fork_beliefs = _begin(case)
    before = beliefs.copy()
    costs, forked_moves = np.zeros(MOST_FORKS), np.zeros(MOST_FORKS, np.int64)
    directions = np.zeros((MOST_FORKS, weights.shape[1]))
    forks = tick = nudged_until = 0
    while run[0].work_h > DONE_H:
        may_fork = tick >= nudged_until and forks < MOST_FORKS
        if may_fork:
            fork[0] = run[0]
            for index in range(len(zones)):
                fork_beliefs[index] = before[index] = beliefs[index]
            _advance(case, tick, fork[0], fork_zones, fork_beliefs, savings, nudged)
        job = _advance(case, tick, run[0], zones, beliefs, savings, weights)
        tick += 1
        if may_fork and fork[0].place != run[0].place:
            move = _deciding_move(job.place, max(fork[0].place, run[0].place))
            for place, sign in ((fork[0].place, 1), (run[0].place, -1)):
                directions[forks] += sign * _support(move, place, job, zones, before, savings)
            nudged_until = tick + int(NUDGE_LASTS_H * HOUR / case.tick_s)
            costs[forks] = _finish(
                case,
                tick,
                fork[0],
                fork_zones,
                fork_beliefs,
                savings,
                weights,
                nudged,
                nudged_until,
            )
            forked_moves[forks] = move
            forks += 1
    return costs[:forks] - run[0].cost, forked_moves[:forks], directions[:forks]


@njit
def _deciding_move(place, highest_choice):
    if place >= 0:
        return CHANGE_ZONE
    if highest_choice >= 0:
        return LAUNCH_SPOT if place == IDLE else BACK_TO_SPOT
    return START_ON_DEMAND if place == IDLE else STOP_ON_DEMAND


@njit
def _support(move, place, job, zones, beliefs, savings):
    """The signals behind going to `place`. They are zero where that is not making the move."""
    supply, about_spot = supply_of(job, zones, beliefs), move not in ON_DEMAND_MOVES
    if place == job.place or (about_spot and place < 0):
        return np.zeros(len(SIGNALS))
    zone = place if about_spot else supply.best_zone
    return np.array(signals(move, zone, job, supply, zones, beliefs, savings))


@njit
def _begin(case):
    run = np.zeros(1, RUN)
    run[0].place, run[0].region, run[0].work_h = IDLE, -1, case.work_h
    return run, case.zones.copy(), case.beliefs.copy()


@njit(_nrt=False)
def _finish(case, tick, run, zones, beliefs, savings, weights, nudged, nudged_until):
    while run.work_h > DONE_H:
        _advance(
            case, tick, run, zones, beliefs, savings, nudged if tick < nudged_until else weights
        )
        tick += 1
    return run.cost


@njit(_nrt=False, error_model="numpy")
def _advance(case, tick, run, zones, beliefs, savings, weights):
    """One tick. `case.watched` shows every zone without asking. Returns what the policy saw."""
    if tick >= case.up.shape[1]:
        raise AssertionError("the policy missed a deadline")
    now, tick_h = float((case.start + tick) * case.tick_s), case.tick_s / HOUR
    for index in range(len(zones)):
        zone = zones[index]
        zone.price, zone.refused = case.prices[index, tick], False
        zone.egress = case.egress if run.work_h < case.work_h and zone.region != run.region else 0.0
        if case.watched or index == run.place:
            observe(beliefs[index], now, case.up[index, tick], False)
            zone.refused = not case.up[index, tick]
    if run.place >= 0 and zones[run.place].refused:
        run.place, run.starting_h = IDLE, 0.0
    spare_h = case.deadline_h - tick * tick_h - run.work_h - case.changeover_h
    job = DeadlineJob(
        now, run.place, run.work_h, spare_h, case.changeover_h, 0.0, tick_h, case.on_demand
    )
    while run.starting_h <= 0:
        wanted = next_place(job, zones, beliefs, savings, weights)
        if wanted == run.place:
            break
        if wanted >= 0:
            observe(beliefs[wanted], now, case.up[wanted, tick], False)
            if not case.up[wanted, tick]:
                zones[wanted].refused = True
                continue
            run.cost += zones[wanted].egress
            run.region = zones[wanted].region
        elif wanted == ON_DEMAND and run.region < 0:
            run.region = zones[0].region
        run.place, run.starting_h = wanted, 0.0 if wanted == IDLE else case.changeover_h
        break
    if run.place != IDLE:
        lost_h = min(run.starting_h, tick_h)
        done_h = min(tick_h - lost_h, run.work_h)
        price = zones[run.place].price if run.place >= 0 else case.on_demand
        run.cost += (lost_h + done_h) * price
        run.starting_h -= lost_h
        run.work_h -= done_h
    return job
