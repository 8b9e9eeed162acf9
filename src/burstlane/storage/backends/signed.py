"""An attempt that holds no key to any bucket reaches the store through the server.

For each object the server signs a URL that soon expires, so the bytes go straight to the bucket. It
does the rest itself: listing, deleting, and whatever lies in its own folder. A call waits for as
long as no server answers, so that an outage delays work and fails none.
"""

from __future__ import annotations

import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from burstlane.model.wire.nodes import BUCKET_RELAY, STORE_ACCESS, StoreAccess
from burstlane.storage.backends.connections import (
    TIMEOUT_S,
    NoConnectionError,
    UnreachableError,
    send,
)
from burstlane.storage.backends.servers import addresses
from burstlane.storage.store import (
    Data,
    Entry,
    MissingObjectError,
    StorageError,
    Store,
    check_key,
    check_prefix,
)
from burstlane.system.http import HttpReply

log = logging.getLogger(__name__)

URL_LIFE_S = 900
# A call keeps trying for this long when a server answers but the store fails.
PATIENCE_S = 120
# How a server says that a store has failed it.
STORE_FAILED = 424
MAX_KEYS_PER_REQUEST = 128
# These come from a server with no database, or a load balancer with no server.
_NO_SERVER = (408, 429, 502, 503, 504)
_MAX_KEPT_URLS = 2000

# The buckets' hosts that a sealed node's firewall has refused. Its relay is the way to them.
_relayed: set[str] = set()


class NoServerError(Exception):
    """No server answers. Only a store that was told not to wait raises this."""


class _TransientError(Exception):
    """A request failed in a way that is worth another try."""


class _SignedUrl(NamedTuple):
    """Holds the server's permission for one verb on one object."""

    url: str | None  # None if the object goes through the server.
    headers: dict[str, str]
    good_until: float


def without_loopback(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to change for commands that have a network of their own.

    If the server listens only on loopback they can't reach it, and must fail rather than wait.
    """
    if not (access := json.loads(env.get(STORE_ACCESS) or "null")):
        return {}
    servers = (access["contact"]["url"], *access["contact"].get("others", ()))
    hosts = (urlsplit(server).hostname or "" for server in servers)
    if not all(host in ("localhost", "::1") or host.startswith("127.") for host in hosts):
        return {}
    refusal = (
        "the pool's `isolation` hides the server, which listens only on loopback. Start it with "
        "--host, or save in $BURSTLANE_CHECKPOINT_DIR."
    )
    return {STORE_ACCESS: json.dumps(access | {"refusal": refusal})}


def expect_reads(store: Store, keys: Iterable[str]) -> None:
    """Say which objects are about to be read, in order, so that they are signed in batches."""
    if announce := getattr(store, "expect_reads", None):
        announce(keys)


class SignedStore:
    """Moves objects with URLs that the server signs, and asks the server for all else."""

    def __init__(self, access: StoreAccess, *, answer_within_s: float | None = None) -> None:
        """With `answer_within_s`, a call raises NoServerError and does not wait for a server."""
        self.url, self._access = access["root"], access
        self._answer_within_s = answer_within_s
        # By verb and key. A log's last segment is written many times, and a pack is read in parts.
        self._urls: dict[tuple[str, str], _SignedUrl] = {}
        self._read_batches: dict[str, Sequence[str]] = {}
        self._has_buckets = True

    def put(self, key: str, data: Data) -> None:
        self.put_parts(key, [memoryview(data)])

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        write = partial(self._transfer, "write", check_key(key), parts, {}, "")
        self._with_retries("write", key, write)

    def create(self, key: str, data: Data) -> bool:
        path = f"/object?key={quote(check_key(key))}&if_absent=true"
        reply = self._with_retries("write", key, lambda: self._to_server("PUT", path, [data]))
        return bool(json.loads(reply.body))

    def get(self, key: str) -> bytes:
        read = partial(self._transfer, "read", check_key(key), (), {}, "")
        return self._with_retries("read", key, read).body

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        if not (size := sum(map(len, targets))):
            return
        header = {"Range": f"bytes={offset}-{offset + size - 1}"}
        query = f"&offset={offset}&size={size}"
        read = partial(self._transfer, "read", check_key(key), (), header, query)
        data = memoryview(self._with_retries("read", key, read).body)
        if len(data) != size:
            raise MissingObjectError(f"{self.url}/{key} is cut short.")
        for target in targets:
            target[:], data = data[: len(target)], data[len(target) :]

    def expect_reads(self, keys: Iterable[str]) -> None:
        """Group coming reads in batches. Each is signed at its first read, so no URL expires."""
        wanted = list(dict.fromkeys(keys))
        for first in range(0, len(wanted), MAX_KEYS_PER_REQUEST):
            batch = wanted[first : first + MAX_KEYS_PER_REQUEST]
            self._read_batches.update(dict.fromkeys(batch, batch))

    def exists(self, key: str) -> bool:
        return bool(self.ask("exists", check_key(key))["exists"])

    def list(self, prefix: str = "") -> list[Entry]:
        return [Entry(*row) for row in self.ask("list", check_prefix(prefix))["entries"]]

    def delete(self, key: str) -> None:
        self.ask("delete", check_key(key))

    def discard_unfinished(self, prefix: str) -> None:
        """Do nothing: each write is a single request, which leaves nothing if it breaks off."""

    def ask(self, verb: str, key: str) -> Any:
        return self.call("", {"verb": verb, "key": key}, verb, key)

    def call(self, route: str, body: object, verb: str, what: str) -> Any:
        """Post to one of the attempt's file routes. `verb` and `what` describe it in an error."""
        return json.loads(self._with_retries(verb, what, lambda: self._post(route, body)).body)

    def _transfer(
        self, verb: str, key: str, parts: Sequence[Data], headers: dict[str, str], query: str
    ) -> HttpReply:
        """Try a read or write once. `headers` are for a bucket, and `query` for the server."""
        method = "PUT" if verb == "write" else "GET"
        kept = self._urls.get((verb, key))
        kept = kept if kept and kept.good_until > time.monotonic() else None
        signed = kept or self._sign(verb, key)
        if signed.url is None:
            return self._to_server(method, f"/object?key={quote(key)}{query}", parts)
        reply = to_bucket(method, signed.url, signed.headers | headers, parts)
        if reply.status >= 300:
            self._urls.pop((verb, key), None)
            if kept:  # The server's own credentials may have expired since it signed.
                return self._transfer(verb, key, parts, headers, query)
        return reply

    def _sign(self, verb: str, key: str) -> _SignedUrl:
        """Have the server sign for an object and the rest of its batch, and keep the URLs."""
        good_until = time.monotonic() + URL_LIFE_S / 2
        if not self._has_buckets:
            return _SignedUrl(None, {}, good_until)
        batch = self._read_batches.get(key, [key]) if verb == "read" else [key]
        request = {"verb": verb, "key": key, "others": [name for name in batch if name != key]}
        answer = json.loads(self._checked(verb, key, self._post("", request)).body)
        urls = {key: (answer["url"], answer["headers"]), **answer["others"]}
        self._has_buckets = answer["has_buckets"]
        signed = {
            (verb, name): _SignedUrl(url, headers, good_until)
            for name, (url, headers) in urls.items()
        }
        if len(self._urls) > _MAX_KEPT_URLS:
            self._urls = {}
        self._urls.update(signed)
        for name in batch:
            self._read_batches.pop(name, None)
        return signed[verb, key]

    def _post(self, route: str, body: object) -> HttpReply:
        return self._to_server("POST", route, [json.dumps(body).encode()])

    def _to_server(self, method: str, path: str, parts: Sequence[Data]) -> HttpReply:
        """Send a request to the first server that answers, or raise NoServerError."""
        contact, failure = self._access["contact"], "no server is known"
        headers = {"Authorization": f"Bearer {contact['token']}"}
        headers["Content-Type"] = f"application/{'json' if method == 'POST' else 'octet-stream'}"
        timeout_s = self._answer_within_s or TIMEOUT_S
        for server in addresses(contact):
            url = f"{server.rstrip('/')}/v1/{self._access['scope']}{path}"
            try:
                reply = send(
                    method, url, headers, parts, authorities=contact.get("ca"), timeout_s=timeout_s
                )
            except UnreachableError as error:
                failure = str(error)
                continue
            if reply.status < 500 and reply.status not in (*_NO_SERVER, STORE_FAILED):
                return reply
            failure = f"{urlsplit(url).netloc} answered {reply.status}: {_words(reply)}"
            if reply.status not in _NO_SERVER:
                raise _TransientError(failure)
        raise NoServerError(failure)

    def _with_retries(self, verb: str, key: str, request: Callable[[], HttpReply]) -> HttpReply:
        """Repeat a request: for ever while no server answers, and for a while if a store fails."""
        if refusal := self._access.get("refusal"):
            raise StorageError(f"Could not {verb} {key}: {refusal}")
        began = last_outage = time.monotonic()
        pause_s, warned = 0.1, False
        while True:
            try:
                reply = request()
                if reply.status >= 500 or reply.status in _NO_SERVER:
                    raise _TransientError(_words(reply))
                return self._checked(verb, key, reply)
            except NoServerError as error:
                if self._answer_within_s:
                    raise
                last_outage = time.monotonic()
                if not warned and (warned := last_outage - began > PATIENCE_S):
                    log.warning("Waiting for a server, to %s %s: %s", verb, key, error)
            except (_TransientError, UnreachableError) as error:
                if time.monotonic() - last_outage > PATIENCE_S:
                    raise StorageError(
                        f"Could not {verb} {key}: {error}. Check this node's way to the bucket, "
                        "and run `burstlane doctor`."
                    ) from None
                self._urls = {}  # The next try asks a server, and so notices if none is there.
            time.sleep(pause_s := min(pause_s * 2, 3))

    def _checked(self, verb: str, key: str, reply: HttpReply) -> HttpReply:
        if reply.status < 300:
            return reply
        if verb == "read" and reply.status in (404, 416):
            raise MissingObjectError(f"There is no {key} in {self.url}, or it is cut short.")
        raise StorageError(f"Could not {verb} {key}: {_words(reply)}")


def to_bucket(
    method: str, url: str, headers: Mapping[str, str], parts: Sequence[Data]
) -> HttpReply:
    """Send a signed request, through a sealed node's relay if need be.

    It raises UnreachableError if there is no answer.
    """
    host, relay = urlsplit(url).netloc, os.environ.get(BUCKET_RELAY)
    try:
        reply = send(method, url, headers, parts, proxy=relay if host in _relayed else None)
    except NoConnectionError:
        if not relay or host in _relayed:
            raise
        _relayed.add(host)
        reply = send(method, url, headers, parts, proxy=relay)
    # A bucket's refusal may quote the signature, which has no place in a log.
    refusal = b"the bucket answered %d. Run `burstlane doctor`." % reply.status
    return reply if reply.status < 300 else reply._replace(body=refusal)


def _words(reply: HttpReply) -> str:
    try:
        return str(json.loads(reply.body)["error"])[:600]
    except (ValueError, KeyError, TypeError):
        return reply.body[:200].decode(errors="replace")
