"""A gate is the only way from a cluster's network to a replica, which listens on loopback.

A gateway begins each connection with the replica's gate key. The gate answers with one byte once it
has reached the replica, so that a request is sent only where it can be heard.
"""

import hmac
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from burstlane.supervisor.network.relay import Relay
from burstlane.system.open_files import allow_open_files

OPEN = b"+"

_KEY_WITHIN_S = 5
_MOST_CONNECTIONS = 4096
# The supervisor's other work needs these.
_SPARE_FILES = 256


def gate_key(attempt_token: str) -> str:
    """Return the key to an attempt's gate. Gateways hold it, and it does not reveal the token."""
    return hmac.new(attempt_token.encode(), b"gate", "sha256").hexdigest()


class ReplicaGate(Relay):
    """Passes on only the connections that begin with the key."""

    def __init__(
        self, listener: socket.socket, connect: Callable[[], socket.socket], key: str
    ) -> None:
        self._key = key.encode()
        files = allow_open_files(2 * _MOST_CONNECTIONS + _SPARE_FILES)
        super().__init__(listener, connect, max((files - _SPARE_FILES) // 2, 10))

    def _far_end(self, near: socket.socket) -> socket.socket:
        if not hmac.compare_digest(_first_bytes(near, len(self._key)), self._key):
            raise PermissionError("The caller has not shown the key.")
        far = self._connect()
        with suppress(OSError):  # The relay will find that the caller has left.
            near.sendall(OPEN)
        return far


def _first_bytes(caller: socket.socket, count: int) -> bytes:
    """Return this many bytes, or fewer if the caller stops sending. Raises TimeoutError."""
    data, deadline = b"", time.monotonic() + _KEY_WITHIN_S
    while len(data) < count:
        caller.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (piece := caller.recv(count - len(data))):
            break
        data += piece
    return data
