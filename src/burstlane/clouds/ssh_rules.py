"""This module says what the clouds' rules for port 22 have in common."""

from collections.abc import Iterable
from ipaddress import IPv4Network

from burstlane.clouds.cloud import CloudError

SSH_PORT = 22


def networks_of(sources: Iterable[str]) -> list[str]:
    """Spell addresses and networks as the clouds give them back, in order and once each."""
    try:
        return sorted({str(IPv4Network(source, strict=False)) for source in sources})
    except ValueError as error:
        raise CloudError(
            f"Port 22 can admit only IPv4 networks, such as 203.0.113.7/32: {error}."
        ) from None
