"""This module sets a browser's session cookie, and checks that a change comes from our own page."""

import hmac
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import Response

from burstlane.model.config.oidc import is_loopback
from burstlane.model.roles import ForbiddenError
from burstlane.server.installation import Installation

CSRF_HEADER = "X-CSRF-Token"
_SAFE_METHODS = ("GET", "HEAD")


def cookie_name(installation: Installation, purpose: str = "session") -> str:
    """Return a name with the installation's id, as browsers share cookies between a
    host's ports.
    """
    return f"burstlane-{purpose}-{installation.database.installation[:8]}"


def set_cookie(
    installation: Installation,
    request: HTTPConnection,
    reply: Response,
    value: str,
    lifetime_s: float,
    purpose: str = "session",
) -> None:
    """Set a cookie that scripts can't read.

    It is Lax, since Strict would withhold it from the page that a provider sends the browser to.
    """
    behind_tls = browser_url(installation).startswith("https:") and not is_loopback(
        request.url.hostname or ""
    )
    secure = request.url.scheme == "https" or behind_tls
    name = cookie_name(installation, purpose)
    reply.set_cookie(name, value, int(lifetime_s), secure=secure, httponly=True, samesite="lax")


def browser_url(installation: Installation) -> str:
    oidc = installation.fleet.config.oidc
    return ((oidc and oidc.url) or installation.url).rstrip("/")


def csrf_token(session: str) -> str:
    return hmac.new(session.encode(errors="replace"), b"csrf", "sha256").hexdigest()


def check_sender(installation: Installation, request: HTTPConnection, session: str) -> None:
    """Refuse a change that does not come from our own page with the CSRF token.

    A cookie goes with any page's request, but only our own pages can have read the token.
    """
    if request.scope["method"] in _SAFE_METHODS:
        return
    headers = request.headers
    ours = (headers.get("host"), urlsplit(browser_url(installation)).netloc)
    foreign = "origin" in headers and headers["origin"].partition("://")[2] not in ours
    shown = headers.get(CSRF_HEADER, "").encode()
    if foreign or not hmac.compare_digest(shown, csrf_token(session).encode()):
        raise ForbiddenError(
            f"A browser's change has to come from this server's own page, with {CSRF_HEADER} set "
            "to the `csrf_token` of GET /v1/session."
        )
