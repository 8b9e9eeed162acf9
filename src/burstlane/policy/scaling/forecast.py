"""Forecasts the request rate that a service has to be ready for, one start-up from now.

Most of the time traffic drifts slowly under its noise, and a smooth level and trend predict it.
Spikes come in clusters, so the headroom follows how far that forecast has lately fallen short.
A second, quick forecast takes over while traffic climbs faster than noise can explain. The goal
allows some requests to be late, which is an error budget. The more of it that the last days have
spent, the more headroom there is, so that nobody has to choose a threshold.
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
_SMOOTH_ERROR = 0.0003
# The scaler lets the need pass the replicas by this share before it adds one.
MARGIN = 0.024
# The error budget is a running average over this many seconds of the usual traffic.
_BUDGET_S = 5 * _DAY_S
# What is spent beyond this share of the budget counts this many more times.
_NEARLY_SPENT, _HASTE = 0.9, 4.0
# No rent wins back an outage's requests, so one counts as no more than this share of the budget.
_MOST_SPENT = 1.2
# The busiest hours keep at least this share of the headroom for spikes.
_LEAST_WHEN_HIGH = 0.35


class Tuning(NamedTuple):
    """The forecast's fitted constants. Those that end in `_s` are the memories of averages."""

    quick_s: float
    quick_trend_s: float
    level_per_start: float
    """The further the smooth forecast has to see, the more it smooths."""
    trend_s: float
    surge_discount: float
    """The quick forecast starts this far below the rate, so that only a real climb lifts it."""
    slow_climb: float
    """A climb of less than this share of the rate each second is ignored."""
    surge_s: float
    """How long a climb is expected to go on."""
    error_s: float
    noise: float
    """A usual error of this share of the rate is noise, which a short queue takes up."""
    for_error: float
    reach_power: float
    """Traffic strays with this power of the time. A random walk's is a half."""
    less_when_high: float
    """Traffic that is above its daily mean has less far to jump."""
    free_budget: float
    """This share of the error budget may be spent before the headroom answers."""
    strain_gain: float
    for_strain: float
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
    usual_error: float = 0.002  # This is a mean square, of shares of the rate.
    late_share: float = 0.0
    """The share of the last days' requests that came late."""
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
    return first_forecast(forecast.quick, has_slo=True)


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
    ahead_s = min(max(start_s, _SHORTEST_START_S), _LONGEST_START_S)
    level_s = tuning.level_per_start * ahead_s
    level = before.level + max(weight(elapsed_s, level_s), young) * (rate - before.level)
    level_behind = _moved(before.level_behind, level, elapsed_s, tuning.trend_s)
    mean = before.mean + max(weight(elapsed_s, _DAY_S), young) * (rate - before.mean)

    # 2. Make the smooth forecast, which never counts on a fall, and the quick one for a surge.
    trend = max(level - level_behind, 0.0) / tuning.trend_s
    smooth = level + trend * (start_s + level_s)
    climb = max((quick - quick_behind) / tuning.quick_trend_s - tuning.slow_climb * quick, 0.0)
    surge = quick * (1 - tuning.surge_discount) + min(climb * tuning.surge_s, quick)

    # 3. See how far the forecast of one start-up ago has fallen short. An error of more than the
    #    usual rate is a one-off, and counts as no more than that.
    expected = _moved(before.expected or smooth, smooth, elapsed_s, start_s + 1)
    error = min(max(quick - expected, 0.0), level_behind)
    share = error / max(quick, level) if error else 0.0
    usual = _moved(before.usual_error, share**2, elapsed_s, tuning.error_s)

    # 4. See how much of the error budget is spent. The goal counts requests, so a busy minute
    #    weighs more than a quiet one.
    budget, busy_s = 1 - horizon.goal, elapsed_s * rate / mean if mean > 0 else 0.0
    late_share = min(_moved(before.late_share, late, busy_s, _BUDGET_S), _MOST_SPENT * budget)
    spent = late_share / budget
    strain = max(spent - tuning.free_budget, 0.0) + _HASTE * max(spent - _NEARLY_SPENT, 0.0)

    # 5. Work out the headroom, as a share of the slow average, which a spike itself hardly moves.
    reach = (ahead_s / 300) ** tuning.reach_power
    height = level_behind / mean if mean > 0 else 1.0
    for_spikes = tuning.for_error * max(sqrt(usual) - tuning.noise, 0.0) * reach
    for_spikes *= max(1 - tuning.less_when_high * (height - 1), _LEAST_WHEN_HIGH)
    headroom = for_spikes * (1 + tuning.strain_gain * strain * reach) + tuning.for_strain * strain

    # 6. Add it to the higher forecast.
    need = max(smooth * (1 + MARGIN), surge) + headroom * level_behind
    if horizon.has_slo and age_s < _NEW_FOR_S:
        newness = min(2 - 2 * age_s / _NEW_FOR_S, 1.0)
        exposure = sqrt(min(start_s, _LONGEST_START_S) / _LONGEST_START_S)
        need = max(need, quick * (1 + tuning.while_new * exposure) * newness)
    return LoadForecast(
        quick=quick,
        quick_behind=quick_behind,
        level=level,
        level_behind=level_behind,
        mean=mean,
        need=min(need, 3 * quick),
        age_s=age_s,
        usual_error=usual,
        late_share=late_share,
        expected=expected,
    )


def _moved(average: float, value: float, elapsed_s: float, memory_s: float) -> float:
    """Return a running average after it has followed `value` for some time."""
    return average + weight(elapsed_s, memory_s) * (value - average)
