"""Replays the production forecast before a fluid queue. Numba compiles it, if it is installed.

The forecast is the production code. The few lines that round it to replicas stand in for
`scaler.scale`, which Numba can't compile, so the benchmark has the last word on a fit.
"""

import dataclasses
import math
from collections import namedtuple
from types import FunctionType

import numpy as np

from burstlane.policy.scaling import forecast
from burstlane.policy.scaling.forecast import Horizon
from burstlane.policy.scaling.pressure import BUSY_GPU, QUEUE_STEP, SUSTAINED_S
from burstlane.policy.scaling.scaler import ADD_ABOVE, KEEP_SPARE
from burstlane.policy.scaling.terms import MIN_COOLDOWN_S
from scripts.compiling import njit
from scripts.fit_scaler.traffic import REPLICA_RPS, SERVICE_S, SLOTS, TICK_S

GOAL = 0.99
_ALLOWED_WAIT_S, _LONGEST_WAIT_S, _MAX_REPLICAS = 5.0, 60.0, 80

# Numba knows named tuples and not data classes, so the forecast's functions are given one.
_FIELDS = dataclasses.fields(forecast.LoadForecast)
PlainForecast = namedtuple("PlainForecast", [field.name for field in _FIELDS])
_names = vars(forecast) | {"LoadForecast": PlainForecast}
for _name in ("weight", "_moved", "next_forecast"):
    _function = FunctionType(getattr(forecast, _name).__code__, _names)
    _names[_name] = njit(error_model="numpy", inline="always")(_function)
_next_forecast = _names["next_forecast"]


def replay(traffic, start_s, tuning):
    """Return the share of requests that were late, and the mean number of rented replicas.

    Both are of the second half of the traffic.
    """
    first = forecast.first_forecast(float(traffic.rates[0]), has_slo=True)
    load = PlainForecast(*dataclasses.astuple(first))
    return _replay(traffic.rates, traffic.owned, float(start_s), tuning, load)


@njit(error_model="numpy", fastmath=True)
def _replay(rates, owned, start_s, tuning, load):
    horizon, start_ticks = Horizon(start_s, GOAL, True), int(start_s // TICK_S)
    becoming_ready = np.zeros(len(rates) + start_ticks + 1, np.int64)
    ready = wanted = max(owned, math.ceil(rates[0] / REPLICA_RPS))
    rate = served = rates[0]
    queue = queued_s = since_added_s = late_share = arrived = missed = rented = 0.0
    for tick in range(len(rates)):
        ready += becoming_ready[tick]
        load = _next_forecast(load, rate, float(TICK_S), late_share > 0.05, horizon, tuning)
        need, before = load.need / REPLICA_RPS, wanted
        queued_s = queued_s + TICK_S if queue > ready * SLOTS / 2 else 0.0
        pressed = 0.0
        if queued_s > SUSTAINED_S and rate > 0.9 * served:
            pressed = ready + max(QUEUE_STEP * ready, 1.0)
        since_added_s += TICK_S
        if need > wanted * (1 + ADD_ABOVE) or pressed > wanted:
            wanted, since_added_s = min(math.ceil(max(need, pressed)), _MAX_REPLICAS), 0.0
        elif not queue and since_added_s >= max(MIN_COOLDOWN_S, start_s):
            busy = ready if served > BUSY_GPU * ready * REPLICA_RPS else served * SERVICE_S / SLOTS
            wanted = max(min(math.ceil(max(need * (1 + KEEP_SPARE), busy)), wanted), owned)
        # Nothing is removed within a start-up of the last launch, so all that go are ready.
        becoming_ready[tick + start_ticks] += max(wanted - before, 0)
        ready = min(ready, wanted)

        rate, capacity = rates[tick], ready * REPLICA_RPS
        served = min(capacity, rate + queue / TICK_S)
        deeper = queue + (rate - capacity) * TICK_S
        low, high, limit = min(queue, deeper), max(queue, deeper), capacity * _ALLOWED_WAIT_S
        late_share = (
            0.0 if high <= limit else 1.0 if low >= limit else (high - limit) / (high - low)
        )
        queue = min(max(deeper, 0.0), capacity * _LONGEST_WAIT_S)
        if 2 * tick >= len(rates):
            arrived += rate
            missed += rate * late_share
            rented += wanted - owned
    return missed / arrived, 2 * rented / len(rates)
