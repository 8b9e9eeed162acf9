"""This module sends one alert by webhook, Slack or e-mail.

No error quotes a URL, since such a URL may be a password.
"""

import hmac
import json
import smtplib
import ssl
from collections.abc import Callable
from email.message import EmailMessage
from email.utils import formatdate
from typing import Any

from burstlane import __version__
from burstlane.model.api.books import AlertView
from burstlane.model.config.books import Channel, Smtp, is_web_address, secret_named
from burstlane.model.errors import BurstlaneError
from burstlane.system import http

TIMEOUT_S = 10
_SMTP_PORTS = {"starttls": 587, "tls": 465, "none": 25}
_SLACK_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})

ReadSecret = Callable[[str], str]


class DeliveryError(BurstlaneError):
    """An alert did not reach its channel. The receiver may have said when to try again."""

    def __init__(self, message: str, retry_after_s: float = 0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def send(
    alert: AlertView, mark: str, channel: Channel, smtp: Smtp | None, secret: ReadSecret
) -> None:
    """Send an alert. `mark` is the same on every try, so that a receiver can drop a repeat."""
    if channel.webhook:
        fields = {key: value for key, value in alert.items() if key != "deliveries"}
        body, headers = json.dumps(fields).encode(), {"Idempotency-Key": mark}
        if channel.signing_secret:
            key = secret(channel.signing_secret).encode(errors="surrogateescape")
            headers["X-Burstlane-Signature"] = f"sha256={hmac.new(key, body, 'sha256').hexdigest()}"
        _post(_address(channel.webhook, secret), body, headers)
    elif channel.slack:
        # Escaped, a workload's name can neither call on a whole channel nor hide a link.
        text = f"{_title(alert)}\n{alert['message']}".translate(_SLACK_ESCAPES)
        body = json.dumps({"text": text, "mrkdwn": False}).encode()
        _post(_address(channel.slack, secret), body, {})
    elif smtp:
        _mail(_email(alert, mark, channel, smtp), smtp, secret)


def _title(alert: AlertView) -> str:
    team = f" for team {alert['team']}" if alert["team"] else ""
    return " ".join(f"burstlane: {alert['kind']} alert{team}".split())


def _address(given: str, secret: ReadSecret) -> str:
    name = secret_named(given)
    address = secret(name).strip() if name else given
    if not is_web_address(address):
        raise DeliveryError(f"the secret {name} does not hold a URL like https://host/path")
    return address


def _post(address: str, body: bytes, headers: dict[str, str]) -> None:
    """Post JSON to a URL, and raise `DeliveryError` unless it is accepted."""
    ours = {"Content-Type": "application/json", "User-Agent": f"burstlane/{__version__}"}
    try:
        # Following a redirect would turn the POST into a GET, and lose the alert with a 200.
        http.fetch(
            address, ours | headers, body, timeout_s=TIMEOUT_S, max_bytes=0, follow_redirects=False
        )
    except http.StatusError as error:
        wait = error.headers.get("Retry-After", "")
        wait_s = int(wait) if wait.isascii() and wait.isdigit() and len(wait) < 8 else 0
        raise DeliveryError(f"it answered with status {error.status}", wait_s) from None
    except OSError as error:
        raise DeliveryError(f"it can't be reached: {error}") from None
    except (http.ProtocolError, ValueError):
        raise DeliveryError("it does not speak HTTP. Check its URL") from None


def _email(alert: AlertView, mark: str, channel: Channel, smtp: Smtp) -> EmailMessage:
    message = EmailMessage()
    message["From"], message["To"] = smtp.sender, ", ".join(channel.email)
    message["Subject"], message["Date"] = _title(alert), formatdate(usegmt=True)
    message["Message-ID"] = f"<{mark}@{smtp.sender.rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    text = f"{alert['message']}\n\nRaised at {alert['at']}. `burstlane alerts` lists them all.\n"
    message.set_content(text, cte="quoted-printable")
    return message


def _mail(message: EmailMessage, smtp: Smtp, secret: ReadSecret) -> None:
    """Send an e-mail through the configured server."""
    where = (smtp.host, smtp.port or _SMTP_PORTS[smtp.security])
    # The sender's domain names us, which saves a look-up of this machine's own name.
    options: dict[str, Any] = {
        "local_hostname": smtp.sender.rpartition("@")[2],
        "timeout": TIMEOUT_S,
    }
    try:
        if smtp.security == "tls":
            options["context"] = ssl.create_default_context()
        with (smtplib.SMTP_SSL if smtp.security == "tls" else smtplib.SMTP)(
            *where, **options
        ) as session:
            if smtp.security == "starttls":
                session.starttls(context=ssl.create_default_context())
            if smtp.user and smtp.password_secret:
                session.login(smtp.user, secret(smtp.password_secret))
            refused = session.send_message(message)
    except OSError as error:
        raise DeliveryError(f"the mail server {smtp.host} failed: {error}") from None
    except UnicodeError:
        raise DeliveryError("the mail server's password has to be ASCII") from None
    if refused:
        raise PartlyDelivered(f"the mail server refused {', '.join(sorted(refused))}")


class PartlyDelivered(BurstlaneError):
    """Some of an e-mail's recipients have the alert, so it is not sent again."""
