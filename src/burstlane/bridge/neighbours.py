"""This module lets one team's nodes in one pool send to each other without going through home.

A pod network addresses its packets to the nodes' tunnel addresses. Each neighbour becomes a
WireGuard peer of its own at its address in the cloud, so those packets take the cloud's network.
"""

import time
from collections.abc import Callable, Iterable

from burstlane.bridge import wireguard
from burstlane.bridge.system import run
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import Neighbour
from burstlane.supervisor.network.addresses import cloud_interface

_HANDSHAKE_WITHIN_S = 60
# This makes a handshake happen before any work needs one, so that a closed port is noticed.
_KEEPALIVE_S = "25"


def own_endpoint() -> str:
    """Return the address and port at which this node's WireGuard is reached in its cloud."""
    return f"{cloud_interface()[1]}:{run('wg', 'show', wireguard.INTERFACE, 'listen-port')}"


class Neighbours:
    """This class keeps a node's WireGuard peers in step with the server's list."""

    def __init__(self, bridge_key: str, warn: Callable[[str], None]) -> None:
        self._bridge_key, self._warn = bridge_key, warn
        self._applied: list[Neighbour] | None = None
        # For each peer that has not answered yet, this says when it was added.
        self._silent: dict[str, float] = {}

    def update(self, neighbours: Iterable[Neighbour]) -> None:
        """Make these the peers beside the bridge. After a failure, the next call tries again."""
        wanted = [peer for peer in neighbours if peer["key"] != self._bridge_key]
        try:
            if wanted != self._applied:
                self._apply(wanted)
                self._applied = wanted
        except BurstlaneError as error:
            self._warn(f"Its neighbours could not be added: {error}")
        self._report_silence(wanted)

    def _apply(self, wanted: list[Neighbour]) -> None:
        present = wireguard.handshakes().keys() - {self._bridge_key}
        words = []
        for key in present - {peer["key"] for peer in wanted}:
            words += ["peer", key, "remove"]
        for peer in wanted:
            if peer["key"] not in present:
                self._silent[peer["key"]] = time.monotonic()
                words += ["peer", peer["key"], "endpoint", peer["endpoint"]]
                words += ["allowed-ips", f"{peer['address']}/32"]
                words += ["persistent-keepalive", _KEEPALIVE_S]
        if words:
            run("wg", "set", wireguard.INTERFACE, *words)

    def _report_silence(self, wanted: list[Neighbour]) -> None:
        """Warn once of each peer that does not answer. The way through home is never taken."""
        due = time.monotonic() - _HANDSHAKE_WITHIN_S
        overdue = [peer for peer in wanted if self._silent.get(peer["key"], due) < due]
        handshakes = wireguard.handshakes() if overdue else {}
        for peer in overdue:
            del self._silent[peer["key"]]
            if not handshakes.get(peer["key"]):
                self._warn(
                    f"Its neighbour at {peer['endpoint']} does not answer, so their pods can't "
                    "meet. In the cloud's firewall, let the pool's nodes send UDP to each other."
                )
