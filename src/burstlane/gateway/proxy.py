"""Finds the service that a request is for, and checks that its caller may use it."""

import asyncio
import json
import re
import time
from functools import partial
from urllib.parse import parse_qs, unquote

from burstlane.gateway.callers import KeyRates, is_granted, may_use
from burstlane.gateway.exchange import Exchange
from burstlane.gateway.inbound import ClientConnection
from burstlane.gateway.messages import CREDENTIALS, HttpRequest, Refusal, own_reply
from burstlane.gateway.services import Service
from burstlane.gateway.spool import SpoolSpace
from burstlane.gateway.usage import UsageBook
from burstlane.model.wire.gateway import (
    SHARED_PATH,
    GatewayCaller,
    GatewayReply,
    RouteTable,
    token_digest,
)

MAX_CLIENTS = 20_000
_HOLD_FOR_NEWS_S = 2.0

_SHARED = SHARED_PATH.encode()
_MODELS = b"/%b/models" % _SHARED
_ORIGIN = re.compile(rb"https?://[^/?]*/?", re.IGNORECASE)
_FIRST_SEGMENT = re.compile(rb"/([^/?]*)/?")
_PARENT = re.compile(rb"(?:[/\\]|%2f|%5c)(?:\.|%2e){2}(?:[/\\;]|%2f|%5c|$)", re.IGNORECASE)
_NO_TOKEN = Refusal(
    401, "no-token", "This needs a valid token. Send it as `Authorization: Bearer TOKEN`."
)
_NO_TABLE = Refusal(503, "no-routes", "This gateway has not reached its server yet.", 5)
_LEAVING = Refusal(503, "leaving", "This gateway is shutting down.", 1)


class Proxy:
    """The route table in use, with the services and clients that depend on it."""

    def __init__(self, *, secure: bool = False, domain: str | None = None) -> None:
        self.version: str | None = None
        self.services: dict[bytes, Service] = {}
        self.retired: list[Service] = []  # Each is kept until its last request ends.
        self.clients: set[ClientConnection] = set()
        self.max_clients = MAX_CLIENTS
        self.usage = UsageBook()
        self.spool_space = SpoolSpace()
        self._rates = KeyRates()
        self._by_model: dict[str, Service] = {}
        self._largest_body = 0
        self.leaving = False
        self.server_away = False
        self.synced_at: float | None = None
        self.news_wanted = asyncio.Event()
        self._callers: dict[str, GatewayCaller] = {}
        self._scheme = b"https" if secure else b"http"
        self._suffix = b"." + domain.lower().encode() if domain else None
        # For a service or with a token that may be newer than the table.
        self._held_for_news: dict[Exchange, Refusal] = {}
        self._checked_at = time.monotonic()

    def connection(self) -> ClientConnection:
        return ClientConnection(self)

    def use(self, table: RouteTable) -> None:
        """Switch to a new route table. A service that is still in it keeps its queue and counts."""
        known = {service.id: service for service in self.services.values()}
        self.services = {}
        for route in table["routes"]:
            if service := known.pop(route["id"], None):
                service.update(route)
            self.services[route["name"].lower().encode()] = service or Service(route)
        for service in known.values():
            service.retire()
            self.retired.append(service)
        self._callers, self.version = table["callers"], table["version"]
        self._rates.keep_only(self._callers)
        self._by_model = {
            model: service for service in self.services.values() for model in service.models
        }
        sizes = (service.max_body_bytes for service in self._by_model.values())
        self._largest_body = max(sizes, default=0)

    def hear(self, reply: GatewayReply | None, asked_at: float) -> None:
        """Take in the server's answer to a report, or None if it gave none.

        Requests that were held for news, and came before the report was sent, are routed again.
        """
        self.server_away = reply is None
        if reply is None:
            reply = GatewayReply(table=None)
        else:
            self.synced_at = time.monotonic()
        if reply["table"]:
            self.use(reply["table"])
        gateways = max(reply.get("gateways", 1), 1)
        if not self.server_away:
            self._rates.gateways = gateways
        for service in self.services.values():
            service.share(reply.get("elsewhere", {}), gateways)
        for exchange in [
            exchange for exchange in self._held_for_news if exchange.arrived_at <= asked_at
        ]:
            del self._held_for_news[exchange]
            if not exchange.over and (refusal := self._route(exchange)):
                exchange.refuse(refusal)
            exchange.client.regulate()

    def admit(self, exchange: Exchange) -> None:
        """Route a new request. If its service or token may be newer than the table, hold it."""
        refusal = self._route(exchange)
        if refusal is None:
            return
        noted = exchange.request.noted
        may_be_new = refusal.code in ("no-service", "no-routes", "model_not_found") or (
            refusal is _NO_TOKEN and any(name in noted for name in CREDENTIALS)
        )
        if may_be_new and not self.server_away:
            self._held_for_news[exchange] = refusal
            self.news_wanted.set()
        else:
            exchange.refuse(refusal)

    def _route(self, exchange: Exchange) -> Refusal | None:
        """Hand the request to its service or answer it here, or else return why it is refused."""
        request = exchange.request
        target = request.target
        if origin := _ORIGIN.match(target):
            target = b"/" + target[origin.end() :]
        first = _FIRST_SEGMENT.match(target)
        if not first or _PARENT.search(target.partition(b"?")[0]):
            return Refusal(400, "bad-path", "The path has to start with `/`, and hold no `..`.")
        host = request.noted.get(b"host", b"").partition(b":")[0].lower() if self._suffix else b""
        if self._suffix and host.endswith(self._suffix):
            name, prefix, path = host.removesuffix(self._suffix), b"", target
        else:
            name, prefix, path = first[1].lower(), b"/" + first[1], b"/" + target[first.end() :]
            if name == b"-":
                return self._answer_itself(exchange, path.partition(b"?")[0])
            if name == _SHARED:
                return self._route_by_model(exchange, b"/" + _SHARED + path)
        service = self.services.get(name)
        if service is None:
            return _NO_TABLE if self.version is None else _no_service(name)
        callers, others = self._credentials(request)
        if not may_use(callers, service):
            if not callers:
                return _NO_TOKEN
            if "key" in callers[0]:
                return Refusal(403, "other-service", f"This key is not for {service.name}.")
            message = f"This token is not for the team that owns {service.name}."
            return Refusal(403, "other-team", message)
        return self._hand_over(exchange, service, callers, others, prefix, path)

    def _route_by_model(self, exchange: Exchange, target: bytes) -> Refusal | None:
        """Route a request to the shared endpoint, whose model may be far into its body."""
        if self.version is None:
            return _NO_TABLE
        request, (path, _, query) = exchange.request, target.partition(b"?")
        callers, others = self._credentials(request)
        if (path + b"/").startswith(_MODELS + b"/") and request.method in (b"GET", b"HEAD"):
            return self._describe_models(exchange, callers, path.removeprefix(_MODELS).strip(b"/"))
        if exchange.model is None and query and request.complete and not request.size:
            exchange.model = parse_qs(query.decode(errors="replace")).get("model", [None])[0]
        if exchange.model is not None:
            return self._send_to_model(exchange, exchange.model, callers, others, target)
        if not request.complete:  # No body is kept for a caller whom no model would serve here.
            usable = [service for service in self._by_model.values() if may_use(callers, service)]
            if not usable:
                return _no_model(None) if callers else _NO_TOKEN
            if all(service.refused for service in usable):
                return usable[0].outside_tier()
        elif not (callers or any(service.public for service in self._by_model.values())):
            return _NO_TOKEN
        # With no model yet, the request's own may be on its way from the server.
        exchange.find_model(self._largest_body or request.size, partial(self._found, exchange))
        return None

    def _found(self, exchange: Exchange, model: str) -> None:
        exchange.model = model
        self.admit(exchange)

    def _send_to_model(
        self,
        exchange: Exchange,
        model: str,
        callers: list[GatewayCaller],
        others: list[bytes],
        target: bytes,
    ) -> Refusal | None:
        """Hand the request to the model's service. To others, that model does not exist."""
        service = self._by_model.get(model)
        if service is None or not may_use(callers, service):
            return _no_model(model) if callers else _NO_TOKEN
        return self._hand_over(exchange, service, callers, others, b"", target)

    def _describe_models(
        self, exchange: Exchange, callers: list[GatewayCaller], name: bytes
    ) -> Refusal | None:
        """Answer with the models that the caller may use, or with the one of this name."""
        models = {
            model: {
                "id": model,
                "object": "model",
                "created": int(service.created),
                "owned_by": service.team,
            }
            for model, service in sorted(self._by_model.items())
            if may_use(callers, service)
        }
        if not (callers or models):
            return _NO_TOKEN
        wanted = unquote(name.decode(errors="replace"))
        if wanted and wanted not in models:
            return _no_model(wanted)
        answer = models[wanted] if wanted else {"object": "list", "data": [*models.values()]}
        close, head_only = exchange.ends_connection, exchange.request.method == b"HEAD"
        body = json.dumps(answer).encode()
        exchange.answer_with(own_reply(200, body, close=close, head_only=head_only))
        return None

    def _hand_over(
        self,
        exchange: Exchange,
        service: Service,
        callers: list[GatewayCaller],
        others: list[bytes],
        prefix: bytes,
        path: bytes,
    ) -> Refusal | None:
        """Give the request to a service that its caller may use, within its key's rate."""
        if service.refused:
            return service.outside_tier()
        for caller in callers:
            if (key := caller.get("key")) and is_granted(caller, service):
                if refusal := self._rates.take(key):
                    return refusal
                exchange.key = key["name"]
                break
        exchange.begin(service, prefix, path, self._head(exchange, prefix, others))
        if not service.usable and len(service.queue) == 1:
            self.news_wanted.set()  # It may have to start from zero.
        return None

    def _credentials(self, request: HttpRequest) -> tuple[list[GatewayCaller], list[bytes]]:
        """Return the callers that the request's tokens name, and its other credentials.

        Our own tokens never reach a replica.
        """
        callers, others = [], []
        for name in CREDENTIALS:
            if (value := request.noted.get(name)) is None:
                continue
            token = value[7:].lstrip() if value[:7].lower() == b"bearer " else value
            caller = self._callers.get(token_digest(token))
            if caller is None:
                others.append(b"%b: %b\r\n" % (name.title(), value))
            elif caller["expires"] is None or time.time() < caller["expires"]:
                callers.append(caller)
        return callers, others

    def _head(self, exchange: Exchange, prefix: bytes, lines: list[bytes]) -> bytes:
        """Return the headers that the replica gets, with those of a proxy added."""
        request, noted, peer = exchange.request, exchange.request.noted, exchange.client.peer
        lines += request.lines
        if request.chunked:
            lines.append(b"Transfer-Encoding: chunked\r\n")
        elif b"content-length" in noted:
            lines.append(b"Content-Length: %d\r\n" % int(noted[b"content-length"]))
        if request.websocket:
            lines.append(b"Connection: Upgrade\r\nUpgrade: websocket\r\n")
        if b"idempotency-key" in noted:
            lines.append(b"Idempotency-Key: %b\r\n" % noted[b"idempotency-key"])
        if b"x-session-id" in noted:
            lines.append(b"X-Session-Id: %b\r\n" % noted[b"x-session-id"])
        if b"x-forwarded-for" in noted:
            peer = b"%b, %b" % (noted[b"x-forwarded-for"], peer)
        lines.append(b"X-Forwarded-For: %b\r\nX-Forwarded-Proto: %b\r\n" % (peer, self._scheme))
        if b"host" in noted:
            lines.append(b"X-Forwarded-Host: %b\r\n" % noted[b"host"])
        if prefix:
            lines.append(b"X-Forwarded-Prefix: %b\r\n" % prefix)
        return b"".join(lines)

    def _answer_itself(self, exchange: Exchange, path: bytes) -> Refusal | None:
        """Serve one of the gateway's own pages under `/-/`, or return why it is refused."""
        if path == b"/healthz":
            if self.leaving or self.version is None:
                return _LEAVING if self.leaving else _NO_TABLE
            body = b"ok\n"
        elif path == b"/metrics":
            from burstlane.gateway.metrics import exposition

            callers, _ = self._credentials(exchange.request)
            if not callers:
                return _NO_TOKEN
            if "key" in callers[0]:
                return Refusal(403, "calls-only", "A calling key can only call its services.")
            teams = callers[0]["teams"]
            seen = [
                service
                for service in self.services.values()
                if teams is None or service.team in teams
            ]
            body = exposition(seen, len(self.clients), self.synced_at)
        else:
            return Refusal(404, "no-page", "The gateway's own pages are /-/healthz and /-/metrics.")
        close, head_only = exchange.ends_connection, exchange.request.method == b"HEAD"
        kind = b"text/plain; version=0.0.4; charset=utf-8"
        exchange.answer_with(own_reply(200, body, close=close, head_only=head_only, kind=kind))
        return None

    def check(self) -> None:
        """Enforce every time limit. One sweep costs far less than a timer for each request."""
        now, wall = time.monotonic(), time.time()
        elapsed_s, self._checked_at = now - self._checked_at, now
        for client in list(self.clients):
            client.check(now)
        for service in (*self.services.values(), *self.retired):
            service.check(now, elapsed_s, wall, server_away=self.server_away)
        self.retired = [service for service in self.retired if service.backends or service.queue]
        for exchange in [
            exchange
            for exchange in self._held_for_news
            if now - exchange.arrived_at > _HOLD_FOR_NEWS_S
        ]:
            refusal = self._held_for_news.pop(exchange)
            if not exchange.over:
                exchange.refuse(refusal)


def _no_service(name: bytes) -> Refusal:
    shown = name[:80].decode(errors="replace")
    message = f"There is no service {shown!r}. `burstlane ps` gives each service's URL."
    return Refusal(404, "no-service", message)


def _no_model(model: str | None) -> Refusal:
    which = "" if model is None else f" {model[:80]!r}"
    message = f"There is no model{which} that you may use. /v1/models lists them."
    return Refusal(404, "model_not_found", message)  # OpenAI's clients know this code.
