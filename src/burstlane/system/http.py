"""Outgoing HTTP requests. No other module imports `http.client` or `urllib.request`.

It stands on the standard library, because nodes and jobs have nothing else, and because everyday
commands must start quickly. Most callers need only `send`. `fetch` is for other people's web
services, and `connect` and `exchange` are for callers that keep a connection or stream a body.
"""

import http.client
import socket
import ssl
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from email.message import Message
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

Connection = http.client.HTTPConnection
Response = http.client.HTTPResponse
# The other end does not speak HTTP, or the URL can't be used.
ProtocolError = http.client.HTTPException
# A request that gets no reply raises one of these.
REQUEST_ERRORS = (OSError, ProtocolError)

Body = bytes | str | Iterable[Any] | None
# A function that opens a TCP connection, given the URL's host and port.
Dial = Callable[[str, int], socket.socket]

_Server = TypeVar("_Server")
_Answer = TypeVar("_Answer")


class HttpReply(NamedTuple):
    """A reply whose body has been read."""

    status: int
    body: bytes
    headers: Message

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")


class StatusError(OSError):
    """A web service answered `fetch` with a status other than success."""

    def __init__(self, status: int, reason: str, headers: Message) -> None:
        super().__init__(f"HTTP Error {status}: {reason}")
        self.status, self.headers = status, headers


class AllServersFailedError(Exception):
    """No server gave an answer. `errors` holds what each one raised, in the order tried."""

    def __init__(self, errors: list[Exception]) -> None:
        super().__init__(errors)
        self.errors = errors


def send(
    method: str,
    url: str,
    headers: Mapping[str, str] | None = None,
    body: Body = None,
    *,
    timeout_s: float,
    max_bytes: int | None = None,
) -> HttpReply:
    """Send one request on a new connection, and return the reply, whatever its status.

    It follows no redirect and uses no proxy, so a token in the headers reaches only the URL's
    host. The timeout is for each step, and a body longer than `max_bytes` is cut there.
    """
    with closing(connect(url, timeout_s)) as connection:
        return exchange(connection, method, target_of(url), headers, body, max_bytes=max_bytes)


def fetch(
    url: str,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    *,
    timeout_s: float,
    max_bytes: int | None = None,
    method: str | None = None,
    use_proxy: bool = True,
    follow_redirects: bool = True,
) -> bytes:
    """Call a web service as a browser would, and return the body of its reply.

    The method is GET, or POST if there is a body. The proxy is the one that the environment names.
    Raises StatusError unless the service answers with success.
    """
    with open_url(
        url,
        headers,
        body,
        timeout_s=timeout_s,
        method=method,
        use_proxy=use_proxy,
        follow_redirects=follow_redirects,
    ) as reply:
        return reply.read(max_bytes)


def open_url(
    url: str,
    headers: Mapping[str, str] | None = None,
    body: bytes | None = None,
    *,
    timeout_s: float,
    method: str | None = None,
    use_proxy: bool = True,
    follow_redirects: bool = True,
    trust: ssl.SSLContext | None = None,
) -> Response:
    """Call a web service as `fetch` does, and return its reply unread. The caller closes it."""
    # These are slow to import, and the client never needs them.
    import urllib.error
    import urllib.request

    redirects = urllib.request.HTTPRedirectHandler()
    if not follow_redirects:
        redirects.redirect_request = lambda *_: None  # type: ignore[method-assign]
    proxies = urllib.request.ProxyHandler(None if use_proxy else {})
    request = urllib.request.Request(url, body, dict(headers or {}), method=method)
    opener = urllib.request.build_opener(
        proxies, redirects, urllib.request.HTTPSHandler(context=trust)
    )
    try:
        reply: Response = opener.open(request, None, timeout_s)
        return reply
    except urllib.error.HTTPError as error:
        with error:
            raise StatusError(error.code, error.reason, error.headers) from None
    except urllib.error.URLError as error:
        cause = error.reason
        raise (cause if isinstance(cause, OSError) else OSError(cause)) from None


def connect(
    url: str, timeout_s: float, *, trust: ssl.SSLContext | None = None, dial: Dial | None = None
) -> Connection:
    """Return a connection to the URL's host. It opens at its first request.

    `trust` says whose certificates to accept, if not the system's authorities'. With `dial`, the
    connection opens at once, on that function's socket. Wherever the socket leads, the
    certificate has to be that of the URL's host.
    """
    try:
        parts = urlsplit(url)
        is_secure, host, port = parts.scheme == "https", parts.hostname or "", parts.port
    except ValueError as error:
        raise http.client.InvalidURL(str(error)) from None
    if port is None:
        port = 443 if is_secure else 80
    connection: Connection
    if is_secure:
        trust = trust or ssl.create_default_context()
        connection = http.client.HTTPSConnection(host, port, timeout=timeout_s, context=trust)
    else:
        trust, connection = None, Connection(host, port, timeout=timeout_s)
    if dial:
        plain = dial(host, port)
        connection.sock = trust.wrap_socket(plain, server_hostname=host) if trust else plain
    return connection


def exchange(
    connection: Connection,
    method: str,
    target: str,
    headers: Mapping[str, str] | None = None,
    body: Body = None,
    *,
    max_bytes: int | None = None,
    reply_timeout_s: float | None = None,
) -> HttpReply:
    """Send a request on a connection, and read the reply.

    `reply_timeout_s` replaces the connection's timeout once the request has been sent, for a
    server that is quick to reach but slow to answer.
    """
    connection.request(method, target, body, headers or {})
    if reply_timeout_s is not None:
        connection.sock.settimeout(reply_timeout_s)
    response = connection.getresponse()
    return HttpReply(response.status, response.read(max_bytes), response.headers)


def upgrade(
    connection: Connection, target: str, headers: Mapping[str, str], protocol: str
) -> socket.socket | Response:
    """Ask to switch protocols. Return the socket if the server agrees, and else its reply.

    The caller has to speak first, since what follows the reply at once would be lost.
    """
    connection.request(
        "POST", target, None, {**headers, "Connection": "upgrade", "Upgrade": protocol}
    )
    response = connection.getresponse()
    if response.status != http.HTTPStatus.SWITCHING_PROTOCOLS or connection.sock is None:
        return response
    response.close()
    switched: socket.socket = connection.sock
    connection.sock = None
    return switched


def target_of(url: str) -> str:
    """Return the URL's path and query, as the first line of a request names them."""
    parts = urlsplit(url)
    return (parts.path or "/") + (f"?{parts.query}" if parts.query else "")


def first_answer(
    servers: Iterable[_Server],
    call: Callable[[_Server], _Answer],
    failures: tuple[type[Exception], ...] = REQUEST_ERRORS,
) -> _Answer:
    """Call each server in turn, and return the first answer. The call must be safe to repeat.

    A server is passed over if its call raises one of `failures`. If all are, this raises
    AllServersFailedError.
    """
    errors: list[Exception] = []
    for server in servers:
        try:
            return call(server)
        except failures as error:
            errors.append(error)
    raise AllServersFailedError(errors)
