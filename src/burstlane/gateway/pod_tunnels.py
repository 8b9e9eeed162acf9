"""Reaches a replica in a managed cluster through its node's link pod.

The gateway has its own port-forward, so that the replica goes on serving while the server is away.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import TypeVar

from burstlane.gateway.addresses import Address, may_call
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.gateway import LinkPodAddress
from burstlane.supervisor.network.link_pod import GATEWAY_PORT
from burstlane.supervisor.network.multiplexer import Multiplexer

T = TypeVar("T")

# Health checks come much more often, so one that is unused for this long has left the table.
_UNUSED_S = 120


class PodTunnelAddress(Address):
    """A replica's address inside its cluster. The link is opened at its first use."""

    def __init__(self, url: str, link_pod: LinkPodAddress) -> None:
        super().__init__(url)
        self._link_pod = link_pod
        # This gives the link, or the reason why there is none.
        self._opening: asyncio.Future[Multiplexer | str] | None = None
        self._used_at = 0.0

    async def open(self, connect: Callable[..., Awaitable[T]]) -> T:
        """Call `connect` with a socket that leads through the link, opening that if need be."""
        if not (self._literal and may_call(self._literal)):
            raise OSError(f"{self.host} is not the address of a pod")
        loop = asyncio.get_running_loop()
        self._used_at = loop.time()
        if self._opening is None or (self._opening.done() and _is_down(self._opening.result())):
            self._opening = loop.run_in_executor(None, self._open_link)
            loop.call_later(_UNUSED_S, self._close_if_unused, self._opening)
        # A caller that gives up must not end the connection that the next one waits for.
        link = await asyncio.shield(self._opening)
        if isinstance(link, str):
            raise OSError(f"its cluster can't be reached: {link}")
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        # Opening a stream waits for its turn on the link, which the event loop must not.
        loop.run_in_executor(None, link.carry, theirs, f"{self.host}:{self.port}")
        return await connect(sock=ours)

    def _open_link(self) -> Multiplexer | str:
        try:
            # A gateway with no such replica does without the Kubernetes client.
            from burstlane.managed.port_forwards import open_link

            return open_link(self._link_pod, GATEWAY_PORT)
        except (BurstlaneError, ImportError) as error:
            return str(error)

    def _close_if_unused(self, opening: "asyncio.Future[Multiplexer | str]") -> None:
        loop, link = asyncio.get_running_loop(), opening.result() if opening.done() else None
        if link is not None and _is_down(link):
            return
        if (
            isinstance(link, Multiplexer)
            and link.is_idle
            and loop.time() > self._used_at + _UNUSED_S
        ):
            link.close()
        else:
            loop.call_later(_UNUSED_S, self._close_if_unused, opening)


def _is_down(link: Multiplexer | str) -> bool:
    return isinstance(link, str) or link.closed.is_set()
