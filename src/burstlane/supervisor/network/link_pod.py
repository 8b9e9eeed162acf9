"""This program is the link pod: the way between home and one node of a managed cluster.

Home connects to it through the Kubernetes API, so home needs no open port. The node's work calls it
as if it were the server. It only passes bytes on, and holds no token.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from burstlane.supervisor.network.multiplexer import Multiplexer

# The node's work calls the first port. The others are on loopback, which only a port-forward
# reaches: one for the server, and one for gateways.
WORK_PORT, SERVER_PORT, GATEWAY_PORT = 7500, 7501, 7502
# In a member's orders, this stands for the address of the link pod beside it.
HOME_BY_LINK_POD = "http://link-pod.burstlane.invalid"

_DIAL_WITHIN_S = 5
# A server that has lost its link opens another well within this time.
_SERVER_RETURNS_S = 5


def with_own_link_pod(orders: str, node: str) -> str:
    """Return a member's orders with the address of its node's link pod, if it has one.

    The engine lists them as `NODE=URL`, since it does not know which member gets which node.
    """
    listed = os.environ.pop("BURSTLANE_LINK_PODS", "").split()
    url = dict(entry.split("=", 1) for entry in listed).get(node)
    return orders.replace(HOME_BY_LINK_POD, url) if url else orders


class LinkPod:
    """This listens for the node's work, for the server and for gateways."""

    def __init__(self, address: str) -> None:
        self._home: Multiplexer | None = None
        self._told_to_stop = False
        # Work has to be able to call by the time that the server finds the pod there.
        _serve(address, WORK_PORT, self._send_home)
        _serve("127.0.0.1", GATEWAY_PORT, lambda link: Multiplexer(link, _dial_replica))
        _serve("127.0.0.1", SERVER_PORT, self._take_home)

    def run(self) -> None:
        """Return once the pod has been told to stop, and the server is not there.

        A draining node signals all its pods at once, and its work still has to save. The server
        ends this pod itself when that is done.
        """
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_told_to_stop", True))
        linked_at = 0.0
        while not (self._told_to_stop and time.monotonic() > linked_at + _SERVER_RETURNS_S):
            if self._home and not self._home.closed.is_set():
                linked_at = time.monotonic()
            time.sleep(0.25)

    def _take_home(self, link: socket.socket) -> None:
        """Use the newest link, since the one before may be a dead or deposed server's."""
        before, self._home = self._home, Multiplexer(link)
        if before:
            before.close()

    def _send_home(self, caller: socket.socket) -> None:
        if self._home:
            self._home.carry(caller)
        else:
            caller.close()


def _dial_replica(target: str) -> socket.socket:
    host, _, port = target.rpartition(":")
    return socket.create_connection((host, int(port)), _DIAL_WITHIN_S)


def _serve(address: str, port: int, take: Callable[[socket.socket], object]) -> None:
    """Hand each connection to this port to `take`, on a thread of its own."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)

    def accept() -> None:
        while True:
            with suppress(OSError):
                take(listener.accept()[0])
                continue
            time.sleep(0.05)  # It is out of descriptors for a moment.

    threading.Thread(target=accept, daemon=True).start()


if __name__ == "__main__":
    LinkPod(os.environ["BURSTLANE_ADDRESS"]).run()
