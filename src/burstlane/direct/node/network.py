"""Which of a node's addresses the other members of its gang use."""

import socket
from pathlib import Path

import psutil

from burstlane.bridge.wireguard import INTERFACE
from burstlane.model.errors import BurstlaneError

_NOT_THE_CLOUDS = ("lo", "docker", "br-", "veth", "ib", INTERFACE)


def cloud_interface() -> tuple[str, str]:
    """Return the name and address of the interface that lies in the cloud's own network."""
    addresses = {
        name: address.address
        for name, own in psutil.net_if_addrs().items()
        for address in reversed(own)
        if address.family == socket.AF_INET and not name.startswith(_NOT_THE_CLOUDS)
    }
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    with_default_route = [route[0] for route in routes if route[1] == "00000000"]
    for name in (*with_default_route, *addresses):
        if name in addresses:
            return name, addresses[name]
    raise BurstlaneError("The node has no IPv4 address in its cloud's network.")
