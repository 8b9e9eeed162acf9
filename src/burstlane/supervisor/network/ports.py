"""This module picks ports for a gang to meet on, and for a replica to listen on."""

import random
import socket

from burstlane.model.errors import BurstlaneError

# Below the range from which the system hands out ports by itself.
_RENDEZVOUS_PORTS = range(20_000, 27_100)
# A direct node closes these to other machines, so no gang may meet on one. No common program of
# the field listens on one by default.
REPLICA_PORTS = range(27_100, 28_000)


def free_port(address: str, ports: range = _RENDEZVOUS_PORTS) -> int:
    for port in random.sample(ports, 100):
        with socket.socket() as probe:
            try:
                probe.bind((address, port))
            except OSError:
                continue
            return port
    raise _none_free(ports)


def claim_port() -> tuple[int, socket.socket]:
    """Reserve a port for a replica, which may load its model for minutes before it listens.

    The claim is the UDP port of the same number, and lasts while the returned socket is open.
    """
    for _ in range(100):
        port, claim = free_port("", REPLICA_PORTS), socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            return port, claim
    raise _none_free(REPLICA_PORTS)


def _none_free(ports: range) -> BurstlaneError:
    return BurstlaneError(f"No port from {ports[0]} to {ports[-1]} is free on this node.")
