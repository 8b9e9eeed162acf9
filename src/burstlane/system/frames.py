"""A tunnel is an upgraded HTTP connection that carries frames: a kind, a length and a payload.

Both ends ping, so that proxies keep a quiet tunnel open, and so that a dead one is noticed.
"""

import json
import select
import socket
import ssl
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple, TypeVar

PROTOCOL = "burstlane-tunnel"
HEADER = struct.Struct("!BI")
MAX_PAYLOAD_BYTES = 2**20
CHUNK_BYTES = 2**18
SILENCE_S = 90
_PING_EVERY_S = 20

_Result = TypeVar("_Result")


class FrameKind(IntEnum):
    """This says what a frame means. Running supervisors outlive servers, so no number changes."""

    PING = 0
    READY = 1  # From a node: it awaits a call, or has heard one.
    CALL = 2  # To a node: somebody is about to open this tunnel.
    OPEN = 3  # To a node: the command to run or the port to reach, as JSON.
    OPENED = 4
    DATA = 5
    ERRORS = 6  # From a node: the command's standard error.
    END = 7  # Its sender has no more data.
    RESIZE = 8  # To a node: the terminal's rows and columns, as JSON.
    EXIT = 9  # From a node, last of all: the exit code, as JSON.
    FAILED = 10  # In place of OPENED or EXIT: the reason, as JSON.


class Frame(NamedTuple):
    """One frame. Its kind is a plain number, since a newer sender may know more kinds."""

    kind: int
    payload: bytes = b""

    @classmethod
    def of(cls, kind: FrameKind, value: object) -> "Frame":
        return cls(kind, json.dumps(value).encode())

    @property
    def value(self) -> Any:
        return json.loads(self.payload)

    def packed(self) -> bytes:
        return HEADER.pack(self.kind, len(self.payload)) + self.payload


class FramedSocket:
    """Sends and receives frames. Any thread may send, while one receives.

    Every failure is an OSError. OpenSSL allows one call at a time on a connection, so the socket
    never blocks, and a thread waits for it without holding the lock.
    """

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._in_a_call, self._sending = threading.Lock(), threading.Lock()
        self.closed = threading.Event()
        threading.Thread(target=self._ping, daemon=True).start()

    def __enter__(self) -> "FramedSocket":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, frame: Frame) -> None:
        """Send a frame, and wait for as long as the other end takes to make room for it."""
        rest = memoryview(frame.packed())
        with self._sending:
            while rest:
                rest = rest[self._when_ready(self._socket.send, rest, select.POLLOUT) :]

    def send_stream(self, read: Callable[[], bytes]) -> None:
        """Send all that `read` gives, and then END. An error in reading ends the data too."""
        with suppress(OSError):
            while data := read():
                self.send(Frame(FrameKind.DATA, data))
        with suppress(OSError):
            self.send(Frame(FrameKind.END))

    def receive(self) -> Frame:
        """Return the next frame that is not a ping."""
        while True:
            kind, size = HEADER.unpack(self._read(HEADER.size))
            if size > MAX_PAYLOAD_BYTES:
                raise ConnectionError("the other end does not speak this protocol")
            payload = self._read(size)
            if kind != FrameKind.PING:
                return Frame(kind, payload)

    def close(self) -> None:
        """Close the connection, and wake the threads that wait on it."""
        self.closed.set()
        with self._in_a_call:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
            self._socket.close()

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._when_ready(self._socket.recv, size, select.POLLIN, SILENCE_S)):
                raise ConnectionError("the connection was closed")
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def _when_ready(
        self, call: Callable[[Any], _Result], argument: object, event: int, limit_s: float = 0
    ) -> _Result:
        """Make a call on the socket, and wait while it would block: with no limit, for ever."""
        while True:
            waiting = select.poll()
            with self._in_a_call:
                if self.closed.is_set():
                    raise ConnectionError("the connection was closed")
                try:
                    return call(argument)
                except ssl.SSLWantReadError:
                    waiting.register(self._socket, select.POLLIN)
                except ssl.SSLWantWriteError:
                    waiting.register(self._socket, select.POLLOUT)
                except BlockingIOError:
                    waiting.register(self._socket, event)
            if not waiting.poll((limit_s or _PING_EVERY_S) * 1000) and limit_s:
                raise TimeoutError(f"nothing was heard for {limit_s:g}s")

    def _ping(self) -> None:
        try:
            while not self.closed.wait(_PING_EVERY_S):
                self.send(Frame(FrameKind.PING))
        except OSError:
            self.close()
