"""This module sends the client's requests, with the standard library so that it imports fast."""

import json
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlsplit

from burstlane.client import _logins as logins
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import BurstlaneError, InputError, NotFoundError
from burstlane.storage.backends.servers import pinning
from burstlane.system import http

_TIMEOUT_S = 90
_HEALTH_CHECK_S = 3
# A request that is over a rate limit waits at most this long in all.
_THROTTLED_S = 60
_MAX_SERVERS = 16
_PIECE_BYTES = 256 * 1024


class ServerAwayError(BurstlaneError):
    """The server could not be reached. A submission may be sent again with the same key."""


class CodeMissingError(BurstlaneError):
    """The server needs the workload's code or environment to be uploaded first."""


class NotRunningError(BurstlaneError):
    """There is no attempt to look inside now, but the workload may have one later."""


_ERRORS = {
    404: NotFoundError,
    409: CodeMissingError,
    413: InputError,
    422: InputError,
    425: NotRunningError,
}
# These come from a proxy with no server behind it, or a server whose database or store is away.
_AWAY = (502, 503, 504)
_STALLED, _TOO_MANY = 408, 429


def own_home() -> AppFolder:
    return AppFolder(os.environ.get("BURSTLANE_HOME"))


class Transport:
    """A transport sends requests to whichever server answers. Each thread keeps one connection."""

    def __init__(self, url: str | None, token: str | None, home: AppFolder) -> None:
        self._url, self._token, self._home = url, token, home
        self._local = threading.local()
        self._failed_at: dict[str, float] = {}
        self.on_progress: Callable[[int, int], None] | None = None  # bytes sent, of how many
        # Given a method and a path, this returns the authorization to send in place of a token.
        self.prove: Callable[[str, str], str] | None = None

    def lacks_token(self) -> bool:
        """Return whether a server is named, and there is no token for it."""
        return bool(self._url) and not any(link.token for link in self._links())

    def json(self, method: str, path: str, body: object = None) -> Any:
        with self.open(method, path, None if body is None else json.dumps(body).encode()) as reply:
            return json.loads(reply.read())

    @contextmanager
    def open(self, method: str, path: str, body: bytes | None = None) -> Iterator[http.Response]:
        """Yield a successful reply. Any failure is raised as one of burstlane's errors."""
        try:
            reply = self._send_in_turn(method, path, body)
            if reply.status >= 300:
                raise _error_in(reply)
            yield reply
        except (ConnectionError, TimeoutError, http.ProtocolError) as error:
            self.close()
            raise self._away(error) from None
        except BaseException:
            self.close()
            raise

    def upgrade(self, path: str, headers: dict[str, str], protocol: str) -> socket.socket:
        """Return a connection of its own to whichever server answers, switched to a protocol."""
        links = self._links()

        def switch(link: _Link) -> socket.socket:
            with closing(link.connection):
                if not link.alone:
                    link.check_health()
                signed = headers | {"Authorization": f"Bearer {link.token}"}
                reply = http.upgrade(link.connection, f"{link.prefix}/v1{path}", signed, protocol)
                if isinstance(reply, socket.socket):
                    return reply
                if reply.status in _AWAY and link is not links[-1]:
                    raise ConnectionError(_error_in(reply))
                raise _error_in(reply)

        try:
            return http.first_answer(links, switch)
        except http.AllServersFailedError as failed:
            raise self._most_telling(failed.errors) from None

    def close(self) -> None:
        if kept := vars(self._local).pop("kept", None):
            kept.connection.close()

    def _send_in_turn(self, method: str, path: str, body: bytes | None) -> http.Response:
        """Send a request, and wait and send it again while the server says to slow down."""
        waited_s = 0
        while (reply := self._send(method, path, body)).status == _TOO_MANY:
            retry_after = reply.getheader("Retry-After", "")
            pause_s = max(int(retry_after[:9]), 1) if retry_after.isdecimal() else 1
            if (waited_s := waited_s + pause_s) > _THROTTLED_S:
                break
            reply.read()
            time.sleep(pause_s)
        return reply

    def _send(self, method: str, path: str, body: bytes | None) -> http.Response:
        """Send a request to whichever server answers. Every request is safe to send again."""
        # A kept connection may have gone stale, so its server gets a second try on a new one.
        if kept := getattr(self._local, "kept", None):
            try:
                return self._exchange(kept, method, path, body, last=kept.alone)
            except http.REQUEST_ERRORS as error:
                self.close()
                if isinstance(error, TimeoutError) and kept.alone:
                    raise self._away(error) from None
        links = self._links()

        def send_to(link: _Link) -> http.Response:
            self._local.kept = link
            try:
                return self._exchange(link, method, path, body, last=link is links[-1])
            except http.REQUEST_ERRORS:
                self.close()
                raise

        try:
            return http.first_answer(links, send_to)
        except http.AllServersFailedError as failed:
            raise self._most_telling(failed.errors) from None

    def _most_telling(self, errors: list[Exception]) -> BurstlaneError:
        """Return the error to show when every server failed. Trouble with TLS says the most."""
        for error in reversed(errors):
            if isinstance(error, ssl.SSLCertVerificationError):
                return BurstlaneError(
                    f"The server's certificate is not trusted: {error.verify_message.rstrip('.')}. "
                    "Use the name that it was issued for. If a private authority signed it, set "
                    "BURSTLANE_CA_FILE to that authority's certificate."
                )
        tls_errors = (error for error in errors if isinstance(error, ssl.SSLError))
        return self._away(next(tls_errors, errors[-1] if errors else None))

    def _exchange(
        self, link: "_Link", method: str, path: str, body: bytes | None, *, last: bool
    ) -> http.Response:
        """Send a request to one server. Unless it is the `last`, a 502 to 504 counts as
        no answer.
        """
        headers = {"Authorization": f"Bearer {link.token}", "Content-Type": "application/json"}
        if self.prove:
            headers["Authorization"] = self.prove(method, f"/v1{path}")
        try:
            if link.connection.sock is None and not link.alone:
                link.check_health()
            content: bytes | Iterator[memoryview] | None = body
            if body and len(body) > _PIECE_BYTES and self.on_progress:
                headers["Content-Length"] = str(len(body))
                content = _in_pieces(body, self.on_progress)
            link.connection.request(method, f"{link.prefix}/v1{path}", content, headers)
            if not link.alone:
                link.wait_for_reply()
            reply = link.connection.getresponse()
            if reply.status in _AWAY and not last:
                raise ConnectionError(_error_in(reply))
        except OSError:
            self._failed_at[link.url] = time.monotonic()
            raise
        return reply

    def _links(self) -> list["_Link"]:
        """Return an unopened link to each server, with those that have lately failed last."""
        try:
            embedded = json.loads(self._home.address.read_text())
        except (OSError, ValueError):
            embedded = {}
        own = [embedded["url"], *embedded.get("others", ())] if embedded else []
        urls = [url.strip().rstrip("/") for url in self._url.split(",")] if self._url else own
        if len(urls) > _MAX_SERVERS:
            raise InputError(f"That is over {_MAX_SERVERS} servers' URLs. Name fewer.")
        links = []
        for url in sorted(urls, key=lambda candidate: self._failed_at.get(candidate, 0)):
            # The embedded server's token goes to no other server.
            ours = url in own or url == embedded.get("public")
            token = self._token or (self._url and logins.token_for(self._home, url))
            token = token or (self._home.token.read_text() if ours else "")
            trust = None
            if url == embedded.get("url") and embedded.get("certificate"):
                trust = pinning(embedded["certificate"])
            elif url.lower().startswith("https:"):
                trust = _trusting(embedded.get("ca") if ours else None)
            links.append(_Link(url, token.strip(), trust, alone=len(urls) == 1))
        return links

    def _away(self, error: Exception | None) -> ServerAwayError:
        if self._url:
            return ServerAwayError(f"Can't reach the server at {self._url}: {error}.")
        return ServerAwayError(f"No server answers in {self._home.path}. Start it: `burstlane up`.")


class _Link:
    """A link is a connection to one server. `alone` means that there is no other to turn to."""

    def __init__(self, url: str, token: str, trust: ssl.SSLContext | None, *, alone: bool) -> None:
        self.url, self.token, self.alone = url, token, alone
        self._trust = trust
        if not (token.isascii() and token.isprintable()):
            raise InputError("The token has characters that no token has. Copy it again.")
        try:
            self._parts = urlsplit(url)
            if self._parts.scheme not in ("http", "https"):
                raise ValueError
            self.prefix, self.connection = self._parts.path, self._connection(_TIMEOUT_S)
        except (ValueError, http.ProtocolError):
            raise InputError(
                f"{url[:200]!r} is not a server's URL. Write it like https://host:port."
            ) from None

    def check_health(self) -> None:
        """Raise an error unless the server answers. A frozen one's system still accepts
        connections.
        """
        with closing(self._connection(_HEALTH_CHECK_S)) as probe:
            http.exchange(probe, "GET", f"{self.prefix}/healthz")

    def wait_for_reply(self) -> None:
        """Some answers take a minute, so ask meanwhile whether the server is still there."""
        waiting, deadline = select.poll(), time.monotonic() + _TIMEOUT_S
        waiting.register(self.connection.sock, select.POLLIN)
        while not waiting.poll(1000):
            self.check_health()
            if time.monotonic() > deadline:
                raise TimeoutError("timed out")

    def _connection(self, timeout_s: float) -> http.Connection:
        return http.connect(self.url, timeout_s, trust=self._trust)


def _trusting(ca: str | None) -> ssl.SSLContext:
    """Return a TLS context that trusts `ca` and BURSTLANE_CA_FILE, or else the system's list."""
    file = os.environ.get("BURSTLANE_CA_FILE") or None
    try:
        return ssl.create_default_context(cafile=file, cadata=ca or None)
    except OSError as error:
        raise InputError(
            f"Can't read certificates from BURSTLANE_CA_FILE, {file}: {error.strerror}. "
            "Name a PEM file."
        ) from None


def _error_in(reply: http.Response) -> BurstlaneError:
    try:
        message = json.loads(reply.read())["error"]
    except (ValueError, KeyError, TypeError):
        message = f"The server answered {reply.status} {reply.reason}. Its log says more."
    otherwise = ServerAwayError if reply.status in (*_AWAY, _STALLED) else BurstlaneError
    return _ERRORS.get(reply.status, otherwise)(message)


def _in_pieces(body: bytes, on_progress: Callable[[int, int], None]) -> Iterator[memoryview]:
    for start in range(0, len(body), _PIECE_BYTES):
        yield memoryview(body)[start : start + _PIECE_BYTES]
        on_progress(min(start + _PIECE_BYTES, len(body)), len(body))
