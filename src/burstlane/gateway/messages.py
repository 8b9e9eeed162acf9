"""HTTP messages as the gateway holds them, and the replies that it makes itself."""

import json
from dataclasses import dataclass
from http import HTTPStatus

MAX_HEAD_BYTES = 65_536

# These describe one connection, not the message, so they are never passed on as they came.
HOP_BY_HOP = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
)
CREDENTIALS = (b"authorization", b"x-api-key", b"api-key")
_IDEMPOTENT = frozenset({b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"PUT", b"DELETE"})
_TAKE_BODIES = frozenset({b"POST", b"PUT", b"PATCH"})
# The dashboard's. A browser sends them to every port of a host, and so to a gateway on it.
OUR_COOKIES = b"burstlane-"
_USUAL_CONNECTION = (b"keep-alive", b"close", b"upgrade")


class HttpRequest:
    """A client's request, which is filled in as it arrives.

    `noted` holds the headers that the gateway reads or replaces, and `lines` all the others.
    """

    __slots__ = (
        "body",
        "chunked",
        "complete",
        "keep_alive",
        "lines",
        "method",
        "modern",
        "noted",
        "size",
        "target",
        "websocket",
    )

    def __init__(self) -> None:
        self.method = self.target = b""
        self.lines: list[bytes] = []
        self.noted: dict[bytes, bytes] = {}
        self.body: list[bytes] = []
        self.size = 0
        self.modern = True  # The client speaks HTTP/1.1, so it understands chunks.
        self.keep_alive = self.chunked = self.websocket = self.complete = False

    @property
    def repeatable(self) -> bool:
        """Return whether sending the request twice does no more than sending it once."""
        return self.method in _IDEMPOTENT or bool(self.noted.get(b"idempotency-key"))

    def may_be_unread(self, status: int) -> bool:
        """Return whether a replica that gave this status may have left the body unread.

        Simple servers know no chunks, and skip a body that they refuse or don't expect. They would
        take it for the start of the next caller's request.
        """
        unexpected = status >= 300 or self.method not in _TAKE_BODIES
        return self.chunked or (unexpected and self.size > 0)


@dataclass(frozen=True)
class Refusal:
    """An error that the gateway itself sends to a client."""

    status: int
    code: str
    message: str
    retry_after_s: int | None = None

    def encode(self, *, close: bool, head_only: bool = False) -> bytes:
        # OpenAI's shape, so that its clients show the message.
        error = {"message": self.message, "type": "gateway_error", "code": self.code}
        headers = b""
        if self.retry_after_s is not None:
            headers += b"Retry-After: %d\r\n" % self.retry_after_s
        if self.status == HTTPStatus.UNAUTHORIZED:
            headers += b"WWW-Authenticate: Bearer\r\n"
        body = json.dumps({"error": error}).encode()
        return own_reply(self.status, body, close=close, head_only=head_only, headers=headers)


def own_reply(
    status: int,
    body: bytes,
    *,
    close: bool,
    head_only: bool = False,
    headers: bytes = b"",
    kind: bytes = b"application/json",
) -> bytes:
    """Return the bytes of a whole reply that the gateway makes itself."""
    return (
        b"HTTP/1.1 %d %b\r\nContent-Type: %b\r\nContent-Length: %d\r\n"
        b"X-Content-Type-Options: nosniff\r\nConnection: %b\r\n%b\r\n%b"
    ) % (
        status,
        HTTPStatus(status).phrase.encode(),
        kind,
        len(body),
        b"close" if close else b"keep-alive",
        headers,
        b"" if head_only else body,
    )


def without_named(lines: list[bytes], connection: bytes) -> list[bytes]:
    """Drop the headers that a `Connection` header declares to be for this hop only."""
    connection = connection.lower()
    if connection in _USUAL_CONNECTION:
        return lines
    named = {name.strip() for name in connection.split(b",")}
    return [line for line in lines if line.partition(b":")[0].lower() not in named]


def without_our_cookies(header: bytes) -> bytes:
    """Return a Cookie header without the dashboard's cookies, which no replica may see."""
    kept = (cookie for cookie in header.split(b";") if not cookie.lstrip().startswith(OUR_COOKIES))
    return b";".join(kept).strip()


def chunk(data: bytes) -> bytes:
    """Frame the data as one chunk of a chunked body."""
    return b"%x\r\n%b\r\n" % (len(data), data)
