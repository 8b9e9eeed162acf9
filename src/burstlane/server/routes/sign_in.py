"""These routes sign people in and out, through the provider or by a link that a command asks for.

Between leaving for the provider and coming back, the browser keeps the state in a signed cookie. So
any server can finish what another began, and a stranger's visit stores nothing.
"""

import base64
import hmac
import json
import secrets
import time
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Body, Query, Request
from fastapi.responses import PlainTextResponse, RedirectResponse, Response
from sqlalchemy import Connection

from burstlane.control.credentials import read_secret, scoped_token
from burstlane.db import tokens
from burstlane.db.books.audit_log import record
from burstlane.db.tokens import Token, TokenGrant
from burstlane.model.api.access import LinkView, NewTokenView, SessionView
from burstlane.model.api.workloads import timestamp
from burstlane.model.errors import InputError
from burstlane.model.roles import Caller, NotSignedInError, describe_roles
from burstlane.model.wire.gateway import token_digest
from burstlane.server.auth import cookies
from burstlane.server.auth.identities import issue
from burstlane.server.auth.oidc import IdentityProvider
from burstlane.server.errors import address_of
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.tokens import token_view
from burstlane.server.rules import ANYONE, Viewer

router = APIRouter()

_WORD = r"^[A-Za-z0-9_-]{1,200}$"
_CODE_S = 120
_AT_PROVIDER_S = 600
_SESSION_S = 12 * 3600
# A path on this server. Browsers take `//host` and `/\host` for another one.
_PAGE = r"^/([A-Za-z0-9_.~?#=&%-][A-Za-z0-9_.~?#=&%/-]{0,500})?$"

Page = Annotated[str, Query(alias="next", pattern=_PAGE)]


@router.get("/session")
def session(installation: CurrentInstallation, caller: Viewer, request: Request) -> SessionView:
    """Return who the caller is."""
    cookie = request.state.session
    return SessionView(
        actor=caller.actor,
        roles=dict(caller.roles),
        expires=timestamp(caller.expires_at),
        teams=list(filter(caller.may, installation.fleet.config.team_names)),
        csrf_token=cookie and cookies.csrf_token(cookie),
    )


@router.delete("/session")
def sign_out(
    installation: CurrentInstallation, caller: Viewer, request: Request, reply: Response
) -> dict[str, bool]:
    """End a sign-in. A token that an admin made stays valid until it is revoked."""
    with installation.database.writing() as connection:
        token = tokens.find(connection, caller.digest or "")
        if token is None or token.kind == "token":
            return {"ended": False}
        tokens.revoke(connection, token.digest, time.time())
        record(connection, "sign-out", f"{caller.actor} signed out", actor=caller.actor)
    installation.revocations.update()
    if request.state.session:
        cookies.set_cookie(installation, request, reply, "", 0)
    return {"ended": True}


@router.post("/session/links")
def make_link(
    installation: CurrentInstallation, caller: Viewer, request: Request, page: Page = "/"
) -> LinkView:
    """Return a link that signs one browser in as the caller, within two minutes."""
    if request.state.session:  # It would be a way to prolong the session for ever.
        raise InputError("This browser is signed in already. Ask for a link from a command line.")
    with installation.database.writing() as connection:
        name = caller.actor.removeprefix("user:")
        code, link = issue(
            connection, "link", name, {}, by=caller.actor, lifetime_s=_CODE_S, parent=caller.digest
        )
    path = f"/v1/sign-in/link?{urlencode({'code': code, 'next': page})}"
    return LinkView(
        url=cookies.browser_url(installation) + path, path=path, expires=timestamp(link.expires_at)
    )


@router.get("/sign-in/link", dependencies=[ANYONE])
def follow_link(
    installation: CurrentInstallation,
    request: Request,
    code: Annotated[str, Query(max_length=200)],
    page: Page = "/",
) -> Response:
    """Use up a link's code, and give the browser a session."""
    with installation.database.writing() as connection:
        link = tokens.take(connection, token_digest(code), "link", time.time())
        if link is None:
            raise NotSignedInError("This link has been used, or has expired. Ask for another.")
        caller = installation.identities.caller_of(connection, link)
        parent = tokens.find(connection, link.parent or "")
        lifetime_s = min(_SESSION_S, parent.expires_at - time.time()) if parent else _SESSION_S
        secret, token = issue(
            connection,
            "session",
            link.name,
            {},
            by=caller.actor,
            lifetime_s=lifetime_s,
            parent=link.parent,
        )
        _audit(connection, request, caller, token, "a browser, by a link")
    return _enter(installation, request, secret, lifetime_s, page)


@router.get("/sign-in", dependencies=[ANYONE])
def ways_in(installation: CurrentInstallation) -> dict[str, str | None]:
    """Return where a browser goes to sign in through the provider, if there is one."""
    url = f"{cookies.browser_url(installation)}/v1/sign-in/oidc"
    return {"oidc": url if installation.fleet.config.oidc else None}


@router.get("/sign-in/oidc", dependencies=[ANYONE])
def leave_for_provider(
    installation: CurrentInstallation,
    request: Request,
    page: Page = "/",
    challenge: Annotated[str | None, Query(pattern="^[0-9a-f]{64}$")] = None,
    port: Annotated[int | None, Query(ge=1024, le=65535)] = None,
) -> Response:
    """Send the browser to the provider.

    With a `challenge`, the sign-in is for a command line: the one that waits on `port`, if any.
    """
    trip: dict[str, Any] = {
        key: secrets.token_urlsafe(48) for key in ("state", "nonce", "verifier")
    }
    reply = RedirectResponse(_provider(installation).authorization_url(**trip), 303)
    trip |= {"page": page, "challenge": challenge, "port": port}
    text = json.dumps(trip | {"until": time.time() + _AT_PROVIDER_S})
    packed = base64.urlsafe_b64encode(text.encode()).decode().rstrip("=")
    value = f"{packed}.{_signature(installation, packed)}"
    cookies.set_cookie(installation, request, reply, value, _AT_PROVIDER_S, "sign-in")
    return reply


@router.get("/sign-in/callback", dependencies=[ANYONE])
def return_from_provider(
    installation: CurrentInstallation,
    request: Request,
    state: Annotated[str, Query(max_length=200)] = "",
    code: Annotated[str, Query(max_length=8000)] = "",
    error: Annotated[str, Query(max_length=200)] = "",
) -> Response:
    """Finish a sign-in at the provider. This is the redirect URI to register there.

    A browser gets a session. A command line gets a code, by a redirect to its port or to paste.
    """
    provider, trip = _provider(installation), _trip(installation, request, state)
    if error or not code:
        raise NotSignedInError(f"The provider did not sign you in: {error!r}. Try again.")
    oidc, person = provider.settings, provider.person(code, trip["nonce"], trip["verifier"])
    caller = Caller(f"user:{person.name}", oidc.roles_of(person.groups))
    if not caller.roles:
        raise NotSignedInError(
            f"None of the groups of {person.name} has a role here; the claim `{oidc.groups_claim}` "
            f"held {person.groups[:10]}. Ask an admin to add one to `oidc.groups`."
        )
    grant = TokenGrant(issuer=oidc.issuer, groups=sorted(oidc.groups.keys() & person.groups))
    challenge = trip["challenge"]
    with installation.database.writing() as connection:
        secret, token = issue(
            connection,
            "code" if challenge else "session",
            person.name,
            grant,
            by=caller.actor,
            lifetime_s=_CODE_S if challenge else oidc.session,
            challenge=challenge,
        )
        if not challenge:
            _audit(connection, request, caller, token, "a browser, through the provider")
    if not challenge:
        reply = _enter(installation, request, secret, oidc.session, trip["page"])
    elif trip["port"]:
        reply = RedirectResponse(f"http://127.0.0.1:{trip['port']}/?code={secret}", 303)
    else:
        reply = PlainTextResponse(
            "Paste this into the `burstlane login` that you started yourself. Whoever sent you "
            f"here and gets it can act as you.\n\n{secret}\n"
        )
    cookies.set_cookie(installation, request, reply, "", 0, "sign-in")
    return reply


@router.post("/sign-in/token", dependencies=[ANYONE])
def finish_login(
    installation: CurrentInstallation,
    request: Request,
    code: Annotated[str, Body(pattern=_WORD)],
    verifier: Annotated[str, Body(pattern=_WORD)],
) -> NewTokenView:
    """Trade the code for a token, for the command line whose `challenge` began the sign-in."""
    settings = _provider(installation).settings
    with installation.database.writing() as connection:
        given = tokens.take(connection, token_digest(code), "code", time.time())
        if given is None or not hmac.compare_digest(given.challenge or "", token_digest(verifier)):
            raise NotSignedInError(
                "That code has been used, has expired, or is for another sign-in. "
                "Run `burstlane login` again."
            )
        caller = installation.identities.caller_of(connection, given)
        secret, token = issue(
            connection,
            "login",
            given.name,
            given.grant,
            by=given.actor,
            lifetime_s=settings.session,
        )
        _audit(connection, request, caller, token, "a command line, through the provider")
    return NewTokenView(**token_view(token, caller), token=secret)


def _provider(installation: Installation) -> IdentityProvider:
    oidc = installation.fleet.config.oidc
    if oidc is None:
        raise InputError("This server has no `oidc` in its config. Ask an admin for a token.")
    secret = read_secret(installation.home, oidc.client_secret) if oidc.client_secret else None
    return IdentityProvider(
        oidc, secret, f"{cookies.browser_url(installation)}/v1/sign-in/callback"
    )


def _trip(installation: Installation, request: Request, state: str) -> dict[str, Any]:
    """Return the state of the sign-in that this browser began, from its signed cookie."""
    cookie = request.cookies.get(cookies.cookie_name(installation, "sign-in"), "")
    packed, _, signature = cookie.partition(".")
    if hmac.compare_digest(signature.encode(), _signature(installation, packed).encode()):
        trip: dict[str, Any] = json.loads(base64.urlsafe_b64decode(packed + "=="))
        if trip["until"] > time.time() and trip["state"] == state:
            return trip
    raise NotSignedInError(
        "This sign-in did not begin in this browser, or took over ten minutes. Begin again, at "
        f"{cookies.browser_url(installation)}."
    )


def _signature(installation: Installation, packed: str) -> str:
    return scoped_token(installation.database.secret, f"sign-in/{packed}")


def _enter(
    installation: Installation, request: Request, secret: str, lifetime_s: float, page: str
) -> Response:
    """Set the session cookie, and send the browser on to `page`."""
    reply = RedirectResponse(page, 303)
    cookies.set_cookie(installation, request, reply, secret, lifetime_s)
    return reply


def _audit(
    connection: Connection, request: Request, caller: Caller, token: Token, how: str
) -> None:
    message = f"{caller.actor} signed in {how}: {describe_roles(caller.roles)}"
    details = {"from": address_of(request), "token": token.id, "roles": dict(caller.roles)}
    record(connection, "sign-in", message, actor=caller.actor, details=details)
