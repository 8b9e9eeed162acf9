"""This module builds the FastAPI application from the routers, the guard and the error handlers."""

from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from burstlane import __version__
from burstlane.model.errors import BurstlaneError
from burstlane.server.auth.guard import Guard, route_rules_of
from burstlane.server.dashboard import assets, fleet_pages, overview, work_pages
from burstlane.server.errors import DESCRIBED, error_reply
from burstlane.server.installation import Installation
from burstlane.server.routes import (
    audit,
    bridge,
    budgets,
    cluster_jobs,
    costs,
    doctor,
    files,
    fleet,
    gateways,
    metrics,
    operations,
    outputs,
    rescue,
    retries,
    rollbacks,
    runs,
    schedules,
    sign_in,
    submit,
    supervisors,
    team_secrets,
    tokens,
    tunnels,
    use,
    workloads,
)
from burstlane.server.rules import VIEWER, publish_rules

# These are served under /v1.
ROUTERS = (
    submit.router,
    supervisors.router,
    files.router,
    doctor.router,
    bridge.router,
    gateways.router,
    workloads.router,
    cluster_jobs.router,
    use.router,
    tunnels.router,
    outputs.router,
    retries.router,
    rollbacks.router,
    runs.router,
    schedules.router,
    fleet.router,
    budgets.router,
    costs.router,
    audit.router,
    operations.router,
    rescue.router,
    sign_in.router,
    tokens.router,
    team_secrets.router,
)
_AT_THE_ROOT = (
    metrics.router,
    overview.router,
    work_pages.router,
    fleet_pages.router,
    assets.router,
)


def create_app(installation: Installation) -> FastAPI:
    """Return the application, with every route's rule known to the guard."""
    app = FastAPI(title="burstlane", version=__version__, openapi_url=None, responses=DESCRIBED)
    app.state.installation = installation
    top = APIRouter()

    @top.get("/openapi.json", dependencies=[VIEWER])
    def describe_routes() -> dict[str, Any]:
        """Describe the API. Each route's `x-access` names its access rule."""
        return app.openapi()

    route_rules = []
    for prefix, router in [
        *(("/v1", api_router) for api_router in ROUTERS),
        *(("", root_router) for root_router in (top, *_AT_THE_ROOT)),
    ]:
        publish_rules(router)
        app.include_router(router, prefix=prefix)
        route_rules += route_rules_of(router.routes, prefix)
    app.add_middleware(Guard, installation=installation, route_rules=route_rules)
    for kind in (BurstlaneError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, error_reply)
    return app
