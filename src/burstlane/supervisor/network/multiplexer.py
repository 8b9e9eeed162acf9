"""A multiplexer carries many TCP connections over one, for as long as they last.

One end opens the streams, and the other dials where they lead. Each stream may have only so many
bytes under way, so a slow reader holds up no other stream, and neither end has to trust the other
with its memory.
"""

import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from itertools import count

# It is given the target that the opening end has named, and returns a connection to it.
Dial = Callable[[str], socket.socket]

WINDOW_BYTES = 2 * 2**20
MAX_STREAMS = 512
_CHUNK_BYTES = 2**16
# Room is handed back in steps of this size, so that a trickle costs no frames in return.
_ROOM_BYTES = WINDOW_BYTES // 8
_PING_EVERY_S, _SILENCE_S = 5, 30

# A frame is a stream's number, its kind and the size of what follows.
_HEADER = struct.Struct("!IBI")
_PING, _OPEN, _DATA, _ROOM, _END, _RESET = range(6)


class _Stream:
    """This is the state of one connection, which two threads copy in the two directions."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.near: socket.socket | None = None
        self.received = bytearray()
        self.room = WINDOW_BYTES  # This much may still be sent.
        self.ended = self.reset = False

    def abort(self) -> None:
        """Stop sending. What has been received is still handed on."""
        with self.changed:
            self.ended = self.reset = True
            self.changed.notify_all()
        if self.near:
            with suppress(OSError):
                self.near.shutdown(socket.SHUT_RD)


class Multiplexer:
    """This is one end of a link. Give `dial` to the end that the streams are opened towards."""

    def __init__(self, link: socket.socket, dial: Dial | None = None) -> None:
        self._link, self._dial = link, dial
        self._streams: dict[int, _Stream] = {}
        self._numbers = count(1)
        self._sending = threading.Lock()
        # `heard` is set once the other end has spoken, or the link has ended without that.
        self.heard, self.closed = threading.Event(), threading.Event()
        link.settimeout(_SILENCE_S)
        _send_at_once(link)
        _start(self._read)
        _start(self._ping)

    @property
    def is_idle(self) -> bool:
        return not self._streams

    def carry(self, near: socket.socket, target: str = "") -> None:
        """Join a connection to `target` at the other end. It is closed if that can't be done."""
        number = next(self._numbers)
        if len(self._streams) >= MAX_STREAMS:
            near.close()
            return
        self._streams[number] = stream = _Stream()
        self._send(number, _OPEN, target.encode())
        if self.closed.is_set():
            stream.abort()
        _start(self._serve, number, stream, lambda: near)

    def close(self) -> None:
        """End the link, and with it every stream."""
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_RDWR)

    def _read(self) -> None:
        """Take frames in until the link ends. This never waits to send, so it can't deadlock."""
        with suppress(OSError, ValueError, struct.error), self._link.makefile("rb") as frames:
            while True:
                number, kind, size = _HEADER.unpack(frames.read(_HEADER.size))
                if size > _CHUNK_BYTES or len(body := frames.read(size)) < size:
                    break
                self.heard.set()
                self._take(number, kind, body)
        self.closed.set()
        self.heard.set()
        self.close()
        for stream in list(self._streams.values()):
            stream.abort()
        with self._sending:
            self._link.close()

    def _take(self, number: int, kind: int, body: bytes) -> None:
        """Act on one frame. Raises ValueError if the other end has broken the rules."""
        stream, dial = self._streams.get(number), self._dial
        if kind == _OPEN:
            # The opening end may have forgotten streams that are still being wound up here.
            if dial is None or stream or len(self._streams) >= 2 * MAX_STREAMS:
                raise ValueError("this stream may not be opened")
            self._streams[number], target = _Stream(), body.decode()
            _start(self._serve, number, self._streams[number], lambda: dial(target))
        elif stream and kind == _RESET:
            stream.abort()
        elif stream:
            with stream.changed:
                stream.received += body if kind == _DATA else b""
                stream.room += _ROOM_BYTES if kind == _ROOM else 0
                stream.ended |= kind == _END
                stream.changed.notify_all()
            if len(stream.received) > WINDOW_BYTES:
                raise ValueError("more was sent than there was room for")

    def _serve(self, number: int, stream: _Stream, connect: Callable[[], socket.socket]) -> None:
        """Copy one stream both ways until both have ended."""
        try:
            with connect() as near:
                near.settimeout(None)
                _send_at_once(near)
                stream.near = near
                sender = _start(self._send_from, number, stream, near)
                try:
                    self._deliver_to(number, stream, near)
                except OSError:
                    self._reset(number, stream)
                sender.join()
        except (OSError, ValueError):
            self._reset(number, stream)
        finally:
            del self._streams[number]

    def _send_from(self, number: int, stream: _Stream, near: socket.socket) -> None:
        try:
            while not stream.reset and (data := near.recv(_CHUNK_BYTES)):
                with stream.changed:
                    stream.changed.wait_for(lambda: stream.reset or stream.room >= _CHUNK_BYTES)
                    stream.room -= len(data)
                self._send(number, _DATA, data)
            self._send(number, _END)
        except OSError:
            self._reset(number, stream)

    def _deliver_to(self, number: int, stream: _Stream, near: socket.socket) -> None:
        delivered = 0
        while True:
            with stream.changed:
                stream.changed.wait_for(lambda: stream.received or stream.ended)
                data, stream.received = stream.received, bytearray()
            if not data:
                near.shutdown(socket.SHUT_WR)
                return
            near.sendall(data)
            steps, delivered = divmod(delivered + len(data), _ROOM_BYTES)
            for _ in range(steps):
                self._send(number, _ROOM)

    def _reset(self, number: int, stream: _Stream) -> None:
        stream.abort()
        self._send(number, _RESET)

    def _ping(self) -> None:
        """Keep proxies from closing a quiet link, and let the other end notice a dead one."""
        self._send(0, _PING)
        while not self.closed.wait(_PING_EVERY_S):
            self._send(0, _PING)

    def _send(self, number: int, kind: int, body: bytes = b"") -> None:
        try:
            with self._sending:
                self._link.sendall(_HEADER.pack(number, kind, len(body)) + body)
        except OSError:
            self.close()


def _send_at_once(connection: socket.socket) -> None:
    with suppress(OSError):  # A Unix socket has no such option.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _start(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
