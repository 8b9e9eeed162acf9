"""These tests deliver alerts to real HTTP and SMTP servers on loopback."""

import email
import email.policy
import hmac
import json
import socket
import ssl
from concurrent.futures import wait

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from burstlane.books import alert_sender
from burstlane.books.alert_sender import AlertSender
from burstlane.db.books import alerts
from burstlane.model.config.config import parse_config
from burstlane.model.errors import InputError
from tests.support.books import Ledger

SECRETS = {"KEY": "signing-key", "PASSWORD": "mail-password"}


class Post:
    """This raises alerts in a ledger and delivers them."""

    def __init__(self, location, channels, secrets=SECRETS, **settings):
        self.ledger = Ledger(location, alerts={"channels": channels, **settings})
        self.secrets = secrets

    def raise_alert(self, key="budget/75", message="75% is spent", team="vision"):
        self.ledger.state.log.alert(key, self.ledger.now, "budget", message, team=team)
        self.ledger.commit()

    def alert_sender(self):
        """A new one each time, as after a restart."""
        ledger = self.ledger
        return AlertSender(
            ledger.database,
            lambda: ledger.state.fleet.config.alerts,
            self.secrets.get,
            lambda: ledger.now,
        )

    def deliver(self, after_s=0):
        self.ledger.now += after_s
        wait(self.alert_sender().deliver_due())
        with self.ledger.books() as books:
            found = alerts.newest(books.connection, None, 10)
        return [
            (delivery["state"], delivery["tries"], delivery["error"])
            for a in found
            for delivery in a["deliveries"]
        ]


def test_an_alert_is_retried_until_it_arrives_and_arrives_once(location, receiver):
    post = Post(location, {"ops": {"webhook": receiver.url, "signing_secret": "KEY"}})
    receiver.answers = [(500, {}), (429, {"Retry-After": "60"}), (302, {"Location": "/moved"})]
    post.raise_alert()
    post.raise_alert()
    assert post.deliver() == post.deliver(1) == [("pending", 1, "it answered with status 500")]
    assert post.deliver(1) == post.deliver(59) == [("pending", 2, "it answered with status 429")]
    assert post.deliver(1) == [("pending", 3, "it answered with status 302")]
    assert post.deliver(8) == post.deliver(10_000) == [("delivered", 4, None)]

    assert len(receiver.requests) == 4
    assert len({request.headers["Idempotency-Key"] for request in receiver.requests}) == 1
    last = receiver.requests[-1]
    assert json.loads(last.body)["message"] == "75% is spent"
    signature = hmac.new(b"signing-key", last.body, "sha256").hexdigest()
    assert last.headers["X-Burstlane-Signature"] == f"sha256={signature}"


def test_a_try_that_one_server_has_claimed_waits_until_that_claim_ends(location, receiver):
    post = Post(location, {"ops": {"webhook": receiver.url}})
    post.raise_alert()
    with post.ledger.database.writing() as connection:
        (row,) = alerts.due(connection, post.ledger.now, 10, ())
        claims = [
            alerts.claim(connection, row, post.ledger.now + alert_sender.CLAIM_S) for _ in "ab"
        ]
    assert claims == [True, False]
    assert post.deliver(1) == [("pending", 1, None)]
    assert post.deliver(alert_sender.CLAIM_S) == [("delivered", 2, None)]
    assert len(receiver.requests) == 1


def test_slack_gets_text_and_a_team_channel_only_its_own(tmp_path, receiver):
    channels = {"vision": {"slack": "$URL", "teams": ["vision"]}}
    post = Post(tmp_path / "db", channels, {"URL": receiver.url})
    post.raise_alert("a", "<!channel> & <https://x.invalid|click>")
    post.raise_alert("b", team="speech")
    post.raise_alert("c", team=None)
    post.deliver()
    (request,) = receiver.requests
    assert json.loads(request.body)["text"] == (
        "burstlane: budget alert for team vision\n"
        "&lt;!channel&gt; &amp; &lt;https://x.invalid|click&gt;"
    )


def test_a_channel_that_stays_down_is_given_up_and_its_url_never_shown(tmp_path, receiver):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}/secret-path"
        channels = {"a": {"slack": down}, "b": {"slack": "$KEY"}, "c": {"slack": receiver.url}}
        post = Post(tmp_path / "db", channels)
        post.raise_alert()
        first = post.deliver()
        last = post.deliver(alert_sender.GIVE_UP_AFTER_S + 1)
    assert [state for state, *_ in first] == ["pending", "pending", "delivered"]
    assert [state for state, *_ in last] == ["abandoned", "abandoned", "delivered"]
    assert "secret-path" not in str(last) and "signing-key" not in str(last)


class Mailbox:
    """This keeps the e-mails that the test's SMTP server receives."""

    def __init__(self):
        self.letters = []

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("nobody"):
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.letters.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("security", ["starttls", "tls"])
def test_e_mail_goes_only_to_a_server_that_proves_itself(tmp_path, monkeypatch, security):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    mailbox = Mailbox()
    server = Controller(
        mailbox,
        "127.0.0.1",
        port,
        server_hostname="mail",
        ready_timeout=60,
        authenticator=lambda *given: AuthResult(success=given[-1].password == b"mail-password"),
        auth_required=True,
        auth_require_tls=security == "starttls",
        **{"tls_context" if security == "starttls" else "ssl_context": context},
    )
    smtp = {"host": "127.0.0.1", "port": port, "security": security, "sender": "gpus@example.org"}
    smtp |= {"user": "gpus", "password_secret": "PASSWORD"}
    channels = {"finance": {"email": ["finance@example.org", "nobody@example.org"]}}
    post = Post(tmp_path / "db", channels, smtp=smtp)
    post.raise_alert(
        message="£5 is left\r\nBcc: x@example.org", team="vision\r\nBcc: x@example.org"
    )
    server.start()
    try:
        assert "CERTIFICATE_VERIFY_FAILED" in post.deliver()[0][2]
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert post.deliver(10) == [("delivered", 2, "the mail server refused nobody@example.org")]
    finally:
        server.stop()
    (letter,) = mailbox.letters
    assert letter["Bcc"] is None and letter.get_content().startswith("£5 is left")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{channels: {a: {}}}", "give one of"),
        ("{channels: {a: {slack: 'file:///etc/passwd'}}}", "not a URL"),
        ("{channels: {a: {email: a@example.org}}}", "needs a server"),
        ("{channels: {a: {email: 'a@example.org, b'}}}", "not an e-mail address"),
        ("{channels: {a: {slack: $URL, teams: nobody}}}", "no team 'nobody'"),
        (
            "{smtp: {host: h, sender: a@b, security: none, user: u, password_secret: P}}",
            "a password needs",
        ),
    ],
)
def test_bad_channels_are_refused(text, problem):
    with pytest.raises(InputError, match=problem):
        parse_config(f"alerts: {text}", "burstlane.yaml")
