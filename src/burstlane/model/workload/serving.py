"""The sections of a workload file that only services and workers have."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)

from burstlane.model.errors import InputError
from burstlane.model.wire.replica_urls import checked_url
from burstlane.model.yaml.documents import KeyProblem, Section, ShortSection
from burstlane.model.yaml.fields import Duration, Name, PositiveDuration, Several, Text, choice

MAX_REPLICAS = 1000
_MOMENT_YEARS = range(2000, 2200)


def _path(value: str) -> str:
    path = value if value.startswith("/") else f"/{value}"
    if "://" in value or not re.fullmatch(r"/[!$-~]{0,300}", path):
        raise InputError(f"{value[:80]!r} is not a URL's path. Write one like /health.")
    return path


def _moment(value: Any) -> float:
    try:
        moment = datetime.fromisoformat(str(value).strip().removesuffix(" UTC").upper()[:40])
    except ValueError:
        moment = None
    if moment is None or moment.year not in _MOMENT_YEARS:
        raise InputError(f"{str(value)[:60]!r} is not a time. Write it like 2027-03-01T09:00Z.")
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _share(value: Any) -> float:
    text = str(value).strip()[:20]
    try:
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise InputError(f"{text!r} is not a share. Write it like 30% or 0.3.")
    return share


def _deployment(value: str) -> str:
    if not re.fullmatch(r"([a-z0-9][a-z0-9-]{0,62}/)?[a-z0-9][a-z0-9.-]{0,252}", value):
        raise InputError(f"{value[:80]!r} is not a Deployment. Write NAME or NAMESPACE/NAME.")
    return value


UrlPath = Annotated[Text, AfterValidator(_path)]
Moment = Annotated[
    float,
    PlainValidator(_moment),
    PlainSerializer(lambda it: datetime.fromtimestamp(it, UTC).isoformat()),
    WithJsonSchema({"type": "string", "examples": ["2027-03-01T09:00Z"]}),
]
Share = Annotated[
    float,
    PlainValidator(_share),
    WithJsonSchema({"type": ["string", "number"], "examples": ["30%", 0.3]}),
]
_Count = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]


class Replicas(ShortSection):
    """How many replicas or workers there may be. A bare number fixes it."""

    bare_keys = ("min", "max")
    bare_types = (int, float, str)
    bare_schema_types = ("integer",)

    min: _Count | None = None
    """1 for a service, 0 for a worker. A service keeps this many on owned capacity."""
    max: Annotated[_Count, Field(ge=1)] | None = None
    """By default `min`, and at least 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise KeyProblem(("max",), f"this is below `min`. Make it {self.min} or more.")
        return self


class Slo(Section):
    p95: PositiveDuration
    """With the wait at the gateway. A stream of events is timed to its first byte."""


class ScalingRules(Section):
    preset: Annotated[Literal["forecast", "aws", "google"], choice("forecast", "aws", "google")] = (
        "forecast"
    )
    queue: float | None = Field(default=None, gt=0, le=1_000_000)
    """A queue longer than this adds replicas, whatever the forecast says."""
    gpu_util: Share | None = None
    """So does GPU use above this."""
    cooldown: Duration = 300
    """Before replicas are taken away. Never less than the measured start-up."""


class KnownEvent(Section):
    """A spike that is known beforehand."""

    at: Moment
    """When the replicas have to be ready. UTC, unless it gives an offset."""
    duration: PositiveDuration
    replicas: Annotated[_Count, Field(ge=1)]
    every: PositiveDuration | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.every is not None and self.every <= self.duration:
            raise KeyProblem(("every",), "it would never end. Raise `replicas.min` instead.")
        return self

    def next_start(self, now: float) -> float | None:
        """Of the occurrence that is under way, or else of the next."""
        over_s = now - self.at - self.duration
        if over_s < 0:
            return self.at
        return self.at + (over_s // self.every + 1) * self.every if self.every else None


class Baseline(Section):
    """Replicas that the team runs itself. They get requests, and are otherwise left alone."""

    urls: Several[Annotated[Text, AfterValidator(checked_url)]] = Field(default=(), max_length=100)
    deployment: Annotated[Text, AfterValidator(_deployment)] | None = None
    """A Kubernetes Deployment, in the team's namespace unless it is written NAMESPACE/NAME."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """Where its pods listen. By default, the first port that they declare."""
    pool: Name | None = None
    """The owned pool in whose place they run. Needed if there are several."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.urls) == bool(self.deployment):
            raise KeyProblem((), "give either `urls` or `deployment`.")
        if self.urls and self.port:
            raise KeyProblem(("port",), "this goes with `deployment`. Put the port in each URL.")
        if len(set(self.urls)) < len(self.urls):
            raise KeyProblem(("urls",), "one is listed twice. Remove it.")
        return self
