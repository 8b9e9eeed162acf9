"""Giving nodes back by hand, the emergency stop, and recovering from a lost database."""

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


class Releasing(BaseModel):
    model_config = ConfigDict(extra="forbid")

    nodes: list[_Word] = Field(default_factory=list, max_length=10_000)
    all: bool = Field(False, description="The emergency stop: nothing is rented until `resume`.")
    at_once: bool = Field(False, description="Without waiting for work to save and stop.")


class Recovering(BaseModel):
    model_config = ConfigDict(extra="forbid")

    dry_run: bool = False
    installations: list[_Word] = Field(default_factory=list, max_length=100)
    gone_too: bool = False


@router.post("/nodes/release")
def release(here: CurrentInstallation, caller: Admin, wish: Releasing) -> ReleaseView:
    if wish.all == bool(wish.nodes):
        raise InputError("Name the nodes to release, or give `all`.")
    with here.database.reading() as connection:
        live = [node.id for node in queries.live_nodes(connection)]
    for name in sorted({*wish.nodes} - {*live}):
        raise NotFoundError(f"No node {name!r} is rented. {near_miss(name, live)}")
    inbox = here.loop.inbox
    inbox.append([ReleaseRequested(time.time(), tuple(wish.nodes), wish.at_once, caller.actor)])
    with suppress(BurstlaneError):
        inbox.wait_until_handled(_CATCH_UP_S)
    if not (wish.all and wish.at_once):
        return ReleaseView(released=wish.nodes or live, errors={})
    # Beside the loop, which may be paused, stuck, or the very thing that has gone wrong.
    view = delete_everything(here.fleet.config, here.home.path, here.database.installation)
    return ReleaseView(released=sorted({*live, *view["released"]}), errors=view["errors"])


@router.post("/nodes/resume")
def resume(here: CurrentInstallation, caller: Admin) -> dict[str, bool]:
    """Allow renting again after an emergency stop."""
    here.loop.inbox.append([RentingResumed(time.time(), caller.actor)])
    here.loop.inbox.wait_until_handled()
    return {"renting": True}


@router.post("/recover")
def recover(here: CurrentInstallation, caller: Admin, wish: Recovering) -> RecoverView:
    """Find what an installation whose database is lost had rented, and run its jobs again."""

    def is_known(workload: str) -> bool:
        with here.reading() as connection:
            return bool(queries.workload_states(connection, [workload]))

    with _recovering:
        recovery = Recovery(
            here.fleet,
            here.home.path,
            here.stores.across(here.fleet.config.pools),
            is_known,
            here.loop.inbox.append,
        )
        return recovery.run(dry_run=wish.dry_run, named=wish.installations, gone_too=wish.gone_too)
