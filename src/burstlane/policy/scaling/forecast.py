"""Forecasts the request rate that a service has to be ready for, one start-up from now.

Most of the time traffic drifts slowly under its noise, and a smooth level and trend predict it.
Spikes come in clusters, so the headroom follows how far that forecast has lately fallen short.
A second, quick forecast takes over while traffic climbs faster than noise can explain. The share
of requests that come late then scales the headroom, so that nobody has to choose a threshold.

Everything is in proportion to the rate, so one set of constants serves services of any size.
docs/reference/benchmarks.md says how they were fitted.
"""

from dataclasses import dataclass
from math import expm1, log, sqrt

from burstlane.model.units import HOUR

# These tune the smooth forecast. The further it has to see, the more it smooths.
_LEVEL_S, _LEVEL_PER_START = 55.3, 0.223
_TREND_S = 5730.0
_RISING, _FALLING = 1.62, 1.26  # how much of the trend it follows
_QUICK_SHARE = 0.298
_MARGIN, _MARGIN_BY_REACH = 0.025, -0.0173

# These tune the quick one. It starts below the rate, so that only a real climb lifts it above the
# other.
_QUICK_S, _QUICK_TREND_S = 46.9, 195.0
_DISCOUNT, _DISCOUNT_BY_REACH = 0.192, 0.0292
_SLOW_CLIMB, _SLOW_CLIMB_BY_REACH = 0.000237, 0.211  # a share of the rate each second: ignored
_SURGE_S, _LARGEST_SURGE = 839.0, 0.982  # how long a climb is expected to last, and how far

# These tune the headroom. Errors count between the first two, which are shares of the rate: less is
# noise, and more is a one-off.
_LEAST_ERROR, _LARGEST_ERROR = 0.0632, 0.496
_RECENT_S, _USUAL_S, _PEAK_S = 10100.0, 23900.0, 1490.0
_FOR_RECENT, _FOR_USUAL, _FOR_PEAK = 0.458, 2.8, 0.0464
_HEADROOM_BY_REACH = 0.522
_LESS_WHEN_HIGH = 0.382  # Traffic that is above its daily mean has less far to jump.
_IN_SURGE = 1.46
_MOST = 2.68  # times the present rate

# The share of late requests steers the headroom. It aims well inside the goal, since most misses
# come in spikes that no headroom would have met.
_GAIN_PER_HOUR, _AIM = 0.331, 0.15
_LEAST_CAUTION, _MOST_CAUTION = 0.529, 3.99

_SINKING_S, _SINKING_PER_START = 62.3, 0.151
_DAY_S = 24 * HOUR


@dataclass(frozen=True, slots=True)
class LoadForecast:
    """The running averages of a service's request rate, and the rate to be ready for.

    Rates are in requests a second. The record is stored, so its field names must not change.
    """

    quick: float
    quick_behind: float  # `quick` smoothed again; the gap between the two is its trend
    level: float
    level_behind: float
    mean: float
    peak: float
    need: float = 0.0
    """The rate to be ready for, which is the forecast's answer."""
    age_s: float = 0.0
    recent_error: float = 0.0  # This is a mean square.
    usual_error: float = 0.002  # This is the same over longer, as a share of the rate.
    caution: float = 1.0
    pending: tuple[tuple[float, float], ...] = ()
    """The forecasts that have yet to be checked, each with the age at which it is due."""


def first_forecast(rate: float) -> LoadForecast:
    return LoadForecast(rate, rate, rate, rate, rate, rate, need=rate)


def weight(elapsed_s: float, memory_s: float) -> float:
    """Return how far an average with this memory moves towards a new value in this time."""
    return -expm1(-elapsed_s / memory_s)


def next_forecast(
    before: LoadForecast, rate: float, elapsed_s: float, *, start_s: float, late: bool, goal: float
) -> LoadForecast:
    """Return the forecast after a new reading of the rate.

    `start_s` is how far it has to see ahead. `late` says that requests miss their limit now, and
    `goal` is the share of them that should not.
    """
    # 1. Update the quick and the smooth average, and the slower ones that give their trends.
    age_s = before.age_s + elapsed_s
    # Until an average has had its memory's worth, it is the plain mean of all there is.
    young = elapsed_s / age_s if age_s else 0.0
    quick = before.quick + max(weight(elapsed_s, _QUICK_S), young) * (rate - before.quick)
    quick_behind = before.quick_behind + weight(elapsed_s, _QUICK_TREND_S) * (
        quick - before.quick_behind
    )
    level_s = _LEVEL_S + _LEVEL_PER_START * start_s
    level = before.level + max(weight(elapsed_s, level_s), young) * (rate - before.level)
    level_behind = before.level_behind + weight(elapsed_s, _TREND_S) * (level - before.level_behind)

    # 2. Make both forecasts. `reach` is the start-up in units of five minutes, kept within the
    #    range that the constants were fitted for.
    reach = min(max(start_s, 120.0), 900.0) / 300
    trend = (level - level_behind) / _TREND_S
    smooth = level + _QUICK_SHARE * (quick - level)
    smooth += trend * (start_s + level_s) * (_RISING if trend > 0 else _FALLING)
    climb = (quick - quick_behind) / _QUICK_TREND_S
    climb = max(climb - _SLOW_CLIMB * reach**_SLOW_CLIMB_BY_REACH * quick, 0.0)
    surge = quick * (1 - _DISCOUNT - _DISCOUNT_BY_REACH * log(reach))
    surge += min(climb * _SURGE_S, _LARGEST_SURGE * quick)

    # 3. Score the earlier forecasts that have come due.
    # Six or so forecasts are on their way at any time, which keeps the record small.
    every_s = max(start_s / 6, 30.0)
    pending, recent, usual = before.pending, before.recent_error, before.usual_error
    while pending and pending[0][0] <= age_s:
        error = max(quick - pending[0][1] - _LEAST_ERROR * quick, 0.0)
        error = min(error, _LARGEST_ERROR * level_behind)
        share = error / max(quick, level, error) if error else 0.0
        recent += weight(every_s, _RECENT_S) * (error**2 - recent)
        usual += weight(every_s, _USUAL_S) * (share**2 - usual)
        pending = pending[1:]
    if not pending or age_s + start_s - pending[-1][0] >= every_s:
        pending = (*pending, (age_s + start_s, smooth))

    # 4. Grow more cautious while requests are late, and less while they are not.
    mean = before.mean + max(weight(elapsed_s, _DAY_S), young) * (rate - before.mean)
    # The goal counts requests, so a busy minute weighs more than a quiet one.
    hours = elapsed_s / HOUR * rate / mean if mean > 0 else 0.0
    caution = before.caution * (1 + _GAIN_PER_HOUR * min(hours, 1.0) * (late - _AIM * (1 - goal)))
    caution = min(max(caution, _LEAST_CAUTION), _MOST_CAUTION)

    # 5. Add headroom to the higher forecast. The answer rises at once, and sinks slowly.
    peak = max(quick, before.peak + weight(elapsed_s, _PEAK_S) * (quick - before.peak))
    headroom = caution * (
        _FOR_RECENT * sqrt(recent)
        + _FOR_USUAL * sqrt(usual) * level
        + _FOR_PEAK * max(peak - smooth, 0.0) * reach
    )
    height = level_behind / mean if mean > 0 else 1.0
    headroom *= reach**_HEADROOM_BY_REACH * max(1 - _LESS_WHEN_HIGH * (height - 1), 0.2)
    margin = _MARGIN + _MARGIN_BY_REACH * log(reach)
    need = max(smooth * (1 + margin) + headroom, surge + _IN_SURGE * headroom)
    need = min(need, _MOST * quick)
    sinking = weight(elapsed_s, _SINKING_S + _SINKING_PER_START * start_s)
    need = max(need, before.need + sinking * (need - before.need))
    return LoadForecast(
        quick=quick,
        quick_behind=quick_behind,
        level=level,
        level_behind=level_behind,
        mean=mean,
        peak=peak,
        need=need,
        age_s=age_s,
        recent_error=recent,
        usual_error=usual,
        caution=caution,
        pending=pending,
    )
