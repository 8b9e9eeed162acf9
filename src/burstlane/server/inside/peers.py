"""A member's spare tunnel may end at another server than the one that a person has reached.

Servers behind one address can't be told apart by it, so each also publishes its own. Where that is
out of reach, asking the shared address again and again leads to each of them in turn.
"""

import asyncio
import ipaddress
import socket
import ssl
import time
from contextlib import suppress
from functools import cache
from typing import NamedTuple
from urllib.parse import urlsplit

from burstlane.control.credentials import scoped_token
from burstlane.db import servers
from burstlane.db.database import Database
from burstlane.server.inside.streams import TunnelEnd
from burstlane.server.inside.switchboard import ANSWER_WITHIN_S, MemberId
from burstlane.storage.backends.servers import pinning, trusting
from burstlane.system.frames import PROTOCOL

SCOPE = "peer/{attempt}/{rank}"
_CONNECT_WITHIN_S = 2
# An address that could not be reached is passed over for this long.
_AVOID_FOR_S = 20


class PeerAddress(NamedTuple):
    """This is one way to another server, with its own certificate or else the authorities."""

    url: str
    certificate: str | None = None
    ca: str | None = None


def address_for_peers(own_url: str) -> str:
    """Return the server's own URL with an IP address, since only a pod itself knows its name."""
    host = urlsplit(own_url).hostname or ""
    with suppress(OSError):
        if not _is_loopback(address := socket.gethostbyname(host)):
            return own_url.replace(host, address, 1)
    return own_url


class Peers:
    """This asks the installation's other servers for a member's tunnel."""

    def __init__(self, database: Database, own: servers.Server) -> None:
        self._database, self._own = database, own
        self._failed_at: dict[str, float] = {}

    def addresses(self) -> list[PeerAddress]:
        """Return the ways to the other servers, their own addresses first. This may block."""
        if not self._database.postgres:
            return []
        with self._database.reading() as connection:
            others = [
                peer
                for peer in servers.listing(connection)
                if peer.id != self._own.id and peer.silent_s < servers.SILENCE_S
            ]
        own = [(peer, PeerAddress(peer.own_url, peer.certificate)) for peer in others]
        shared = [(peer, PeerAddress(peer.url, ca=peer.ca)) for peer in others]
        usable = (
            address
            for peer, address in (*own, *shared)
            if address.url
            # Another machine's loopback is not ours, and any program may listen on ours.
            if peer.host == self._own.host or not _is_loopback(urlsplit(address.url).hostname)
        )
        return list(dict.fromkeys(usable))

    async def call(self, addresses: list[PeerAddress], member: MemberId) -> TunnelEnd | None:
        """Return a tunnel to the member from the first of the servers that has one."""
        for address in addresses:
            if time.monotonic() < self._failed_at.get(address.url, -_AVOID_FOR_S) + _AVOID_FOR_S:
                continue
            try:
                if end := await self._ask(address, member):
                    return end
            except OSError:
                self._failed_at[address.url] = time.monotonic()
        return None

    async def _ask(self, address: PeerAddress, member: MemberId) -> TunnelEnd | None:
        parts, (attempt, rank) = urlsplit(address.url), member
        trust = _trust_in(address) if parts.scheme == "https" else None
        connecting = asyncio.get_running_loop().create_connection(
            TunnelEnd, parts.hostname or "", parts.port or (443 if trust else 80), ssl=trust
        )
        _, end = await asyncio.wait_for(connecting, _CONNECT_WITHIN_S)
        token = scoped_token(self._database.secret, SCOPE.format(attempt=attempt, rank=rank))
        end.write(
            f"POST {parts.path}/v1/peers/tunnels/{attempt}/{rank} HTTP/1.1\r\n"
            f"host: {parts.netloc}\r\nauthorization: Bearer {token}\r\ncontent-length: 0\r\n"
            f"connection: upgrade\r\nupgrade: {PROTOCOL}\r\n\r\n".encode()
        )
        head = b""
        try:
            head = await asyncio.wait_for(end.receive_head(), ANSWER_WITHIN_S + _CONNECT_WITHIN_S)
        finally:
            if not (switched := head.startswith(b"HTTP/1.1 101")):
                end.abort()
        return end if switched else None


@cache
def _trust_in(address: PeerAddress) -> ssl.SSLContext:
    return pinning(address.certificate) if address.certificate else trusting(address.ca)


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"
