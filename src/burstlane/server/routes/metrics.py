"""Prometheus scrapes this route."""

import time

from fastapi import APIRouter, Response

from burstlane.server.installation import CurrentInstallation
from burstlane.server.rules import AUDITOR

router = APIRouter()


@router.get("/metrics", dependencies=[AUDITOR])
def metrics(installation: CurrentInstallation) -> Response:
    """Return the metrics in Prometheus's text format."""
    from burstlane.server.metrics import CONTENT_TYPE, exposition, measure, measure_use

    found = installation.loop.ask(lambda controller: measure(controller, time.time()))
    if installation.loop.leads:
        with installation.database.reading() as connection:
            found += measure_use(connection, installation.fleet.config, time.time())
    return Response(exposition(found), media_type=CONTENT_TYPE)
