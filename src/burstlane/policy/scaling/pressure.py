"""Reads how pressed a service is now, from its queue depth, p95 latency and GPU use."""

import math
from dataclasses import replace
from typing import NamedTuple

from burstlane.policy.scaling.forecast import weight
from burstlane.policy.scaling.terms import Memory, Reason, Rules, Signals

SUSTAINED_S = 30.0
BUSY_GPU = 0.9
_IDLE_GPU = 0.3
_NEARLY = 0.8  # This is a share of the p95 limit.

# These follow AWS's guidance for inference, and Google's, which is for each replica.
_AWS_QUEUE, _AWS_P95_S = 25.0, 5.0
_GOOGLE_QUEUE = 5.0

# A backlog that built up during a cold start says little of what the next minutes need, so it adds
# gently. Callers who wait for each reply hide their demand in the queue, and get more.
QUEUE_STEP, _STEP_IF_PERSISTENT, SMALL_FLEET = 0.06, 0.5, 4

_MEASURED = (
    "arrival_rps",
    "in_flight",
    "queue",
    "p95_s",
    "gpu_util",
    "service_s",
    "engine_waiting",
    "engine_running",
    "engine_slots",
)


class Pressure(NamedTuple):
    """What the three signals call for now, and what the scaler has to remember about them."""

    replicas: float
    """How many the most pressing signal calls for, or 0 if none does."""
    reason: Reason
    late: bool
    """Whether requests miss their limit for want of replicas."""
    slots: float
    usual_waiting: float
    queued_since: float | None
    slow_since: float | None
    hot_since: float | None


def cleaned(signals: Signals) -> Signals:
    """Return the signals with NaN, infinity and negative numbers replaced by None."""
    for name in _MEASURED:
        value = getattr(signals, name)
        if value is not None and not 0 <= value < math.inf:
            signals = replace(signals, **{name: None})  # type: ignore[arg-type]
    return signals


def waiting_in(signals: Signals) -> float:
    """Return how many requests wait, in the gateways and in the model servers."""
    return (signals.queue or 0.0) + (signals.engine_waiting or 0.0)


def p95_limit(rules: Rules) -> float | None:
    return _AWS_P95_S if rules.p95_s is None and rules.preset == "aws" else rules.p95_s


def read_pressure(
    rules: Rules,
    memory: Memory,
    signals: Signals,
    service_s: float | None,
    now: float,
    gap_s: float,
) -> Pressure:
    """Return how many replicas the present load calls for, whatever the forecast says.

    `service_s` is the mean time of a request, and `gap_s` is the time since the last call.
    """
    ready, waiting = signals.ready, waiting_in(signals)
    usual_waiting = memory.usual_waiting + weight(gap_s, SUSTAINED_S) * (
        waiting - memory.usual_waiting
    )
    # What was learnt wears off, doubling in an hour, in case the traffic has become lighter.
    slots = min((memory.slots or rules.concurrency) * 2 ** (gap_s / 3600), rules.concurrency)
    if not ready:
        # A queue with no replica to serve it is no measure of how many it needs.
        return Pressure(0.0, "steady", False, slots, usual_waiting, None, None, None)

    # 1. See which signals are over their limits, and since when.
    limit_s, gpu = p95_limit(rules), signals.gpu_util
    if signals.engine_slots and memory.queued_since is not None:
        slots = min(max(signals.engine_slots, 1.0), rules.concurrency)
    queued = _is_queued(rules, signals, slots, service_s)
    breach = limit_s is not None and signals.p95_s is not None and signals.p95_s > limit_s
    # With idle GPUs, or a request to each replica, the time goes where no replica would win it.
    crowded = (signals.in_flight or signals.engine_running or 0.0) / ready
    slow = breach and not waiting and crowded > 1 and (gpu is None or gpu > _IDLE_GPU)
    hot = _is_hot(rules, signals)
    queued_since = _since(queued or (breach and waiting > 0), memory.queued_since, now)
    slow_since, hot_since = _since(slow, memory.slow_since, now), _since(hot, memory.hot_since, now)

    # 2. Each that has stayed over its limit calls for a number of replicas. The highest wins.
    wanted: list[tuple[float, Reason]] = [(0.0, "steady")]
    sustained_s = min(SUSTAINED_S, rules.cooldown_s)
    draining = waiting < 0.9 * memory.usual_waiting
    if queued_since is not None and now - queued_since >= sustained_s and not draining:
        keeping_up = (signals.arrival_rps or 0.0) * (service_s or 0.0) <= 1.1 * ready * slots
        outlasted = now - queued_since >= rules.start_s + 2 * sustained_s and not signals.starting
        share = _STEP_IF_PERSISTENT if keeping_up and outlasted else QUEUE_STEP
        step = min(waiting / slots, max(1, share * ready, SMALL_FLEET - ready))
        wanted.append((ready + max(step, 1), "queue" if queued else "latency"))
    if slow_since is not None and now - slow_since >= sustained_s:
        # Nothing waits, so replicas slow down under the load that they take. Give each less.
        slots = max(min(slots, 0.8 * crowded), 1.0)
        wanted.append((crowded * ready / slots, "latency"))
    if hot_since is not None and now - hot_since >= sustained_s and gpu:
        wanted.append((ready * gpu / (rules.gpu_util or BUSY_GPU), "gpu"))
    replicas, reason = max(wanted)
    late = breach if limit_s is not None else waiting > ready * slots
    late = late and (waiting > 0 or memory.queued_since is not None)
    return Pressure(
        replicas, reason, late, slots, usual_waiting, queued_since, slow_since, hot_since
    )


def _is_queued(rules: Rules, signals: Signals, slots: float, service_s: float | None) -> bool:
    return waiting_in(signals) > queue_limit(rules, signals, slots, service_s)


def queue_limit(rules: Rules, signals: Signals, slots: float, service_s: float | None) -> float:
    """Return how many requests may wait before replicas are added."""
    if rules.preset == "google":
        return signals.ready * (_GOOGLE_QUEUE if rules.queue is None else rules.queue)
    if rules.queue is not None or rules.preset == "aws":
        return _AWS_QUEUE if rules.queue is None else rules.queue
    # The queue may stand for half of the wait that the SLO allows, in requests' own lengths.
    allowed = 1.0
    if rules.p95_s is not None and service_s:
        spare_s = rules.p95_s - service_s if rules.p95_s > service_s else rules.p95_s
        allowed = min(spare_s / service_s, 1.0)
    return signals.ready * (signals.engine_slots or slots) * allowed / 2


def _is_hot(rules: Rules, signals: Signals) -> bool:
    """Return whether GPU use calls for more replicas.

    One request can keep a GPU at 100%, so by default another signal has to agree.
    """
    gpu, limit_s = signals.gpu_util, p95_limit(rules)
    if gpu is None or rules.gpu_util is not None:
        return gpu is not None and gpu > 1.1 * (rules.gpu_util or 0.0)  # the HPA's tolerance
    if gpu <= BUSY_GPU or waiting_in(signals):
        return False
    if signals.arrival_rps is None:
        return signals.engine_running is None  # There is nothing better to go by.
    nearly_late = limit_s is not None and (signals.p95_s or 0.0) > _NEARLY * limit_s
    return nearly_late and (signals.in_flight or 0.0) > signals.ready


def _since(holds: bool, since: float | None, now: float) -> float | None:
    """Return since when a condition has held without a break, or None if it does not hold."""
    if not holds:
        return None
    return now if since is None else min(since, now)
