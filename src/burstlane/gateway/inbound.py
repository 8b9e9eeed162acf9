"""Reads the requests on a client's connection, and hands them on one at a time.

This and `outbound` are bare asyncio protocols. A request costs no task and no timer, and an open
stream only a few small objects.
"""

from __future__ import annotations

import asyncio
import socket
import struct
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Protocol, cast

import httptools

from burstlane.gateway.exchange import Exchange, ProxyState
from burstlane.gateway.messages import (
    CREDENTIALS,
    HOP_BY_HOP,
    MAX_HEAD_BYTES,
    HttpRequest,
    Refusal,
    without_named,
    without_our_cookies,
)

HEAD_TIMEOUT_S = 30.0
# This is longer than load balancers keep idle connections, so that they close first.
IDLE_TIMEOUT_S = 75.0
_LINGER_S = 5.0

_NOTED = HOP_BY_HOP | {
    *CREDENTIALS,
    b"content-length",
    b"cookie",
    b"expect",
    b"forwarded",
    b"host",
    b"idempotency-key",
    b"proxy-authorization",
    b"te",
    b"trailer",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-prefix",
    b"x-forwarded-proto",
    b"x-session-id",
}
_LISTS = (b"connection", b"transfer-encoding", b"x-forwarded-for")
_LONG_HEAD = Refusal(
    431, "head-too-large", f"The URL and headers are over the limit of {MAX_HEAD_BYTES:,} bytes."
)
_CROWDED = Refusal(
    503, "too-many-connections", "This gateway has all the connections that it can hold.", 1
)


class RequestRouter(ProxyState, Protocol):
    """What a client's connection needs of the proxy."""

    clients: set[ClientConnection]
    max_clients: int

    def admit(self, exchange: Exchange) -> None: ...


class ClientConnection(asyncio.Protocol):
    """A connection from a client. Its pipelined requests are answered in order."""

    transport: asyncio.Transport

    def __init__(self, proxy: RequestRouter) -> None:
        self.proxy = proxy
        self.peer = b""
        self.exchange: Exchange | None = None
        self.congested = False  # It is true while the client reads more slowly than we write.
        self._parser = httptools.HttpRequestParser(self)
        self._reading = HttpRequest()
        self._requests: deque[HttpRequest] = deque()  # The first is being answered.
        self._head_bytes = 0
        self._fruitless_bytes = 0  # This counts what was read since the parser last gave anything.
        self._fault: Refusal | None = None  # It is sent after the earlier requests' replies.
        self._raw: list[bytes] | None = None  # This holds the bytes after a WebSocket's handshake.
        self._paused = self._closing = False
        self._deadline = monotonic() + HEAD_TIMEOUT_S

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer = str((transport.get_extra_info("peername") or ("unknown",))[0]).encode()
        self.proxy.clients.add(self)
        if len(self.proxy.clients) > self.proxy.max_clients:
            self.transport.write(_CROWDED.encode(close=True))
            self.close(linger=True)

    def data_received(self, data: bytes) -> None:
        if self._closing or self._fault:
            return
        if self._raw is not None:
            self._raw.append(data)
        else:
            self._fruitless_bytes += len(data)
            self._parse(data)
            if self._fruitless_bytes > MAX_HEAD_BYTES:
                self._fault = _LONG_HEAD
        self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closing = True
        self.proxy.clients.discard(self)
        if self.exchange:
            self.exchange.client_left()
        self.exchange = None
        del self._parser  # It refers back to us, and cycles wait for the collector.

    def pause_writing(self) -> None:
        self.congested = True
        if self.exchange and self.exchange.link:
            self.exchange.link.hold(True)

    def resume_writing(self) -> None:
        self.congested = False
        if self.exchange and self.exchange.link:
            self.exchange.link.hold(False)
        asyncio.get_running_loop().call_soon(self._advance)

    # The parser's callbacks only take notes. Acting waits until all that was read is parsed, so
    # that a small request goes to its replica in one write.

    def on_message_begin(self) -> None:
        self._reading, self._head_bytes = HttpRequest(), 0
        self._deadline = monotonic() + HEAD_TIMEOUT_S

    def on_url(self, part: bytes) -> None:
        self._reading.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        """Keep a header to pass on, or note it if the gateway reads or replaces it."""
        request = self._reading
        if request.method:
            return  # A trailer, which must not pass for a header.
        self._head_bytes += len(name) + len(value) + 4
        lower = name.lower()
        if lower not in _NOTED:
            request.lines.append(b"%b: %b\r\n" % (name, value))
        elif lower == b"cookie":
            if theirs := without_our_cookies(value):
                request.lines.append(b"%b: %b\r\n" % (name, theirs))
        elif lower in _LISTS and lower in request.noted:
            request.noted[lower] += b", " + value.strip()
        else:
            request.noted[lower] = value.strip()

    def on_headers_complete(self) -> None:
        """Queue the request, unless its head has a fault that has to be refused."""
        request, parser, noted = self._reading, self._parser, self._reading.noted
        self._fruitless_bytes = 0
        request.method = parser.get_method()
        request.modern = parser.get_http_version() == "1.1"
        request.keep_alive = parser.should_keep_alive()
        coding = noted.get(b"transfer-encoding")
        request.chunked = coding is not None
        if self._fault:
            return
        if self._head_bytes + len(request.target) > MAX_HEAD_BYTES:
            self._fault = _LONG_HEAD
        elif request.method == b"CONNECT":
            self._fault = Refusal(405, "no-connect", "The gateway is not a forward proxy.")
        elif coding is not None and coding.lower() != b"chunked":
            self._fault = Refusal(501, "bad-coding", "Only `chunked` is a known Transfer-Encoding.")
        else:
            if b"connection" in noted:
                request.lines = without_named(request.lines, noted[b"connection"])
            if parser.should_upgrade():
                bodiless = not request.chunked and not int(noted.get(b"content-length", 0))
                request.websocket = bodiless and noted.get(b"upgrade", b"").lower() == b"websocket"
                if not request.websocket:
                    return  # `_parse` reads it again, as an ordinary request.
                request.keep_alive = False
            self._requests.append(request)

    def on_body(self, data: bytes) -> None:
        self._fruitless_bytes = 0
        self._reading.body.append(data)
        self._reading.size += len(data)

    def on_message_complete(self) -> None:
        self._fruitless_bytes = 0
        self._reading.complete = True

    def _parse(self, data: bytes) -> None:
        """Feed bytes to the parser. An upgrade to anything but WebSocket is ignored."""
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
                if self._fault or self._reading.websocket:
                    self._raw = [data] if data else []
                    return None
                # Java's client offers h2c with every POST, and the parser then skips the body.
                self._parser = httptools.HttpRequestParser(self)
                data = _without_upgrade(self._reading) + data
            except httptools.HttpParserError as error:
                self._fault = Refusal(400, "bad-request", f"This is not HTTP/1.1: {error}.")
                return None

    def _advance(self) -> None:
        """Act on what has been parsed: pass on more body, refuse a fault or start a request."""
        if self._closing:
            return
        if self.exchange:
            if self._fault and not self.exchange.request.complete:
                self.exchange.refuse(self._fault)
            else:
                self.exchange.pump()
        elif self._fault and not (self._requests and self._requests[0].complete):
            self.transport.write(self._fault.encode(close=True))
            self.close(linger=True)
        elif self._requests and not self.congested:
            self.exchange = Exchange(self, self._requests[0])
            self.proxy.admit(self.exchange)
        self.regulate()

    def regulate(self) -> None:
        """Read no more than can be passed on. Otherwise keep reading, to see the client leave."""
        exchange = self.exchange
        full = not self._closing and (
            len(self._requests) > 1
            or bool(self._raw)
            or (exchange.full if exchange else bool(self._requests))
        )
        if full != self._paused and not self.transport.is_closing():
            self._paused = full
            (self.transport.pause_reading if full else self.transport.resume_reading)()

    def take_raw(self) -> bytes:
        """Return and forget the bytes that have come since a WebSocket's handshake."""
        data, self._raw = b"".join(self._raw or ()), []
        return data

    def answered(self, *, close: bool) -> None:
        """Close or go on to the next request, once the exchange has written all that it will."""
        request, self.exchange = self._requests.popleft(), None
        if close or self.proxy.leaving:
            return self.close(linger=not request.complete or bool(self._requests))
        self._deadline = monotonic() + IDLE_TIMEOUT_S
        if self._requests or self._fault or self._paused:
            asyncio.get_running_loop().call_soon(self._advance)
        return None

    def close(self, *, linger: bool = False) -> None:
        """Close the connection. With `linger`, first read and discard what the client sends.

        Closing on unread bytes resets the connection, which can lose the reply.
        """
        self._closing = True
        self._deadline = monotonic() + (_LINGER_S if linger else IDLE_TIMEOUT_S)
        if self.transport.is_closing():
            return
        if not linger:
            self.transport.close()
            return
        self.regulate()
        if self.transport.can_write_eof():
            with suppress(OSError):  # The client may have just gone.
                self.transport.write_eof()

    def reset(self) -> None:
        """End the connection with a reset, which no client takes for the end of a reply."""
        self._closing = True
        with suppress(OSError, AttributeError):  # The client may have just gone.
            connection = self.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.transport.abort()

    def check(self, now: float) -> None:
        """Enforce the time limit of the current exchange, or else of the idle connection."""
        if self.exchange:
            self.exchange.check(now)
        elif now > self._deadline:
            self.transport.abort()


def _without_upgrade(request: HttpRequest) -> bytes:
    """Return the request's head as the client would have sent it with no offer to upgrade."""
    noted = request.noted | {b"connection": b"keep-alive" if request.keep_alive else b"close"}
    noted.pop(b"upgrade", None)
    return b"%b %b HTTP/1.%d\r\n%b%b\r\n" % (
        request.method,
        request.target,
        request.modern,
        b"".join(request.lines),
        b"".join(b"%b: %b\r\n" % pair for pair in noted.items()),
    )
