"""This module makes the SSH keys of an installation and its nodes.

Each is derived from the installation's secret. So none is stored, a backup holds them all, and
every server of the installation has the same ones.
"""

import hmac
from typing import NamedTuple

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


class KeyPair(NamedTuple):
    """Holds a key in OpenSSH's formats."""

    private: str
    public: str


class Keys:
    """Derives the keys of the server, the gateways and each node."""

    def __init__(self, secret: str) -> None:
        self._secret = secret
        # Made once, since OpenSSH's format for a private key has random bytes in it.
        self.server = self._derive("server")
        self.gateway = self._derive("gateway")

    def first_host_key(self, node: str) -> KeyPair:
        """Return the host key that goes into the node's user data, which others may read."""
        return self._derive(f"first-host/{node}")

    def host_key(self, node: str) -> KeyPair:
        """Return the host key that the node is sent over its link, before it is given any work."""
        return self._derive(f"host/{node}")

    def _derive(self, purpose: str) -> KeyPair:
        """Return the Ed25519 key for a purpose, which is the same each time."""
        # No token's scope begins with `ssh-key/`, so no token is ever one of these seeds.
        seed = hmac.digest(self._secret.encode(), f"ssh-key/{purpose}".encode(), "sha256")
        key = Ed25519PrivateKey.from_private_bytes(seed)
        private = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        )
        public = key.public_key().public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        )
        return KeyPair(private.decode(), public.decode())
