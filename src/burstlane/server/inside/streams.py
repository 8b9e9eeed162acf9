"""The server's end of a tunnel reads the first frames, and then only passes bytes on."""

import asyncio
from typing import cast

from fastapi import HTTPException, Request

from burstlane.system.frames import (
    HEADER,
    MAX_PAYLOAD_BYTES,
    PROTOCOL,
    SILENCE_S,
    Frame,
    FrameKind,
)

# Under this key, a request's scope has the function that hands its connection to a protocol.
TAKE_OVER = "burstlane.take_over"

_PING = Frame(FrameKind.PING).packed()
_WRITE_BUFFER_BYTES = 2**20
_SWITCHING = (
    f"HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: {PROTOCOL}\r\n\r\n"
)


class TunnelEnd(asyncio.Protocol):
    """One connection of a tunnel. It answers pings by itself until it is joined to another."""

    def __init__(self) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.is_spare = False
        self._other: TunnelEnd | None = None
        self._unread = bytearray()
        self._arrived = asyncio.Event()
        self._heard = self._is_reading = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_WRITE_BUFFER_BYTES)
        self._check_for_silence()

    def data_received(self, data: bytes) -> None:
        self._heard = True
        if self._other:
            self._other.write(data)
            return
        self._unread += data
        self._answer_pings()
        self._arrived.set()
        # Before it is joined, an honest end sends one frame, and reads what it is sent.
        held = len(self._unread) + self._transport.get_write_buffer_size()
        if held > HEADER.size + (0 if self.is_spare else MAX_PAYLOAD_BYTES):
            self.abort()

    def pause_writing(self) -> None:
        if self._other and not self._other.closed.done():
            self._other._is_reading = False
            self._other._transport.pause_reading()

    def resume_writing(self) -> None:
        if self._other and not self._other.closed.done():
            self._other._is_reading = self._other._heard = True
            self._other._transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._arrived.set()
        if not self.closed.done():
            self.closed.set_result(None)
        if self._other:
            self._other.close()

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def send(self, frame: Frame) -> None:
        self.write(frame.packed())

    async def receive(self, timeout_s: float) -> Frame:
        """Return the next frame that is not a ping, or raise an OSError."""
        async with asyncio.timeout(timeout_s):
            while len(self._unread) < HEADER.size:
                await self._more()
            kind, size = HEADER.unpack_from(self._unread)
            while len(self._unread) < HEADER.size + size:
                await self._more()
        return Frame(kind, self._take(HEADER.size + size)[HEADER.size :])

    async def receive_head(self) -> bytes:
        """Return the head of the reply to a request that was written on this connection."""
        while (end := self._unread.find(b"\r\n\r\n")) < 0:
            await self._more()
        return self._take(end + 4)

    def join(self, other: "TunnelEnd") -> None:
        """From now on, pass whatever comes from either end to the other."""
        self._other, other._other = other, self
        for source, target in ((self, other), (other, self)):
            target.write(source._take(len(source._unread)))
            if source.closed.done():
                target.close()

    def close(self) -> None:
        """Close the connection, once what has been written to it is sent."""
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    async def _more(self) -> None:
        if self.closed.done():
            raise ConnectionError("the connection was closed")
        self._arrived.clear()
        await self._arrived.wait()

    def _take(self, size: int) -> bytes:
        taken = bytes(self._unread[:size])
        del self._unread[:size]
        self._answer_pings()
        return taken

    def _answer_pings(self) -> None:
        pings = 0
        while self._unread.startswith(_PING, pings * len(_PING)):
            pings += 1
        if pings:
            del self._unread[: pings * len(_PING)]
            self.write(_PING)

    def _check_for_silence(self) -> None:
        """Give up on an end that has not pinged, unless it is we who are not reading."""
        if self._is_reading and not self._heard:
            self.abort()
        self._heard = False
        self._timer = asyncio.get_running_loop().call_later(SILENCE_S, self._check_for_silence)


def require_upgrade(request: Request) -> None:
    """Refuse a request that does not ask for a tunnel."""
    if request.headers.get("upgrade", "").lower() != PROTOCOL:
        raise HTTPException(
            426,
            f"This needs the header `Upgrade: {PROTOCOL}`. If burstlane's own command sent it, "
            "have the proxy in front of the server pass on `Upgrade` and `Connection`.",
            {"Upgrade": PROTOCOL},
        )


def take_over(request: Request) -> TunnelEnd:
    """Accept the upgrade, and return the connection. The route's own reply is then not sent."""
    end = TunnelEnd()
    request.scope[TAKE_OVER](end)
    end.write(_SWITCHING.encode())
    return end
