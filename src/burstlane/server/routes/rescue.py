"""These routes release nodes by hand, stop all renting, and recover from a lost database."""

import threading
import time
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from burstlane.db import queries
from burstlane.model.api.rescue import RecoverView, ReleaseView
from burstlane.model.errors import BurstlaneError, InputError, NotFoundError, near_miss
from burstlane.model.events import ReleaseRequested, RentingResumed
from burstlane.operations.rescue import Recovery, delete_everything
from burstlane.server.installation import CurrentInstallation
from burstlane.server.rules import Admin

router = APIRouter()

_CATCH_UP_S = 2
_recovering = threading.Lock()

_Word = Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]


class ReleaseRequest(BaseModel):
    """This names the nodes to release, or asks for the emergency stop."""

    model_config = ConfigDict(extra="forbid")

    nodes: list[_Word] = Field(default_factory=list, max_length=10_000)
    all: bool = Field(False, description="The emergency stop: nothing is rented until `resume`.")
    at_once: bool = Field(False, description="Without waiting for work to save and stop.")


class RecoverRequest(BaseModel):
    """This says what `recover` is to act on."""

    model_config = ConfigDict(extra="forbid")

    dry_run: bool = False
    installations: list[_Word] = Field(default_factory=list, max_length=100)
    gone_too: bool = False


@router.post("/nodes/release")
def release(installation: CurrentInstallation, caller: Admin, body: ReleaseRequest) -> ReleaseView:
    """Release rented nodes. With `all` and `at_once`, the clouds are also called directly."""
    if body.all == bool(body.nodes):
        raise InputError("Name the nodes to release, or give `all`.")
    with installation.database.reading() as connection:
        live = [node.id for node in queries.live_nodes(connection)]
    for name in sorted({*body.nodes} - {*live}):
        raise NotFoundError(f"No node {name!r} is rented. {near_miss(name, live)}")
    inbox = installation.loop.inbox
    inbox.append([ReleaseRequested(time.time(), tuple(body.nodes), body.at_once, caller.actor)])
    with suppress(BurstlaneError):
        inbox.wait_until_handled(_CATCH_UP_S)
    if not (body.all and body.at_once):
        return ReleaseView(released=body.nodes or live, errors={})
    # This bypasses the loop, which may be paused, stuck, or the very thing that has gone wrong.
    view = delete_everything(
        installation.fleet.config, installation.home.path, installation.database.installation
    )
    return ReleaseView(released=sorted({*live, *view["released"]}), errors=view["errors"])


@router.post("/nodes/resume")
def resume(installation: CurrentInstallation, caller: Admin) -> dict[str, bool]:
    """Allow renting again after an emergency stop."""
    installation.loop.inbox.append([RentingResumed(time.time(), caller.actor)])
    installation.loop.inbox.wait_until_handled()
    return {"renting": True}


@router.post("/recover")
def recover(installation: CurrentInstallation, caller: Admin, body: RecoverRequest) -> RecoverView:
    """Find what an installation whose database is lost had rented, and run its jobs again."""

    def is_known(workload: str) -> bool:
        with installation.reading() as connection:
            return bool(queries.workload_states(connection, [workload]))

    with _recovering:
        recovery = Recovery(
            installation.fleet,
            installation.home.path,
            installation.stores.across(installation.fleet.config.pools),
            is_known,
            installation.loop.inbox.append,
        )
        return recovery.run(dry_run=body.dry_run, named=body.installations, gone_too=body.gone_too)
