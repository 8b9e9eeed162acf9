"""These routes are about the installation as a whole: its server, nodes and spot markets."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Query

from burstlane import __version__
from burstlane.control.controller import Controller
from burstlane.control.stores.server_store import store_url
from burstlane.db import queries
from burstlane.db.books import audit_log
from burstlane.db.database import DatabaseError
from burstlane.model.api.workloads import NodeView, ServerView, SpotView
from burstlane.model.events import CancelRequested
from burstlane.model.roles import Caller
from burstlane.policy.views.spot_report import spot_report
from burstlane.server.auth.munge import munge_socket
from burstlane.server.installation import CurrentInstallation
from burstlane.server.routes.views import node_views
from burstlane.server.rules import VIEWER, Admin, Viewer

router = APIRouter()

_MAX_WIND_DOWN_S = 45


@router.get("/server")
def describe(installation: CurrentInstallation, caller: Viewer) -> ServerView:
    """Describe this server, with what a client has to know before it submits."""
    config = installation.fleet.config
    copies = [path for dataset in config.datasets.values() for path in dataset.copies.values()]
    caches = [pool.cache for pool in config.pools.values()]
    ours = [str(installation.home.path), store_url(config, installation.home), *caches]
    return ServerView(
        version=__version__,
        url=installation.url,
        pid=os.getpid(),
        currency=config.currency,
        config_file=str(installation.config_file)
        if installation.config_file and caller.is_admin
        else None,
        store=store_url(config, installation.home),
        rehearsal_pools=[name for name, pool in config.pools.items() if pool.rents_processes],
        private_paths=[path for path in (*ours, *copies) if path and path.startswith("/")],
        warnings=list(config.warnings()) if caller.teams is None else [],
        pools_away=installation.fleet.away,
        munge_socket=munge_socket(config),
    )


@router.post("/server/reload")
def reload(
    installation: CurrentInstallation,
    caller: Admin,
    config_file: Annotated[str | None, Body(embed=True, pattern=r"^/[^\x00]{0,4095}$")] = None,
) -> ServerView:
    """Read the config again, or another file on the server's machine."""
    file = Path(config_file) if config_file else installation.config_file
    # First, so that the rows of what it changes follow this one.
    _audit(installation, caller, "reload", f"asked to load {file or 'the default config'}")
    installation.reload(file)
    return describe(installation, caller)


@router.post("/server/stop")
def stop(
    installation: CurrentInstallation,
    caller: Admin,
    cancel: Annotated[bool, Body(embed=True)] = False,
) -> dict[str, int]:
    """Return the idle nodes, stop the server, and answer with what is left running."""

    def wind_down(controller: Controller) -> tuple[bool, dict[str, int]]:
        controller.release_idle_nodes()
        state = controller.state
        leaving = controller.acts and any(not state.nodes.attempts_on[name] for name in state.nodes)
        left = {"workloads": len(state.workloads), "nodes": len(state.nodes)}
        return leaving or (cancel and bool(_cancellable(controller))), left

    with suppress(DatabaseError):  # A full disk must not make the server unstoppable.
        _audit(
            installation, caller, "stop", f"stopped the server{' and cancelled all work' * cancel}"
        )
    installation.loop.inbox.wait_until_handled()
    if cancel:
        live = installation.loop.ask(_cancellable)
        installation.loop.inbox.append(
            [CancelRequested(time.time(), name, caller.actor) for name in live]
        )
    deadline = time.monotonic() + _MAX_WIND_DOWN_S
    while (status := installation.loop.ask(wind_down))[0] and time.monotonic() < deadline:
        time.sleep(0.05)
    installation.shut_down()
    return status[1]


def _cancellable(controller: Controller) -> list[str]:
    """Return the live workloads, bar the ordinary jobs that nobody handed to burstlane."""
    classes = controller.state.workloads.scheduling_classes
    return [name for name, scheduling_class in classes.items() if not scheduling_class.unheld]


@router.get("/nodes")
def nodes(
    installation: CurrentInstallation,
    caller: Viewer,
    owned_too: Annotated[bool, Query(alias="all")] = False,
) -> list[NodeView]:
    """List the rented nodes of the caller's teams, and with `all` the owned nodes too."""
    with installation.reading() as connection:
        rented = [node for node in queries.live_nodes(connection) if caller.may(node.team)]
        attempts = [attempt for _, attempt in queries.live_attempts(connection)]
    return node_views(installation.fleet if owned_too else None, rented, attempts)


@router.get("/spot", dependencies=[VIEWER])
def spot(installation: CurrentInstallation) -> list[SpotView]:
    """Return how spot nodes have fared in each burst pool."""
    return installation.loop.ask(lambda controller: spot_report(controller.state, time.time()))


def _audit(installation: CurrentInstallation, caller: Caller, action: str, what: str) -> None:
    with installation.database.writing() as connection:
        audit_log.record(connection, action, f"{caller.actor} {what}", actor=caller.actor)
