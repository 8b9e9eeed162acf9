"""Round numbers for a chart's axis. The report's charts and the dashboard's share them."""

import math

_MAX_STEPS = 6


def round_ticks(top: float, *, least_step: float = 0) -> list[float]:
    """Return up to seven evenly spaced round numbers, from zero to `top` or just past it."""
    rough_step = max(top / _MAX_STEPS, least_step) or 1
    power = 10 ** math.floor(math.log10(rough_step))
    # A step of 2.5 is allowed only where it gives whole numbers.
    factors = (1, 2, 2.5, 5, 10) if power >= 10 else (1, 2, 5, 10)
    step = next(factor * power for factor in factors if factor * power >= rough_step)
    steps = max(math.ceil(top / step - 1e-9), 1)
    return [index * step for index in range(steps + 1)]
