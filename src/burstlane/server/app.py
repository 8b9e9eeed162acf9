"""The HTTP API."""

from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from burstlane import __version__
from burstlane.model.errors import BurstlaneError
from burstlane.server import (
    audit_routes,
    bridge_routes,
    budget_routes,
    cost_routes,
    doctor_routes,
    file_routes,
    fleet_routes,
    gateway_routes,
    metrics_routes,
    operating_routes,
    output_routes,
    rescue_routes,
    retry_routes,
    secret_routes,
    sign_in_routes,
    submit_routes,
    supervisor_routes,
    token_routes,
    workload_routes,
)
from burstlane.server.dashboard import assets, fleet_pages, work_pages
from burstlane.server.errors import DESCRIBED, error_reply
from burstlane.server.guard import Guard, doors_of
from burstlane.server.installation import Installation
from burstlane.server.rules import VIEWER, publish_rules

# Under /v1.
ROUTERS = (
    submit_routes.router,
    supervisor_routes.router,
    file_routes.router,
    doctor_routes.router,
    bridge_routes.router,
    gateway_routes.router,
    workload_routes.router,
    output_routes.router,
    retry_routes.router,
    fleet_routes.router,
    budget_routes.router,
    cost_routes.router,
    audit_routes.router,
    operating_routes.router,
    rescue_routes.router,
    sign_in_routes.router,
    token_routes.router,
    secret_routes.router,
)
_AT_THE_ROOT = (metrics_routes.router, work_pages.router, fleet_pages.router, assets.router)


def create_app(installation: Installation) -> FastAPI:
    app = FastAPI(title="burstlane", version=__version__, openapi_url=None, responses=DESCRIBED)
    app.state.installation = installation
    top = APIRouter()

    @top.get("/openapi.json", dependencies=[VIEWER])
    def describe_routes() -> dict[str, Any]:
        """Each route's `x-access` names its rule."""
        return app.openapi()

    doors = []
    for prefix, router in [
        *(("/v1", it) for it in ROUTERS),
        *(("", it) for it in (top, *_AT_THE_ROOT)),
    ]:
        publish_rules(router)
        app.include_router(router, prefix=prefix)
        doors += doors_of(router.routes, prefix)
    app.add_middleware(Guard, installation=installation, doors=doors)
    for kind in (BurstlaneError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_reply)
    return app
