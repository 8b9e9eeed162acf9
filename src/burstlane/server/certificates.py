"""This module makes a TLS certificate for an installation that has no authority to ask."""

import ipaddress
import os
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from burstlane.model.errors import InputError

_PEM = serialization.Encoding.PEM
_LIFETIME = timedelta(days=3650)
_USES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "key_cert_sign", "crl_sign", "encipher_only", "decipher_only"),
)


def own_certificate(folder: Path, hosts: Iterable[str]) -> tuple[Path, Path]:
    """Return a file with a new certificate and its key, and one with the authority's certificate.

    Nodes and clients go on trusting the authority, so that is made only once.
    """
    folder.mkdir(mode=0o700, exist_ok=True)
    authority, signer = _authority(folder / "authority.pem")
    key = ec.generate_private_key(ec.SECP256R1())
    names = [_alternative_name(host) for host in dict.fromkeys(hosts) if host.isascii()]
    certificate = (
        _unsigned(_named("burstlane server"), authority.subject, key, signer, is_authority=False)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(signer, hashes.SHA256())
    )
    _write(folder / "server.pem", certificate, key)
    (folder / "ca.crt").write_bytes(authority.public_bytes(_PEM))
    return folder / "server.pem", folder / "ca.crt"


def _authority(file: Path) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    """Load the authority's certificate and key, creating them on first use."""
    if not file.exists():
        new, name = (
            ec.generate_private_key(ec.SECP256R1()),
            _named(f"burstlane {os.urandom(4).hex()}"),
        )
        _write(
            file, _unsigned(name, name, new, new, is_authority=True).sign(new, hashes.SHA256()), new
        )
    try:
        key = serialization.load_pem_private_key(file.read_bytes(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError
        return x509.load_pem_x509_certificate(file.read_bytes()), key
    except (ValueError, TypeError):
        raise InputError(
            f"{file} is damaged. Put back a copy, or delete it and give clients the new ca.crt."
        ) from None


def _unsigned(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    signer: ec.EllipticCurvePrivateKey,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    """Return a certificate to sign, with the extensions that Python insists on from 3.13."""
    now, public = datetime.now(UTC), key.public_key()
    use = "key_cert_sign" if is_authority else "digital_signature"
    signed_by = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(public)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # A new node's clock may be behind.
        .not_valid_after(now + _LIFETIME)
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(x509.KeyUsage(**{name: name == use for name in _USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
        .add_extension(signed_by, critical=False)
    )


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _write(file: Path, certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> None:
    private = key.private_bytes(
        _PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    unfinished = file.with_suffix(f".{os.getpid()}")
    with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as out:
        out.write(certificate.public_bytes(_PEM) + private)
    unfinished.replace(file)
