"""Direct nodes' calls arrive through their SSH links at this second listener."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from burstlane.direct.link import HomeSocket
from burstlane.server.connections import listener_settings

# The guard and the audit log see this in place of the caller's address.
THROUGH_A_LINK = "direct-node"


class NodeListener(uvicorn.Server):
    """This listener marks each request, so that the guard lets it reach only the nodes' routes."""

    def __init__(
        self, app: ASGIApp, protocol: type[asyncio.Protocol], home_socket: HomeSocket
    ) -> None:
        async def marked(scope: Scope, receive: Receive, send: Send) -> None:
            await app({**scope, "client": (THROUGH_A_LINK, 0)}, receive, send)

        super().__init__(listener_settings(marked, protocol))
        self._home_socket = home_socket

    async def serve_beside(self, main: uvicorn.Server, listener: socket.socket) -> None:
        """Run this listener and the main server on one event loop, until the main one ends."""
        opened = asyncio.wrap_future(self._home_socket.listener)

        async def serve_once_opened() -> None:
            await self.serve([await opened])

        own = asyncio.create_task(serve_once_opened())
        try:
            await main.serve([listener])
        finally:
            self.should_exit = True
            if not opened.cancel():  # If no link ever needed it, there is nothing to wait for.
                await own

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave the signals to the main server."""
        yield
