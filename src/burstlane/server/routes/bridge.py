"""What a rented machine calls with its boot token, and what the bridge at home calls."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from burstlane.bridge.archive import supervisor_archive
from burstlane.bridge.kit import kit_archive, runs_our_python
from burstlane.clouds.cloud import Finding
from burstlane.control.act import enrolment
from burstlane.control.act.direct_welcome import for_direct_node
from burstlane.control.context import contact_for
from burstlane.db.enrolments import BridgeReport
from burstlane.direct.keys import Keys
from burstlane.model.errors import InputError
from burstlane.model.events import NodeNeverJoined
from burstlane.model.wire.nodes import Contact
from burstlane.operations.doctor.bridge_health import health
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.routes.supervisors import NodeWords, printable
from burstlane.server.rules import ADMIN, machine

router = APIRouter()

PublicKey = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=$")]


class Application(BaseModel):
    # The machine's own secret. With it, and only with it, a lost reply can be asked for again.
    claim: Annotated[str, Field(pattern=r"^[0-9a-f]{32,128}$")] | None = None
    public_key: PublicKey | None = None
    failure: NodeWords | None = None


class BridgeStatus(BaseModel):
    public_key: PublicKey
    handshakes: dict[Annotated[str, Field(max_length=200)], Annotated[int, Field(ge=0)]] = Field(
        default_factory=dict, max_length=100_000
    )


@router.get("/nodes/{name}/supervisor", dependencies=[machine("boot/{name}")])
def supervisor(
    here: CurrentInstallation,
    name: str,
    machine: Annotated[str | None, Query(pattern=r"^[a-z0-9_]{1,20}$")] = None,
    python: Annotated[str, Query(pattern=r"^(\d\.\d\d?)?$")] = "",
) -> FileResponse:
    """A gzipped tar. It holds nothing of this installation, and does not spend the token.

    `machine` and `python` are the node's architecture, and the version of its image's Python.
    """
    with here.database.reading() as connection:
        enrolment.waiting_node(connection, name, time.time())
    cache = here.home.path / "supervisor"
    if machine is None or runs_our_python(machine):
        return FileResponse(supervisor_archive(cache))
    return FileResponse(kit_archive(cache, machine, python))


@router.post("/nodes/{name}/enrol", dependencies=[machine("boot/{name}")])
def enrol(here: CurrentInstallation, name: str, application: Application) -> dict[str, Any]:
    """Spends the boot token: for the node's own token and its way into the cluster."""
    now, claim, adapters = time.time(), application.claim, here.loop.adapters
    with here.database.reading() as connection:
        node = enrolment.waiting_node(connection, name, now, claim)
    if application.failure is not None:
        detail = f"Its boot failed: {printable(application.failure)}"
        here.loop.inbox.append([NodeNeverJoined(now, name, detail)])
        return {}
    config, contact = adapters.fleet.config, _contact(here, f"node/{name}")
    pool = node.offer.pool
    by_wireguard = config.bridge.endpoint and enrolment.is_bridged(config, pool)
    if claim is None or (by_wireguard and application.public_key is None):
        raise InputError("To enrol, send a `claim`, and for WireGuard a `public_key`.")
    join = adapters.engines[config.engine_pool(pool)].join(name, node.offer)
    with here.database.reading() as connection:
        welcome = enrolment.welcome(connection, config, node, contact, join)
        if config.pools[pool].direct:
            keys = Keys(here.database.secret)
            welcome = for_direct_node(welcome, connection, here.stores, keys, node)
    enrolment.spend(here.database, node, claim, application.public_key)
    return dict(welcome)


@router.post("/bridge/sync", dependencies=[machine("bridge")])
def sync(here: CurrentInstallation, status: BridgeStatus) -> dict[str, Any]:
    report = BridgeReport(status.public_key, time.time(), dict(status.handshakes))
    config, contact = here.fleet.config, _contact(here, "")
    return dict(enrolment.orders_for_bridge(here.database, config, contact, report))


@router.get("/bridge", dependencies=[ADMIN])
def bridge_health(here: CurrentInstallation) -> list[Finding]:
    return health(here.database, here.fleet.config, _contact(here, ""), time.time())


def _contact(here: Installation, scope: str) -> Contact:
    return contact_for(here.database, here.home, here.url, scope)
