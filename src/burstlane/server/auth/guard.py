"""Before a request's body is read, the guard checks its route's rule and the limits."""

import hmac
import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from re import Pattern
from typing import NamedTuple

from fastapi import HTTPException
from fastapi.concurrency import run_in_threadpool
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect, Request
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from burstlane.control.credentials import scoped_token
from burstlane.model.api.cluster_jobs import proof_text
from burstlane.model.errors import BurstlaneError
from burstlane.model.limits import MAX_CODE_BYTES, MAX_CODE_FILES, MAX_FILE_BYTES
from burstlane.model.roles import Caller, ForbiddenError, NotSignedInError
from burstlane.model.units import format_size
from burstlane.server.auth import cookies
from burstlane.server.auth.identities import BEARER_KINDS, HOW_TO_SIGN_IN
from burstlane.server.auth.munge import cluster_user
from burstlane.server.auth.rates import MAX_REMEMBERED, RateLimiter
from burstlane.server.errors import address_of, error_reply
from burstlane.server.installation import Installation
from burstlane.server.node_listener import THROUGH_A_LINK
from burstlane.server.rules import FOR_ADMINS, OPEN, Rule, rules_of
from burstlane.server.store_calls import ReplyCutShortError

log = logging.getLogger(__name__)

# JSON may spell a character in six bytes; tar adds a header and padding to each file.
_MAX_BODY_BYTES = 6 * MAX_FILE_BYTES + 10_000
_MAX_ARCHIVE_BYTES = MAX_CODE_BYTES + 1024 * MAX_CODE_FILES
_MAX_ANONYMOUS_BYTES = 4096
_NOBODY = Caller("nobody")
# A rented node may call only the routes with these rules.
_RULES_FOR_NODES = ("node", "attempt", "boot", "files")
_HEADERS = {
    b"cache-control": b"no-store",
    b"x-content-type-options": b"nosniff",
    b"referrer-policy": b"same-origin",
}


class RouteRules(NamedTuple):
    """These rules apply to the requests with this path and one of these methods."""

    path: Pattern[str]
    methods: set[str]
    rules: set[Rule]


def route_rules_of(routes: Iterable[object], prefix: str) -> list[RouteRules]:
    """Return the rules of each route. One that names none is for admins."""
    return [
        RouteRules(
            compile_path(prefix + route.path)[0],
            route.methods or set(),
            rules_of(route.dependant) or {FOR_ADMINS},
        )
        for route in routes
        if isinstance(route, APIRoute)
    ]


class Guard:
    """This middleware identifies each caller, and lets through only what the rules allow."""

    def __init__(
        self, app: ASGIApp, installation: Installation, route_rules: list[RouteRules]
    ) -> None:
        self._app, self._installation, self._route_rules = app, installation, route_rules
        self._rates = RateLimiter(lambda: installation.fleet.config.limits)
        self._roots_addresses: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve the request or its refusal, and add the security headers to the reply."""

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_missing(message["headers"])]
            await send(message)

        request, app = Request(scope), self._app
        with ExitStack() as held, suppress(ClientDisconnect):
            try:
                await self._admit(request, held)
            except (BurstlaneError, HTTPException) as error:
                app = await error_reply(request, error)
            try:
                await app(scope, receive, send_with_headers)
            except ReplyCutShortError as error:
                log.warning("The reply to %s was cut short: %s", scope["path"][:200], error)

    async def _admit(self, request: Request, held: ExitStack) -> None:
        """Raise an error unless the request may go on. What it holds meanwhile is put on `held`."""
        request.state.rates = self._rates
        request.state.session = None
        rules, values = self._match(request)
        address = address_of(request)
        from_a_node = address == THROUGH_A_LINK or self._installation.fleet.config.bridge.is_node(
            address
        )
        if from_a_node and not (rules and all(rule.name in _RULES_FOR_NODES for rule in rules)):
            raise ForbiddenError("A rented node may call only about itself and its attempts.")
        caller = _NOBODY if rules == {OPEN} else await self._identify(request, rules, values)
        request.state.caller, request.state.rules = caller, rules
        # A lease or a report that is held back would cost work.
        is_machine = any(rule.scope for rule in rules) and (caller.component or caller.is_admin)
        who = address_of(request) if caller is _NOBODY else caller.actor
        if not is_machine:
            self._rates.count_request(who)
        if not rules:  # Nothing is served that the guard does not know.
            if any(route.path.match(request.scope["path"]) for route in self._route_rules):
                raise HTTPException(405, "This route takes another method. See /openapi.json.")
            raise HTTPException(404, "There is no such route. /openapi.json lists them.")
        if request.state.session:
            cookies.check_sender(self._installation, request, request.state.session)
        for rule in rules:
            rule.check(caller, values)
        size = _checked_size(request, anonymous=caller is _NOBODY)
        if size and not is_machine:
            held.enter_context(self._rates.holding(who, size))

    def _match(self, request: Request) -> tuple[set[Rule], dict[str, str]]:
        for route in self._route_rules:
            if request.method in route.methods and (
                found := route.path.match(request.scope["path"])
            ):
                return route.rules, found.groupdict()
        return set(), {}

    async def _identify(self, request: Request, rules: set[Rule], values: dict[str, str]) -> Caller:
        """Return the caller behind a token, a MUNGE credential or a session cookie."""
        installation, identities = self._installation, self._installation.identities
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and token:
            for scope in (rule.scope.format(**values) for rule in rules if rule.scope):
                wanted = scoped_token(installation.database.secret, scope)
                if hmac.compare_digest(token.encode(), wanted.encode()):
                    return Caller(scope, component=scope)
            return self._root(address_of(request), token) or await run_in_threadpool(
                identities.identify, token, BEARER_KINDS
            )
        if scheme.lower() == "munge" and rules and all(rule.cluster_users for rule in rules):
            text = proof_text(request.method, request.scope["path"])
            about = (installation.fleet.config, token, text, address_of(request))
            return await run_in_threadpool(cluster_user, *about)
        if session := request.cookies.get(cookies.cookie_name(installation)):
            request.state.session = session
            return await run_in_threadpool(identities.identify, session, ("session",))
        raise NotSignedInError(f"This needs a token. {HOW_TO_SIGN_IN}")

    def _root(self, address: str, token: str) -> Caller | None:
        """Return the root caller if this is the root token, unless the address has been guessing.

        Of all tokens only this one may be a person's choice, so only it can be guessed. The others
        always work: behind a proxy, one caller's failures must not lock out the rest.
        """
        if address not in self._roots_addresses and self._rates.is_guessing(address):
            return None
        root = self._installation.identities.root(token)
        if root and len(self._roots_addresses) < MAX_REMEMBERED:
            self._roots_addresses.add(address)
        return root


def _checked_size(request: Request, *, anonymous: bool) -> int:
    """Return the body's declared size, if it is within the limit for this route and caller."""
    if "transfer-encoding" in request.headers:
        raise HTTPException(411, "Send the body with a Content-Length.")
    is_archive = request.scope["path"].startswith(("/v1/code/", "/v1/files/"))
    limit = _MAX_ARCHIVE_BYTES if is_archive else _MAX_BODY_BYTES
    limit = _MAX_ANONYMOUS_BYTES if anonymous else limit
    if (size := int(request.headers.get("content-length", 0))) > limit:
        raise HTTPException(413, f"The body is over the limit of {format_size(limit)}.")
    return size


def _missing(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    given = {name for name, _ in headers}
    return [(name, value) for name, value in _HEADERS.items() if name not in given]
