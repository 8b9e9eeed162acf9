"""The route that Prometheus scrapes."""

import time

from fastapi import APIRouter, Response

from burstlane.server.installation import CurrentInstallation
from burstlane.server.rules import AUDITOR

router = APIRouter()


@router.get("/metrics", dependencies=[AUDITOR])
def metrics(here: CurrentInstallation) -> Response:
    """In Prometheus's text format."""
    from burstlane.server.metrics import CONTENT_TYPE, exposition, measure

    found = here.loop.ask(lambda controller: measure(controller, time.time()))
    return Response(exposition(found), media_type=CONTENT_TYPE)
