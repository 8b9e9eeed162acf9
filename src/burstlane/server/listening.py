"""Where the server listens, and the address by which others know it."""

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
class Listening:
    """The flags of `burstlane server`."""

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
    advertised: str | None
    own_url: str
    nearby_url: str  # for commands on this machine
    # They trust this very certificate, since it names the public address and not theirs.
    certificate: str | None
    ca: str | None


def with_own_certificate(wish: Listening, folder: Path, urls: Iterable[str | None]) -> Listening:
    """For `--tls-auto`. `urls` are the config's names for the server."""
    from burstlane.server.certificates import own_certificate

    if wish.tls_cert or wish.tls_key or wish.tls_ca or wish.plain_http:
        raise InputError("--tls-auto makes its own certificate. Leave out the other TLS flags.")
    named = [urlsplit(it).hostname for it in (wish.advertise and _checked_url(wish), *urls) if it]
    hosts = [*filter(None, named), wish.host, socket.gethostname(), "localhost", "127.0.0.1", "::1"]
    both, authority = own_certificate(folder, hosts)
    return replace(wish, tls_cert=both, tls_key=both, tls_ca=authority)


def listen(wish: Listening) -> tuple[socket.socket, ServerAddress]:
    try:
        ip = ipaddress.ip_address("127.0.0.1" if wish.host == "localhost" else wish.host)
    except ValueError:
        raise InputError(
            f"--host {wish.host[:80]!r} is not an IP address. Use one like 127.0.0.1 or 0.0.0.0."
        ) from None
    _check_protection(wish, ip.is_loopback)
    advertised = _checked_url(wish) if wish.advertise is not None else None
    ca = _read_authorities(wish.tls_ca) if wish.tls_ca else None
    family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(ip), wish.port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Can't listen on {ip}, port {wish.port}: {error}. Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def url_of(host: str) -> str:
        scheme = "https" if wish.tls_cert else "http"
        return f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    own = nearby = wish.host
    if ip.is_unspecified:
        own, nearby = socket.gethostname(), "::1" if ip.version == 6 else "127.0.0.1"
    chain = _CERTIFICATE.search(wish.tls_cert.read_bytes()) if wish.tls_cert else None
    certificate = chain[0].decode() if chain else None
    return listener, ServerAddress(advertised, url_of(own), url_of(nearby), certificate, ca)


def _check_protection(wish: Listening, on_loopback: bool) -> None:
    if bool(wish.tls_cert) != bool(wish.tls_key):
        raise InputError("Give --tls-cert and --tls-key together.")
    if wish.tls_cert and wish.plain_http:
        raise InputError("--plain-http waives TLS, so leave out either it or --tls-cert.")
    if not (wish.tls_cert or wish.plain_http or on_loopback):
        raise InputError(
            f"Tokens would cross the network in the clear on {wish.host}, which is not a loopback "
            "address. Give --tls-cert and --tls-key, or --tls-auto to have them made, or "
            "--plain-http if the network is private or a proxy adds TLS."
        )
    if wish.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(wish.tls_cert, wish.tls_key, password=lambda: "")
        except OSError as error:
            raise InputError(
                f"Can't use the certificate {wish.tls_cert} with the key {wish.tls_key}: "
                f"{error.strerror}. They have to be a pair, in PEM, with no passphrase."
            ) from None


def _checked_url(wish: Listening) -> str:
    url = (wish.advertise or "").rstrip("/")
    try:
        valid = re.fullmatch(r"https?://[\w.:\[\]-]{1,260}(/[\w.~/-]{1,200})?", url, re.ASCII)
        valid = valid if urlsplit(url).hostname and urlsplit(url).port != 0 else None
    except ValueError:
        valid = None
    if not valid:
        raise InputError(f"--advertise {url[:80]!r} is not a URL like https://host:8750.")
    if wish.tls_cert and url.startswith("http:"):
        raise InputError("The server speaks TLS, so --advertise has to start with https://.")
    return url


def _read_authorities(file: Path) -> str:
    """Only the certificates: the file may also hold a key, and this goes to every node."""
    try:
        with file.open("rb") as stream:
            found = _CERTIFICATE.findall(stream.read(2**20))
        pem = "".join(f"{it.decode()}\n" for it in found)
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
