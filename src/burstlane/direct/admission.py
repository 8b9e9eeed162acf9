"""Port 22 of a pool's nodes is kept open to the server's present address, and to no other."""

import ipaddress
import math
import os
import threading
import time

from burstlane.clouds.access import NodeAccess
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError
from burstlane.system import http
from burstlane.system.addresses import address_towards

ADDRESS_URL_VARIABLE = "BURSTLANE_ADDRESS_URL"
_DEFAULT_ADDRESS_URL = "https://checkip.amazonaws.com"
_TIMEOUT_S = 10
_LOOK_UP_EVERY_S = 10
# Somebody else may have changed the rule, such as another server while it led.
_REPEAT_EVERY_S = 120


class Admission:
    """Keeps one direct pool's firewall rule current. It is called before each connection."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._admitted: list[str] | None = None
        self._looked_at = self._admitted_at = -math.inf
        self.problem: str | None = None

    def renew(self, pool: CloudPool, cloud: NodeAccess, node_address: str) -> None:
        """Have the cloud admit the server's address, if that has changed or the rule is old.

        A failure is only noted in `problem`, since the port may be open all the same.
        """
        with self._lock:
            now = time.monotonic()
            if pool.ssh_via == "bridge" or now - self._looked_at < _LOOK_UP_EVERY_S:
                return  # Over the bridge, the cloud's firewall sees only WireGuard's packets.
            self._looked_at = now
            try:
                sources = _sources(pool, node_address)
                if sources and (
                    sources != self._admitted or now - self._admitted_at > _REPEAT_EVERY_S
                ):
                    cloud.admit(sources)
                    self._admitted, self._admitted_at = sources, now
                self.problem = None
            except (BurstlaneError, OSError) as error:
                self.problem = f"Port 22 could not be opened to the server: {error}"


def public_address(pool: CloudPool) -> str:
    """Return the address from which the internet sees this machine's connections come."""
    url = pool.ssh.address_url or os.environ.get(ADDRESS_URL_VARIABLE) or _DEFAULT_ADDRESS_URL
    try:
        # SSH takes no HTTP proxy, so a proxy's address would be the wrong one.
        address = http.fetch(url, timeout_s=_TIMEOUT_S, max_bytes=100, use_proxy=False)
        return str(ipaddress.IPv4Address(address.decode().strip()))
    except (*http.REQUEST_ERRORS, ValueError) as error:
        raise BurstlaneError(
            f"{url} did not tell this machine's public IPv4 address ({error}). "
            "Name another service in the pool's `ssh.address_url`, or list it in `ssh.sources`."
        ) from None


def _sources(pool: CloudPool, node_address: str) -> list[str]:
    """Return the address ranges that SSH connections to the pool's nodes may come from."""
    listed = set(pool.ssh.sources)
    if pool.ssh.proxy_command:  # The connection comes from the proxy, which `sources` names.
        return sorted(listed)
    try:
        own = public_address(pool) if pool.ssh_via == "public" else address_towards(node_address)
    except BurstlaneError:
        if not listed:
            raise
        return sorted(listed)
    return sorted({*listed, f"{own}/32"})
