"""Counts the market's transitions, then tunes the correction on replayed cost."""

import random
from functools import cache

import numpy as np

from burstlane.model.units import HOUR
from burstlane.policy.spot import table
from burstlane.policy.spot.moves import MOVES, SIGNALS
from scripts.fit_spot.cases import SPARE_BANDS, draw_case
from scripts.fit_spot.replay import what_ifs
from scripts.fit_spot.traces import Family

CASES_A_BATCH = 64
NOISE, LEARNING_RATE, PULL_TO_START = 0.2, 0.025, 0.01
# Where the search starts, by move. With one zone: follow the table. With several: the scores of
# the prototype in the traces' BASELINES.md, restated in our signals.
ONE_ZONE_START = {"saving": (2, 2, 2, 2, 0), "constant": (1, 0, 0, 0, 0)}
SEVERAL_ZONES_START = {
    "saving": (0.3, 0.5, 0.5, 2, 2.75),
    "constant": (6.2, 2.3, -1.4, -0.5, -4),
    "spare time": (-3.1, 1.4, -3.6, 0, 0),
    "work left": (1.9, -1, 2.7, 0, 0),
    "spare share of the time left": (0, 0, -1.7, 0, 0),
    "changeover": (0, -2.6, 0, 0, 0),
    "spot discount": (-1.4, 0, 0, 0, 0),
    "age of the spell": (0, 2.5, 0, 0, 0.7),
    "time unseen": (0, 0, 0, 0, 2),
    "share up, hours": (-1.9, 0, -1.1, 0, 0),
    "share up, days": (0.6, 0, 0, 0, 0),
    "falls, days": (0, -0.4, 0, 0, -1.45),
    "price above the lowest": (-2.5, -1, 0, 0, 0),
    "egress": (-2.4, -1.5, 0, 0, 0),
    "best supply": (-1.9, 0, 0, 0, 0),
}


def count_transitions(families: list[Family]) -> list[dict[int, int]]:
    """From each market state to the next, one step later, in parts of 10,000."""
    counts = np.eye(2 * table.SPELL_STATES) * 1e-9
    for family in families:
        lag = round(table.STEP_H * HOUR / family.tick_s)
        weight = 1 / sum(len(zone.states) for zone in family.zones)  # each family counts alike
        for zone in family.zones:
            np.add.at(counts, (zone.states[:-lag], zone.states[lag:]), weight)
    parts = np.rint(10_000 * counts / counts.sum(axis=1, keepdims=True)).astype(int)
    return [{int(to): int(row[to]) for to in np.flatnonzero(row)} for row in parts]


def starting_weights(several: bool) -> np.ndarray:
    weights = np.zeros((len(MOVES), len(SIGNALS)))
    for signal, row in (SEVERAL_ZONES_START if several else ONE_ZONE_START).items():
        weights[:, SIGNALS.index(signal)] = row
    return weights


def tune(
    families: list[Family], transitions: list[dict[int, int]], several: bool, batches: int
) -> np.ndarray:
    """Adam on the cost of choosing otherwise at close calls. Returns the mean of the last half."""
    rng, noise_rng = random.Random(0), np.random.default_rng(0)
    families = [family for family in families if family.has_choice or not several]
    solve = cache(lambda *key: np.array(table.solve(*key, transitions), np.float32))
    start = starting_weights(several)
    weights, momentum, power, kept = start.copy(), 0 * start, 0 * start, []
    # How much is typically at stake, so that each family and band counts alike.
    stakes = np.ones((len(families), len(SPARE_BANDS)))
    draws = np.ones_like(stakes)
    for batch in range(1, batches + 1):
        slope = 0 * start
        for nudge in NOISE * noise_rng.standard_normal((CASES_A_BATCH, *start.shape)):
            group = rng.randrange(len(families)), rng.randrange(len(SPARE_BANDS))
            case = draw_case(rng, families[group[0]], group[1], several)
            lowest = case.prices[:, 0].min()
            savings = solve(*table.table_key(case.changeover_h, lowest, case.on_demand))
            extra, moves, directions = what_ifs(case, savings, weights, weights + nudge)
            extra /= case.on_demand * case.work_h**0.5
            stakes[group] += np.linalg.norm(extra)
            draws[group] += 1
            # A longer direction is more often nudged across, so it counts for less each time.
            extra *= draws[group] / stakes[group] / (np.linalg.norm(directions, axis=1) + 0.5)
            np.add.at(slope, moves, extra[:, None] * directions)
        momentum += 0.1 * (slope - momentum)
        power += max(0.005, 1 / batch) * (slope**2 - power)
        rate = LEARNING_RATE * (1.1 - batch / batches)
        weights -= rate * (momentum / np.sqrt(power + 1e-9) + PULL_TO_START * (weights - start))
        if batch > batches / 2:
            kept.append(weights.copy())
    return np.mean(kept, axis=0).round(2) + 0.0
