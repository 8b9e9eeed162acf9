"""A rented machine calls these routes with its boot token, and so does the bridge with its own."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from burstlane.bridge.archive import supervisor_archive
from burstlane.bridge.kit import kit_archive, runs_our_python
from burstlane.clouds.cloud import Finding
from burstlane.control.act import enrolment
from burstlane.control.act.direct_welcome import for_direct_node
from burstlane.control.context import contact_for
from burstlane.control.vault import Vault
from burstlane.db.enrolments import BridgeReport
from burstlane.direct.keys import Keys
from burstlane.model.errors import InputError
from burstlane.model.events import NodeNeverJoined
from burstlane.model.wire.nodes import Contact
from burstlane.operations.doctor.bridge_health import health
from burstlane.server.errors import address_of
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.node_listener import THROUGH_A_LINK
from burstlane.server.routes.supervisors import NodeWords, printable
from burstlane.server.rules import ADMIN, machine

router = APIRouter()

PublicKey = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=$")]


class EnrolRequest(BaseModel):
    """A booting machine asks to enrol, or says why it can't."""

    # The machine's own secret. With it, and only with it, a lost reply can be asked for again.
    claim: Annotated[str, Field(pattern=r"^[0-9a-f]{32,128}$")] | None = None
    public_key: PublicKey | None = None
    failure: NodeWords | None = None


class BridgeStatus(BaseModel):
    """The bridge reports its public key, and when it last shook hands with each node."""

    public_key: PublicKey
    handshakes: dict[Annotated[str, Field(max_length=200)], Annotated[int, Field(ge=0)]] = Field(
        default_factory=dict, max_length=100_000
    )


@router.get("/nodes/{name}/supervisor", dependencies=[machine("boot/{name}")])
def supervisor(
    installation: CurrentInstallation,
    name: str,
    machine: Annotated[str | None, Query(pattern=r"^[a-z0-9_]{1,20}$")] = None,
    python: Annotated[str, Query(pattern=r"^(\d\.\d\d?)?$")] = "",
) -> FileResponse:
    """Return the supervisor as a gzipped tar. This does not spend the boot token.

    The archive holds nothing of this installation. `machine` and `python` are the node's
    architecture, and the version of its image's Python.
    """
    with installation.database.reading() as connection:
        enrolment.waiting_node(connection, name, time.time())
    cache = installation.home.path / "supervisor"
    if machine is None or runs_our_python(machine):
        return FileResponse(supervisor_archive(cache))
    return FileResponse(kit_archive(cache, machine, python))


@router.post("/nodes/{name}/enrol", dependencies=[machine("boot/{name}")])
def enrol(
    installation: CurrentInstallation, name: str, body: EnrolRequest, request: Request
) -> dict[str, Any]:
    """Spend the boot token, and return the node's own token and its way into the cluster."""
    now, claim, adapters = time.time(), body.claim, installation.loop.adapters
    with installation.database.reading() as connection:
        node = enrolment.waiting_node(connection, name, now, claim)
    if body.failure is not None:
        detail = f"Its boot failed: {printable(body.failure)}"
        installation.loop.inbox.append([NodeNeverJoined(now, name, detail)])
        return {}
    config, contact = adapters.fleet.config, _contact(installation, f"node/{name}")
    pool = node.offer.pool
    by_wireguard = config.bridge.endpoint and enrolment.is_bridged(config, pool)
    if claim is None or (by_wireguard and body.public_key is None):
        raise InputError("To enrol, send a `claim`, and for WireGuard a `public_key`.")
    join = adapters.engines[config.engine_pool(pool)].join(name, node.offer)
    with installation.database.reading() as connection:
        welcome = enrolment.welcome(connection, config, node, contact, join)
        if config.pools[pool].direct:
            keys = Keys(installation.database.secret)
            # A boot token lies in user data, so it alone is not enough to be given secrets.
            is_linked = address_of(request) == THROUGH_A_LINK
            vault = Vault(installation.database, installation.home) if is_linked else None
            welcome = for_direct_node(welcome, connection, installation.stores, keys, node, vault)
    enrolment.spend(installation.database, node, claim, body.public_key)
    return dict(welcome)


@router.post("/bridge/sync", dependencies=[machine("bridge")])
def sync(installation: CurrentInstallation, status: BridgeStatus) -> dict[str, Any]:
    """Take the bridge's status, and return what it is to let through."""
    report = BridgeReport(status.public_key, time.time(), dict(status.handshakes))
    config, contact = installation.fleet.config, _contact(installation, "")
    return dict(enrolment.orders_for_bridge(installation.database, config, contact, report))


@router.get("/bridge", dependencies=[ADMIN])
def bridge_health(installation: CurrentInstallation) -> list[Finding]:
    """Check the rented nodes' way home."""
    return health(
        installation.database, installation.fleet.config, _contact(installation, ""), time.time()
    )


def _contact(installation: Installation, scope: str) -> Contact:
    return contact_for(installation.database, installation.home, installation.url, scope)
