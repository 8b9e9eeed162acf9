"""The `queue` section of a worker's file."""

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
    """The queue that workers follow. For SQS, the bare URL will do."""

    bare_keys = ("url",)

    url: Annotated[Text, AfterValidator(_url)]
    type: Name | None = None
    """`sqs`, `redis` or `prometheus`. By default, what the URL and the keys imply."""
    stream: Text | None = None
    """Redis: the stream's key."""
    group: Text = "burstlane"
    """Redis: the stream's consumer group."""
    list: Text | None = None
    """Redis: the list's key."""
    processing_list: Text | None = None
    """Redis: where workers that don't use the helper keep the messages in flight."""
    region: Name | None = None
    """SQS: needed only if the URL does not name it."""
    query: Text | None = None
    """Prometheus: how many messages wait."""
    in_flight_query: Text | None = None
    age_query: Text | None = None
    """Prometheus: the oldest message's age in seconds."""
    secret: Variable | None = None
    """The secret with Redis's `[user:]password`, SQS's `key-id:key`, or Prometheus's token."""

    max_age: PositiveDuration = 60
    """How long a message should wait at most."""
    task_time: PositiveDuration | None = None
    """An estimate, used until tasks have been measured."""
    concurrency: int = Field(default=1, ge=1, le=10_000)
    """How many messages one worker has in hand at once."""
    cooldown: Duration = 300
    """How long fewer workers must have been enough before some are stopped."""
    poll: PositiveDuration = 5
    visibility: PositiveDuration = 60
    """How long after its worker dies a message is handed to another."""
    max_deliveries: int = Field(default=5, ge=1, le=1000)
    """After this many tries a message is set aside."""
    dead_letter: Text | None = None
    """The key or URL where it is then put."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        kind = self._kind()
        given = {
            key for key, it in type(self).model_fields.items() if getattr(self, key) != it.default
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
        values: dict[str, Any] = {it.name: getattr(self, it.name) for it in fields(QueueAddress)}
        values["type"] = self._kind()
        return QueueAddress(**values)

    def within(self, allowed: Iterable[str]) -> bool:
        """Whether the URL is one of these, or lies below one."""
        return any(f"{self.url}/".startswith(f"{it.rstrip('/')}/") for it in allowed)

    def _kind(self) -> str:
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
