"""Reads one reply at a time from a replica's connection, and frames it for the client."""

from __future__ import annotations

import asyncio
from typing import Protocol, cast

import httptools

from burstlane.gateway.messages import (
    HOP_BY_HOP,
    MAX_HEAD_BYTES,
    OUR_COOKIES,
    HttpRequest,
    chunk,
    without_named,
)
from burstlane.gateway.usage import UsageReader

_REPLACED = HOP_BY_HOP | {b"content-length", b"location"}
_NOTED = _REPLACED | {b"content-type", b"content-encoding"}
_STREAMS = (b"text/event-stream", b"application/x-ndjson")
_TAIL_BYTES = 20


class ReplicaReply:
    """A replica's reply, as far as it has arrived."""

    __slots__ = (
        "chunked",
        "close",
        "complete",
        "has_body",
        "lines",
        "noted",
        "out",
        "reason",
        "reusable",
        "status",
        "stream",
        "tail",
        "until_closed",
        "usage",
    )

    def __init__(self) -> None:
        self.status = 0  # It stays zero until the final head has been read.
        self.reason = b""
        self.lines: list[bytes] = []  # These are the headers, and later the trailers.
        self.noted: dict[bytes, bytes] = {}
        self.out: list[bytes] = []  # These bytes are ready for the client.
        self.usage: UsageReader | None = None
        self.chunked = self.close = False  # Both describe the client's side.
        self.stream = self.until_closed = self.reusable = self.has_body = self.complete = False
        self.tail = b""  # These are the last bytes of a stream's body.

    @property
    def said_done(self) -> bool:
        """Return whether the stream has sent OpenAI's last event.

        OpenAI's clients hang up at that event, without waiting for the end of the body.
        """
        return self.tail.rstrip().endswith((b"data: [DONE]", b"data:[DONE]"))


class ReplyReceiver(Protocol):
    """What a replica's connection needs of the exchange that it carries."""

    request: HttpRequest

    @property
    def ends_connection(self) -> bool: ...

    def relay(self, reply: ReplicaReply) -> None: ...

    def broken(self, how: str) -> None: ...

    def relocated(self, location: bytes) -> bytes: ...

    def replica_caught_up(self) -> None: ...


class ReplicaConnection(asyncio.Protocol):
    """A connection to a replica, which carries one exchange at a time.

    `idle` is the replica's set of spare connections, which this one leaves when it closes.
    """

    transport: asyncio.Transport

    def __init__(self, idle: dict[ReplicaConnection, None]) -> None:
        self._idle = idle
        self.exchange: ReplyReceiver | None = None
        self.reply = ReplicaReply()
        self.congested = False  # It is true while the replica reads more slowly than we write.
        self.tunnel = False
        self.idle_since = 0.0
        self._parser = httptools.HttpResponseParser(self)
        self._fruitless_bytes = 0
        self._held = False

    def carry(self, exchange: ReplyReceiver) -> None:
        self.exchange, self.reply = exchange, ReplicaReply()

    def hold(self, held: bool) -> None:
        """Pause or resume reading from the replica, to match the pace of the client."""
        if held != self._held and not self.transport.is_closing():
            self._held = held
            (self.transport.pause_reading if held else self.transport.resume_reading)()

    def drop(self) -> None:
        """Close the connection at once, which is how a model server learns to stop generating."""
        self.exchange = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        """Parse what the replica sent and relay it, or tell the exchange that it is broken."""
        exchange, reply = self.exchange, self.reply
        if exchange is None:
            return self.drop()  # Nothing was asked, and the next caller must not get it.
        if self.tunnel:
            reply.out.append(data)
            return exchange.relay(reply)
        self._fruitless_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not (reply.status == 101 and exchange.request.websocket):
                return exchange.broken("switched to a protocol that was not asked for")
            self.tunnel = True
            reply.out.append(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not reply.complete:
                return exchange.broken("did not answer in HTTP/1.1")
            reply.reusable = False
        if self._fruitless_bytes > MAX_HEAD_BYTES and not reply.complete:
            return exchange.broken(f"sent over {MAX_HEAD_BYTES:,} bytes of headers")
        return exchange.relay(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.pop(self, None)
        del self._parser  # It refers back to us, and cycles wait for the collector.
        if self.exchange is None:
            return
        if self.tunnel or (self.reply.until_closed and exc is None):
            self._end()
            self.exchange.relay(self.reply)
        else:
            self.exchange.broken("closed the connection")

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self.exchange:
            self.exchange.replica_caught_up()

    def on_message_begin(self) -> None:
        if self.reply.complete:
            raise ValueError("a second reply to one request")

    def on_status(self, part: bytes) -> None:
        self.reply.reason += part

    def on_header(self, name: bytes, value: bytes) -> None:
        reply, lower = self.reply, name.lower()
        if lower in _NOTED:
            reply.noted[lower] = value.strip()
            if lower in _REPLACED:
                return
        elif lower == b"set-cookie" and value.lstrip(b" \t=").startswith(OUR_COOKIES):
            return
        reply.lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        """Rewrite the reply's head for the client, and start to look for usage in its body."""
        assert self.exchange
        reply, noted, request = self.reply, self.reply.noted, self.exchange.request
        status, lines = self._parser.get_status_code(), reply.lines
        self._fruitless_bytes = 0
        if b"connection" in noted:
            lines = without_named(lines, noted[b"connection"])
        if status < 200 and status != 101:
            # The gateway has answered `Expect` itself, and hints may be ignored.
            reply.lines, reply.noted, reply.reason = [], {}, b""
            return
        reply.status, reply.lines = status, []
        kind = noted.get(b"content-type", b"").lower()
        reply.stream = status == 101 or kind.startswith(_STREAMS)
        if status < 400 and (reply.stream or b"json" in kind):
            reply.usage = UsageReader(noted.get(b"content-encoding"))
        if b"location" in noted:
            lines.append(b"Location: %b\r\n" % self.exchange.relocated(noted[b"location"]))
        lines += self._framing()
        reply.out.append(b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, reply.reason, b"".join(lines)))
        # The parser can't know that this reply has no body, so the connection ends with it.
        reply.complete = request.method == b"HEAD"

    def _framing(self) -> list[bytes]:
        """Decide how the client will know where the body ends, and return the headers for that."""
        assert self.exchange
        reply, noted, request = self.reply, self.reply.noted, self.exchange.request
        if reply.status == 101:
            reply.close = True
            return [b"Connection: Upgrade\r\nUpgrade: websocket\r\n"]
        lines = []
        reply.close = self.exchange.ends_connection
        if b"content-length" in noted:
            lines.append(b"Content-Length: %b\r\n" % noted[b"content-length"])
        elif request.method != b"HEAD" and reply.status not in (204, 304):
            reply.until_closed = b"chunked" not in noted.get(b"transfer-encoding", b"").lower()
            reply.chunked = request.modern
            if request.modern:
                lines.append(b"Transfer-Encoding: chunked\r\n")
            else:
                reply.close = True
        if reply.stream:
            # An nginx in front of us would otherwise hold the stream back.
            lines.append(b"X-Accel-Buffering: no\r\n")
        if reply.close or not request.modern:
            lines.append(b"Connection: %b\r\n" % (b"close" if reply.close else b"keep-alive"))
        return lines

    def on_body(self, data: bytes) -> None:
        reply = self.reply
        if reply.complete or not data:
            return
        self._fruitless_bytes = 0
        reply.has_body = True
        reply.out.append(chunk(data) if reply.chunked else data)
        if reply.stream:
            reply.tail = (reply.tail + data)[-_TAIL_BYTES:]
        if reply.usage:
            reply.usage.feed(data)

    def on_message_complete(self) -> None:
        reply = self.reply
        if reply.status >= 200 and not reply.complete:
            self._fruitless_bytes = 0
            self._end()
            # Some servers hang up after a stream without saying so, and a POST sent into that
            # race could not be retried.
            reply.reusable = self._parser.should_keep_alive() and not reply.stream

    def _end(self) -> None:
        reply = self.reply
        reply.complete = True
        if reply.chunked:
            reply.out.append(b"0\r\n%b\r\n" % b"".join(reply.lines))
