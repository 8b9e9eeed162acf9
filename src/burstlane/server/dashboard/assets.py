"""This route serves the script, style sheet and icon. They hold no data, so anybody may
fetch them.
"""

from importlib.resources import files

from fastapi import APIRouter, Response

from burstlane.model.errors import NotFoundError
from burstlane.server.rules import ANYONE

router = APIRouter()

_TYPES = {"page.js": "text/javascript", "page.css": "text/css", "icon.svg": "image/svg+xml"}


@router.get("/static/{file}", dependencies=[ANYONE])
def asset(file: str) -> Response:
    if file not in _TYPES:
        raise NotFoundError("The dashboard has no such file. Reload the page.")
    content = files(__package__).joinpath("static", file).read_bytes()
    return Response(content, headers={"Cache-Control": "max-age=300"}, media_type=_TYPES[file])
