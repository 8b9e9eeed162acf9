"""This module finds which of a node's addresses the other members of its gang use."""

import socket
from pathlib import Path

import psutil

from burstlane.model.errors import BurstlaneError

TUNNEL_INTERFACE = "burstlane0"
# In a member's variables, it stands for the name that only the node knows.
CLOUD_INTERFACE = "(the cloud's interface)"

_NOT_THE_CLOUDS = ("lo", "docker", "br-", "veth", "ib", TUNNEL_INTERFACE)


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
