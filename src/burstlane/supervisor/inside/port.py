"""This module joins one connection for `forward` to a tunnel."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from burstlane.model.errors import BurstlaneError
from burstlane.supervisor.inside.activity import Activity
from burstlane.system.frames import CHUNK_BYTES, FramedSocket, FrameKind

# Makes a TCP socket in the network that the task's commands have.
MakeSocket = Callable[[socket.AddressFamily], socket.socket]

_LOOPBACKS = ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1"))
_CONNECT_WITHIN_S = 10


class ForwardedConnection:
    """A connection to a port on the member's loopback."""

    def __init__(self, port: int, make_socket: MakeSocket, activity: Activity) -> None:
        self._socket, self._activity = _connect(port, make_socket), activity
        self._input_ended = threading.Event()

    def take_input(self, tunnel: FramedSocket) -> None:
        """Pass the person's data on until the tunnel closes."""
        with suppress(OSError):
            while True:
                frame = tunnel.receive()
                if frame.kind in (FrameKind.DATA, FrameKind.END) and not self._input_ended.is_set():
                    self._write(frame.payload)
        self._input_ended.set()

    def send_output(self, tunnel: FramedSocket) -> int:
        """Pass the program's data on, and return once both directions have ended."""
        with self._socket:
            tunnel.send_stream(self._read)
            self._input_ended.wait()
        return 0

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _read(self) -> bytes:
        data = self._socket.recv(CHUNK_BYTES)
        self._activity.note()
        return data

    def _write(self, data: bytes) -> None:
        """Give the program some data, or with none the end of its input."""
        self._activity.note()
        with suppress(OSError):  # It may have answered without reading everything.
            if data:
                return self._socket.sendall(data)
            self._socket.shutdown(socket.SHUT_WR)
        return self._input_ended.set()


def _connect(port: int, make_socket: MakeSocket) -> socket.socket:
    """Connect to the port by IPv4 or else by IPv6, since `localhost` may have meant either."""
    errors = []
    for family, address in _LOOPBACKS:
        try:
            connection = make_socket(family)
        except OSError as error:
            errors.append(error)
            continue
        try:
            connection.settimeout(_CONNECT_WITHIN_S)
            connection.connect((address, port))
        except OSError as error:
            connection.close()
            errors.append(error)
            continue
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection
    raise BurstlaneError(
        f"Nothing answers on port {port} in the attempt ({errors[0].strerror or errors[0]}). "
        "Start a program that listens there, on localhost or on every address."
    )
