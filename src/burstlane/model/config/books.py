"""The `alerts` and `books` sections of the config."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Money, Name, PositiveDuration, Several, Variable, choice

_SECRET = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]{0,127})")


def secret_named(address: str) -> str | None:
    """`NAME`, if the address is written `$NAME`."""
    found = _SECRET.fullmatch(address)
    return found[1] if found else None


def is_web_address(value: str) -> bool:
    try:
        parts = urlsplit(value)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(whole and "@" not in parts.netloc and re.fullmatch(r"[!-~]{1,2000}", value))


def _hook(value: str) -> str:
    if not secret_named(value) and not is_web_address(value):
        # The value is not quoted: such a URL is itself a password.
        raise InputError(
            "this is not a URL. Write one like https://host/path, with no user or spaces, "
            "or $NAME for a secret that holds it."
        )
    return value


def _mailbox(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9.!#$%&'*+/=?^_`{|}~-]{1,64}@[A-Za-z0-9.-]{1,253}", value):
        raise InputError(f"{value[:80]!r} is not an e-mail address. Write one like a@example.org.")
    return value


Hook = Annotated[str, AfterValidator(_hook)]
Mailbox = Annotated[str, AfterValidator(_mailbox)]
Security = Annotated[Literal["starttls", "tls", "none"], choice("starttls", "tls", "none")]
Sharing = Annotated[
    Literal["usage", "quota", "even", "none"], choice("usage", "quota", "even", "none")
]


class Smtp(Section):
    """The server that takes our e-mail."""

    host: str = Field(pattern=r"^[A-Za-z0-9.:_-]{1,253}$")
    port: int | None = Field(default=None, ge=1, le=65535)
    """By default 587, 465 or 25, by `security`."""
    security: Security = "starttls"
    sender: Mailbox
    user: str | None = Field(default=None, pattern=r"^[!-~]{1,300}$")
    password_secret: Variable | None = None
    """The name of the secret that holds the password."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.user is None) != (self.password_secret is None):
            raise KeyProblem((), "`user` and `password_secret` go together. Give both.")
        if self.user and self.security == "none":
            raise KeyProblem(("security",), "a password needs `starttls` or `tls`. Choose one.")
        return self


class Channel(Section):
    """One place where alerts go."""

    webhook: Hook | None = None
    """A URL that takes JSON, or $NAME for a secret that holds it."""
    signing_secret: Variable | None = None
    """The name of a secret with which the webhook's requests are signed."""
    slack: Hook | None = None
    """An incoming webhook's URL, or $NAME for a secret that holds it."""
    email: Several[Mailbox] = Field(default=(), max_length=50)
    teams: Several[Name] | None = None
    """Only these teams' alerts. By default every alert, the installation's own too."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.webhook, self.slack, self.email))) != 1:
            raise KeyProblem((), "give one of `webhook`, `slack` and `email`.")
        if self.signing_secret and not self.webhook:
            raise KeyProblem(("signing_secret",), "this key is only for a `webhook`. Remove it.")
        return self


class Alerts(Section):
    """Where alerts are delivered. `burstlane alerts` lists them in any case."""

    channels: dict[Name, Channel] = Field(default_factory=dict, max_length=1000)
    smtp: Smtp | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.smtp is None and any(it.email for it in self.channels.values()):
            raise KeyProblem(("smtp",), "e-mail needs a server. Add its `host` and `sender`.")
        return self

    def channels_for(self, team: str | None) -> list[str]:
        return [name for name, it in self.channels.items() if it.teams is None or team in it.teams]


class BooksSettings(Section):
    """How costs are shared, and what findings go by."""

    share_owned: Sharing = "usage"
    """How owned GPUs' idle time is shared: by GPU-hours used, by `gpu_quota`, evenly, or not."""
    reserved_gpu_hour: dict[Name, Money] = Field(default_factory=dict, max_length=1000)
    """By burst pool: what a reserved GPU like its own would cost. By default, the `gpu_hour_cost`
    of the pool that it joins."""
    idle_gpus_after: PositiveDuration = 1800
    """How long GPUs are idle, or starved of CPU, before it is a finding."""
    stop_idle_gpus_after: PositiveDuration | None = None
    """Cancels a job's task whose GPUs have all been idle for this long. By default, never."""
