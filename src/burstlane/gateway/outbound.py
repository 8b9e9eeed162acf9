"""A connection to a replica: reads one reply at a time, and frames it for the client."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, cast

import httptools

from burstlane.gateway.messages import HOP_BY_HOP, MAX_HEAD_BYTES, OUR_COOKIES, chunk, without_named
from burstlane.gateway.usage import UsageReader

if TYPE_CHECKING:
    from burstlane.gateway.backends import Backend
    from burstlane.gateway.exchange import Exchange

_REPLACED = HOP_BY_HOP | {b"content-length", b"location"}
_NOTED = _REPLACED | {b"content-type", b"content-encoding"}
_STREAMS = (b"text/event-stream", b"application/x-ndjson")
_TAIL_BYTES = 20


class ReplicaReply:
    """A replica's reply, as far as it has come."""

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
        self.status = 0  # until the final head is read
        self.reason = b""
        self.lines: list[bytes] = []  # the headers, and later the trailers
        self.noted: dict[bytes, bytes] = {}
        self.out: list[bytes] = []  # ready for the client
        self.usage: UsageReader | None = None
        self.chunked = self.close = False  # towards the client
        self.stream = self.until_closed = self.reusable = self.has_body = self.complete = False
        self.tail = b""  # of a stream's body

    @property
    def said_done(self) -> bool:
        """OpenAI's last event, at which its clients hang up without waiting for the body's end."""
        return self.tail.rstrip().endswith((b"data: [DONE]", b"data:[DONE]"))


class ReplicaConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.exchange: Exchange | None = None
        self.answer = ReplicaReply()
        self.congested = False  # the replica reads more slowly than we write
        self.tunnel = False
        self.idle_since = 0.0
        self._parser = httptools.HttpResponseParser(self)
        self._fruitless_bytes = 0
        self._held = False

    def carry(self, exchange: Exchange) -> None:
        self.exchange, self.answer = exchange, ReplicaReply()

    def hold(self, held: bool) -> None:
        if held != self._held and not self.transport.is_closing():
            self._held = held
            (self.transport.pause_reading if held else self.transport.resume_reading)()

    def drop(self) -> None:
        """Closing the connection is how a model server learns to stop generating."""
        self.exchange = None
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        exchange, answer = self.exchange, self.answer
        if exchange is None:
            return self.drop()  # Nothing was asked, and the next caller must not get it.
        if self.tunnel:
            answer.out.append(data)
            return exchange.relay(answer)
        self._fruitless_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if not (answer.status == 101 and exchange.request.websocket):
                return exchange.broken("switched to a protocol that was not asked for")
            self.tunnel = True
            answer.out.append(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            if not answer.complete:
                return exchange.broken("did not answer in HTTP/1.1")
            answer.reusable = False
        if self._fruitless_bytes > MAX_HEAD_BYTES and not answer.complete:
            return exchange.broken(f"sent over {MAX_HEAD_BYTES:,} bytes of headers")
        return exchange.relay(answer)

    def connection_lost(self, exc: Exception | None) -> None:
        self.backend.idle.pop(self, None)
        del self._parser  # It refers back to us, and cycles wait for the collector.
        if self.exchange is None:
            return
        if self.tunnel or (self.answer.until_closed and exc is None):
            self._end()
            self.exchange.relay(self.answer)
        else:
            self.exchange.broken("closed the connection")

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self.exchange:
            self.exchange.client.regulate()

    def on_message_begin(self) -> None:
        if self.answer.complete:
            raise ValueError("a second reply to one request")

    def on_status(self, part: bytes) -> None:
        self.answer.reason += part

    def on_header(self, name: bytes, value: bytes) -> None:
        answer, lower = self.answer, name.lower()
        if lower in _NOTED:
            answer.noted[lower] = value.strip()
            if lower in _REPLACED:
                return
        elif lower == b"set-cookie" and value.lstrip(b" \t=").startswith(OUR_COOKIES):
            return
        answer.lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        assert self.exchange
        answer, noted, request = self.answer, self.answer.noted, self.exchange.request
        status, lines = self._parser.get_status_code(), answer.lines
        self._fruitless_bytes = 0
        if b"connection" in noted:
            lines = without_named(lines, noted[b"connection"])
        if status < 200 and status != 101:
            # The gateway has answered `Expect` itself, and hints may be ignored.
            answer.lines, answer.noted, answer.reason = [], {}, b""
            return
        answer.status, answer.lines = status, []
        kind = noted.get(b"content-type", b"").lower()
        answer.stream = status == 101 or kind.startswith(_STREAMS)
        if status < 400 and (answer.stream or b"json" in kind):
            answer.usage = UsageReader(noted.get(b"content-encoding"))
        if b"location" in noted:
            lines.append(b"Location: %b\r\n" % self.exchange.relocated(noted[b"location"]))
        lines += self._framing()
        answer.out.append(b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, answer.reason, b"".join(lines)))
        # The parser can't know that this reply has no body, so the connection ends with it.
        answer.complete = request.method == b"HEAD"

    def _framing(self) -> list[bytes]:
        assert self.exchange
        answer, noted, request = self.answer, self.answer.noted, self.exchange.request
        if answer.status == 101:
            answer.close = True
            return [b"Connection: Upgrade\r\nUpgrade: websocket\r\n"]
        lines = []
        answer.close = self.exchange.ends_connection
        if b"content-length" in noted:
            lines.append(b"Content-Length: %b\r\n" % noted[b"content-length"])
        elif request.method != b"HEAD" and answer.status not in (204, 304):
            answer.until_closed = b"chunked" not in noted.get(b"transfer-encoding", b"").lower()
            answer.chunked = request.modern
            if request.modern:
                lines.append(b"Transfer-Encoding: chunked\r\n")
            else:
                answer.close = True
        if answer.stream:
            lines.append(b"X-Accel-Buffering: no\r\n")  # for an nginx in front of us
        if answer.close or not request.modern:
            lines.append(b"Connection: %b\r\n" % (b"close" if answer.close else b"keep-alive"))
        return lines

    def on_body(self, data: bytes) -> None:
        answer = self.answer
        if answer.complete or not data:
            return
        self._fruitless_bytes = 0
        answer.has_body = True
        answer.out.append(chunk(data) if answer.chunked else data)
        if answer.stream:
            answer.tail = (answer.tail + data)[-_TAIL_BYTES:]
        if answer.usage:
            answer.usage.feed(data)

    def on_message_complete(self) -> None:
        answer = self.answer
        if answer.status >= 200 and not answer.complete:
            self._fruitless_bytes = 0
            self._end()
            # Some servers hang up after a stream without saying so, and a POST sent into that
            # race could not be retried.
            answer.reusable = self._parser.should_keep_alive() and not answer.stream

    def _end(self) -> None:
        answer = self.answer
        answer.complete = True
        if answer.chunked:
            answer.out.append(b"0\r\n%b\r\n" % b"".join(answer.lines))
