"""This module defines the sections of a workload file that only services and workers have."""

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
    """Parse an ISO 8601 time into seconds since the epoch. With no offset it is in UTC."""
    try:
        moment = datetime.fromisoformat(str(value).strip().removesuffix(" UTC").upper()[:40])
    except ValueError:
        moment = None
    if moment is None or moment.year not in _MOMENT_YEARS:
        raise InputError(f"{str(value)[:60]!r} is not a time. Write it like 2027-03-01T09:00Z.")
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _share(value: Any) -> float:
    """Parse `30%` or `0.3` into a fraction from 0 to 1."""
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


def _model_name(value: str) -> str:
    if not re.fullmatch(r"[\w./:@+=-]{1,256}", value, re.ASCII):
        raise InputError(
            f"{value[:80]!r} is not a model's name. Use up to 256 letters, digits and `_./:@+=-`."
        )
    return value


ModelName = Annotated[Text, AfterValidator(_model_name)]
UrlPath = Annotated[Text, AfterValidator(_path)]
Moment = Annotated[
    float,
    PlainValidator(_moment),
    PlainSerializer(lambda seconds: datetime.fromtimestamp(seconds, UTC).isoformat()),
    WithJsonSchema({"type": "string", "examples": ["2027-03-01T09:00Z"]}),
]
Share = Annotated[
    float,
    PlainValidator(_share),
    WithJsonSchema({"type": ["string", "number"], "examples": ["30%", 0.3]}),
]
_Count = Annotated[int, Field(ge=0, le=MAX_REPLICAS)]


class Replicas(ShortSection):
    """This section says how many replicas there may be, up to 1,000. A bare number fixes
    the count.
    """

    bare_keys = ("min", "max")
    bare_types = (int, float, str)
    bare_schema_types = ("integer",)

    min: _Count | None = None
    """At least this many replicas run: by default 1 for a service and 0 for a worker. A service
    keeps them on owned capacity, and with 0 it scales to zero.
    """
    max: Annotated[_Count, Field(ge=1)] | None = None
    """At most this many replicas run. By default it equals `min`, and is at least 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise KeyProblem(("max",), f"this is below `min`. Make it {self.min} or more.")
        return self


class Slo(Section):
    """This section sets a service's latency target."""

    p95: PositiveDuration
    """95% of requests should be answered within this time, including the wait at the gateway. A
    stream of events is timed to its first byte.
    """


class ScalingRules(Section):
    """This section says when a service adds and removes replicas. The forecast of load is always
    on.
    """

    preset: Annotated[Literal["forecast", "aws", "google"], choice("forecast", "aws", "google")] = (
        "forecast"
    )
    """`aws` also adds replicas at a queue over 25, or at a p95 over 5 s unless `slo` says
    otherwise. `google` also adds them at a queue over 5 for each replica.
    """
    queue: float | None = Field(default=None, gt=0, le=1_000_000)
    """Replicas are added when more requests than this wait, whatever the forecast says. Under the
    preset `google`, the number is for each replica.
    """
    gpu_util: Share | None = None
    """Replicas are added when GPU use is above this share, with a tolerance of 10%."""
    cooldown: Duration = 300
    """Replicas are removed only after fewer have been enough for this long, and never sooner than
    the measured start-up time. Less than 5m is accepted only where nothing but sandbox nodes can be
    rented.
    """


class KnownEvent(Section):
    """A known event is a spike in load for which replicas are started ahead of time."""

    at: Moment
    """The replicas have to be ready at this time. It is in UTC, unless it gives an offset."""
    duration: PositiveDuration
    """The spike lasts this long."""
    replicas: Annotated[_Count, Field(ge=1)]
    """At least this many replicas run during the spike."""
    every: PositiveDuration | None = None
    """The spike repeats at this interval. By default it happens once."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.every is not None and self.every <= self.duration:
            raise KeyProblem(("every",), "it would never end. Raise `replicas.min` instead.")
        return self

    def next_start(self, now: float) -> float | None:
        """Return when the current occurrence began, or else when the next one begins, if any."""
        over_s = now - self.at - self.duration
        if over_s < 0:
            return self.at
        return self.at + (over_s // self.every + 1) * self.every if self.every else None


class Baseline(Section):
    """A baseline is replicas that the team runs itself. burstlane only sends them requests."""

    urls: Several[Annotated[Text, AfterValidator(checked_url)]] = Field(default=(), max_length=100)
    """The replicas listen at these URLs. Give either this or `deployment`."""
    deployment: Annotated[Text, AfterValidator(_deployment)] | None = None
    """The replicas are the pods of this Kubernetes Deployment. It is in the team's namespace,
    unless it is written NAMESPACE/NAME.
    """
    port: int | None = Field(default=None, ge=1, le=65535)
    """The Deployment's pods listen on this port. By default it is the first port that
    they declare.
    """
    metrics_port: int | None = Field(default=None, ge=1, le=65535)
    """The replicas have their metrics on this port of their own, as Triton does on 8002."""
    pool: Name | None = None
    """The replicas count as running in this owned pool. It is needed if there are several."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.urls) == bool(self.deployment):
            raise KeyProblem((), "give either `urls` or `deployment`.")
        if self.urls and self.port:
            raise KeyProblem(("port",), "this goes with `deployment`. Put the port in each URL.")
        if len(set(self.urls)) < len(self.urls):
            raise KeyProblem(("urls",), "one is listed twice. Remove it.")
        return self
