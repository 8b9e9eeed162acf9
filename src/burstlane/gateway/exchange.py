"""Follows one request as it is queued, sent to a replica, perhaps retried, and answered."""

from __future__ import annotations

import asyncio
import logging
from time import monotonic
from typing import Protocol

from burstlane.gateway.backends import Backend
from burstlane.gateway.messages import HttpRequest, Refusal, chunk
from burstlane.gateway.outbound import ReplicaConnection, ReplicaReply
from burstlane.gateway.services import Service
from burstlane.gateway.usage import UsageBook
from burstlane.model.units import format_size

MAX_SENDS = 3
MAX_REPLAY_BYTES = 1_000_000
BODY_TIMEOUT_S = 60.0
_MAX_CONNECTS = 10
_MAX_WAITING_BYTES = 262_144  # The rest of a queued body waits in the client.
_TRY_ANOTHER = (429, 502, 503, 504)

log = logging.getLogger(__name__)


class ProxyState(Protocol):
    """What an exchange needs of the proxy as a whole."""

    leaving: bool
    usage: UsageBook


class ClientSide(Protocol):
    """What an exchange needs of the connection on which its request came."""

    transport: asyncio.Transport
    peer: bytes
    congested: bool

    @property
    def proxy(self) -> ProxyState: ...

    def regulate(self) -> None: ...

    def take_raw(self) -> bytes: ...

    def answered(self, *, close: bool) -> None: ...


class Exchange:
    """One request and its reply, between a client's connection and a replica's.

    `link` is the connection to the replica, while there is one. `over` turns true once the exchange
    has been answered or abandoned.
    """

    __slots__ = (
        "_active_at",
        "_connecting",
        "_connects",
        "_ended",
        "_first_byte_at",
        "_forgotten",
        "_head",
        "_passed",
        "_path",
        "_prefix",
        "_replying",
        "_sends",
        "_sent_at",
        "arrived_at",
        "avoid",
        "backend",
        "client",
        "link",
        "over",
        "request",
        "service",
        "waited_s",
    )
    service: Service

    def __init__(self, client: ClientSide, request: HttpRequest) -> None:
        self.client, self.request = client, request
        self.backend: Backend | None = None  # This is the replica on which it holds a slot.
        self.avoid: Backend | None = None
        self.link: ReplicaConnection | None = None
        self.over = False
        self.arrived_at = self._active_at = self._sent_at = monotonic()
        self.waited_s = 0.0  # This counts only time in the queue behind other requests.
        self._head: bytes | None = None  # It is set once the request has been routed.
        self._path = self._prefix = b""
        self._connecting: asyncio.Task[None] | None = None
        self._connects = self._sends = 0
        self._passed = 0  # This counts the parts of the body that the current link has been sent.
        self._ended = self._forgotten = self._replying = False
        self._first_byte_at = 0.0

    @property
    def full(self) -> bool:
        """Return whether to pause reading the client's body, as it can't be passed on yet."""
        return self.link.congested if self.link else self.request.size > _MAX_WAITING_BYTES

    @property
    def ends_connection(self) -> bool:
        """Return whether the client's connection has to close after this reply."""
        request = self.request
        return not (request.keep_alive and request.complete) or self.client.proxy.leaving

    def begin(self, service: Service, prefix: bytes, path: bytes, head: bytes) -> None:
        """Hand the routed request to its service. `head` holds the headers for the replica."""
        self.service, self._prefix, self._path, self._head = service, prefix, path, head
        request = self.request
        if max(request.size, int(request.noted.get(b"content-length", 0))) > service.max_body_bytes:
            return self._refuse_size()
        service.admit(self)
        expects = request.noted.get(b"expect", b"").lower() == b"100-continue"
        if expects and request.modern and not (self.over or request.complete):
            self.client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        return None

    def send_to(self, backend: Backend) -> None:
        """Send the request to the replica on which the service has given it a slot."""
        self.backend = backend
        self._sent_at = self._active_at = monotonic()
        if link := backend.take_idle(self._sent_at):
            self._attach(link)
        else:
            self._connecting = asyncio.create_task(self._connect(backend))

    async def _connect(self, backend: Backend) -> None:
        """Open a new connection to the replica and send the request, or else retry."""
        self._connects += 1
        try:
            link = await backend.connect()
        except OSError as error:
            self._connecting = None
            backend.failed += 1
            self.service.set_health(backend, False, f"can't connect: {str(error) or 'timed out'}")
            # Nothing was sent, so any request may go elsewhere.
            if self._connects < _MAX_CONNECTS:
                self._retry()
            else:
                self.refuse(Refusal(502, "unreachable", "No replica accepts a connection.", 5))
        else:
            self._connecting = None
            if self.over:
                link.drop()
            elif link.transport.is_closing():
                self.broken("closed the connection")
            else:
                self._attach(link)

    def _attach(self, link: ReplicaConnection) -> None:
        """Start sending the request, from its beginning, on a connection to the replica."""
        self.link, self._passed, self._ended = link, 0, False
        self._sends += 1
        link.carry(self)
        backend = self.backend
        assert backend and self._head is not None
        start = (
            self.request.method,
            backend.base_path,
            self._path,
            backend.host_header,
            self._head,
        )
        self.pump(b"%b %b%b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % start)
        self.client.regulate()

    def replica_caught_up(self) -> None:
        """Resume reading from the client, as the replica has taken what was sent."""
        self.client.regulate()

    def pump(self, head: bytes = b"") -> None:
        """Pass on what the client has sent so far."""
        request, link = self.request, self.link
        if self._head is None:
            return
        if request.size > self.service.max_body_bytes:
            self._refuse_size()
            return
        if link is None or link.transport.is_closing():
            return
        self._active_at = monotonic()
        if link.tunnel:
            link.transport.write(self.client.take_raw())
            return
        data = b"".join(request.body[self._passed :])
        self._passed = len(request.body)
        if request.size > MAX_REPLAY_BYTES or self._replying:
            request.body, self._passed, self._forgotten = [], 0, True
        if request.chunked:
            data = chunk(data) if data else b""
            if request.complete and not self._ended:
                data += b"0\r\n\r\n"
        self._ended = request.complete
        if head or data:
            link.transport.write(head + data)

    def relay(self, reply: ReplicaReply) -> None:
        """Pass on what the replica has sent so far, at once."""
        now = self._active_at = monotonic()
        if not reply.status:
            return
        if not self._replying:
            if reply.status in _TRY_ANOTHER and self._may_repeat() and self._other_has_capacity():
                self._count(reply.status)
                self._retry()
                return
            self._replying = True
            self.pump()
            if reply.status == 101:
                self._first_byte_at = now
                self.client.regulate()
        if reply.stream and reply.has_body and not self._first_byte_at:
            self._first_byte_at = now
            # Counted now, since a stream that began late is news long before it ends.
            self.service.meter.timed(now - self.arrived_at)
        if reply.out and not self.client.transport.is_closing():
            self.client.transport.write(b"".join(reply.out))
        reply.out.clear()
        if reply.complete:
            self._finish(reply, now)

    def _finish(self, reply: ReplicaReply, now: float) -> None:
        """Count a complete reply, and keep the replica's connection if it is safe to use again."""
        link, backend = self.link, self.backend
        assert link and backend
        self._book(reply, now)
        in_step = self._ended and not self.request.may_be_unread(reply.status)
        if reply.reusable and in_step and not link.congested:
            self.link = link.exchange = None
            backend.keep_idle(link, now)
        self.abandon()
        self.client.answered(close=reply.close)

    def client_left(self) -> None:
        """Stop the work. A stream that had sent its last event still counts as served."""
        if self.link and self.link.reply.said_done:
            self._book(self.link.reply, monotonic())
        self.abandon()

    def _book(self, reply: ReplicaReply, now: float) -> None:
        """Count the reply in the service's load and, if it succeeded, in the billed usage."""
        backend = self.backend
        assert backend
        meter = self.service.meter
        self._count(reply.status)
        meter.finished(reply.status, now - self._sent_at)
        if not self._first_byte_at:
            meter.timed(now - self.arrived_at)
        if reply.status < 400:
            self.client.proxy.usage.add(
                self.service.id, backend.id, backend.pool, backend.home, reply.usage
            )

    def _count(self, status: int) -> None:
        assert self.backend
        if status >= 500:
            self.backend.failed += 1
        else:
            self.backend.answered += 1

    def broken(self, how: str) -> None:
        """Retry or refuse the request after its replica failed. `how` says what the replica did.

        The replica may have acted on the request, and will say no more.
        """
        assert self.backend
        if not self.backend.failed:  # Once between reports: a crash breaks many at a time.
            log.warning("Replica %s of %s %s.", self.backend.id, self.service.name, how)
        self.backend.failed += 1
        self.backend.probe_at = 0.0
        if self._may_repeat() and self._connects < _MAX_CONNECTS:
            return self._retry()
        message = f"The replica {how}."
        if not self.request.repeatable:
            message += " It may have acted on the request, so that was not sent again."
        return self.refuse(Refusal(502, "replica-failed", message))

    def _may_repeat(self) -> bool:
        """Return whether the request can still be sent whole, and is safe to send again."""
        if self._replying or self._forgotten or self._sends >= MAX_SENDS:
            return False
        return self.request.repeatable or not self._sends

    def _other_has_capacity(self) -> bool:
        return self.service.choose(self.backend) not in (None, self.backend)

    def _retry(self) -> None:
        self.avoid = self.backend
        # Requeue first, or the slot that it frees would go to a later request.
        self.service.requeue(self)
        self._let_go()

    def refuse(self, refusal: Refusal) -> None:
        """End the exchange with an error of the gateway's own."""
        if self._head is not None:
            self.service.meter.statuses[refusal.status] += 1
        if self._replying:
            # Too late for a status. A reply that lacks its end tells the client that it was cut.
            self.abandon()
            return self.client.answered(close=True)
        close, head_only = self.ends_connection, self.request.method == b"HEAD"
        return self.answer_with(refusal.encode(close=close, head_only=head_only))

    def answer_with(self, reply: bytes) -> None:
        """End the exchange with a whole reply that the gateway made itself."""
        self.abandon()
        if not self.client.transport.is_closing():
            self.client.transport.write(reply)
        self.client.answered(close=self.ends_connection)

    def _refuse_size(self) -> None:
        limit = format_size(self.service.max_body_bytes)
        self.refuse(Refusal(413, "too-large", f"The body is over the service's limit of {limit}."))

    def abandon(self) -> None:
        """Give up the exchange's place in the queue, its connection and its slot."""
        self.over = True
        if self._head is not None:
            self.service.queue.pop(self, None)
            self._let_go()

    def _let_go(self) -> None:
        """Drop the connection to the replica, and give the slot there back to the service."""
        link, backend, self.link, self.backend = self.link, self.backend, None, None
        if self._connecting:
            self._connecting.cancel()
            self._connecting = None
        if link:
            link.drop()
        if backend:
            self.service.release(backend)

    def check(self, now: float) -> None:
        """End the exchange if either side has fallen silent. The service watches queued ones."""
        if self.link is None:
            return
        silent_s, limit_s = now - self._active_at, self.service.timeout_s
        if not (self.request.complete or self.link.congested) and silent_s > BODY_TIMEOUT_S:
            self.refuse(Refusal(408, "slow-body", f"No body came for {BODY_TIMEOUT_S:g} s."))
        elif silent_s > limit_s:
            if not self.client.congested:
                self._count(504)
                self.service.meter.timed(now - self.arrived_at)
            self.refuse(Refusal(504, "timeout", f"The replica was silent for {limit_s:g} s."))

    def relocated(self, location: bytes) -> bytes:
        """Rewrite a replica's redirect to itself into the path that the client has to use."""
        assert self.backend
        origin, base = self.backend.origin, self.backend.base_path + b"/"
        if location.startswith(origin + b"/"):
            location = location[len(origin) :]
        already = self._prefix and location.startswith(self._prefix + b"/")
        if already or not location.startswith(base) or location.startswith(b"//"):
            return location
        return self._prefix + location[len(base) - 1 :]
