"""This module keeps an SSH link open to every live direct node, and ends unreachable nodes."""

import logging
import re
import shlex
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from burstlane.clouds.access import NodeAccess
from burstlane.control.adapters import Adapters
from burstlane.db import enrolments, queries
from burstlane.db.database import Database
from burstlane.direct import layout
from burstlane.direct.admission import Admission
from burstlane.direct.boot_log import BootLog
from burstlane.direct.keys import Keys
from burstlane.direct.link import HomeSocket, SshLink
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.pools import CloudPool, Pool
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import Event, NodeNeverJoined
from burstlane.model.wire.gateway import Destination
from burstlane.policy.state.records import Node

_UPDATE_EVERY_S = 0.5
# A node destroys itself when its time to enrol is up. We speak first, since we know the cause.
_BEFORE_EXPIRY_S = 10
# A sound node has destroyed itself this long after its lease's end.
_SURELY_OVER_S = 60
_ASK_AGAIN_S = 30

log = logging.getLogger(__name__)


@dataclass
class _Tracked:
    """This is what the server knows of one live direct node."""

    node: Node
    # This is the latest lease that the node can have heard of.
    known_lease_end: float
    address: str | None = None
    link: SshLink | None = None
    # The cloud is not called about it again before this monotonic time.
    next_call_at: float = 0
    since: float = field(default_factory=time.monotonic)


class DirectLinks:
    """A thread of this class keeps the links in step with the nodes' rows.

    Only the leader holds links. Any server can tell a gateway where a node is.
    """

    def __init__(
        self,
        database: Database,
        home: AppFolder,
        home_socket: HomeSocket,
        adapters: Callable[[], Adapters],
        leads: Callable[[], bool],
        tell: Callable[[Sequence[Event]], object],
        while_booting: Callable[[], None],
    ) -> None:
        """`while_booting` is called on a thread of its own for each node that has yet to start."""
        self._while_booting = while_booting
        self._database, self._home, self._home_socket = database, home, home_socket
        self._adapters, self._leads, self._tell = adapters, leads, tell
        self._keys = Keys(database.secret)
        self._tracked: dict[str, _Tracked] = {}
        self._admissions: dict[str, Admission] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="direct links", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(5)
        for tracked in list(self._tracked.values()):
            if tracked.link:
                tracked.link.close()

    def for_gateway(self, node: str) -> Destination | None:
        """Return how a gateway reaches the node's replicas, if its address is known yet."""
        tracked = self._tracked.get(node)
        if tracked is None or tracked.address is None:
            return None
        key, host_keys = self._keys.gateway.private, [self._keys.host_key(node).public]
        return self._destination(tracked.node, tracked.address, layout.GATEWAY_USER, key, host_keys)

    def _run(self) -> None:
        while not self._stopping.wait(_UPDATE_EVERY_S):
            pools = self._adapters().fleet.config.pools
            if not (self._tracked or any(pool.direct for pool in pools.values())):
                continue
            try:
                self._update_links(pools)
            except Exception as error:
                log.warning("The links to direct nodes could not be looked after: %r", error)

    def _update_links(self, pools: dict[str, Pool]) -> None:
        """Read the live direct nodes, and open, check or close each one's link."""
        with self._database.reading() as connection:
            live = {
                node.id: node
                for node in queries.live_nodes(connection)
                if node.machine and node.offer.pool in pools and pools[node.offer.pool].direct
            }
        for name in self._tracked.keys() - live.keys():
            self._drop_link(self._tracked.pop(name))
        for name, node in live.items():
            tracked = self._tracked.setdefault(name, _Tracked(node, node.lease_end))
            tracked.node = node
            if self._leads():
                self._keep_linked(tracked)
            else:
                self._stand_by(tracked)

    def _keep_linked(self, tracked: _Tracked) -> None:
        """Open a link to the node if it has none, and check the deadlines of one that is down."""
        node = tracked.node
        if tracked.link is None:
            locate = partial(self._locate, tracked)
            tracked.link = SshLink(node.id, locate, self._home_socket.open(), self._boot_log(node))
            tracked.known_lease_end, tracked.since = node.lease_end, time.monotonic()
            if not node.joined:
                _in_background(self._while_booting)
        if tracked.link.up:
            tracked.known_lease_end = node.lease_end
        elif time.monotonic() >= tracked.next_call_at:
            self._give_up_in_time(tracked, tracked.link)

    def _give_up_in_time(self, tracked: _Tracked, link: SshLink) -> None:
        """Delete a node that is silent past its lease, and report one that SSH never reached.

        Otherwise a hung node would have its lease renewed for ever.
        """
        node, now = tracked.node, time.time()
        if time.monotonic() - tracked.since < _ASK_AGAIN_S:
            return  # This server has only just begun to try.
        if now > tracked.known_lease_end + _SURELY_OVER_S:
            tracked.next_call_at = time.monotonic() + _ASK_AGAIN_S
            log.warning("Node %s has been silent past its lease, and is deleted.", node.id)
            _in_background(self._adapters().clouds[node.offer.pool].terminate, node.machine)
        elif not (node.joined or node.closed or link.was_up):
            with self._database.reading() as connection:
                enrolment = enrolments.find(connection, node.id)
            if enrolment and now > enrolment.expires_at - _BEFORE_EXPIRY_S:
                cause = self._admission(node).problem or link.problem
                self._tell([NodeNeverJoined(now, node.id, f"SSH never got through: {cause}")])

    def _stand_by(self, tracked: _Tracked) -> None:
        """On a server that does not lead, close the link but keep the address for gateways."""
        if tracked.link:
            tracked.link.close()
            tracked.link = None
        is_wanted = tracked.address is None and tracked.node.joined
        if is_wanted and time.monotonic() >= tracked.next_call_at:
            tracked.next_call_at = time.monotonic() + _ASK_AGAIN_S
            _in_background(self._find_address, tracked)

    def _drop_link(self, tracked: _Tracked) -> None:
        """Close the link of a node that has gone, and keep its boot log if it never joined."""
        if tracked.link is None:
            return
        tracked.link.close()
        with self._database.reading() as connection:
            node = queries.find_node(connection, tracked.node.id) or tracked.node
        if node.joined:
            self._boot_log(node).discard()
        else:
            _in_background(self._keep_boot_log, node)

    def _keep_boot_log(self, node: Node) -> None:
        console = ""
        with suppress(BurstlaneError):
            console = self._cloud(node).console(node.machine or node.id)
        self._boot_log(node).keep(console)

    def _locate(self, tracked: _Tracked) -> Destination:
        """Return where to connect. The link's own thread calls this before each of its tries."""
        node = tracked.node
        address = tracked.address or self._find_address(tracked)
        self._admission(node).renew(self._pool(node), self._cloud(node), address)
        host_keys = [self._keys.host_key(node.id).public]
        if not node.joined:
            host_keys.append(self._keys.first_host_key(node.id).public)
        return self._destination(node, address, "root", self._keys.server.private, host_keys)

    def _find_address(self, tracked: _Tracked) -> str:
        """Look up and remember the node's address. Raises BurstlaneError if it has none yet."""
        node = tracked.node
        via = self._pool(node).ssh_via
        if via == "bridge":
            with self._database.reading() as connection:
                enrolment = enrolments.find(connection, node.id)
            address = enrolment.address if enrolment and enrolment.claim else None
        else:
            found = self._cloud(node).addresses(node.machine or node.id)
            address = found and (found.public if via == "public" else found.private)
        if not address:
            raise BurstlaneError(f"the machine has no {via} address yet")
        tracked.address = address
        return address

    def _destination(
        self, node: Node, address: str, user: str, key: str, host_keys: list[str]
    ) -> Destination:
        """Return an SSH destination, with the placeholders in any proxy command filled in."""
        pool = self._pool(node)
        facts = {"machine": node.machine, "zone": node.offer.zone, "region": pool.region}
        command = pool.ssh.proxy_command and re.sub(
            r"\{(machine|zone|region)\}",
            lambda name: shlex.quote(facts[name[1]] or ""),
            pool.ssh.proxy_command,
        )
        return Destination(
            address=address, user=user, key=key, host_keys=host_keys, proxy_command=command
        )

    def _pool(self, node: Node) -> CloudPool:
        pool = self._adapters().fleet.config.pools.get(node.offer.pool)
        if not isinstance(pool, CloudPool):
            raise BurstlaneError(f"pool {node.offer.pool} has left the config")
        return pool

    def _cloud(self, node: Node) -> NodeAccess:
        cloud = self._adapters().clouds.get(node.offer.pool)
        if not isinstance(cloud, NodeAccess):
            raise BurstlaneError(f"pool {node.offer.pool} has no direct nodes")
        return cloud

    def _admission(self, node: Node) -> Admission:
        return self._admissions.setdefault(node.offer.pool, Admission())

    def _boot_log(self, node: Node) -> BootLog:
        return BootLog(self._home.boot_logs, node.id)


def _in_background(call: Callable[..., object], *arguments: object) -> None:
    """Make a call on a thread of its own, so that a slow cloud holds up no other node's link."""

    def run() -> None:
        try:
            call(*arguments)
        except BurstlaneError as error:
            log.warning("%s", error)

    threading.Thread(target=run, daemon=True).start()
