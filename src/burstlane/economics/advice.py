"""Works out what one job would cost on spot, and how often it should checkpoint."""

import math
from dataclasses import dataclass

from burstlane.economics.crossover import crossover_duty_cycle
from burstlane.economics.interruptions import (
    best_interval,
    interruption_odds,
    overhead_factor,
    time_without_checkpoints,
)
from burstlane.model.units import HOUR


@dataclass(frozen=True)
class Question:
    """A job and a spot market to advise on. Prices are shares of the on-demand price."""

    rate: float  # This is in interruptions an hour, for the whole gang.
    checkpoint_s: float
    restart_s: float
    duration_s: float
    spot_price: float
    reserved_price: float
    interval_s: float | None = None  # None stands for the best interval.


@dataclass(frozen=True)
class PaidTime:
    """Where the paid time goes. The shares add up to one."""

    useful: float
    writing: float
    lost: float
    restarting: float


@dataclass(frozen=True)
class Advice:
    """The checkpoint interval for a job, and what interruptions are expected to cost it."""

    interval_s: float  # This is infinite if nothing interrupts.
    overhead_factor: float
    paid_time: PaidTime
    checkpoints_an_hour: float  # This is for an hour of paid time.
    p_interrupted: float
    interruptions: float
    crossover_duty_cycle: float
    # These are expected costs of the job, where running it on on-demand costs 1.
    spot_cost: float
    spot_cost_without_checkpoints: float


def advise(question: Question) -> Advice:
    """Return what the job should expect on spot, with checkpoints and without."""
    rate, checkpoint_s, restart_s = question.rate, question.checkpoint_s, question.restart_s
    interval_s = question.interval_s or best_interval(rate, checkpoint_s)
    factor = overhead_factor(rate, interval_s, checkpoint_s, restart_s)
    bare_factor = time_without_checkpoints(rate, question.duration_s, restart_s)
    bare_factor /= question.duration_s
    return Advice(
        interval_s=interval_s,
        overhead_factor=factor,
        paid_time=paid_time(rate, interval_s, checkpoint_s, restart_s),
        checkpoints_an_hour=HOUR / (interval_s * factor),
        p_interrupted=interruption_odds(rate, question.duration_s),
        interruptions=rate * factor * question.duration_s / HOUR,
        crossover_duty_cycle=crossover_duty_cycle(
            question.reserved_price, question.spot_price, factor
        ),
        spot_cost=question.spot_price * factor,
        spot_cost_without_checkpoints=question.spot_price * bare_factor,
    )


def paid_time(rate: float, interval_s: float, checkpoint_s: float, restart_s: float) -> PaidTime:
    """Return how paid time divides into work, writing checkpoints, lost work and restarts."""
    useful = 1 / overhead_factor(rate, interval_s, checkpoint_s, restart_s)
    writing = useful * checkpoint_s / interval_s
    restarting = -math.expm1(-rate * restart_s / HOUR)
    return PaidTime(useful, writing, max(1 - useful - writing - restarting, 0.0), restarting)
