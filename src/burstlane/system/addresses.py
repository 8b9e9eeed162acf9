"""Questions about this machine's own network addresses."""

import socket


def address_towards(host: str, family: socket.AddressFamily = socket.AF_INET) -> str:
    """Return the address from which this machine would call a host.

    It is an IPv4 address by default. With `AF_UNSPEC`, it is of the kind that the host prefers.
    """
    family, kind, _, _, destination = socket.getaddrinfo(host, 9, family, socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)  # This only chooses a route, and sends nothing.
        return str(probe.getsockname()[0])
