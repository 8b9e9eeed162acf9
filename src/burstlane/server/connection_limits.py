"""This module bounds the server's connections, so that no number of idle ones shuts anybody out."""

import asyncio
import resource
import ssl
from asyncio import sslproto
from collections.abc import Callable
from typing import Literal, Protocol

from burstlane.system.open_files import allow_open_files

# `idle` has no request under way. `node` is answering a node, a gateway or the bridge.
Activity = Literal["idle", "busy", "node"]

# The rest are for the database, the stores, the clouds and the supervisors' pipes.
_SHARE_OF_FILES = 0.5
_WANTED_FILES = 16_384
_BUSY_SHARE = 0.75
_HANDSHAKE_S = 60
# Each running member holds a connection, and asyncio would give each one's TLS a buffer of 256 KiB.
sslproto.SSLProtocol.max_size = 2**16


class LimitedConnection(Protocol):
    """The limiter can ask such a connection what it is doing, and close it."""

    def activity(self) -> Activity: ...

    def hang_up(self) -> None: ...


def allow_more_open_files() -> None:
    """Raise the usual soft limit of 1,024, which any process may do up to its hard one."""
    allow_open_files(_WANTED_FILES)


def most_connections() -> int:
    """Return how many connections the limit on open files leaves room for."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return int(files * _SHARE_OF_FILES) if files > 0 else 2**31


class ConnectionLimiter:
    """This keeps one event loop's connections within the limit, the longest silent one first."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._most_possible = most_connections()
        self._connections: dict[LimitedConnection, None] = {}

    def admit(self, newcomer: LimitedConnection) -> None:
        """Add a connection, and close another if that goes over the limit.

        Nobody knows yet whether the newcomer is a node, so it is the last to be chosen.
        """
        limit = min(self._limit(), self._most_possible)
        self._connections[newcomer] = None
        if len(self._connections) > limit:
            leaving = self._least_missed(limit, newcomer)
            self.forget(leaving)
            leaving.hang_up()

    def heard_from(self, connection: LimitedConnection) -> None:
        if connection in self._connections:
            del self._connections[connection]
            self._connections[connection] = None

    def forget(self, connection: LimitedConnection) -> None:
        self._connections.pop(connection, None)

    def _least_missed(self, limit: int, newcomer: LimitedConnection) -> LimitedConnection:
        """Choose the connection to close: an idle one if possible, and never a node's."""
        by_activity: dict[Activity, list[LimitedConnection]] = {"idle": [], "busy": [], "node": []}
        for connection in self._connections:
            if connection is not newcomer:
                by_activity[connection.activity()].append(connection)
        idle, busy = by_activity["idle"], by_activity["busy"]
        # Slow requests leave a share to newcomers, who then last long enough to say who they are.
        return (busy if len(busy) > limit * _BUSY_SHARE else idle or busy or [newcomer])[0]


class Handshake(asyncio.Protocol):
    """This protocol adds TLS to a connection. Left to the event loop, a silent one would
    not count.
    """

    def __init__(
        self,
        limiter: ConnectionLimiter,
        context: ssl.SSLContext,
        protocol: Callable[[], asyncio.Protocol],
    ) -> None:
        self._limiter, self._context, self._protocol = limiter, context, protocol
        self._early_data = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        transport.pause_reading()
        self._securing = asyncio.get_running_loop().create_task(self._secure())
        self._limiter.admit(self)

    def data_received(self, data: bytes) -> None:
        self._early_data += data  # A request may come with the handshake's last message.

    def activity(self) -> Activity:
        return "idle"

    def hang_up(self) -> None:
        self._securing.cancel()
        self._transport.abort()

    async def _secure(self) -> None:
        """Do the handshake, and hand the connection over to the HTTP protocol."""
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
            self._limiter.forget(self)
        if secured is None or secured.is_closing():
            return self._transport.abort()
        secured.set_protocol(protocol := self._protocol())
        protocol.connection_made(secured)
        if self._early_data:
            protocol.data_received(self._early_data)
        return None
