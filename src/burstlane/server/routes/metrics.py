"""Prometheus scrapes this route."""

import time

from fastapi import APIRouter, Response

from burstlane.server.installation import CurrentInstallation
from burstlane.server.rules import AUDITOR

router = APIRouter()


@router.get("/metrics", dependencies=[AUDITOR])
def metrics(installation: CurrentInstallation) -> Response:
    """Return the metrics in Prometheus's text format."""
    from burstlane.server.metrics import CONTENT_TYPE, exposition, measure

    found = installation.loop.ask(lambda controller: measure(controller, time.time()))
    return Response(exposition(found), media_type=CONTENT_TYPE)
