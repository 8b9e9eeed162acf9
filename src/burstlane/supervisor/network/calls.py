"""Calling the server. Supervisors always call out, so a node needs no open port."""

import http.client
import json
import socket
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import Contact
from burstlane.storage.backends.servers import addresses, trusting

SERVERS_HEADER = "burstlane-servers"
_TIMEOUT_S = 5
_REFUSALS = (401, 403, 404, 422)

# By token: the server that last answered, then the others that it named.
_learnt: dict[str, list[str]] = {}


class RefusedError(BurstlaneError):
    """A server has answered, and said no."""


def call(contact: Contact, path: str, body: object) -> Any:
    """The first server's reply, or None if all are away or refuse. The caller tries again later."""
    try:
        return request(contact, path, body)
    except RefusedError:
        return None


def request(
    contact: Contact,
    path: str,
    body: object,
    decode: Callable[[bytes], Any] = json.loads,
    timeout_s: float = _TIMEOUT_S,
) -> Any:
    """As `call`, but raises RefusedError if a server refuses and none agrees."""
    token, refusal = contact["token"], None
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    for server in _servers(contact):
        url = urlsplit(server)
        connection = http.client.HTTPConnection(url.netloc, timeout=_TIMEOUT_S)
        try:
            if url.scheme == "https":
                connection = _secured(contact, url.netloc)
            connection.request("POST", url.path.rstrip("/") + path, json.dumps(body), headers)
            connection.sock.settimeout(timeout_s)
            response = connection.getresponse()
            if response.status == 200:
                reply = decode(response.read())
                if named := response.getheader(SERVERS_HEADER):
                    _learnt[token] = [server, *named.split()]
                return reply
            if response.status in _REFUSALS:
                refusal = response.read(1000).decode(errors="replace")
        except (OSError, http.client.HTTPException, ValueError):
            continue
        finally:
            connection.close()
    if refusal is not None:
        raise RefusedError(refusal)
    return None


def _secured(contact: Contact, server: str) -> http.client.HTTPSConnection:
    trust = trusting(contact.get("ca"))
    connection = http.client.HTTPSConnection(server, timeout=_TIMEOUT_S, context=trust)
    if via := contact.get("via"):
        # The relay only passes bytes on: the certificate is still the server's.
        host, _, port = via.rpartition(":")
        plain = socket.create_connection((host, int(port)), _TIMEOUT_S)
        connection.sock = trust.wrap_socket(plain, server_hostname=connection.host)
    return connection


def _servers(contact: Contact) -> list[str]:
    return list(dict.fromkeys([*_learnt.get(contact["token"], ()), *addresses(contact)]))
