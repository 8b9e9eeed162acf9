"""This module opens the server's socket, and works out the addresses by which others know it."""

import ipaddress
import re
import socket
import ssl
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import urlsplit

from burstlane.model.errors import InputError

# It travels in every node's boot data, which clouds limit to 16 KB.
_MAX_CA_BYTES = 8000
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True)
class ListenFlags:
    """These are the flags of `burstlane server` that say how it listens."""

    host: str = "127.0.0.1"
    port: int = 0
    advertise: str | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    tls_auto: bool = False
    plain_http: bool = False


@dataclass(frozen=True)
class ServerAddress:
    """This holds the URLs by which a server is reached, and the certificates to trust there."""

    advertised: str | None
    own_url: str
    nearby_url: str  # for commands on this machine
    # They trust this very certificate, since it names the public address and not theirs.
    certificate: str | None
    ca: str | None


def with_own_certificate(
    flags: ListenFlags, folder: Path, urls: Iterable[str | None]
) -> ListenFlags:
    """Make a certificate for `--tls-auto`, and return the flags that use it.

    `urls` are the config's names for the server.
    """
    from burstlane.server.certificates import own_certificate

    if flags.tls_cert or flags.tls_key or flags.tls_ca or flags.plain_http:
        raise InputError("--tls-auto makes its own certificate. Leave out the other TLS flags.")
    named = [
        urlsplit(url).hostname for url in (flags.advertise and _checked_url(flags), *urls) if url
    ]
    hosts = [
        *filter(None, named),
        flags.host,
        socket.gethostname(),
        "localhost",
        "127.0.0.1",
        "::1",
    ]
    both, authority = own_certificate(folder, hosts)
    return replace(flags, tls_cert=both, tls_key=both, tls_ca=authority)


def listen(flags: ListenFlags) -> tuple[socket.socket, ServerAddress]:
    """Check the flags, and return a listening socket with its addresses."""
    try:
        ip = ipaddress.ip_address("127.0.0.1" if flags.host == "localhost" else flags.host)
    except ValueError:
        raise InputError(
            f"--host {flags.host[:80]!r} is not an IP address. Use one like 127.0.0.1 or 0.0.0.0."
        ) from None
    _check_protection(flags, ip.is_loopback)
    advertised = _checked_url(flags) if flags.advertise is not None else None
    ca = _read_authorities(flags.tls_ca) if flags.tls_ca else None
    family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(ip), flags.port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Can't listen on {ip}, port {flags.port}: {error}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def url_of(host: str) -> str:
        scheme = "https" if flags.tls_cert else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    own = nearby = flags.host
    if ip.is_unspecified:
        own, nearby = socket.gethostname(), "::1" if ip.version == 6 else "127.0.0.1"
    chain = _CERTIFICATE.search(flags.tls_cert.read_bytes()) if flags.tls_cert else None
    certificate = chain[0].decode() if chain else None
    return listener, ServerAddress(advertised, url_of(own), url_of(nearby), certificate, ca)


def _check_protection(flags: ListenFlags, on_loopback: bool) -> None:
    """Check that the TLS flags fit together, and that no token would cross a network in
    the clear.
    """
    if bool(flags.tls_cert) != bool(flags.tls_key):
        raise InputError("Give --tls-cert and --tls-key together.")
    if flags.tls_cert and flags.plain_http:
        raise InputError("--plain-http waives TLS, so leave out either it or --tls-cert.")
    if not (flags.tls_cert or flags.plain_http or on_loopback):
        raise InputError(
            f"Tokens would cross the network in the clear on {flags.host}, which is not a loopback "
            "address. Give --tls-cert and --tls-key, or --tls-auto to have them made, or "
            "--plain-http if the network is private or a proxy adds TLS."
        )
    if flags.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(flags.tls_cert, flags.tls_key, password=lambda: "")
        except OSError as error:
            raise InputError(
                f"Can't use the certificate {flags.tls_cert} with the key {flags.tls_key}: "
                f"{error.strerror}. They have to be a pair, in PEM, with no passphrase."
            ) from None


def _checked_url(flags: ListenFlags) -> str:
    """Return the URL of `--advertise`, if it is valid."""
    url = (flags.advertise or "").rstrip("/")
    try:
        valid = re.fullmatch(r"https?://[\w.:\[\]-]{1,260}(/[\w.~/-]{1,200})?", url, re.ASCII)
        valid = valid if urlsplit(url).hostname and urlsplit(url).port != 0 else None
    except ValueError:
        valid = None
    if not valid:
        raise InputError(f"--advertise {url[:80]!r} is not a URL like https://host:8750.")
    if flags.tls_cert and url.startswith("http:"):
        raise InputError("The server speaks TLS, so --advertise has to start with https://.")
    return url


def _read_authorities(file: Path) -> str:
    """Return only the certificates in a PEM file. It may hold a key, and this goes to
    every node.
    """
    try:
        with file.open("rb") as stream:
            found = _CERTIFICATE.findall(stream.read(2**20))
        pem = "".join(f"{block.decode()}\n" for block in found)
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it holds no certificate"
        raise InputError(f"Can't use --tls-ca {file}: {cause}. Name a PEM file.") from None
    if len(pem) > _MAX_CA_BYTES:
        raise InputError(
            f"--tls-ca {file} is over {_MAX_CA_BYTES:,} bytes. Keep only the certificate that "
            "signed the server's, or leave the flag out if nodes already trust it."
        )
    return pem
