"""Works out what interruptions cost. Rates are per hour for a whole gang, and times are seconds."""

import math

from burstlane.model.units import HOUR

# Past this exponent a job never finishes in practice; the cap keeps floats finite.
_MAX_EXPONENT = 200.0


def overhead_factor(rate: float, interval_s: float, checkpoint_s: float, restart_s: float) -> float:
    """Return the paid hours for one useful hour, with a checkpoint every `interval_s`."""
    if rate <= 0:
        return 1 + checkpoint_s / interval_s
    per_s = rate / HOUR
    restarts = math.exp(min(per_s * restart_s, _MAX_EXPONENT))
    tries = math.expm1(min(per_s * (interval_s + checkpoint_s), _MAX_EXPONENT))
    return restarts * tries / (per_s * interval_s)


def best_interval(rate: float, checkpoint_s: float) -> float:
    """Return the checkpoint interval with the least overhead, or infinity if nothing interrupts."""
    if rate <= 0:
        return math.inf
    per_s = rate / HOUR
    stall = max(per_s * checkpoint_s, 1e-15)
    # Newton's method on x + expm1(-(x + stall)) = 0, where x = rate * interval. The function is
    # convex and Young's estimate lies above its root, so the steps close in from one side.
    x = min(math.sqrt(2 * stall), 1.0)
    for _ in range(50):
        slope = -math.expm1(-(x + stall))
        step = (x - slope) / slope
        x -= step
        if abs(step) < 1e-10 * x:
            break
    return x / per_s


def interruption_odds(rate: float, duration_s: float) -> float:
    """Return the chance of at least one interruption in this time."""
    return -math.expm1(-rate * duration_s / HOUR)


def time_without_checkpoints(rate: float, duration_s: float, restart_s: float) -> float:
    """Return the expected paid seconds for work that starts afresh after each interruption."""
    return duration_s * overhead_factor(rate, duration_s, 0, restart_s) if duration_s > 0 else 0.0
