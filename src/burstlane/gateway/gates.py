"""Reaches a replica in a cluster through its gate, which admits only callers with its key."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from burstlane.gateway.addresses import Address
from burstlane.supervisor.network.gate import OPEN

T = TypeVar("T")


class GatedAddress(Address):
    """A gate's address. `way` leads there, either straight or through a tunnel."""

    def __init__(self, way: Address, key: str) -> None:
        # Some servers that listen on loopback refuse any other `Host`, against DNS rebinding.
        super().__init__(f"http://127.0.0.1:{way.port}")
        self._way, self._key = way, key.encode()

    async def open(self, connect: Callable[..., Awaitable[T]]) -> T:
        """Call `connect` with a socket that the gate has joined to the replica."""
        return await self._way.open(partial(self._pass, connect))

    async def _pass(
        self,
        connect: Callable[..., Awaitable[T]],
        ip: str = "",
        port: int = 0,
        sock: socket.socket | None = None,
    ) -> T:
        """Show the key on a tunnel's socket, or else on a new connection to this IP address."""
        loop, family = asyncio.get_running_loop(), socket.AF_INET6 if ":" in ip else socket.AF_INET
        with ExitStack() as unless_passed:
            # asyncio turns Nagle's algorithm off only where the protocol is named.
            link = sock or socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            unless_passed.enter_context(link).setblocking(False)
            if sock is None:
                await loop.sock_connect(link, (ip, port))
            await loop.sock_sendall(link, self._key)
            if await loop.sock_recv(link, len(OPEN)) != OPEN:
                raise ConnectionRefusedError("its gate did not open")
            unless_passed.pop_all()
        return await connect(sock=link)
