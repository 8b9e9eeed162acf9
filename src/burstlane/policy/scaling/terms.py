"""What the scaler is told, what it remembers and what it answers."""

from dataclasses import dataclass
from typing import Literal

from burstlane.model.wire.gateway import DEFAULT_CONCURRENCY
from burstlane.policy.scaling.forecast import LoadForecast

MIN_COOLDOWN_S = 300.0

Preset = Literal["forecast", "aws", "google"]
Reason = Literal[
    "steady",
    "forecast",
    "queue",
    "latency",
    "gpu",
    "schedule",
    "cooldown",
    "no-signal",
    "quiet",
    "min",
    "max",
]


@dataclass(frozen=True, slots=True)
class ScheduledSpike:
    """A known spike: `replicas` are to be ready from `start` to `end`."""

    start: float
    end: float
    replicas: int


@dataclass(frozen=True, slots=True)
class Rules:
    min: int
    max: int
    start_s: float  # from asking for a replica until it answers, as measured
    concurrency: int = DEFAULT_CONCURRENCY
    p95_s: float | None = None
    goal: float = 0.99  # the share of requests that the headroom aims to keep inside `p95_s`
    preset: Preset = "forecast"
    # Thresholds that add replicas whatever the forecast says. None takes the preset's.
    queue: float | None = None  # for each replica under `google`, and otherwise in all
    gpu_util: float | None = None
    cooldown_s: float = MIN_COOLDOWN_S
    events: tuple[ScheduledSpike, ...] = ()


@dataclass(frozen=True, slots=True)
class Signals:
    """The whole service since the last look. None is unknown, never zero."""

    ready: int  # draining ones left out
    starting: int
    arrival_rps: float | None = None
    in_flight: float | None = None  # the mean number on replicas
    queue: float | None = None  # waiting in the gateways
    p95_s: float | None = None
    gpu_util: float | None = None  # 0 to 1, the mean over replicas
    service_s: float | None = None  # the mean time on a replica, of those that finished
    # Inside the model servers. Both are part of `in_flight`.
    engine_waiting: float | None = None
    engine_running: float | None = None
    engine_slots: float | None = None  # what a server runs at once, where it has more waiting


@dataclass(frozen=True, slots=True)
class Memory:
    """All that the scaler keeps from one look to the next."""

    at: float | None = None
    replicas: int = 0
    added_at: float | None = None
    used_at: float | None = None  # when there was last any load, or no telling
    outlook: LoadForecast | None = None
    service_s: float | None = None
    slots: float | None = None  # if a replica is found to carry less than `Rules.concurrency`
    usual_waiting: float = 0.0
    # Since when each signal has been over its limit.
    queued_since: float | None = None
    slow_since: float | None = None
    hot_since: float | None = None
    fits_since: float | None = None  # since when a small baseline could have carried the load
    # The replicas' own signals that have been seen, each with when it last showed load.
    heard: tuple[tuple[str, float | None], ...] = ()


@dataclass(frozen=True, slots=True)
class ScalingAdvice:
    replicas: int  # starting ones included
    reason: Reason
    memory: Memory
    slots: int  # the requests that one replica is found to carry well; a route's `fill`
    missing: tuple[str, ...] = ()  # signals that are worth a warning
    short: int = 0  # replicas that a scheduled event should have by now, and lacks
