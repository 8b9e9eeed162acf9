"""A relay passes TCP connections on, byte for byte."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_CHUNK = 2**16


class Relay:
    """Joins each connection that a listener accepts to a new one that `connect` makes.

    Past `most` connections at once, or `most_each` from one address, callers are turned away.
    """

    def __init__(
        self,
        listener: socket.socket,
        connect: Callable[[], socket.socket],
        most: int,
        most_each: int | None = None,
        within_s: float | None = None,
    ) -> None:
        self._listener, self._connect, self._within_s = listener, connect, within_s
        self._most, self._most_each = most, most_each or most
        self._callers: list[str] = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        """Stop accepting. Connections that are under way go on."""
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                near, (caller, *_) = self._listener.accept()
            except OSError:  # Closed, or out of descriptors for a moment.
                time.sleep(0.05)
                continue
            if len(self._callers) >= self._most or self._callers.count(caller) >= self._most_each:
                near.close()
                continue
            self._callers.append(caller)
            try:
                threading.Thread(target=self._serve, args=(near, caller), daemon=True).start()
            except RuntimeError:  # Out of threads for a moment, as under a pod's limit on them.
                self._callers.remove(caller)
                near.close()

    def _far_end(self, near: socket.socket) -> socket.socket:
        """Return the connection to join a caller's to. An OSError turns the caller away."""
        return self._connect()

    def _serve(self, near: socket.socket, caller: str) -> None:
        """Copy both ways until the far end closes or the time is up."""
        try:
            with suppress(OSError), near, self._far_end(near) as far:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    end.settimeout(None)
                threading.Thread(target=_pass_on, args=(near, far), daemon=True).start()
                back = threading.Thread(target=_pass_on, args=(far, near), daemon=True)
                back.start()
                back.join(self._within_s)
                for end in (near, far):
                    with suppress(OSError):
                        end.shutdown(socket.SHUT_RDWR)
        finally:
            self._callers.remove(caller)


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_CHUNK):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
