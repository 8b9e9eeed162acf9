"""The count of replicas: the most that the forecast, any signal or the schedule asks for."""

import math

from burstlane.model.units import format_duration
from burstlane.policy.scaling.forecast import LoadForecast, first_forecast, next_forecast, weight
from burstlane.policy.scaling.pressure import (
    BUSY_GPU,
    SMALL_FLEET,
    cleaned,
    p95_limit,
    read_pressure,
    waiting_in,
)
from burstlane.policy.scaling.terms import Memory, Reason, Rules, ScalingAdvice, Signals

# Between these two, the count stays, so that a load on a boundary does not flap.
_ADD_ABOVE, _KEEP_SPARE = 0.024, 0.012
_SERVICE_TIME_S = 60.0
_LONGEST_GAP_S = 120.0  # After an outage, one reading must not stand for all of it.
# A broken exporter holds rented GPUs for this long, if the gateways show that they are idle.
_TRUST_MISSING_S = 1800.0
_GPU_IN_USE = 0.5
# The forecast remembers a spike for hours. Beside a small baseline, one replica kept for that is
# a large share of the bill, so it goes once the load has fitted well for this long.
_FITS_WELL, _FITTED_S = 0.8, 600.0


def scale(rules: Rules, was: Memory, signals: Signals, now: float) -> ScalingAdvice:
    signals = cleaned(signals)
    first = was.at is None
    gap_s = 0.0 if was.at is None else min(max(now - was.at, 0.0), _LONGEST_GAP_S)
    current = signals.ready + signals.starting if first else was.replicas
    service_s = _service_time(was, signals, gap_s)
    signs = read_pressure(rules, was, signals, service_s, now, gap_s)
    outlook = _outlook(rules, was.outlook, signals.arrival_rps, gap_s, late=signs.late)
    heard, missing, blind = _listen(was, signals, now)

    waiting = waiting_in(signals)
    in_hand = max(signals.in_flight or 0.0, signals.engine_running or 0.0)
    used = bool(signals.arrival_rps or in_hand or waiting)
    used_at = now if used or blind or was.used_at is None else min(was.used_at, now)
    # With no record of the last launch, one may just have happened.
    added_at = now if was.added_at is None else min(was.added_at, now)
    quiet = not (used or blind) and now - used_at >= cooldown_s(rules)

    # Until a request has finished there is no telling what one costs, and one replica finds out.
    foreseen = outlook.need * service_s / signs.slots if outlook and service_s else 0.0
    baseline, fits_since = max(rules.min, 1), None
    if outlook and service_s and baseline < SMALL_FLEET and signs.queued_since is None:
        load = max(outlook.quick, outlook.level) * service_s / signs.slots
        if load <= _FITS_WELL * baseline:
            fits_since = now if was.fits_since is None else min(was.fits_since, now)
            if now - fits_since >= max(_FITTED_S, cooldown_s(rules)):
                foreseen = min(foreseen, _FITS_WELL * baseline)
    asks: list[tuple[float, Reason]] = [
        (signs.replicas, signs.reason),
        (0.0 if quiet or signals.arrival_rps is None else foreseen, "forecast"),
        (1.0 if used and not current else 0.0, "queue"),
    ]
    need, reason = max(asks)
    replicas = current
    if need > current * (1 + _ADD_ABOVE) or signs.replicas > current:
        replicas = math.ceil(need - 1e-9)
        reason = signs.reason if signs.replicas > current else reason
    elif blind:
        reason = "no-signal"
    else:
        keep = max(need * (1 + _KEEP_SPARE), in_hand / signs.slots, _for_gpus(rules, signals))
        fewer = max(math.ceil(keep - 1e-9), 0 if quiet else 1)
        if fewer >= current or waiting or signs.slow_since is not None:
            reason = reason if signs.replicas >= need > 0 else "steady"
        elif now - added_at < cooldown_s(rules):
            reason = "cooldown"
        else:
            replicas, reason = fewer, "quiet" if quiet else "forecast"

    booked, due = _scheduled(rules, now)
    if booked > rules.min and booked >= replicas:
        replicas, reason = booked, "schedule"
    if replicas > rules.max:
        replicas, reason = rules.max, "max"
    elif replicas < rules.min or (replicas == rules.min and reason == "cooldown"):
        replicas, reason = rules.min, "min"

    memory = Memory(
        at=now,
        replicas=replicas,
        added_at=now if replicas > current else added_at,
        used_at=used_at,
        outlook=outlook,
        service_s=service_s,
        slots=signs.slots if signs.slots < rules.concurrency else None,
        usual_waiting=signs.usual_waiting,
        queued_since=signs.queued_since,
        slow_since=signs.slow_since,
        hot_since=signs.hot_since,
        fits_since=fits_since,
        heard=heard,
    )
    short = max(due - signals.ready, 0)
    return ScalingAdvice(replicas, reason, memory, max(round(signs.slots), 1), missing, short)


def cooldown_s(rules: Rules) -> float:
    """No replica goes sooner than this after one was added: it has to be seen at work first."""
    return max(rules.cooldown_s, rules.start_s)


def _service_time(memory: Memory, signals: Signals, gap_s: float) -> float | None:
    was, measured = memory.service_s, signals.service_s
    if not measured:
        return was
    if signals.engine_waiting and signals.engine_running:
        # Time in the model server's own queue is a result of the load, and no part of it.
        measured *= signals.engine_running / (signals.engine_running + signals.engine_waiting)
    if was is None:
        return measured
    # It is multiplied by the remembered rate, so a spike's few stragglers must not stand for all.
    rate = max(signals.arrival_rps or 0.0, (signals.in_flight or 0.0) / measured)
    usual = memory.outlook.quick if memory.outlook else 0.0
    share = rate / usual if rate < usual else 1.0
    return was + share * weight(gap_s, _SERVICE_TIME_S) * (measured - was)


def _outlook(
    rules: Rules, was: LoadForecast | None, rate: float | None, gap_s: float, *, late: bool
) -> LoadForecast | None:
    if rate is None:
        return was
    if was is None:
        return first_forecast(rate)
    return next_forecast(was, rate, gap_s, start_s=rules.start_s, late=late, goal=rules.goal)


def _listen(
    was: Memory, signals: Signals, now: float
) -> tuple[tuple[tuple[str, float | None], ...], tuple[str, ...], bool]:
    """What has been heard, what has gone missing, and whether that forbids removing a replica.

    Many services have no GPU figures or metrics at all, so only a signal that stops is missed.
    """
    gone = signals.arrival_rps is None or signals.queue is None
    missing, blind = ["gateway"] if gone else [], gone
    if not signals.ready:
        return (), tuple(missing), blind
    heard = dict(was.heard)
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
    """Fewer replicas than this would put their GPUs over the limit."""
    if signals.gpu_util is None:
        return 0.0
    if rules.gpu_util is not None:
        return min(signals.ready * signals.gpu_util / rules.gpu_util, signals.ready)
    return signals.ready if signals.gpu_util > BUSY_GPU else 0.0


def _scheduled(rules: Rules, now: float) -> tuple[int, int]:
    """The replicas to ask for by now, and those that should be ready by now."""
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
    """The reason as a sentence, with the figures behind it."""
    signals, outlook = cleaned(signals), advice.memory.outlook
    match advice.reason:
        case "forecast" if outlook:
            return (
                f"{outlook.quick:.3g} requests/s come now. With the trend and headroom, it has to "
                f"be ready for {outlook.need:.3g}/s in {format_duration(rules.start_s)}."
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
    """A count that stays is not always one that is enough."""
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
        return f"{slow} Nothing waits and the replicas have room, so more would not help."
    if advice.replicas > signals.ready:
        then = f"{signals.ready} of {advice.replicas} replicas are ready."
    elif advice.replicas >= rules.max:
        then = f"`replicas.max` is {rules.max}."
    else:
        then = "Replicas are added if that lasts."
    return f"{_signal_in_words(rules, signals, which)} {then}"
