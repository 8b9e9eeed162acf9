"""These functions check the addresses that a gateway may be sent to."""

import ipaddress
import re
from urllib.parse import urlsplit

from burstlane.model.errors import InputError

_URL = re.compile(
    r"https?://(?:\[([0-9A-Fa-f:.]{2,45})\]|([A-Za-z0-9._-]{1,253}))(?::(\d{1,5}))?"
    r"(?:/[A-Za-z0-9._~/-]{0,300})?"
)
# Clouds hand out a machine's credentials at these hosts, besides the link-local ranges.
_METADATA = ("fd00:ec2::254", "metadata.google.internal", "metadata")


def checked_url(value: str) -> str:
    """Return a replica's URL, unless it is malformed or points at a cloud's metadata service."""
    found = _URL.fullmatch(value)
    if not found or ".." in value or not 0 < int(found[3] or 80) < 2**16:
        shown = value.rpartition("@")[2][:80]
        raise InputError(f"{shown!r} is not a replica's URL. Write one like http://llm-0:8000.")
    host = (found[1] or found[2]).lower().rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        link_local = False
    else:
        address = getattr(address, "ipv4_mapped", None) or address
        host, link_local = str(address), address.is_link_local
    if link_local or host in _METADATA:
        raise InputError(f"{host} is kept for a cloud's metadata. Give the replica's own address.")
    return value.rstrip("/")


def url_of(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def is_within(url: str, allowed: tuple[str, ...]) -> bool:
    """Return whether `url` is one of `allowed`, or lies below one."""
    return any(f"{url}/".startswith(f"{prefix.rstrip('/')}/") for prefix in allowed)


def metrics_url(url: str, path: str, port: int | None) -> str:
    """Return where a replica's metrics are: below its URL, or on another port of its host."""
    return (url if port is None else url_of(urlsplit(url).hostname or "", port)) + path
