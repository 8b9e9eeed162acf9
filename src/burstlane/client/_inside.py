"""This module opens tunnels into a running attempt, and carries commands and connections."""

import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Self
from urllib.parse import quote, urlencode

from burstlane.client._munge import credential
from burstlane.client._transport import Transport
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.wire import inside
from burstlane.system.frames import (
    CHUNK_BYTES,
    MAX_PAYLOAD_BYTES,
    PROTOCOL,
    Frame,
    FramedSocket,
    FrameKind,
)

_RESET = struct.pack("ii", 1, 0)
_CUT = (
    "The tunnel was cut ({}). The attempt may have ended, the server may have stopped, or your "
    "access may have been withdrawn."
)


class TunnelCutError(BurstlaneError):
    """A tunnel ended before its command or connection did."""


class Entrance:
    """Opens tunnels to one node of one task: each leads to the attempt that runs at that moment.

    `workload` is its id, so that newer work of the same name is never entered by surprise.
    """

    def __init__(
        self,
        transport: Transport,
        workload: str,
        task: int | None,
        node: int,
        unix_user: str | None,
        munge_socket: str | None,
    ) -> None:
        if min(task or 0, node) < 0:
            raise InputError("Tasks and nodes are counted from 0.")
        self.workload, self._transport = workload, transport
        self._query = urlencode({"rank": node} | ({} if task is None else {"task": task}))
        self._unix_user, self._munge_socket = unix_user, munge_socket

    def check(self) -> None:
        """Raise the error, if any, that opening a tunnel would meet at the server."""
        self._connect().close()

    def open(self, request: inside.CommandRequest | inside.PortRequest) -> FramedSocket:
        """Return a tunnel in which the command has started, or the port has been reached."""
        first = Frame.of(FrameKind.OPEN, request)
        if len(first.payload) > MAX_PAYLOAD_BYTES:
            raise InputError(
                f"The command is over the limit of {inside.MAX_COMMAND_BYTES:,} bytes."
            )
        tunnel = self._connect()
        try:
            tunnel.send(first)
            answer = tunnel.receive()
        except OSError as error:
            tunnel.close()
            raise TunnelCutError(_CUT.format(error)) from None
        if answer.kind != FrameKind.OPENED:
            tunnel.close()
            raise BurstlaneError(_reason(answer))
        return tunnel

    def run(
        self, command: Sequence[str], read: Callable[[], bytes]
    ) -> subprocess.CompletedProcess[bytes]:
        """Run a command with the input that `read` gives, and return all that it printed."""
        stdout, stderr = bytearray(), bytearray()
        tunnel = self.open(inside.CommandRequest(command=list(command), terminal=None))
        code = carry(tunnel, read, {FrameKind.DATA: stdout.extend, FrameKind.ERRORS: stderr.extend})
        return subprocess.CompletedProcess(command, code, bytes(stdout), bytes(stderr))

    def _connect(self) -> FramedSocket:
        headers = {inside.USER_HEADER: quote(self._unix_user or "", safe="@$\\")}
        if self._munge_socket is not None:
            proof = credential(self._munge_socket, inside.proof_subject(self.workload))
            headers[inside.CREDENTIAL_HEADER] = proof or ""
        path = f"/workloads/{self.workload}/tunnels?{self._query}"
        given = {name: value for name, value in headers.items() if value}
        return FramedSocket(self._transport.upgrade(path, given, PROTOCOL))


def carry(
    tunnel: FramedSocket,
    read: Callable[[], bytes],
    outputs: Mapping[int, Callable[[bytes], object]],
) -> int:
    """Send what `read` gives, hand each frame to the output for its kind, and return the code."""
    threading.Thread(target=tunnel.send_stream, args=[read], daemon=True).start()
    with tunnel:
        while True:
            try:
                frame = tunnel.receive()
            except OSError as error:
                raise TunnelCutError(_CUT.format(error)) from None
            if frame.kind == FrameKind.FAILED:
                raise TunnelCutError(_reason(frame))
            if frame.kind == FrameKind.EXIT:
                with suppress(ValueError, TypeError, OverflowError):
                    return int(frame.value) % 256
            if output := outputs.get(frame.kind):
                output(frame.payload)


def _reason(frame: Frame) -> str:
    """Return a node's words, without any that could drive the terminal."""
    words = frame.payload[:2000].decode(errors="replace")
    with suppress(ValueError):
        words = str(frame.value)[:2000]
    return "".join(character if character.isprintable() else " " for character in words)


class PortForward:
    """Listens on `port` of this machine's loopback, and joins each connection to the attempt.

    It goes on until it is closed. `on_error` hears why a connection could not be made.
    """

    def __init__(
        self,
        entrance: Entrance,
        remote_port: int,
        local_port: int,
        on_error: Callable[[BurstlaneError], object] | None = None,
    ) -> None:
        if not (0 < remote_port < 2**16 and 0 <= local_port < 2**16):
            raise InputError("A port is a number from 1 to 65535.")
        try:
            self._listener = socket.create_server(("127.0.0.1", local_port))
        except OSError as error:
            raise InputError(
                f"Port {local_port} of this machine can't be used: {error.strerror}. Choose "
                f"another, as in {remote_port}:8080, or any free one with {remote_port}:0."
            ) from None
        self.port: int = self._listener.getsockname()[1]
        self._entrance, self._on_error = entrance, on_error
        self._request = inside.PortRequest(port=remote_port)
        self._connections: set[socket.socket] = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening, and end the connections that are open."""
        for own in (self._listener, *self._connections.copy()):
            with suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # It is closed, or out of descriptors for a moment.
                time.sleep(0.05)
                continue
            self._connections.add(connection)
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        outputs: dict[int, Callable[[bytes], object]] = {
            FrameKind.DATA: connection.sendall,
            FrameKind.END: lambda _: connection.shutdown(socket.SHUT_WR),
        }
        with connection, suppress(OSError):
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                tunnel = self._entrance.open(self._request)
                carry(tunnel, partial(connection.recv, CHUNK_BYTES), outputs)
            except BurstlaneError as error:
                if self._on_error:
                    self._on_error(error)
                # With a reset, a reply that was cut short can't pass for a whole one.
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            finally:
                self._connections.discard(connection)
                connection.shutdown(socket.SHUT_RD)  # This wakes the thread that reads it.
