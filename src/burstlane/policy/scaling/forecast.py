"""The request rate to be ready for, one start-up from now.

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

# The smooth forecast. The further it has to see, the more it smooths.
_LEVEL_S, _LEVEL_PER_START = 55.3, 0.223
_TREND_S = 5730.0
_RISING, _FALLING = 1.62, 1.26  # how much of the trend it follows
_QUICK_SHARE = 0.298
_MARGIN, _MARGIN_BY_REACH = 0.025, -0.0173

# The quick one. It starts below the rate, so that only a real climb lifts it above the other.
_QUICK_S, _QUICK_TREND_S = 46.9, 195.0
_DISCOUNT, _DISCOUNT_BY_REACH = 0.192, 0.0292
_SLOW_CLIMB, _SLOW_CLIMB_BY_REACH = 0.000237, 0.211  # a share of the rate each second: ignored
_SURGE_S, _LARGEST_SURGE = 839.0, 0.982  # how long a climb is expected to last, and how far

# Headroom. Errors count between these shares of the rate: less is noise, and more is a one-off.
_LEAST_ERROR, _LARGEST_ERROR = 0.0632, 0.496
_RECENT_S, _USUAL_S, _PEAK_S = 10100.0, 23900.0, 1490.0
_FOR_RECENT, _FOR_USUAL, _FOR_PEAK = 0.458, 2.8, 0.0464
_HEADROOM_BY_REACH = 0.522
_LESS_WHEN_HIGH = 0.382  # Traffic that is above its daily mean has less far to jump.
_IN_SURGE = 1.46
_MOST = 2.68  # times the present rate

# Steering by the requests that came late. It aims well inside the goal, since most misses come in
# spikes that no headroom would have met.
_GAIN_PER_HOUR, _AIM = 0.331, 0.15
_LEAST_CAUTION, _MOST_CAUTION = 0.529, 3.99

_SINKING_S, _SINKING_PER_START = 62.3, 0.151
_DAY_S = 24 * HOUR


@dataclass(frozen=True, slots=True)
class LoadForecast:
    """Rates are in requests a second."""

    quick: float
    quick_behind: float  # `quick` smoothed again; the gap between the two is its trend
    level: float
    level_behind: float
    mean: float
    peak: float
    need: float = 0.0  # the answer
    age_s: float = 0.0
    recent_error: float = 0.0  # a mean square
    usual_error: float = 0.002  # the same over a longer time, as a share of the rate
    caution: float = 1.0
    pending: tuple[tuple[float, float], ...] = ()  # forecasts to be checked: at what age, and what


def first_forecast(rate: float) -> LoadForecast:
    return LoadForecast(rate, rate, rate, rate, rate, rate, need=rate)


def weight(elapsed_s: float, memory_s: float) -> float:
    """How far an average with that memory moves towards a new value."""
    return -expm1(-elapsed_s / memory_s)


def next_forecast(
    was: LoadForecast, rate: float, elapsed_s: float, *, start_s: float, late: bool, goal: float
) -> LoadForecast:
    age_s = was.age_s + elapsed_s
    # Until an average has had its memory's worth, it is the plain mean of all there is.
    young = elapsed_s / age_s if age_s else 0.0
    quick = was.quick + max(weight(elapsed_s, _QUICK_S), young) * (rate - was.quick)
    quick_behind = was.quick_behind + weight(elapsed_s, _QUICK_TREND_S) * (quick - was.quick_behind)
    level_s = _LEVEL_S + _LEVEL_PER_START * start_s
    level = was.level + max(weight(elapsed_s, level_s), young) * (rate - was.level)
    level_behind = was.level_behind + weight(elapsed_s, _TREND_S) * (level - was.level_behind)

    # The start-up as a multiple of five minutes, within the range that the constants fit.
    reach = min(max(start_s, 120.0), 900.0) / 300
    trend = (level - level_behind) / _TREND_S
    smooth = level + _QUICK_SHARE * (quick - level)
    smooth += trend * (start_s + level_s) * (_RISING if trend > 0 else _FALLING)
    climb = (quick - quick_behind) / _QUICK_TREND_S
    climb = max(climb - _SLOW_CLIMB * reach**_SLOW_CLIMB_BY_REACH * quick, 0.0)
    surge = quick * (1 - _DISCOUNT - _DISCOUNT_BY_REACH * log(reach))
    surge += min(climb * _SURGE_S, _LARGEST_SURGE * quick)

    # Six or so forecasts are on their way at any time, which keeps the record small.
    every_s = max(start_s / 6, 30.0)
    pending, recent, usual = was.pending, was.recent_error, was.usual_error
    while pending and pending[0][0] <= age_s:
        error = max(quick - pending[0][1] - _LEAST_ERROR * quick, 0.0)
        error = min(error, _LARGEST_ERROR * level_behind)
        share = error / max(quick, level, error) if error else 0.0
        recent += weight(every_s, _RECENT_S) * (error**2 - recent)
        usual += weight(every_s, _USUAL_S) * (share**2 - usual)
        pending = pending[1:]
    if not pending or age_s + start_s - pending[-1][0] >= every_s:
        pending = (*pending, (age_s + start_s, smooth))

    mean = was.mean + max(weight(elapsed_s, _DAY_S), young) * (rate - was.mean)
    # The goal counts requests, so a busy minute weighs more than a quiet one.
    hours = elapsed_s / HOUR * rate / mean if mean > 0 else 0.0
    caution = was.caution * (1 + _GAIN_PER_HOUR * min(hours, 1.0) * (late - _AIM * (1 - goal)))
    caution = min(max(caution, _LEAST_CAUTION), _MOST_CAUTION)

    peak = max(quick, was.peak + weight(elapsed_s, _PEAK_S) * (quick - was.peak))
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
    need = max(need, was.need + sinking * (need - was.need))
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
