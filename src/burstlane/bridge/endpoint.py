"""This module is `burstlane bridge`, the tunnel's end at home. The server says who may come in."""

import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path

from burstlane.bridge import firewall, wireguard
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.wire.nodes import BridgeOrders
from burstlane.supervisor.network.relay import Relay

log = logging.getLogger(__name__)

Sync = Callable[[dict[str, object]], BridgeOrders]

_FORWARDING = Path("/proc/sys/net/ipv4/ip_forward")
# This file says that forwarding was off until the bridge turned it on.
_NO_ROUTER = "bridge.forwards"
# While a machine is on its way, its key is awaited.
_EAGER_S, _CALM_S = 0.25, 1
# A firewall manager that reloads may have flushed every table.
_RELOAD_RULES_S = 10
_MOST_CALLERS, _MOST_FROM_ONE, _CALL_WITHIN_S = 512, 128, 600


class Endpoint:
    """This is the bridge's end at home.

    It keeps WireGuard and the firewall as the server orders.
    """

    def __init__(self, folder: Path, sync: Sync) -> None:
        self._key_file, self._sync = folder / "bridge.key", sync
        self._public_key = wireguard.own_key(self._key_file)
        self._no_router = folder / _NO_ROUTER
        self._orders: BridgeOrders | None = None
        self._interface: object = None
        self._peers: dict[str, str] | None = None
        self._rules, self._rules_at = "", 0.0
        self._relay: Relay | None = None
        self._trouble: str | None = None

    def run(self, stop: threading.Event) -> None:
        """Follow the server until stopped. The tunnel and rules then stay, so a restart cuts no
        node off.
        """
        try:
            self.step(patient=False)
            while not stop.wait(_EAGER_S if self._relay else _CALM_S):
                self.step()
        finally:
            self._close_relay()

    def step(self, *, patient: bool = True) -> None:
        """Fetch the server's orders and apply them. With the server away, the last ones hold."""
        trouble = None
        try:
            self._orders = self._sync(self._report())
        except (BurstlaneError, OSError) as error:
            if isinstance(error, InputError) and not patient:
                raise
            trouble = f"No orders from the server: {error}"
            self._orders = self._orders and _without_the_expired(self._orders)
        try:
            if self._orders:
                self._apply(self._orders)
        except (BurstlaneError, OSError) as error:
            if not patient:
                raise
            trouble = str(error)
        if trouble != self._trouble:
            log.log(logging.WARNING if trouble else logging.INFO, trouble or "All is well again.")
        self._trouble = trouble

    def _report(self) -> dict[str, object]:
        peers = self._orders["peers"] if self._orders else []
        seen = wireguard.handshakes() if peers else {}
        shaken = {peer["node"]: seen.get(peer["key"], 0) for peer in peers}
        return {"public_key": self._public_key, "handshakes": shaken}

    def _apply(self, orders: BridgeOrders) -> None:
        """Make the firewall, the tunnel and its peers match the orders."""
        # The rules first: there is no moment in which a node is in and unchecked.
        if forwarding_is_off := _FORWARDING.read_text().strip() == "0":
            self._no_router.touch()
        rules = firewall.endpoint_rules(orders, router=not self._no_router.exists())
        now = time.monotonic()
        if rules != self._rules or now - self._rules_at > _RELOAD_RULES_S:
            firewall.load(rules)
            self._rules, self._rules_at = rules, now
        if forwarding_is_off:
            _FORWARDING.write_text("1")
            log.info("Turned on IPv4 forwarding, for the tunnel alone.")
        network = ipaddress.IPv4Network(orders["network"])
        interface = (f"{network[1]}/{network.prefixlen}", orders["mtu"], orders["port"])
        if interface != self._interface or not wireguard.is_up():
            self._close_relay()
            wireguard.bring_up(self._key_file, *interface)
            self._interface, self._peers = interface, None
            log.info("Listening on port %d, for nodes in %s.", orders["port"], network)
        peers = {peer["key"]: peer["address"] for peer in orders["peers"]}
        if peers != self._peers:
            wireguard.set_peers(peers)
            log.info("Nodes let in: %d.", len(peers))
            self._peers = peers
        if not orders["enrol_at"]:
            self._close_relay()
        elif not self._relay:
            listener = socket.create_server(("0.0.0.0", orders["port"]), backlog=_MOST_CALLERS)
            limits = (_MOST_CALLERS, _MOST_FROM_ONE, _CALL_WITHIN_S)
            self._relay = Relay(listener, self._call_a_server, *limits)

    def _call_a_server(self) -> socket.socket:
        """Connect from the tunnel's own address, so that the server offers only what nodes
        may ask.
        """
        orders, failure = self._orders, OSError("no machine is expected")
        for server in orders["enrol_at"] if orders else ():
            own = str(ipaddress.IPv4Network(orders["network"])[1]) if orders else ""
            try:
                return socket.create_connection((server[0], server[1]), 2, (own, 0))
            except OSError as error:
                failure = error
                log.warning("A new machine can't enrol at %s:%d from %s: %s", *server, own, error)
        raise failure

    def _close_relay(self) -> None:
        if self._relay:
            self._relay.close()
            self._relay = None


def take_down(folder: Path) -> None:
    wireguard.take_down()
    if (folder / _NO_ROUTER).exists():
        _FORWARDING.write_text("0")
        (folder / _NO_ROUTER).unlink()
    firewall.load(firewall.removal(firewall.ENDPOINT_TABLE))


def _without_the_expired(orders: BridgeOrders) -> BridgeOrders:
    """Drop the peers whose lease has ended. With the server away none is renewed, and nobody
    enrols.
    """
    peers = [peer for peer in orders["peers"] if peer["lease_end"] > time.time()]
    return orders | {"peers": peers, "enrol_at": []}
