"""This module manages one WireGuard interface: the kernel's where there is one, and otherwise
wireguard-go's.
"""

import ipaddress
import json
import os
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from burstlane.bridge.system import run
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import Tunnel
from burstlane.supervisor.network.addresses import TUNNEL_INTERFACE

INTERFACE = TUNNEL_INTERFACE
# It holds a NAT's mapping open, and soon finds an endpoint that has restarted.
_KEEPALIVE_S = 10
_FIRST_HANDSHAKES_S = (0.3, 0.5, 0.5, 1, 1, 0)


def own_key(file: Path) -> str:
    """Return the public key of the private one in `file`, which is made if absent and never
    leaves.
    """
    if not file.exists() or not file.stat().st_size:
        key = run("wg", "genkey")
        with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as stream:
            stream.write(key)
    return run("wg", "pubkey", text=file.read_text())


def is_up() -> bool:
    return INTERFACE in (name for _, name in socket.if_nameindex())


def bring_up(
    key_file: Path,
    address: str,
    mtu: int,
    port: int | None = None,
    provide: Callable[[str], None] = lambda program: None,
) -> None:
    """Set up the interface.

    `address` has the tunnel's prefix length, and existing peers are kept.
    """
    if not is_up():
        try:
            run("ip", "link", "add", INTERFACE, "type", "wireguard")
        except BurstlaneError:
            provide("wireguard-go")
            run("wireguard-go", INTERFACE)
    listening = ("listen-port", str(port)) if port else ()
    run("wg", "set", INTERFACE, "private-key", str(key_file), *listening)
    for link in json.loads(run("ip", "-4", "-json", "address", "show", "dev", INTERFACE)):
        for old in (f"{known['local']}/{known['prefixlen']}" for known in link["addr_info"]):
            if old != address:
                run("ip", "address", "delete", old, "dev", INTERFACE)
    run("ip", "address", "replace", address, "dev", INTERFACE)
    run("ip", "link", "set", INTERFACE, "mtu", str(mtu), "up")


def take_down() -> None:
    if is_up():
        run("ip", "link", "delete", INTERFACE)


def connect(tunnel: Tunnel, networks: Iterable[str]) -> None:
    """Send all of `networks` through the endpoint. This is the node's side."""
    host, _, port = tunnel["endpoint"].rpartition(":")
    endpoint = socket.gethostbyname(host)
    routed = list(ipaddress.collapse_addresses(map(ipaddress.IPv4Network, networks)))
    if any(ipaddress.IPv4Address(endpoint) in network for network in routed):
        # The tunnel's own packets have to keep the way that they have now.
        way = json.loads(run("ip", "-json", "route", "get", endpoint))[0]
        via = ("via", way["gateway"]) if "gateway" in way else ()
        run(
            "ip",
            "route",
            "replace",
            endpoint,
            *via,
            "dev",
            way["dev"],
            *(["onlink"] if via else []),
        )
    routes = "".join(f"route replace {network} dev {INTERFACE}\n" for network in routed)
    run("ip", "-batch", "-", text=routes)
    peer = ("wg", "set", INTERFACE, "peer", tunnel["endpoint_key"])
    allowed = ",".join([tunnel["network"], *map(str, routed)])
    # The first handshake may come before the bridge has heard of this key. WireGuard would wait
    # five seconds to try again, while a new peer tries at once.
    for pause_s in _FIRST_HANDSHAKES_S:
        run(*peer, "remove")
        run(*peer, "endpoint", f"{endpoint}:{port}", "allowed-ips", allowed)
        run(*peer, "persistent-keepalive", str(_KEEPALIVE_S))
        time.sleep(pause_s)
        if any(handshakes().values()):
            return


def set_peers(wanted: Mapping[str, str]) -> None:
    """Let each public key send from its one address, and remove all other peers, at the
    endpoint.
    """
    rows = (line.split("\t") for line in run("wg", "show", INTERFACE, "allowed-ips").splitlines())
    present = dict(rows)
    changes = [["peer", key, "remove"] for key in present.keys() - wanted.keys()]
    changes += [
        ["peer", key, "allowed-ips", f"{address}/32"]
        for key, address in wanted.items()
        if present.get(key) != f"{address}/32"
    ]
    for first in range(0, len(changes), 500):
        run(
            "wg",
            "set",
            INTERFACE,
            *(word for change in changes[first : first + 500] for word in change),
        )


def handshakes() -> dict[str, float]:
    """Return when each peer last shook hands, by public key. It is 0 for one that never has."""
    with suppress(BurstlaneError):
        rows = run("wg", "show", INTERFACE, "latest-handshakes").splitlines()
        return {key: float(at) for key, at in map(str.split, rows)}
    return {}
