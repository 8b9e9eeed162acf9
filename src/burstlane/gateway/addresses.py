"""Connects to a replica's URL safely, since a user may have written it."""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import cache, lru_cache
from ipaddress import IPv6Address, ip_address
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

T = TypeVar("T")

# Where clouds hand out a machine's credentials, besides the link-local ranges.
_METADATA = frozenset(map(ip_address, ("fd00:ec2::254", "fd20:ce::254", "168.63.129.16")))


class Address:
    """A replica's URL, taken apart once so that no request has to parse it."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        self.secure = parts.scheme == "https"
        self.host, self.port = parts.hostname or "", parts.port or (443 if self.secure else 80)
        self.host_header = parts.netloc.encode()
        self.origin = b"%b://%b" % (parts.scheme.encode(), self.host_header)
        self.path = quoted(parts.path)
        self.query = b"?" + quoted(parts.query) if parts.query else b""
        try:
            self._literal: str | None = str(ip_address(self.host))
        except ValueError:
            self._literal = None

    async def open(self, connect: Callable[..., Awaitable[T]]) -> T:
        """Resolve the host, and call `connect` with each allowed IP address until one works.

        The connection goes to the very address that was checked, so DNS can't answer twice.
        """
        tls: dict[str, Any] = {"ssl": _trust(), "server_hostname": self.host} if self.secure else {}
        problem = OSError(f"{self.host} is a link-local or metadata address, which is never called")
        for ip in filter(may_call, await self._resolve()):
            try:
                return await connect(ip, self.port, **tls)
            except OSError as error:
                problem = error
        raise problem

    async def _resolve(self) -> list[str]:
        if self._literal:
            return [self._literal]
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))


@lru_cache(maxsize=4096)
def may_call(ip: str) -> bool:
    """Return whether an IP address is neither link-local nor a cloud's metadata service."""
    address = ip_address(ip.partition("%")[0])
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return not (address.is_link_local or address in _METADATA)


def quoted(path: str) -> bytes:
    """Return the path in a form that is safe in a request line, whatever the workload said."""
    return quote(path, safe="/%?&=:@+,;", errors="replace").encode()


@cache
def _trust() -> ssl.SSLContext:
    """Return TLS settings that accept the public authorities and those in BURSTLANE_CA_FILE."""
    context = ssl.create_default_context()
    if private := os.environ.get("BURSTLANE_CA_FILE"):
        context.load_verify_locations(private)
    return context
