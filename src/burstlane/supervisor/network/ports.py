"""This module picks ports for a gang to meet on, and for a replica to listen on."""

import random
import socket

from burstlane.model.errors import BurstlaneError

# Below the range from which the system hands out ports by itself.
_RENDEZVOUS_PORTS = range(20_000, 30_000)


def free_port(address: str) -> int:
    for port in random.sample(_RENDEZVOUS_PORTS, 100):
        with socket.socket() as probe:
            try:
                probe.bind((address, port))
            except OSError:
                continue
            return port
    raise BurstlaneError("No port from 20000 to 29999 is free on this node.")


def claim_port() -> tuple[int, socket.socket]:
    """Reserve a port for a replica, which may load its model for minutes before it listens.

    The claim is the UDP port of the same number, and lasts while the returned socket is open.
    """
    for _ in range(100):
        port, claim = free_port(""), socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            return port, claim
    raise BurstlaneError("No port from 20000 to 29999 is free on this node.")
