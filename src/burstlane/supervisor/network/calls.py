"""Supervisors always call out to the server, so a node needs no open port."""

import json
import socket
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import Contact
from burstlane.storage.backends.servers import addresses, trusting
from burstlane.system import http
from burstlane.system.frames import PROTOCOL

SERVERS_HEADER = "burstlane-servers"
_TIMEOUT_S = 5
_REFUSALS = (401, 403, 404, 422)

# By token: the server that last answered, then the others that it named.
_learnt: dict[str, list[str]] = {}


class RefusedError(BurstlaneError):
    """A server has answered, and said no."""


def call(contact: Contact, path: str, body: object) -> Any:
    """Return the first server's reply, or None if all are away or refuse.

    The caller tries again later.
    """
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
    """Post to the servers as `call` does, but raise RefusedError if one refuses and none agrees."""
    token = contact["token"]
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def call_one(server: str) -> Any:
        """Post to one server, and remember the others that it names."""
        target, content = urlsplit(server).path.rstrip("/") + path, json.dumps(body)
        with closing(_connect(contact, server)) as connection:
            reply = http.exchange(
                connection, "POST", target, headers, content, reply_timeout_s=timeout_s
            )
        if reply.status in _REFUSALS:
            raise RefusedError(reply.text[:1000])
        if reply.status != 200:
            raise ConnectionError(f"{server} answered {reply.status}")
        answer = decode(reply.body)
        if named := reply.headers.get(SERVERS_HEADER):
            _learnt[token] = [server, *named.split()]
        return answer

    return _first_answer(contact, call_one)


def open_tunnel(contact: Contact, path: str) -> socket.socket | None:
    """Return a tunnel to a server, or None if all are away. Raises RefusedError if one says no."""
    headers = {"Authorization": f"Bearer {contact['token']}"}

    def call_one(server: str) -> socket.socket:
        target = urlsplit(server).path.rstrip("/") + path
        with closing(_connect(contact, server)) as connection:
            reply = http.upgrade(connection, target, headers, PROTOCOL)
        if isinstance(reply, socket.socket):
            return reply
        raise (RefusedError if reply.status < 500 else ConnectionError)(reply.reason)

    tunnel: socket.socket | None = _first_answer(contact, call_one)
    return tunnel


def _first_answer(contact: Contact, call_one: Callable[[str], Any]) -> Any:
    """Return the first server's answer, or None. Raise RefusedError if one refused."""
    failures = (*http.REQUEST_ERRORS, ValueError, RefusedError)
    try:
        return http.first_answer(_servers(contact), call_one, failures)
    except http.AllServersFailedError as failed:
        if refusals := [error for error in failed.errors if isinstance(error, RefusedError)]:
            raise refusals[-1] from None
        return None


def _connect(contact: Contact, server: str) -> http.Connection:
    """Return a connection to the server, through the contact's relay if it names one."""
    if urlsplit(server).scheme != "https":
        return http.connect(server, _TIMEOUT_S)
    relay_host, _, relay_port = (contact.get("via") or "").rpartition(":")

    def dial_relay(_host: str, _port: int) -> socket.socket:
        # The relay only passes bytes on: the certificate is still the server's.
        return socket.create_connection((relay_host, int(relay_port)), _TIMEOUT_S)

    dial = dial_relay if contact.get("via") else None
    return http.connect(server, _TIMEOUT_S, trust=trusting(contact.get("ca")), dial=dial)


def _servers(contact: Contact) -> list[str]:
    return list(dict.fromkeys([*_learnt.get(contact["token"], ()), *addresses(contact)]))
