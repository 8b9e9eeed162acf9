"""Code that runs on a node finds the servers here, and the certificates to trust."""

import json
import socket
import ssl
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from burstlane.model.wire.nodes import Contact

# Debian's and Alpine's, Red Hat's, and SUSE's.
_SYSTEM_ROOTS = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)


def addresses(contact: Contact) -> list[str]:
    """Return the servers' URLs in the order to try them, those on this machine first."""
    nearby = []
    with suppress(OSError, ValueError):
        file = contact["address_file"]
        moved = json.loads(Path(file).read_bytes()) if file else None
        # A cluster's node may see the file too, but its loopback is not the server's.
        if moved and moved.get("host") == socket.gethostname() and not moved["certificate"]:
            nearby = [moved["url"], *moved["others"]]
    given = [contact["url"], *contact.get("others", ())]
    if nearby:
        # The server has moved from any loopback port that it had, and another program may be there.
        given = [url for url in given if urlsplit(url).hostname not in ("127.0.0.1", "localhost")]
    return list(dict.fromkeys([*nearby, *given]))


@cache
def trusting(authorities: str | None) -> ssl.SSLContext:
    """Return a TLS context that trusts only these authorities, or else the public ones."""
    context = ssl.create_default_context(cadata=authorities)
    for file in () if authorities else _more_roots():
        with suppress(OSError):
            context.load_verify_locations(file)
    return context


def pinning(certificate: str) -> ssl.SSLContext:
    """Return a TLS context that trusts exactly this certificate, under any host name."""
    context = ssl.create_default_context(cadata=certificate)
    context.check_hostname = False
    context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def _more_roots() -> list[str]:
    """Return other files of root certificates, for a packed supervisor.

    It has the server's OpenSSL, which looks where the server keeps its roots. On another
    distribution nothing is there, and no bucket's certificate would be accepted.
    """
    packed = str(Path(sys.executable).with_name("roots.pem"))
    return [packed, *(() if ssl.get_default_verify_paths().cafile else _SYSTEM_ROOTS)]
