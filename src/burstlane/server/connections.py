"""This module hangs up on clients that stall.

Uvicorn by itself waits for ever, and accepts headers of any size.
"""

import asyncio
import json
import socket
import ssl
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, Literal

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from burstlane.model.units import format_duration
from burstlane.server.connection_limits import Activity, ConnectionLimiter, Handshake
from burstlane.server.inside.streams import TAKE_OVER, TunnelEnd

MAX_HEAD_BYTES = 65_536
_CHECKS_PER_TIMEOUT = 4
_ACCEPTED_AT_ONCE = 16


def impatient_protocol(
    timeout_s: Callable[[], float], limiter: ConnectionLimiter
) -> type[asyncio.Protocol]:
    """Return an HTTP protocol class for uvicorn that enforces the timeout and connection limit."""

    class Impatient(_Connection):
        """This binds a connection to one server's limits."""

        _timeout_s, _limiter = staticmethod(timeout_s), limiter

    return Impatient


def behind_tls(
    protocol: type[asyncio.Protocol], limiter: ConnectionLimiter, context: ssl.SSLContext
) -> type[asyncio.Protocol]:
    """Return a protocol class that does the TLS handshake, and then hands over to `protocol`."""

    class Secured(Handshake):
        """This passes uvicorn's arguments on to the protocol behind the handshake."""

        def __init__(self, **for_uvicorn: Any) -> None:
            super().__init__(limiter, context, partial(protocol, **for_uvicorn))

    return Secured


def listener_settings(
    app: ASGIApp, protocol: type[asyncio.Protocol], *, loop: Literal["auto", "asyncio"] = "auto"
) -> uvicorn.Config:
    """Return uvicorn's settings for one of the server's listeners."""
    return uvicorn.Config(
        app,
        http=protocol,
        loop=loop,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        log_config=None,
        access_log=False,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=5,
    )


class GradualServer(uvicorn.Server):
    """This server accepts few connections at a time, to thin a flood out before files run short.

    asyncio takes one number for that and for the length of the kernel's queue.
    """

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        queue_length, self.config.backlog = self.config.backlog, _ACCEPTED_AT_ONCE
        await super().startup(sockets)
        for listener in sockets or ():
            listener.listen(queue_length)


class _Connection(HttpToolsProtocol):
    """This HTTP connection is closed when its client stalls.

    A request's head has to arrive within the timeout as a whole. A body or a reply has the timeout
    anew for each step forward.
    """

    _timeout_s: Callable[[], float]
    _limiter: ConnectionLimiter
    # Once a route has accepted an upgrade, all that happens on the connection goes to this.
    _tunnel: TunnelEnd | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._awaited: Literal["head", "body"] | None = "head"
        self._head_bytes = self._unread_bytes = 0
        self._heard_at = self._read_at = self.loop.time()
        self._schedule_stall_check()
        self._limiter.admit(self)

    def activity(self) -> Activity:
        if self._tunnel:
            return "idle" if self._tunnel.is_spare else "busy"
        if not self._is_answering():
            return "busy" if self.transport.get_write_buffer_size() else "idle"
        # A job's files are many and can wait, so only its reports count as a node's.
        caller = self.scope.get("state", {}).get("caller")
        component = caller.component if caller else None
        return "node" if component and not component.startswith("files/") else "busy"

    def hang_up(self) -> None:
        self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._limiter.forget(self)
        self._timer.cancel()
        super().connection_lost(exc)
        if self._tunnel:
            self._tunnel.connection_lost(exc)

    def shutdown(self) -> None:
        return self.transport.abort() if self._tunnel else super().shutdown()

    def data_received(self, data: bytes) -> None:
        """Pass data to the parser, and refuse a head that is over the size limit."""
        if self._tunnel:
            self._tunnel.data_received(data)
            return
        if self._awaited != "head":
            self._heard_at = self.loop.time()
        if self._awaited != "body":
            # The data is parsed in two parts, since what lies past the limit may be the body.
            self._awaited, bytes_left = "head", MAX_HEAD_BYTES - self._head_bytes
            first, data = data[:bytes_left], data[bytes_left:]
            self._head_bytes += len(first)
            super().data_received(first)
            if self._head_bytes >= MAX_HEAD_BYTES:
                limit = f"The URL and headers are over the limit of {MAX_HEAD_BYTES:,} bytes."
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, limit)
        if data and not self.transport.is_closing():
            super().data_received(data)

    def on_message_begin(self) -> None:
        self._awaited = "head"
        super().on_message_begin()
        self.scope[TAKE_OVER] = self._hand_over  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._awaited, self._head_bytes, self._heard_at = "body", 0, self.loop.time()
        self._limiter.heard_from(self)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._awaited = None
        super().on_message_complete()
        if self.cycle and self.cycle.response_complete:
            self._awaited = "head"  # It was refused early, and uvicorn's idle timer is off.

    def pause_writing(self) -> None:
        return self._tunnel.pause_writing() if self._tunnel else super().pause_writing()

    def resume_writing(self) -> None:
        self._read_at = self.loop.time()
        return self._tunnel.resume_writing() if self._tunnel else super().resume_writing()

    def _hand_over(self, tunnel: TunnelEnd) -> None:
        """Give the connection to a tunnel. To uvicorn, the request's client has then left."""
        self._tunnel, self.cycle.disconnected = tunnel, True
        self._timer.cancel()
        tunnel.connection_made(self.transport)
        if self.transport.is_closing():
            tunnel.connection_lost(None)

    def _unsupported_upgrade_warning(self) -> None:
        """Log nothing, since it is the routes that accept or ignore an upgrade."""

    def _schedule_stall_check(self) -> None:
        self._timer = self.loop.call_later(
            self._timeout_s() / _CHECKS_PER_TIMEOUT, self._check_for_stall
        )

    def _check_for_stall(self) -> None:
        """Close the connection if the client has neither sent nor read for the timeout."""
        self._schedule_stall_check()
        now, timeout_s = self.loop.time(), self._timeout_s()
        unread = self.transport.get_write_buffer_size()
        if not unread or unread != self._unread_bytes:
            self._unread_bytes, self._read_at = unread, now
        if self.flow.read_paused or (self._awaited == "head" and self._is_answering()):
            self._heard_at = now  # It is the client who waits.
        if now - self._read_at >= timeout_s:
            self.transport.abort()
        elif self._awaited and now - self._heard_at >= timeout_s:
            self._refuse(
                HTTPStatus.REQUEST_TIMEOUT,
                f"The request's {self._awaited} did not arrive in {format_duration(timeout_s)}, "
                "so nothing of it was kept. Check the network, and send it again.",
            )

    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        """Close the connection, with an error reply first if the client is waiting for one."""
        if self.transport.is_closing():
            return
        if self._awaited == "body":
            is_due = not self.cycle.response_started
        else:  # An idle connection has asked nothing.
            is_due = self._head_bytes > 0 and not self._is_answering()
        if is_due:
            body = json.dumps({"error": message})
            self.transport.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
            )
        self.transport.close()
