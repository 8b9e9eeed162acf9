"""Follows one request as it is queued, sent to a replica, perhaps retried, and answered."""

from __future__ import annotations

import asyncio
import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Protocol

from burstlane.gateway.backends import Backend
from burstlane.gateway.messages import HttpRequest, Refusal, chunk
from burstlane.gateway.model_finder import ModelFinder, finder_for
from burstlane.gateway.outbound import ReplicaConnection, ReplicaReply
from burstlane.gateway.services import Service
from burstlane.gateway.spool import Spool, SpoolSpace
from burstlane.gateway.usage import UsageBook
from burstlane.model.units import format_size
from burstlane.model.wire.gateway import UsageLine

MAX_SENDS = 3
MAX_REPLAY_BYTES = 1_000_000
BODY_TIMEOUT_S = 60.0
_MAX_CONNECTS = 10
_MAX_WAITING_BYTES = 262_144  # More of a body than this waits on disk.
_TRY_ANOTHER = (429, 502, 503, 504)
_NO_MODEL = Refusal(
    400, "no-model", "Name a `model` in the body, as uncompressed JSON or a form. See /v1/models."
)
_NO_SPOOL = Refusal(503, "no-space", "This gateway has no room for another large body.", 5)

log = logging.getLogger(__name__)


class ProxyState(Protocol):
    """What an exchange needs of the proxy as a whole."""

    leaving: bool
    usage: UsageBook
    spool_space: SpoolSpace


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

    def reset(self) -> None: ...


class _ModelSearch:
    """What an exchange keeps while it reads its body to learn which model it is for."""

    __slots__ = ("finder", "found", "max_bytes", "scanned")

    def __init__(self, finder: ModelFinder, max_bytes: int, found: Callable[[str], None]) -> None:
        self.finder, self.max_bytes, self.found = finder, max_bytes, found
        self.scanned = 0  # This counts the parts of the body in memory that it has been fed.


class Exchange:
    """One request and its reply, between a client's connection and a replica's.

    `link` is the connection to the replica, while there is one. `over` turns true once the exchange
    has been answered or abandoned.
    """

    __slots__ = (
        "_active_at",
        "_connecting",
        "_connects",
        "_continued",
        "_ended",
        "_first_byte_at",
        "_forgotten",
        "_head",
        "_passed",
        "_path",
        "_prefix",
        "_replying",
        "_search",
        "_sends",
        "_sent_at",
        "_spool",
        "_unspooled",
        "arrived_at",
        "avoid",
        "backend",
        "client",
        "key",
        "link",
        "model",
        "over",
        "request",
        "service",
        "session",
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
        self.model: str | None = None
        self.session: bytes | None = None
        self.key = ""  # This is the name of its calling key, if it has one.
        self._search: _ModelSearch | None = None
        self._spool: Spool | None = None  # It holds what came before `request.body`.
        self._unspooled = 0  # This is where in the body `request.body` begins, while it waits.
        self._continued = False

    @property
    def full(self) -> bool:
        """Return whether to pause reading the client's body, as it can't be passed on yet."""
        if self.link:
            return self.link.congested
        return self.request.size - self._unspooled > _MAX_WAITING_BYTES

    @property
    def ends_connection(self) -> bool:
        """Return whether the client's connection has to close after this reply."""
        request = self.request
        return not (request.keep_alive and request.complete) or self.client.proxy.leaving

    def begin(self, service: Service, prefix: bytes, path: bytes, head: bytes) -> None:
        """Hand the routed request to its service. `head` holds the headers for the replica."""
        self.service, self._prefix, self._path, self._head = service, prefix, path, head
        request = self.request
        if self._is_over(service.max_body_bytes):
            return self._refuse_size(service.max_body_bytes)
        if session := request.noted.get(b"x-session-id"):
            self.session = hashlib.blake2b(session, digest_size=16).digest()
        service.admit(self)
        if not (self.over or self.link):
            self._set_aside()
        return self._ask_for_body()

    def find_model(self, max_bytes: int, found: Callable[[str], None]) -> None:
        """Read the body until it names a model, and then call `found`, or refuse the request."""
        self._search = _ModelSearch(finder_for(self.request), max_bytes, found)
        self._go_on_searching(self._search)
        self._ask_for_body()

    def _go_on_searching(self, search: _ModelSearch) -> None:
        request = self.request
        if self._is_over(search.max_bytes):
            return self._refuse_size(search.max_bytes)
        self._active_at = monotonic()
        model = search.finder.feed(b"".join(request.body[search.scanned :]))
        if model is not None:
            self._search = None
            return search.found(model)
        if request.complete:
            return self.refuse(_NO_MODEL)
        self._set_aside()
        search.scanned = len(request.body)
        return self.refuse(_NO_SPOOL) if self.full else None

    def _is_over(self, max_bytes: int) -> bool:
        request = self.request
        return max(request.size, int(request.noted.get(b"content-length", 0))) > max_bytes

    def _ask_for_body(self) -> None:
        """Tell a client that waits for leave to send its body, once."""
        request = self.request
        expects = request.noted.get(b"expect", b"").lower() == b"100-continue"
        if expects and request.modern and not (self.over or request.complete or self._continued):
            self._continued = True
            self.client.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _set_aside(self) -> None:
        """Move a large body that has to wait to disk, if there is room.

        To leave it with the client would hide that client's leaving behind the unread bytes.
        """
        request = self.request
        if self.full:
            with suppress(OSError):
                self._spool = self._spool or Spool(self.client.proxy.spool_space)
                if self._spool.add(b"".join(request.body)):
                    request.body, self._unspooled = [], request.size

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
            if isinstance(error, TimeoutError) and backend.in_flight + backend.elsewhere > 1:
                self.service.set_stalled(backend, True)
                backend.probe_at = 0.0
            else:
                why = f"can't connect: {str(error) or 'timed out'}"
                self.service.set_health(backend, False, why)
            # Nothing was sent, so any request may go elsewhere.
            if self._connects < _MAX_CONNECTS:
                self._retry()
            else:
                backend.failed += 1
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
        if self._spool:
            self._spool.rewind()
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
        if self._spool:
            self.pump()
        self.client.regulate()

    def pump(self, head: bytes = b"") -> None:
        """Pass on what the client has sent so far."""
        request, link = self.request, self.link
        if self._head is None:
            if self._search and not self.over:
                self._go_on_searching(self._search)
            return
        if request.size > self.service.max_body_bytes:
            self._refuse_size(self.service.max_body_bytes)
            return
        if link is None:
            self._set_aside()
            return
        if link.transport.is_closing():
            return
        self._active_at = monotonic()
        if link.tunnel:
            link.transport.write(self.client.take_raw())
            return
        if spool := self._spool:
            link.transport.write(head)
            head = b""
            while spool.has_unsent:
                if link.congested or link.transport.is_closing():
                    return
                block = spool.next_block()
                link.transport.write(chunk(block) if request.chunked else block)
        data = b"".join(request.body[self._passed :])
        self._passed = len(request.body)
        if request.size > MAX_REPLAY_BYTES or self._replying:
            request.body, self._passed, self._forgotten = [], 0, True
            self._close_spool()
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
        meter = self.service.meter
        self._count(reply.status)
        meter.finished(reply.status, now - self._sent_at)
        if not self._first_byte_at:
            meter.timed(now - self.arrived_at)
        if reply.status < 400:
            assert self.backend
            line = self._usage_on(self.backend)
            line["requests"] += 1
            if reply.usage:
                line["prompt_tokens"] += reply.usage.prompt_tokens
                line["completion_tokens"] += reply.usage.completion_tokens

    def _usage_on(self, backend: Backend) -> UsageLine:
        """Return what this request's caller has used of the replica."""
        usage = self.client.proxy.usage
        return usage.line(self.service.id, backend.id, backend.pool, backend.home, self.key)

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
            # Over HTTP/1.0, one with no length has no end to lack but that of the connection.
            has_length = self.link and b"content-length" in self.link.reply.noted
            self.abandon()
            if not (self.request.modern or has_length):
                return self.client.reset()
            return self.client.answered(close=True)
        close, head_only = self.ends_connection, self.request.method == b"HEAD"
        return self.answer_with(refusal.encode(close=close, head_only=head_only))

    def answer_with(self, reply: bytes) -> None:
        """End the exchange with a whole reply that the gateway made itself."""
        self.abandon()
        if not self.client.transport.is_closing():
            self.client.transport.write(reply)
        self.client.answered(close=self.ends_connection)

    def _refuse_size(self, max_bytes: int) -> None:
        limit = format_size(max_bytes)
        self.refuse(Refusal(413, "too-large", f"The body is over the service's limit of {limit}."))

    def abandon(self) -> None:
        """Give up the exchange's place in the queue, its connection and its slot."""
        self.over, self._search = True, None
        self._close_spool()
        if self._head is not None:
            self.service.queue.pop(self, None)
            self._let_go()

    def _close_spool(self) -> None:
        if self._spool:
            self._spool.close()
            self._spool = None

    def _let_go(self) -> None:
        """Drop the connection to the replica, and give the slot there back to the service."""
        link, backend, self.link, self.backend = self.link, self.backend, None, None
        if self._connecting:
            self._connecting.cancel()
            self._connecting = None
        if link:
            link.drop()
        if backend:
            if self._sends:  # A request that is given up or fails has taken its time all the same.
                self._usage_on(backend)["busy_s"] += monotonic() - self._sent_at
            self.service.release(backend)

    def check(self, now: float) -> None:
        """End the exchange if either side has fallen silent. The service watches queued ones."""
        if not (self.link or self._search):
            return
        silent_s = now - self._active_at
        if not (self.request.complete or self.full) and silent_s > BODY_TIMEOUT_S:
            self.refuse(Refusal(408, "slow-body", f"No body came for {BODY_TIMEOUT_S:g} s."))
        elif self.link and silent_s > (limit_s := self.service.timeout_s):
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
