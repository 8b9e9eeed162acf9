"""This module keeps a link open to every live node in a managed cluster, through its link pod."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.direct.link import HomeSocket
from burstlane.model.config.config import Config
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import Event, NodeFailed, NodeJoined, NodeNeverJoined
from burstlane.model.providers.managed import ManagedPool
from burstlane.model.wire.gateway import LinkPodAddress
from burstlane.policy.state.records import Node
from burstlane.supervisor.network.link_pod import SERVER_PORT
from burstlane.supervisor.network.multiplexer import Multiplexer

_UPDATE_EVERY_S = 0.25
_RETRY_S = 1
# A link pod is running by the time that its node is launched, so its first link needs no longer.
_FIRST_LINK_S = 60

log = logging.getLogger(__name__)


def link_pod_of(pool: ManagedPool, team: str, node: str) -> LinkPodAddress:
    """Return where the link pod of one of a team's nodes is found."""
    settings = pool.kubernetes
    return LinkPodAddress(
        kubeconfig=settings.kubeconfig,
        context=settings.context,
        namespace=settings.namespace_of(team),
        node=node,
    )


class _PodLink:
    """A thread of this class carries one node's calls to the server, and reconnects as needed."""

    def __init__(self, address: LinkPodAddress, home_socket: Path) -> None:
        self.address, self._home_socket = address, home_socket
        self.problem = "no connection has been tried"
        self.down_since: float | None = time.monotonic()
        self._link: Multiplexer | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._keep_open, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        if self._link:
            self._link.close()

    def _keep_open(self) -> None:
        # It needs the Kubernetes client, which a server with no such pool does without.
        from burstlane.managed.port_forwards import open_link

        while not self._closed.is_set():
            try:
                self._link = link = open_link(self.address, SERVER_PORT, self._dial_home)
            except BurstlaneError as error:
                self.problem = str(error)
                self._closed.wait(_RETRY_S)
                continue
            self.down_since = None
            if self._closed.is_set():
                link.close()
            link.closed.wait()
            self.down_since, self.problem = time.monotonic(), "the connection ended"
            self._closed.wait(_UPDATE_EVERY_S)

    def _dial_home(self, _target: str) -> socket.socket:
        """Connect to the nodes' listener. A node reaches nothing else, whatever it names."""
        home = socket.socket(socket.AF_UNIX)
        try:
            home.connect(str(self._home_socket))
        except OSError:
            home.close()
            raise
        return home


class PodLinks:
    """A thread of this class keeps the leader's links in step with the nodes' rows.

    A node has joined once its link is up, and has failed if that stays down for a whole lease.
    """

    def __init__(
        self,
        database: Database,
        home_socket: HomeSocket,
        config: Callable[[], Config],
        leads: Callable[[], bool],
        tell: Callable[[Sequence[Event]], object],
    ) -> None:
        self._database, self._home_socket = database, home_socket
        self._config, self._leads, self._tell = config, leads, tell
        self._links: dict[str, _PodLink] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pod links", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(5)
        for link in list(self._links.values()):
            link.close()

    def _run(self) -> None:
        while not self._stopping.wait(_UPDATE_EVERY_S):
            pools = self._config().pools_of(ManagedPool) if self._leads() else {}
            try:
                if pools or self._links:
                    self._update(pools)
            except Exception as error:
                log.warning("The links into managed clusters could not be looked after: %r", error)

    def _update(self, pools: dict[str, ManagedPool]) -> None:
        with self._database.reading() as connection:
            live = {
                node.id: node
                for node in queries.live_nodes(connection)
                if node.offer.pool in pools and node.phase in ("booting", "ready")
            }
        for name in self._links.keys() - live.keys():
            self._links.pop(name).close()
        for name, node in live.items():
            pool = pools[node.offer.pool]
            address = link_pod_of(pool, node.team, name)
            if name not in self._links:
                self._links[name] = _PodLink(address, self._home_socket.open())
            self._links[name].address = address  # A reload may have named another kubeconfig.
            if news := _news_of(node, pool, self._links[name]):
                self._tell([news])


def _news_of(node: Node, pool: ManagedPool, link: _PodLink) -> Event | None:
    now, down_since = time.time(), link.down_since
    if down_since is None:
        return None if node.joined else NodeJoined(now, node.id)
    limit_s = max(pool.lease, _FIRST_LINK_S) if node.joined else _FIRST_LINK_S
    if node.closed or time.monotonic() - down_since < limit_s:
        return None
    if node.joined:
        log.warning("Node %s is given back, as its link stays down: %s", node.id, link.problem)
        return NodeFailed(now, node.id)
    return NodeNeverJoined(now, node.id, f"Its link pod can't be reached: {link.problem}")
