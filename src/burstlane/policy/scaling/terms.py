"""The records that the service scaler is given, remembers and returns."""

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
    """A spike known in advance, for which `replicas` must be ready from `start` to `end`."""

    start: float
    end: float
    replicas: int


@dataclass(frozen=True, slots=True)
class Rules:
    """A service's settings for scaling, with its measured start-up time."""

    min: int
    max: int
    start_s: float
    """The measured time from asking for a replica until it answers."""
    concurrency: int = DEFAULT_CONCURRENCY
    p95_s: float | None = None
    goal: float = 0.99
    """The share of requests that the headroom aims to keep inside `p95_s`."""
    preset: Preset = "forecast"
    # These two thresholds add replicas whatever the forecast says. None takes the preset's.
    queue: float | None = None
    """The queue's limit: for each replica under the `google` preset, and otherwise in all."""
    gpu_util: float | None = None
    cooldown_s: float = MIN_COOLDOWN_S
    events: tuple[ScheduledSpike, ...] = ()


@dataclass(frozen=True, slots=True)
class Signals:
    """The load on the whole service since the scaler last looked. None is unknown, never zero."""

    ready: int
    """How many replicas are ready, leaving out those that drain."""
    starting: int
    arrival_rps: float | None = None
    in_flight: float | None = None
    """The mean number of requests on replicas."""
    queue: float | None = None
    """How many requests wait in the gateways."""
    p95_s: float | None = None
    gpu_util: float | None = None
    """The replicas' mean GPU use, from 0 to 1."""
    service_s: float | None = None
    """The mean time that a finished request spent on a replica."""
    # These two count requests inside the model servers. Both are part of `in_flight`.
    engine_waiting: float | None = None
    engine_running: float | None = None
    engine_slots: float | None = None
    """How many requests a model server runs at once while it has more waiting."""


@dataclass(frozen=True, slots=True)
class Memory:
    """What the scaler keeps between calls. It is stored, so its field names must not change."""

    at: float | None = None
    replicas: int = 0
    added_at: float | None = None
    used_at: float | None = None
    """When there was last any load, or no way to tell."""
    outlook: LoadForecast | None = None
    service_s: float | None = None
    slots: float | None = None
    """How many requests a replica carries well, if that is fewer than `Rules.concurrency`."""
    usual_waiting: float = 0.0
    # These say since when each signal has been over its limit.
    queued_since: float | None = None
    slow_since: float | None = None
    hot_since: float | None = None
    fits_since: float | None = None
    """Since when a small baseline could have carried the load."""
    # These are the replicas' own signals that have been seen, each with when it last showed load.
    heard: tuple[tuple[str, float | None], ...] = ()


@dataclass(frozen=True, slots=True)
class ScalingAdvice:
    """The scaler's answer, with the memory to pass to its next call."""

    replicas: int
    """How many replicas it should have, including those that are starting."""
    reason: Reason
    memory: Memory
    slots: int
    """How many requests one replica is found to carry well. This becomes its route's `fill`."""
    missing: tuple[str, ...] = ()
    """The signals that have stopped, and so are worth a warning."""
    short: int = 0
    """How many replicas a scheduled spike should have by now, and lacks."""
