"""This module loads a node's own firewall: the list at home from the start, and the internet's
once it is sealed.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from burstlane.bridge import firewall
from burstlane.bridge.system import install
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import CloudOrders, Opening, Reach
from burstlane.supervisor.network.ports import REPLICA_PORTS

_LOOK_UP_EVERY_S = 10
# Connections and caches outlive a name's answer.
_KEEP_ADDRESS_S = 3600


class NodeFirewall:
    """This loads a node's firewall rules, and keeps the addresses of allowed names up to date."""

    def __init__(self, reach: Reach, warn: Callable[[str], None]) -> None:
        self._reach, self._warn = reach, warn
        self._seen: dict[tuple[int, str], float] = {}  # by the opening's index, and address
        self._loaded = ""

    def guard_home(self) -> None:
        if self._reach["home"]:
            install("nft")
            firewall.load(firewall.node_rules(self._reach, None))

    def close_metadata(self, cloud: CloudOrders, metadata_url: str) -> None:
        """Shut every user but root out of the cloud's metadata service."""
        install("nft")
        firewall.load(firewall.identity_rules(metadata_url, cloud["private_services"]))

    def close_replica_ports(self) -> None:
        """Shut other machines out of the replicas. The cloud's own rules admit all of its nodes."""
        install("nft")
        firewall.load(firewall.replica_rules(REPLICA_PORTS))

    def seal(self) -> None:
        """Shut out the internet, apart from what is listed, for the rest of the node's life."""
        install("nft")
        self._load()
        threading.Thread(target=self._follow_names, daemon=True).start()

    def _follow_names(self) -> None:
        while True:
            time.sleep(_LOOK_UP_EVERY_S)
            try:
                self._load()
            except BurstlaneError as error:
                self._warn(f"The firewall keeps its old addresses: {error}")

    def _load(self) -> None:
        rules = firewall.node_rules(self._reach, self._internet())
        if rules != self._loaded:
            firewall.load(rules)
            self._loaded = rules

    def _internet(self) -> list[Opening]:
        listed, now = self._reach["internet"], time.monotonic()
        for index, opening in enumerate(listed):
            for address in _addresses(opening["host"]):
                self._seen[index, address] = now
        self._seen = {key: at for key, at in self._seen.items() if now - at < _KEEP_ADDRESS_S}
        return [listed[index] | {"host": address} for index, address in sorted(self._seen)]


def _addresses(host: str) -> list[str]:
    if not host.strip("0123456789./"):
        return [host]
    with suppress(OSError, UnicodeError):
        return socket.gethostbyname_ex(host)[2]
    return []
