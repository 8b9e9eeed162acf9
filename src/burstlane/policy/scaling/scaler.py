"""Counts a service's replicas: the most that the forecast, a signal or the schedule calls for."""

import math

from burstlane.model.units import format_duration
from burstlane.policy.scaling import fitted
from burstlane.policy.scaling.forecast import (
    MARGIN,
    Horizon,
    LoadForecast,
    first_forecast,
    is_new,
    next_forecast,
    renewed_at_a_launch,
    weight,
)
from burstlane.policy.scaling.pressure import (
    BUSY_GPU,
    SMALL_FLEET,
    Pressure,
    cleaned,
    p95_limit,
    read_pressure,
    waiting_in,
)
from burstlane.policy.scaling.terms import Memory, Reason, Rules, ScalingAdvice, Signals

# Between these two, the count stays, so that a load on a boundary does not flap.
ADD_ABOVE = KEEP_SPARE = MARGIN
_SERVICE_TIME_S = 60.0
_LONGEST_GAP_S = 120.0  # After an outage, one reading must not stand for all of it.
# A broken exporter holds rented GPUs for this long, if the gateways show that they are idle.
_TRUST_MISSING_S = 1800.0
_GPU_IN_USE = 0.5
# The forecast remembers a spike for hours. Beside a small baseline, one replica kept for that is
# a large share of the bill, so it goes once the load has fitted well for this long.
_FITS_WELL, _FITTED_S = 0.8, 600.0


def scale(rules: Rules, memory: Memory, signals: Signals, now: float) -> ScalingAdvice:
    """Return how many replicas the service should have, why, and the memory for the next call."""
    # 1. Take in the new signals.
    signals = cleaned(signals)
    gap_s = 0.0 if memory.at is None else min(max(now - memory.at, 0.0), _LONGEST_GAP_S)
    current = signals.ready + signals.starting if memory.at is None else memory.replicas
    service_s = _service_time(memory, signals, gap_s)
    pressure = read_pressure(rules, memory, signals, service_s, now, gap_s)
    # At the maximum, no headroom would have helped.
    late = pressure.late and signals.ready < rules.max
    forecast = _forecast(rules, memory.outlook, signals.arrival_rps, gap_s, late=late)
    heard, missing, is_blind = _check_for_missing_signals(memory, signals, now)

    waiting = waiting_in(signals)
    in_hand = max(signals.in_flight or 0.0, signals.engine_running or 0.0)
    is_used = bool(signals.arrival_rps or in_hand or waiting)
    used_at = now if is_used or is_blind or memory.used_at is None else min(memory.used_at, now)
    # With no record of the last launch, one may just have happened.
    added_at = now if memory.added_at is None else min(memory.added_at, now)
    is_quiet = not (is_used or is_blind) and now - used_at >= cooldown_s(rules)

    # 2. The need is the most that the signals or the forecast call for.
    foreseen, fits_since = _foreseen_replicas(
        rules, memory, forecast, signals, service_s, pressure, now
    )
    needs: list[tuple[float, Reason]] = [
        (pressure.replicas, pressure.reason),
        (0.0 if is_quiet or signals.arrival_rps is None else foreseen, "forecast"),
        (1.0 if is_used and not current else 0.0, "queue"),
    ]
    need, reason = max(needs)

    # 3. Add replicas at once. Remove some only if no signal is missing, and after the cooldown.
    replicas = current
    if need > current * (1 + ADD_ABOVE) or pressure.replicas > current:
        replicas = math.ceil(need - 1e-9)
        reason = pressure.reason if pressure.replicas > current else reason
    elif is_blind:
        reason = "no-signal"
    else:
        keep = max(need * (1 + KEEP_SPARE), in_hand / pressure.slots, _for_gpus(rules, signals))
        fewer = max(math.ceil(keep - 1e-9), 0 if is_quiet else 1)
        if fewer >= current or waiting or pressure.slow_since is not None:
            reason = reason if pressure.replicas >= need > 0 else "steady"
        elif now - added_at < cooldown_s(rules):
            reason = "cooldown"
        else:
            replicas, reason = fewer, "quiet" if is_quiet else "forecast"

    # 4. Apply the schedule and the bounds.
    booked, due = _scheduled(rules, now)
    if booked > rules.min and booked >= replicas:
        replicas, reason = booked, "schedule"
    if replicas > rules.max:
        replicas, reason = rules.max, "max"
    elif replicas < rules.min or (replicas == rules.min and reason == "cooldown"):
        replicas, reason = rules.min, "min"

    next_memory = Memory(
        at=now,
        replicas=replicas,
        added_at=now if replicas > current else added_at,
        used_at=used_at,
        outlook=forecast,
        service_s=service_s,
        slots=pressure.slots if pressure.slots < rules.concurrency else None,
        usual_waiting=pressure.usual_waiting,
        queued_since=pressure.queued_since,
        slow_since=pressure.slow_since,
        hot_since=pressure.hot_since,
        fits_since=fits_since,
        heard=heard,
    )
    slots, short = max(round(pressure.slots), 1), max(due - signals.ready, 0)
    return ScalingAdvice(replicas, reason, next_memory, slots, missing, short)


def _foreseen_replicas(
    rules: Rules,
    memory: Memory,
    forecast: LoadForecast | None,
    signals: Signals,
    service_s: float | None,
    pressure: Pressure,
    now: float,
) -> tuple[float, float | None]:
    """Return the replicas that the forecast needs, and since when a small baseline has sufficed."""
    if not forecast or not service_s:
        # Until a request has finished, nobody knows what one costs, and one replica finds out.
        return 0.0, None
    foreseen, baseline = forecast.need * service_s / pressure.slots, max(rules.min, 1)
    # The average takes minutes to forget a spike, so a lower reading is believed at once.
    rate = forecast.quick if signals.arrival_rps is None else signals.arrival_rps
    load = min(rate, forecast.quick) * service_s / pressure.slots
    if baseline >= SMALL_FLEET or pressure.queued_since is not None or load > _FITS_WELL * baseline:
        return foreseen, None
    fits_since = now if memory.fits_since is None else min(memory.fits_since, now)
    if now - fits_since >= max(_FITTED_S, cooldown_s(rules)):
        foreseen = min(foreseen, _FITS_WELL * baseline)
    return foreseen, fits_since


def cooldown_s(rules: Rules) -> float:
    """Return how long after adding a replica none is removed. It has to be seen at work first."""
    return max(rules.cooldown_s, rules.start_s)


def _service_time(memory: Memory, signals: Signals, gap_s: float) -> float | None:
    """Return the running mean of how long a request takes on a replica, if any has finished."""
    before, measured = memory.service_s, signals.service_s
    if not measured:
        return before
    if signals.engine_waiting and signals.engine_running:
        # Time in the model server's own queue is a result of the load, and no part of it.
        measured *= signals.engine_running / (signals.engine_running + signals.engine_waiting)
    if before is None:
        return measured
    # It is multiplied by the remembered rate, so a spike's few stragglers must not stand for all.
    rate = max(signals.arrival_rps or 0.0, (signals.in_flight or 0.0) / measured)
    usual = memory.outlook.quick if memory.outlook else 0.0
    share = rate / usual if rate < usual else 1.0
    return before + share * weight(gap_s, _SERVICE_TIME_S) * (measured - before)


def _forecast(
    rules: Rules, before: LoadForecast | None, rate: float | None, gap_s: float, *, late: bool
) -> LoadForecast | None:
    if rate is None:
        return before
    horizon = Horizon(rules.start_s, rules.goal, has_slo=rules.p95_s is not None)
    if before is None:
        return first_forecast(rate, has_slo=horizon.has_slo)
    if horizon.has_slo:
        before = renewed_at_a_launch(before)
    return next_forecast(before, rate, gap_s, late, horizon, fitted.TUNING)


def _check_for_missing_signals(
    memory: Memory, signals: Signals, now: float
) -> tuple[tuple[tuple[str, float | None], ...], tuple[str, ...], bool]:
    """Return the signals seen, those that are missing, and whether that forbids scaling down.

    Many services have no GPU figures or metrics at all, so only a signal that stops is missed.
    """
    gone = signals.arrival_rps is None or signals.queue is None
    missing, blind = ["gateway"] if gone else [], gone
    if not signals.ready:
        return (), tuple(missing), blind
    heard = dict(memory.heard)
    gpu, waiting, running = signals.gpu_util, signals.engine_waiting, signals.engine_running
    for name, absent, busy in (
        ("gpu", gpu is None, (gpu or 0.0) > _GPU_IN_USE),
        ("model-server", waiting is None and running is None, bool(waiting or running)),
    ):
        if not absent:
            heard[name] = now if busy else None
        elif name in heard:
            missing.append(name)
            busy_at = heard[name]
            blind |= busy_at is not None and now - busy_at < _TRUST_MISSING_S
    return tuple(heard.items()), tuple(missing), blind


def _for_gpus(rules: Rules, signals: Signals) -> float:
    """Return the fewest replicas that would keep their GPU use within its limit."""
    if signals.gpu_util is None:
        return 0.0
    if rules.gpu_util is not None:
        return min(signals.ready * signals.gpu_util / rules.gpu_util, signals.ready)
    return signals.ready if signals.gpu_util > BUSY_GPU else 0.0


def _scheduled(rules: Rules, now: float) -> tuple[int, int]:
    """Return how many replicas the schedule needs asked for by now, and how many ready."""
    booked = due = 0
    for event in rules.events:
        # Half of the margin is for a slow start, and half for people to act on the alert.
        margin_s = rules.start_s / 2 + 60
        if event.start - rules.start_s - margin_s <= now < event.end:
            booked = max(booked, event.replicas)
        if event.start - margin_s / 2 <= now < event.end:
            due = max(due, event.replicas)
    return booked, due


def explain(rules: Rules, signals: Signals, advice: ScalingAdvice) -> str:
    """Return the advice's reason in sentences, with the figures behind it."""
    words, forecast = _reason_in_words(rules, signals, advice), advice.memory.outlook
    is_cautious = rules.p95_s is not None and forecast is not None and is_new(forecast)
    is_above_least = advice.replicas > max(rules.min, 1)
    if is_cautious and is_above_least and advice.reason in ("forecast", "steady"):
        return f"{words} A service with an `slo` keeps extra headroom in its first two days."
    return words


def _reason_in_words(rules: Rules, signals: Signals, advice: ScalingAdvice) -> str:
    signals, forecast = cleaned(signals), advice.memory.outlook
    match advice.reason:
        case "forecast" if forecast:
            return (
                f"{forecast.quick:.3g} requests/s come now. With the trend and headroom, it has to "
                f"be ready for {forecast.need:.3g}/s in {format_duration(rules.start_s)}."
            )
        case "queue" | "latency" | "gpu":
            return _signal_in_words(rules, signals, advice.reason)
        case "schedule":
            return f"The schedule asks for {advice.replicas}."
        case "cooldown":
            wait = format_duration(cooldown_s(rules))
            return f"Fewer would do, but none goes until {wait} after the last was added."
        case "no-signal":
            return f"None is removed while a signal is missing: {', '.join(advice.missing)}."
        case "quiet":
            return f"No request has come for {format_duration(cooldown_s(rules))}."
        case "min":
            return f"`replicas.min` is {rules.min}."
        case "max":
            return f"It needs more, but `replicas.max` is {rules.max}."
    return _why_unchanged(rules, signals, advice)


def _signal_in_words(rules: Rules, signals: Signals, which: Reason) -> str:
    if which == "queue":
        return f"Requests are waiting: {waiting_in(signals):,.0f}."
    if which == "latency":
        return f"The p95 is {signals.p95_s or 0:.3g} s, over {p95_limit(rules) or 0:g} s."
    return f"The GPUs are {signals.gpu_util or 0:.0%} in use."


def _why_unchanged(rules: Rules, signals: Signals, advice: ScalingAdvice) -> str:
    """Say why the count stays as it is, which does not always mean that it is enough."""
    memory = advice.memory
    if advice.replicas and not signals.ready:
        return "No replica is ready yet. Each has to listen on `$PORT` and pass its health check."
    over: list[tuple[float | None, Reason]] = [
        (memory.queued_since, "queue"),
        (memory.slow_since, "latency"),
        (memory.hot_since, "gpu"),
    ]
    if not (which := next((name for since, name in over if since is not None), None)):
        if (signals.p95_s or 0) <= (p95_limit(rules) or math.inf):
            return "The replicas match the load."
        slow = _signal_in_words(rules, signals, "latency")
        return (
            f"{slow} Nothing waits and the replicas have capacity to spare, so more would not help."
        )
    if advice.replicas > signals.ready:
        then = f"{signals.ready} of {advice.replicas} replicas are ready."
    elif advice.replicas >= rules.max:
        then = f"`replicas.max` is {rules.max}."
    else:
        then = "Replicas are added if that lasts."
    return f"{_signal_in_words(rules, signals, which)} {then}"
