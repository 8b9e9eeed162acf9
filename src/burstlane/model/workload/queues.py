"""This module defines the `queue` section of a worker's file."""

import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.errors import InputError
from burstlane.model.workload.queue_address import QueueAddress
from burstlane.model.yaml.documents import KeyProblem, ShortSection
from burstlane.model.yaml.fields import Duration, Name, PositiveDuration, Text, Variable

_URL = re.compile(r"[a-z][a-z0-9+]{0,19}://[A-Za-z0-9._:\[\]-]{1,300}(/[A-Za-z0-9._~/-]{0,300})?")
_SQS_URL = re.compile(r"https?://[^/]+/\d{12}/[\w-]{1,80}(\.fifo)?")
_SQS_MAX_VISIBILITY_S = 12 * 3600
_OWN_KEYS = {
    "redis": {"stream", "group", "list", "processing_list"},
    "sqs": {"region"},
    "prometheus": {"query", "in_flight_query", "age_query"},
}


def _url(value: str) -> str:
    if "@" in value:
        raise InputError("a URL is shown to others, so it can't hold a password. Use `secret`.")
    if not _URL.fullmatch(value) or ".." in value:
        raise InputError(
            f"{value[:80]!r} is not a queue's URL. Write one like redis://cache:6379/0, "
            "https://sqs.eu-west-2.amazonaws.com/123456789012/tasks or http://prometheus:9090."
        )
    return value.rstrip("/")


class QueueSpec(ShortSection):
    """This section describes the queue that workers follow. For SQS, the bare URL will do."""

    bare_keys = ("url",)

    url: Annotated[Text, AfterValidator(_url)]
    """This is the URL of the SQS queue, the Redis server or the Prometheus server. It may not hold
    a password.
    """
    type: Name | None = None
    """The queue is of this type: `sqs`, `redis` or `prometheus`. By default the URL and the other
    keys decide.
    """
    stream: Text | None = None
    """On Redis, the messages are in the stream with this key. Give either this or `list`."""
    group: Text = "burstlane"
    """On Redis, workers read the stream as this consumer group."""
    list: Text | None = None
    """On Redis, the messages are in the list with this key. Give either this or `stream`."""
    processing_list: Text | None = None
    """On Redis, workers that don't use burstlane's helper keep their messages in flight in this
    list.
    """
    region: Name | None = None
    """On SQS, the queue is in this region. It is needed only if the URL does not name one."""
    query: Text | None = None
    """On Prometheus, this query returns how many messages wait."""
    in_flight_query: Text | None = None
    """On Prometheus, this query returns how many messages are being worked on."""
    age_query: Text | None = None
    """On Prometheus, this query returns the age of the oldest message in seconds."""
    secret: Variable | None = None
    """This names the secret that holds Redis's `[user:]password`, SQS's `key-id:key`, or
    Prometheus's token.
    """

    max_age: PositiveDuration = 60
    """Workers are added so that no message waits longer than this."""
    task_time: PositiveDuration | None = None
    """One message is expected to take this long. The estimate is used until tasks have been
    measured.
    """
    concurrency: int = Field(default=1, ge=1, le=10_000)
    """One worker handles this many messages at once."""
    cooldown: Duration = 300
    """Workers are stopped only after fewer have been enough for this long."""
    poll: PositiveDuration = 5
    """The server reads the queue's length at this interval, which is at least 0.2s."""
    visibility: PositiveDuration = 60
    """A message is handed to another worker this long after its own worker dies. It is from 1s to
    12h.
    """
    max_deliveries: int = Field(default=5, ge=1, le=1000)
    """After this many tries, a message is taken out of the queue."""
    dead_letter: Text | None = None
    """A message that has used up its tries is put at this Redis key or SQS URL."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Check that the keys suit the type of the queue."""
        kind = self._kind()
        given = {
            key
            for key, field in type(self).model_fields.items()
            if getattr(self, key) != field.default
        }
        for other, keys in _OWN_KEYS.items() if kind in _OWN_KEYS else ():
            for key in sorted(given & keys) if other != kind else ():
                raise KeyProblem((key,), f"this key is for {other}, not {kind}. Remove it.")
        if kind in _OWN_KEYS and not self.url.startswith(_schemes(kind)):
            raise KeyProblem(("url",), f"for {kind}, begin it with {' or '.join(_schemes(kind))}.")
        if kind == "redis" and (self.stream is None) == (self.list is None):
            raise KeyProblem((), "give either `stream` or `list`: the key that holds the messages.")
        if kind == "prometheus" and not self.query:
            raise KeyProblem(("query",), "give the query that says how many messages wait.")
        if kind == "sqs":
            for key in ("url", "dead_letter"):
                if not _SQS_URL.fullmatch(getattr(self, key) or self.url):
                    raise KeyProblem((key,), "an SQS URL ends with /ACCOUNT/NAME. Copy it whole.")
        if not 1 <= self.visibility <= _SQS_MAX_VISIBILITY_S:
            raise KeyProblem(("visibility",), "choose from 1s to 12h.")
        if self.poll < 0.2:
            raise KeyProblem(("poll",), "the least is 0.2s.")
        if self.dead_letter and self.dead_letter in (self.url, self.stream, self.list):
            raise KeyProblem(("dead_letter",), "this is the queue itself. Name another.")
        return self

    def address(self) -> QueueAddress:
        """Return the plain record with which the server and the workers open the queue."""
        values: dict[str, Any] = {
            field.name: getattr(self, field.name) for field in fields(QueueAddress)
        }
        values["type"] = self._kind()
        return QueueAddress(**values)

    def within(self, allowed: Iterable[str]) -> bool:
        """Return whether the queue's URL is one of `allowed`, or lies below one."""
        return any(f"{self.url}/".startswith(f"{prefix.rstrip('/')}/") for prefix in allowed)

    def _kind(self) -> str:
        """Return the queue's type, as it is given or as the other keys imply."""
        if self.type:
            return self.type.lower()
        if self.url.startswith(_schemes("redis")):
            return "redis"
        if self.query:
            return "prometheus"
        if _SQS_URL.fullmatch(self.url):
            return "sqs"
        problem = "this is neither a redis:// URL nor an SQS queue's. For Prometheus, add `query`."
        raise KeyProblem(("url",), problem)


def _schemes(kind: str) -> tuple[str, str]:
    return ("redis://", "rediss://") if kind == "redis" else ("https://", "http://")
