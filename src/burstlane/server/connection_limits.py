"""Bounding the server's connections, so that no number of idle ones shuts anybody out."""

import asyncio
import resource
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, Protocol

# `idle` has no request under way. `node` is answering a node, a gateway or the bridge.
Activity = Literal["idle", "busy", "node"]

# The rest are for the database, the stores, the clouds and the supervisors' pipes.
_SHARE_OF_FILES = 0.5
_WANTED_FILES = 16_384
_BUSY_SHARE = 0.75
_HANDSHAKE_S = 60


class Guest(Protocol):
    def activity(self) -> Activity: ...

    def hang_up(self) -> None: ...


def allow_more_open_files() -> None:
    """Raise the usual soft limit of 1,024, which any process may do up to its hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(_WANTED_FILES, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit that it does not show.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class Crowd:
    """All connections, the one that was heard from longest ago first. For one event loop."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_possible = int(files * _SHARE_OF_FILES) if files > 0 else 2**31
        self._guests: dict[Guest, None] = {}

    def admit(self, newcomer: Guest) -> None:
        """Make room if there is none. Nobody knows yet whether the newcomer is a node."""
        limit = min(self._limit(), self._most_possible)
        self._guests[newcomer] = None
        if len(self._guests) > limit:
            leaving = self._least_missed(limit, newcomer)
            self.forget(leaving)
            leaving.hang_up()

    def heard_from(self, guest: Guest) -> None:
        if guest in self._guests:
            del self._guests[guest]
            self._guests[guest] = None

    def forget(self, guest: Guest) -> None:
        self._guests.pop(guest, None)

    def _least_missed(self, limit: int, newcomer: Guest) -> Guest:
        by_activity: dict[Activity, list[Guest]] = {"idle": [], "busy": [], "node": []}
        for guest in self._guests:
            if guest is not newcomer:
                by_activity[guest.activity()].append(guest)
        idle, busy = by_activity["idle"], by_activity["busy"]
        # Slow requests leave a share to newcomers, who then last long enough to say who they are.
        return (busy if len(busy) > limit * _BUSY_SHARE else idle or busy or [newcomer])[0]


class Handshake(asyncio.Protocol):
    """Adds TLS to a connection. Left to the event loop, a silent one could not be counted."""

    def __init__(
        self, crowd: Crowd, context: ssl.SSLContext, protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        self._crowd, self._context, self._protocol = crowd, context, protocol
        self._early_data = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        transport.pause_reading()
        self._securing = asyncio.get_running_loop().create_task(self._secure())
        self._crowd.admit(self)

    def data_received(self, data: bytes) -> None:
        self._early_data += data  # A request may come with the handshake's last message.

    def activity(self) -> Activity:
        return "idle"

    def hang_up(self) -> None:
        self._securing.cancel()
        self._transport.abort()

    async def _secure(self) -> None:
        try:
            secured = await asyncio.get_running_loop().start_tls(
                self._transport,
                self,
                self._context,
                server_side=True,
                ssl_handshake_timeout=_HANDSHAKE_S,
            )
        except (OSError, RuntimeError):
            secured = None
        finally:
            self._crowd.forget(self)
        if secured is None or secured.is_closing():
            return self._transport.abort()
        secured.set_protocol(protocol := self._protocol())
        protocol.connection_made(secured)
        if self._early_data:
            protocol.data_received(self._early_data)
        return None
