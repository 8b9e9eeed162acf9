"""Forecasts the request rate that a service has to be ready for, one start-up from now.

Most of the time traffic drifts slowly under its noise, and a smooth level and trend predict it.
Spikes come in clusters, so the headroom follows how far that forecast has lately fallen short.
A second, quick forecast takes over while traffic climbs faster than noise can explain. The share
of requests that come late then scales the headroom, so that nobody has to choose a threshold.
A new service has seen no spike yet, so with an SLO it starts with extra headroom, which wears off.

Everything is in proportion to the rate, so one tuning serves services of any size. The fitter in
`scripts/fit_scaler` compiles this module with Numba, so it keeps to plain arithmetic.
"""

from dataclasses import dataclass, replace
from math import sqrt
from typing import NamedTuple

from burstlane.model.units import HOUR

_DAY_S = 24 * HOUR
# A service has met a whole day's cycle twice by then.
_NEW_FOR_S = 2 * _DAY_S
# Traffic of this many times the daily mean is a launch, whatever came before it. A service that is
# busy for an hour a day, or idle at weekends, stays well below that.
_LAUNCH = 100
# The start-ups that the tuning was fitted for lie between these two.
_SHORTEST_START_S, _LONGEST_START_S = 120.0, 900.0
# These bound the feedback from late requests. The traces are too short to reach the lower one.
_LEAST_CAUTION, _MOST_CAUTION = 0.5, 4.0
_SMOOTH_ERROR = 0.0003


class Tuning(NamedTuple):
    """The forecast's fitted constants. Those that end in `_s` are the memories of averages."""

    quick_s: float
    quick_trend_s: float
    level_s: float
    level_per_start: float
    """The further the smooth forecast has to see, the more it smooths."""
    trend_s: float
    margin: float
    surge_discount: float
    """The quick forecast starts this far below the rate, so that only a real climb lifts it."""
    slow_climb: float
    """A climb of less than this share of the rate each second is ignored."""
    surge_s: float
    """How long a climb is expected to go on."""
    least_error: float
    """An error of less than this share of the rate is noise."""
    recent_s: float
    usual_s: float
    for_recent: float
    for_usual: float
    less_when_high: float
    """Traffic that is above its daily mean has less far to jump."""
    caution_gain: float
    caution_aim: float
    """The share of the allowed misses to aim for. The rest come in spikes that nothing meets."""
    sinking_s: float
    while_new: float
    """The extra headroom of a new service, as a share of its rate."""


class Horizon(NamedTuple):
    """What a service asks of its forecast."""

    start_s: float
    """How far it has to see ahead."""
    goal: float
    """The share of requests that should not be late."""
    has_slo: bool


@dataclass(frozen=True, slots=True)
class LoadForecast:
    """The running averages of a service's request rate, and the rate to be ready for.

    Rates are in requests a second. The record is stored, so its field names must not change.
    """

    quick: float
    quick_behind: float  # This is `quick` smoothed again. The gap between the two is its trend.
    level: float
    level_behind: float
    mean: float
    need: float = 0.0
    """The rate to be ready for, which is the forecast's answer."""
    age_s: float = 0.0
    recent_error: float = 0.0  # This is a mean square.
    usual_error: float = 0.002  # This is the same over longer, as a share of the rate.
    caution: float = 1.0
    expected: float = 0.0
    """The smooth forecast, delayed by about a start-up, or 0 before the first."""


def first_forecast(rate: float, *, has_slo: bool) -> LoadForecast:
    """Return the forecast at the first reading. With no SLO, traffic is assumed to be smooth."""
    rough = LoadForecast(rate, rate, rate, rate, rate, need=rate)
    return rough if has_slo else replace(rough, usual_error=_SMOOTH_ERROR)


def is_new(forecast: LoadForecast) -> bool:
    """Return whether the service is still in the days in which an SLO gets extra headroom."""
    return forecast.age_s < _NEW_FOR_S


def renewed_at_a_launch(forecast: LoadForecast) -> LoadForecast:
    """Return the forecast, made new again if its traffic has only now really begun.

    Days of idling, or of a few test requests, have taught it nothing about that traffic.
    """
    if forecast.quick <= _LAUNCH * forecast.mean:
        return forecast
    return replace(first_forecast(forecast.quick, has_slo=True), need=forecast.need)


def weight(elapsed_s: float, memory_s: float) -> float:
    """Return how far an average with this memory moves towards a new value in this time."""
    return elapsed_s / (elapsed_s + memory_s)


def next_forecast(
    before: LoadForecast,
    rate: float,
    elapsed_s: float,
    late: bool,
    horizon: Horizon,
    tuning: Tuning,
) -> LoadForecast:
    """Return the forecast after a new reading of the rate. `late` says that requests miss now."""
    # 1. Update the quick and the smooth average, and the slower ones that give their trends.
    start_s, age_s = horizon.start_s, before.age_s + elapsed_s
    # Until an average has had its memory's worth, it is the plain mean of all there is.
    young = elapsed_s / age_s if age_s else 0.0
    quick = before.quick + max(weight(elapsed_s, tuning.quick_s), young) * (rate - before.quick)
    quick_behind = _moved(before.quick_behind, quick, elapsed_s, tuning.quick_trend_s)
    level_s = tuning.level_s + tuning.level_per_start * start_s
    level = before.level + max(weight(elapsed_s, level_s), young) * (rate - before.level)
    level_behind = _moved(before.level_behind, level, elapsed_s, tuning.trend_s)
    mean = before.mean + max(weight(elapsed_s, _DAY_S), young) * (rate - before.mean)

    # 2. Make the smooth forecast, and the quick one for a surge.
    trend = (level - level_behind) / tuning.trend_s
    smooth = level + trend * (start_s + level_s)
    climb = max((quick - quick_behind) / tuning.quick_trend_s - tuning.slow_climb * quick, 0.0)
    surge = quick * (1 - tuning.surge_discount) + min(climb * tuning.surge_s, quick)

    # 3. See how far the forecast of one start-up ago has fallen short. An error of more than half
    #    the usual rate is a one-off, and counts as no more than that.
    expected = _moved(before.expected or smooth, smooth, elapsed_s, start_s + 1)
    error = min(max(quick * (1 - tuning.least_error) - expected, 0.0), level_behind / 2)
    share = error / max(quick, level, error) if error else 0.0
    recent = _moved(before.recent_error, error**2, elapsed_s, tuning.recent_s)
    usual = _moved(before.usual_error, share**2, elapsed_s, tuning.usual_s)

    # 4. Grow more cautious while requests are late, and less while they are not. The goal counts
    #    requests, so a busy minute weighs more than a quiet one.
    hours = min(elapsed_s / HOUR * rate / mean, 1.0) if mean > 0 else 0.0
    excess = late - tuning.caution_aim * (1 - horizon.goal)
    caution = before.caution * (1 + tuning.caution_gain * hours * excess)
    caution = min(max(caution, _LEAST_CAUTION), _MOST_CAUTION)

    # 5. Work out the headroom. Like a random walk, traffic strays with the root of the time.
    reach = sqrt(min(max(start_s, _SHORTEST_START_S), _LONGEST_START_S) / 300)
    headroom = tuning.for_recent * sqrt(recent) + tuning.for_usual * sqrt(usual) * level
    height = level_behind / mean if mean > 0 else 1.0
    headroom *= caution * reach * max(1 - tuning.less_when_high * (height - 1), 0.2)

    # 6. Add it to the higher forecast. The answer rises at once, and sinks slowly.
    need = max(smooth * (1 + tuning.margin / reach), surge) + headroom
    if horizon.has_slo and age_s < _NEW_FOR_S:
        newness = min(2 - 2 * age_s / _NEW_FOR_S, 1.0)
        exposure = sqrt(min(start_s, _LONGEST_START_S) / _LONGEST_START_S)
        need = max(need, quick * (1 + tuning.while_new * exposure) * newness)
    need = min(need, 3 * quick)
    need = max(need, _moved(before.need, need, elapsed_s, tuning.sinking_s))
    return LoadForecast(
        quick=quick,
        quick_behind=quick_behind,
        level=level,
        level_behind=level_behind,
        mean=mean,
        need=need,
        age_s=age_s,
        recent_error=recent,
        usual_error=usual,
        caution=caution,
        expected=expected,
    )


def _moved(average: float, value: float, elapsed_s: float, memory_s: float) -> float:
    """Return a running average after it has followed `value` for some time."""
    return average + weight(elapsed_s, memory_s) * (value - average)
