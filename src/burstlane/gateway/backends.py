"""One gateway's record of a replica: its address, its load and its spare connections."""

import asyncio
from functools import partial
from typing import cast

from burstlane.gateway.addresses import Address
from burstlane.gateway.gates import GatedAddress
from burstlane.gateway.outbound import ReplicaConnection
from burstlane.gateway.pod_tunnels import PodTunnelAddress
from burstlane.gateway.tunnels import TunnelAddress
from burstlane.model.wire.gateway import EngineReading, Replica, ReplicaLoad
from burstlane.model.wire.readings import EngineReader

CONNECT_TIMEOUT_S = 5.0
# Servers close idle connections after as little as 2 s. A POST sent just then could not be
# retried, so we always close first.
_IDLE_S = 1.0


def _address_of(replica: Replica) -> Address:
    url, way = replica["url"], TunnelAddress if "node" in replica else Address
    address = PodTunnelAddress(url, pod) if (pod := replica.get("link_pod")) else way(url)
    return GatedAddress(address, key) if (key := replica.get("gate_key")) else address


class Backend:
    """A replica as this gateway sees it.

    `in_flight` counts this gateway's requests on it, and `elsewhere` those of the other gateways.
    `listed` turns false once the replica has left the route table.
    """

    def __init__(self, replica: Replica) -> None:
        self.id, self.url = replica["id"], replica["url"]
        self.address = _address_of(replica)
        self.host_header, self.origin = self.address.host_header, self.address.origin
        self.base_path = self.address.path.rstrip(b"/")
        self.state = "starting"
        self.healthy = False
        self.listed = True
        self.reached = False  # It is true once it has taken a connection or passed a check.
        self.stalled = False  # It is true while it is too busy to answer a health check.
        self.lapsed = False  # It is true once its node's lease may have run out.
        self.in_flight = self.elsewhere = self.answered = self.failed = 0
        self.limit = 1
        self.turn = 0  # This says when it was last chosen, so that equals take turns.
        self.idle: dict[ReplicaConnection, None] = {}  # The oldest comes first.
        self.probe_at = self.scrape_at = 0.0
        self.strikes = 0
        self.reader = EngineReader()
        self.reading: EngineReading | None = None
        self.update(replica)

    def update(self, replica: Replica) -> None:
        """Take on what a new route table says about the replica."""
        if self.state == "starting" and replica["state"] == "ready":
            self.healthy = True
        self.state, self.pool, self.home = replica["state"], replica["pool"], replica["home"]
        self.until, self.metrics = replica.get("until"), replica.get("metrics")
        self.listed = True
        if isinstance(self.address, TunnelAddress) and (destination := replica.get("ssh")):
            self.address.destination = destination

    @property
    def leaving(self) -> bool:
        return self.state == "draining" or not self.listed

    @property
    def has_requests(self) -> bool:
        return bool(self.in_flight or self.elsewhere)

    async def connect(self) -> ReplicaConnection:
        create = asyncio.get_running_loop().create_connection
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            _, link = await self.address.open(partial(create, lambda: ReplicaConnection(self.idle)))
        self.reached = True
        return cast(ReplicaConnection, link)

    def take_idle(self, now: float) -> ReplicaConnection | None:
        """Return the newest spare connection that is still safe to use, if there is one."""
        while self.idle:
            link, _ = self.idle.popitem()
            if now - link.idle_since < _IDLE_S and not link.transport.is_closing():
                return link
            link.transport.close()
        return None

    def keep_idle(self, link: ReplicaConnection, now: float) -> None:
        """Keep a connection for a later request, unless the replica is leaving."""
        if self.leaving:
            link.transport.close()
        else:
            link.hold(False)
            link.idle_since = now
            self.idle[link] = None

    def close_idle(self, now: float | None = None) -> None:
        """Close the spare connections that are too old at `now`. With no time, close all."""
        for link in list(self.idle):
            if now is None or now - link.idle_since >= _IDLE_S:
                del self.idle[link]
                link.transport.close()

    def take_load(self) -> ReplicaLoad:
        """Return the replica's part of the next report, and start counting afresh."""
        load = ReplicaLoad(
            in_flight=self.in_flight,
            healthy=self.healthy,
            drained=self.leaving and not self.in_flight,
            answered=self.answered,
            failed=self.failed,
        )
        if self.reading:
            load["engine"] = self.reading
        self.answered, self.failed, self.reading = 0, 0, None
        return load
