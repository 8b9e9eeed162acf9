"""Every error is answered as `{"error": message}`. Refusals also go to the audit log."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from burstlane.model.errors import InputError, NotFoundError
from burstlane.model.roles import ForbiddenError, NotSignedInError
from burstlane.server.auth.refusals import UNKNOWN
from burstlane.server.dashboard.pages import error_page
from burstlane.server.installation import Installation

_STATUSES = (
    (NotSignedInError, 401),
    (ForbiddenError, 403),
    (NotFoundError, 404),
    (InputError, 422),
)


class Failure(BaseModel):
    """This is the body of every error reply."""

    error: str


# The API's description shows these, where FastAPI would put its own shape of error.
DESCRIBED: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Failure, "description": "Refused. The message names the cause and the fix."},
    503: {"model": Failure, "description": "The database or a store has failed. Try again."},
}


async def error_reply(request: Request, error: Exception) -> Response:
    """Answer an error with JSON, or with a page if a browser was on its way to one."""
    reply = await _as_json(request, error)
    if not request.headers.get("accept", "").startswith("text/html"):
        return reply
    page = error_page(request, reply.status_code, json.loads(bytes(reply.body))["error"])
    if wait := reply.headers.get("retry-after"):
        page.headers["retry-after"] = wait
    return page


async def _as_json(request: Request, error: Exception) -> JSONResponse:
    """Choose the error's status, count a failed sign-in, and record a refusal."""
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        problems = [
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
            for problem in error.errors()[:10]
        ]
        return JSONResponse({"error": _printable("; ".join(problems))}, 422)
    status = next((code for kind, code in _STATUSES if isinstance(error, kind)), 503)
    # A call with no credential at all is a probe or a first visit, and tells an auditor nothing.
    if failed_sign_in := status == 401 and _shows_a_credential(request):
        try:
            request.state.rates.count_failed_sign_in(address_of(request))
        except HTTPException as too_many:
            return await _as_json(request, too_many)
    if status == 403 or failed_sign_in:
        await run_in_threadpool(note_refusal, request, error)
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"error": _printable(str(error))}, status, headers)


def note_refusal(request: Request, error: Exception, team: str | None = None) -> None:
    """Write a refused request in the audit log."""
    installation: Installation = request.app.state.installation
    caller = getattr(request.state, "caller", None)
    known = caller.actor if caller and (caller.digest or caller.component) else UNKNOWN
    action = "sign-in-refused" if isinstance(error, NotSignedInError) else "refuse"
    actor, what = getattr(error, "actor", known), f"{request.method} {request.scope['path']}"
    installation.refusals.note(action, actor, what, str(error), address_of(request), team)


def address_of(request: Request) -> str:
    """Return the peer's own address. A forwarding header is ignored, as it could say anything."""
    return request.client.host if request.client else ""


def _shows_a_credential(request: Request) -> bool:
    token = request.headers.get("authorization", "").partition(" ")[2]
    return bool(token or request.state.session or "/sign-in/" in request.scope["path"])


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()
