"""This module defines the config's `alerts` and `books` sections."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Money, Name, PositiveDuration, Several, Variable, choice

_SECRET = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]{0,127})")


def secret_named(address: str) -> str | None:
    """Return `NAME` if the address is written `$NAME`, and otherwise None."""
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
    """Alerts by e-mail are sent through this mail server."""

    host: str = Field(pattern=r"^[A-Za-z0-9.:_-]{1,253}$")
    """This is the mail server's name or address."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """The mail server listens on this port. By default it is 587 for `starttls`, 465 for `tls` and
    25 for `none`.
    """
    security: Security = "starttls"
    """This says how the connection is encrypted. A password needs `starttls` or `tls`."""
    sender: Mailbox
    """Alerts come from this e-mail address."""
    user: str | None = Field(default=None, pattern=r"^[!-~]{1,300}$")
    """burstlane signs in to the mail server as this user. It needs `password_secret` too."""
    password_secret: Variable | None = None
    """This names the secret that holds the user's password."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.user is None) != (self.password_secret is None):
            raise KeyProblem((), "`user` and `password_secret` go together. Give both.")
        if self.user and self.security == "none":
            raise KeyProblem(("security",), "a password needs `starttls` or `tls`. Choose one.")
        return self


class Channel(Section):
    """A channel is one place where alerts go. It has one of `webhook`, `slack` and `email`."""

    webhook: Hook | None = None
    """Alerts are posted as JSON to this URL. Write $NAME to take the URL from a secret."""
    signing_secret: Variable | None = None
    """This names the secret with which the webhook's requests are signed."""
    slack: Hook | None = None
    """Alerts are posted to this incoming webhook of Slack. Write $NAME to take the URL from a
    secret.
    """
    email: Several[Mailbox] = Field(default=(), max_length=50)
    """Alerts are mailed to these addresses, through `alerts.smtp`."""
    teams: Several[Name] | None = None
    """The channel gets only these teams' alerts. By default it gets every alert, including the
    installation's own.
    """
    only_when_named: bool = False
    """If true, the channel gets nothing but the ends of jobs whose `notify` names it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(map(bool, (self.webhook, self.slack, self.email))) != 1:
            raise KeyProblem((), "give one of `webhook`, `slack` and `email`.")
        if self.signing_secret and not self.webhook:
            raise KeyProblem(("signing_secret",), "this key is only for a `webhook`. Remove it.")
        return self


class Alerts(Section):
    """This section says where alerts are delivered. `burstlane alerts` lists them in any case."""

    channels: dict[Name, Channel] = Field(default_factory=dict, max_length=1000)
    """Alerts are delivered to these channels, by name."""
    smtp: Smtp | None = None
    """Channels with `email` send through this mail server."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.smtp is None and any(channel.email for channel in self.channels.values()):
            raise KeyProblem(("smtp",), "e-mail needs a server. Add its `host` and `sender`.")
        return self

    def channels_for(self, team: str | None, named: str | None = None) -> list[str]:
        """Return the channels that get an alert of this team. None stands for the installation.

        An alert for a `named` channel goes only there, and only if the team may use it.
        """
        return [
            name
            for name, channel in self.channels.items()
            if channel.teams is None or team in channel.teams
            if (name == named if named else not channel.only_when_named)
        ]


class BooksSettings(Section):
    """This section says how costs are shared among teams, and when idle GPUs are reported."""

    share_owned: Sharing = "usage"
    """The cost of owned GPUs' idle time is shared among teams by GPU-hours used (`usage`), by
    `gpu_quota` (`quota`), equally (`even`), or not at all (`none`).
    """
    reserved_gpu_hour: dict[Name, Money] = Field(default_factory=dict, max_length=1000)
    """For each burst pool, this is what an hour of a reserved GPU like its own would cost. By
    default it is the `gpu_hour_cost` of the pool that it joins.
    """
    idle_gpus_after: PositiveDuration = 1800
    """GPUs that have been idle, or starved of CPU, for this long are reported as a finding."""
    stop_idle_gpus_after: PositiveDuration | None = None
    """A job's task is cancelled once all its GPUs have been idle for this long. By default it never
    is.
    """
