"""Tests whether spot is interrupted more or less often than assumed, and says what that changes."""

from collections.abc import Mapping
from dataclasses import dataclass

from burstlane.economics.chance import poisson_tail
from burstlane.economics.crossover import crossover_duty_cycle, floor_gpus
from burstlane.economics.interruptions import best_interval, overhead_factor
from burstlane.policy.spot.market import Exposure, independent_share

# The test is repeated as evidence comes in, so each look has to be strict.
SIGNIFICANCE, STILL_SIGNIFICANT = 0.001, 0.05
# Lifetimes are heavy-tailed: a few early deaths in a row are common, whatever the mean rate.
LEAST_WAVES = 5
# With enough hours any difference is significant. Smaller ones change no decision.
LEAST_RATIO = 1.25


@dataclass(frozen=True, slots=True)
class Basis:
    """The prices and usage that the crossover and the floor are worked out from.

    Prices are per GPU-hour.
    """

    reserved_price: float
    spot_price: float
    time_at_gpus: Mapping[int, float]  # how long each number of GPUs has been in use
    checkpoint_s: float = 90.0
    restart_s: float = 300.0


@dataclass(frozen=True, slots=True)
class DriftReading:
    """An interruption rate, and the crossover and the best floor that follow from it."""

    rate: float  # per node-hour
    per_1000_gpu_hours: float
    crossover_duty_cycle: float
    floor_gpus: int


@dataclass(frozen=True, slots=True)
class Drift:
    """The assumed rate beside the one that was seen, with the alert's message.

    `chance` is how likely luck alone is to make so large a difference.
    """

    assumed: DriftReading
    seen: DriftReading
    chance: float
    message: str


def has_drifted(exposure: Exposure, assumed_rate: float, *, already: bool = False) -> bool:
    """Return whether the interruptions differ from the assumed rate by more than luck explains.

    An alert that is `already` raised stands on weaker evidence, so that it does not flap.
    """
    expected = assumed_rate * exposure.node_hours
    if exposure.gpu_hours <= 0:
        return False
    if expected / LEAST_RATIO <= exposure.interruptions <= expected * LEAST_RATIO:
        return False
    waves = exposure.interruptions * independent_share(exposure)
    if not already and exposure.interruptions > expected and round(waves) < LEAST_WAVES:
        return False
    return _chance(exposure, assumed_rate) < (STILL_SIGNIFICANT if already else SIGNIFICANCE)


def drift(pool: str, exposure: Exposure, assumed_rate: float, basis: Basis) -> Drift:
    """Return the alert for an exposure that `has_drifted`."""
    assumed = _reading(assumed_rate, exposure, basis)
    seen = _reading(exposure.interruptions / exposure.node_hours, exposure, basis)
    message = (
        f"Spot in {pool} is interrupted {seen.per_1000_gpu_hours:,.1f} times per 1,000 GPU-hours, "
        f"not the {assumed.per_1000_gpu_hours:,.1f} assumed. The crossover, the duty cycle above "
        f"which reserving beats spot, moves from {assumed.crossover_duty_cycle:.1%} to "
        f"{seen.crossover_duty_cycle:.1%}, and the best floor from {assumed.floor_gpus} to "
        f"{seen.floor_gpus} GPUs. Set the pool's `interruption_rate` to {seen.rate:.3g}."
    )
    return Drift(assumed, seen, _chance(exposure, assumed_rate), message)


def _chance(exposure: Exposure, assumed_rate: float) -> float:
    seen = exposure.scaled(independent_share(exposure))
    return min(2 * poisson_tail(round(seen.interruptions), assumed_rate * seen.node_hours), 1.0)


def _reading(rate: float, exposure: Exposure, basis: Basis) -> DriftReading:
    interval_s = best_interval(rate, basis.checkpoint_s)
    overhead = overhead_factor(rate, interval_s, basis.checkpoint_s, basis.restart_s)
    crossover = crossover_duty_cycle(basis.reserved_price, basis.spot_price, overhead)
    per_1000 = 1000 * rate * exposure.node_hours / exposure.gpu_hours
    return DriftReading(rate, per_1000, crossover, floor_gpus(basis.time_at_gpus, crossover))
