"""These HTTP requests reuse connections that are kept alive, from any number of threads.

A new connection costs two or three round trips and starts slowly, which over a long link is more
than a chunk of a file takes.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from burstlane.storage.backends.servers import trusting
from burstlane.storage.store import Data
from burstlane.system import http

TIMEOUT_S = 120
# S3 hangs up on an idle connection after about 20 seconds, and our server after 30.
_MAX_IDLE_S = 10


class UnreachableError(Exception):
    """The request got no answer. It may or may not have been carried out."""


class NoConnectionError(UnreachableError):
    """No connection was made, because nothing listens there or a firewall said no."""


class _Host(NamedTuple):
    """Identifies the connections that may stand in for one another."""

    scheme: str
    address: str
    authorities: str | None


class _IdleConnections:
    """Keeps connections between requests, for as long as the other end is likely to."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Start afresh, as a forked child must: it would read its parent's replies."""
        self._lock = threading.Lock()
        self._idle: dict[_Host, list[tuple[float, http.Connection]]] = {}

    def take(self, host: _Host) -> http.Connection | None:
        with self._lock:
            idle = self._idle.get(host, [])
            while idle and idle[0][0] < time.monotonic() - _MAX_IDLE_S:
                idle.pop(0)[1].close()
            return idle.pop()[1] if idle else None

    def keep(self, host: _Host, connection: http.Connection) -> None:
        with self._lock:
            self._idle.setdefault(host, []).append((time.monotonic(), connection))


_idle = _IdleConnections()
os.register_at_fork(after_in_child=_idle.forget)


def send(
    method: str,
    url: str,
    headers: Mapping[str, str],
    parts: Sequence[Data] = (),
    *,
    authorities: str | None = None,
    timeout_s: float = TIMEOUT_S,
    proxy: str | None = None,
) -> http.HttpReply:
    """Send one request whose body is `parts`. The timeout is for each step, not for the whole."""
    to = urlsplit(url)
    host, path = _Host(to.scheme, to.netloc, authorities), http.target_of(url)
    if proxy:  # It is given the whole URL in plain HTTP, and adds TLS itself.
        host, path = _Host("http", proxy, None), url
    length = sum(memoryview(part).nbytes for part in parts)
    headers = {**headers, "Content-Length": str(length)}
    while True:
        kept = _idle.take(host)
        connection = kept or _connect(host, timeout_s)
        try:
            if kept:
                kept.sock.settimeout(timeout_s)
            reply = http.exchange(connection, method, path, headers, iter(parts))
        except BaseException as error:
            connection.close()
            if not isinstance(error, http.REQUEST_ERRORS):
                raise
            # The other end may have closed a kept connection, which says nothing about a new one.
            if kept and "timed out" not in str(error):
                continue
            kind = (
                NoConnectionError if isinstance(error, ConnectionRefusedError) else UnreachableError
            )
            raise kind(f"{to.netloc} does not answer ({error})") from None
        # After a refusal, a part of the body may still be unread.
        if connection.sock is None or reply.status >= 300:
            connection.close()
        else:
            _idle.keep(host, connection)
        return reply


def _connect(host: _Host, timeout_s: float) -> http.Connection:
    trust = trusting(host.authorities) if host.scheme == "https" else None
    return http.connect(f"{host.scheme}://{host.address}", timeout_s, trust=trust)
