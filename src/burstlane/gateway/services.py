"""Chooses the replica for each request to a service, and queues requests when all are full."""

import hashlib
import logging
import math
from collections import OrderedDict
from time import monotonic
from typing import Protocol

from burstlane.gateway.backends import Backend
from burstlane.gateway.load_meter import LoadMeter
from burstlane.gateway.messages import Refusal
from burstlane.model.wire import gateway as wire

_MAX_RETRY_AFTER_S = 60
MAX_SESSIONS = 20_000

log = logging.getLogger(__name__)


class QueuedRequest(Protocol):
    """What a service needs of an exchange that waits for one of its replicas."""

    arrived_at: float
    waited_s: float
    avoid: Backend | None
    session: bytes | None

    def send_to(self, backend: Backend) -> None: ...

    def refuse(self, refusal: Refusal) -> None: ...


class Service:
    """One service's replicas, queue and load, as this gateway sees them."""

    def __init__(self, route: wire.Route) -> None:
        self.id = route["id"]
        self.backends: dict[tuple[str, str], Backend] = {}
        self.usable: list[Backend] = []
        self.queue: OrderedDict[QueuedRequest, None] = OrderedDict()
        self.meter = LoadMeter(monotonic())
        # The replica that each session last used, with the most recent session last.
        self._sessions: OrderedDict[bytes, str] = OrderedDict()
        self._turn = 0
        self._gateways = 1
        self.update(route)

    def update(self, route: wire.Route) -> None:
        """Take on the settings and replicas that a new route table gives the service."""
        self.name, self.team, self.public = route["name"], route["team"], route["public"]
        self.health, self.refused = route.get("health"), route.get("refused")
        self.models, self.created = route.get("models", []), route.get("created", 0)
        self.concurrency = route.get("concurrency", wire.DEFAULT_CONCURRENCY)
        self.fill = route.get("fill", self.concurrency)
        self.max_queue = route.get("max_queue", wire.DEFAULT_MAX_QUEUE)
        self.max_wait_s = route.get("max_wait_s", wire.DEFAULT_MAX_WAIT_S)
        self.hold_s = route.get("hold_s", wire.DEFAULT_HOLD_S)
        self.timeout_s = route.get("timeout_s", wire.DEFAULT_TIMEOUT_S)
        self.max_body_bytes = route.get("max_body_bytes", wire.DEFAULT_MAX_BODY_BYTES)
        for backend in self.backends.values():
            backend.listed = False
        for replica in route["replicas"]:
            if known := self.backends.get((replica["id"], replica["url"])):
                known.update(replica)
            else:
                self.backends[replica["id"], replica["url"]] = Backend(replica)
        if self.refused:
            self._refuse_queue(self.outside_tier())
        self._rearrange()

    def retire(self) -> None:
        """Refuse the queue of a service that has left the table. The rest may finish."""
        self._refuse_queue(Refusal(404, "no-service", f"The service {self.name} has ended."))
        self.hold_s = 0.0
        for backend in self.backends.values():
            backend.listed = False
        self._rearrange()

    def share(self, elsewhere: dict[str, int], gateways: int) -> None:
        """Leave capacity for the requests that the other gateways have on each replica."""
        self._gateways = gateways
        for backend in self.backends.values():
            backend.elsewhere = elsewhere.get(backend.id, 0)
        self._rearrange()

    def set_health(self, backend: Backend, healthy: bool, why: str = "") -> None:
        if backend.healthy != healthy:
            backend.healthy = healthy
            state = "is healthy" if healthy else f"gets no requests for now: {why}"
            log.info("Replica %s of %s %s.", backend.id, self.name, state)
            self._rearrange()

    def set_stalled(self, backend: Backend, stalled: bool) -> None:
        """Count a replica as full for as long as its requests keep it from answering."""
        if backend.stalled != stalled:
            backend.stalled = stalled
            self._rearrange()

    def _rearrange(self) -> None:
        """Work out which replicas are usable and how much each takes, then serve the queue."""
        self.usable = []
        # News of the others is a second old, so each gateway may always use its own share.
        fair = math.ceil(self.concurrency / self._gateways)
        for backend in self.backends.values():
            backend.limit = (
                0 if backend.stalled else max(self.concurrency - backend.elsewhere, fair)
            )
            if backend.healthy and not backend.leaving and not self.refused:
                self.usable.append(backend)
            else:
                backend.close_idle()
        self._dispatch()

    def choose(self, avoid: Backend | None = None, session: bytes | None = None) -> Backend | None:
        """Return the replica for the next request, or None if all are full.

        A replica below its `fill` has room. One at home with room goes first, and then the one with
        the fewest requests. `avoid`, and any replica whose lease may have ended, are the last
        resort. A session stays where it was unless only others have room, and a new one is placed
        by a hash, on which all gateways agree.
        """
        best, best_rank = None, None
        last_used = self._sessions.get(session) if session else None
        for backend in self.usable:
            if backend.in_flight < backend.limit:
                load = backend.in_flight + backend.elsewhere
                filled, away = load >= self.fill, not backend.home
                doubtful = backend is avoid or backend.lapsed
                order = _draw(session, backend) if session and not filled else load
                is_other = backend.id != last_used
                rank = (doubtful, filled, is_other, away and not filled, order, away, backend.turn)
                if best_rank is None or rank < best_rank:
                    best, best_rank = backend, rank
        return best

    def admit(self, exchange: QueuedRequest) -> None:
        """Send a new request to a replica, or queue it, or refuse it if the queue is full."""
        self.meter.arrived += 1
        if not self.queue and (backend := self.choose(None, exchange.session)):
            self._assign(exchange, backend)
        elif len(self.queue) < self.max_queue:
            self.queue[exchange] = None
        else:
            self._turn_away(exchange, f"its queue of {self.max_queue:,} is full")

    def requeue(self, exchange: QueuedRequest) -> None:
        """Put a request that has to be tried again at the front of the queue."""
        self.queue[exchange] = None
        self.queue.move_to_end(exchange, last=False)

    def release(self, backend: Backend) -> None:
        """Free one of a replica's slots, and give it to a queued request if there is one."""
        backend.in_flight -= 1
        self.meter.change_in_flight(-1, monotonic())
        if self.queue:
            self._dispatch()

    def _dispatch(self) -> None:
        """Hand queued requests to replicas, oldest first, for as long as one has capacity."""
        while self.queue:
            exchange = next(iter(self.queue))
            backend = self.choose(exchange.avoid, exchange.session)
            if backend is None:
                return
            del self.queue[exchange]
            self._assign(exchange, backend)

    def _assign(self, exchange: QueuedRequest, backend: Backend) -> None:
        self._turn = backend.turn = self._turn + 1
        if session := exchange.session:
            self._sessions[session] = backend.id
            self._sessions.move_to_end(session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)
        backend.in_flight += 1
        self.meter.change_in_flight(1, monotonic())
        exchange.send_to(backend)

    def check(self, now: float, elapsed_s: float, wall: float, *, server_away: bool) -> None:
        """End waits that are too long. A cold start does not count against `max_wait_s`."""
        for key, backend in list(self.backends.items()):
            backend.close_idle(now)
            backend.lapsed = backend.until is not None and wall > backend.until
            if not (backend.listed or backend.in_flight):
                del self.backends[key]
        starting = any(backend.state == "starting" for backend in self.backends.values())
        cold = not self.usable and (starting or not server_away)
        for exchange in list(self.queue):
            if not cold:
                exchange.waited_s += elapsed_s
            waited_s = now - exchange.arrived_at
            if exchange.waited_s <= self.max_wait_s and (self.usable or waited_s <= self.hold_s):
                continue
            self.meter.timed(waited_s)
            if self.usable:
                self._turn_away(exchange, f"no replica had capacity for {self.max_wait_s:g} s")
            else:
                message = (
                    f"No replica of {self.name} became ready in {waited_s:.0f} s. "
                    f"`burstlane why {self.name}` says why."
                )
                exchange.refuse(Refusal(503, "no-replica", message, 30))

    def _turn_away(self, exchange: QueuedRequest, why: str) -> None:
        """Refuse a request with 429, and tell its client when the queue should have cleared."""
        self.meter.turned_away += 1
        slots = sum(backend.limit for backend in self.usable)
        clear_s = len(self.queue) * self.meter.typical_s / slots if slots else 10
        wait_s = min(max(math.ceil(clear_s), 1), _MAX_RETRY_AFTER_S)
        message = f"{self.name} is busy: {why}. Try again in {wait_s} s."
        exchange.refuse(Refusal(429, "busy", message, wait_s))

    def _refuse_queue(self, refusal: Refusal) -> None:
        for exchange in list(self.queue):
            exchange.refuse(refusal)

    def outside_tier(self) -> Refusal:
        """Return the refusal for a service whose tier does not allow this gateway's location."""
        message = f"Requests for {self.name} may not pass here. {self.refused}"
        return Refusal(451, "residency", message)

    def take_load(self, now: float) -> wire.Load:
        """Return the service's part of the next report, and start counting afresh."""
        # A replica that has changed its address is there twice, until the old one is idle.
        ordered = sorted(self.backends.values(), key=lambda backend: backend.listed)
        return self.meter.take(
            now, len(self.queue), {backend.id: backend.take_load() for backend in ordered}
        )


def _draw(session: bytes, backend: Backend) -> int:
    """Return the number that a session draws for a replica. The lowest wins."""
    return int.from_bytes(hashlib.blake2b(session + backend.id.encode(), digest_size=8).digest())
