"""This module renders templates. Every value is escaped, and a page may fetch only from here."""

import math
import re
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

from fastapi import Request
from fastapi.responses import HTMLResponse
from markupsafe import Markup, escape

from burstlane import __version__
from burstlane.model.api.workloads import shown_state
from burstlane.model.money import format_money
from burstlane.model.units import format_duration, format_size
from burstlane.server.auth import cookies
from burstlane.server.installation import Installation

if TYPE_CHECKING:
    from jinja2 import Environment

PAGE_ROWS = 50

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
}


def page(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    """Render a template with `values`, and with the names and helpers that every page has."""
    installation: Installation = request.app.state.installation
    config, session = installation.fleet.config, getattr(request.state, "session", None)
    zone = UTC if config.time_zone == "UTC" else ZoneInfo(config.time_zone)

    def when(moment: str | float | None, form: str = "%d %b %H:%M:%S") -> str:
        if moment is None:
            return ""
        seconds = seconds_of(moment) if isinstance(moment, str) else moment
        return datetime.fromtimestamp(seconds, zone).strftime(form)

    def link(**changes: object) -> str:
        """Return a link to this page with some parameters changed."""
        parameters = {**request.query_params, **changes}
        return "?" + urlencode(
            {key: value for key, value in parameters.items() if value not in (None, "")}
        )

    common = {
        "config": config,
        "me": getattr(request.state, "caller", None) if status == 200 else None,
        "csrf": cookies.csrf_token(session) if session else "",
        "section": request.url.path.split("/")[1],
        "version": __version__,
        "money": lambda amount: "" if amount is None else format_money(amount, config.currency),
        "when": when,
        "link": link,
    }
    text = _templates().get_template(f"{template}.html").render(common | values)
    return HTMLResponse(text.encode(errors="replace"), status, _HEADERS)


def error_page(request: Request, status: int, message: str) -> HTMLResponse:
    installation: Installation = request.app.state.installation
    url = cookies.browser_url(installation)
    provider = installation.fleet.config.oidc and f"{url}/v1/sign-in/oidc"
    return page(request, "error", status, code=status, message=message, provider=provider, url=url)


def seconds_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


@cache
def _templates() -> "Environment":
    """Return the Jinja environment. It is made on first use, so that the server starts sooner."""
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: "" if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {"duration": format_duration, "size": format_size, "number": _number}
    templates.filters |= {"prose": _prose, "labelled": _labelled, "state": shown_state}
    return templates


def _labelled(rows: Markup, headers: list[str]) -> Markup:
    """Give each cell its column's name, which is shown where a table is too wide to have columns.

    The rows have been rendered, so users' text in them is escaped and holds no tag.
    """
    starts = [f'<td data-label="{escape(header.rstrip("#"))}"' for header in headers]
    labelled = []
    for row in str(rows).split("</tr>"):
        before, *cells = row.split("<td")
        labelled.append(before + "".join(map("".join, zip(starts, cells, strict=False))))
    return Markup("</tr>".join(labelled))


def _prose(message: str | None) -> Markup:
    """Escape a message, and show its words in backticks as code."""
    # Given Markup, `re.sub` may join the pieces with Markup's own method, which escapes our tags.
    safe = str(escape(message or ""))
    return Markup(re.sub(r"`([^`]{1,200})`", r"<code>\1</code>", safe))


def _number(value: float) -> str:
    """Format a number to three figures, or to more if they are whole."""
    if abs(value) >= 100 or not value:
        return f"{value:,.0f}"
    digits = min(2 - math.floor(math.log10(abs(value))), 4)
    return f"{value:.{digits}f}".rstrip("0").rstrip(".") or "0"
