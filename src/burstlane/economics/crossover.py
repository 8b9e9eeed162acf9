"""Works out when reserving GPUs is cheaper than renting them, and how many to reserve."""

import math
from collections.abc import Mapping


def crossover_duty_cycle(reserved_price: float, spot_price: float, overhead: float) -> float:
    """Return the share of the time above which a reserved GPU is cheaper. Over 1, it never is."""
    return reserved_price / (spot_price * overhead) if spot_price > 0 else math.inf


def floor_gpus(time_at_gpus: Mapping[int, float], duty_cycle: float) -> int:
    """Return the most GPUs that are in use for more than `duty_cycle` of the time."""
    needed = duty_cycle * sum(time_at_gpus.values())
    busy = 0.0
    for gpus in sorted(time_at_gpus, reverse=True):
        busy += time_at_gpus[gpus]
        if busy > needed:
            return gpus
    return 0
