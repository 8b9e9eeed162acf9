"""This module calls the Kubernetes API server, in plain JSON."""

import json
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import httpx2 as httpx

from burstlane.engines.kubernetes.credentials import Session
from burstlane.model.errors import BurstlaneError

Json = dict[str, Any]

_PAGE = 500
# The server ends each watch after this long, so a silence of much longer is a dead connection.
_WATCH_S = 30
_SILENCE_S = _WATCH_S + 10


class ApiError(BurstlaneError):
    """The API server answered, and refused."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def path_of(kind: str, namespace: str | None = None, name: str | None = None) -> str:
    """Return the API path of an object or a collection. `kind` is a plural, such as `pods`."""
    parts = ["/apis/batch/v1" if kind == "jobs" else "/api/v1"]
    parts += ["namespaces", namespace] if namespace else []
    return "/".join([*parts, kind, *([name] if name else [])])


class KubernetesApi:
    """This client signs in when it has to, and is safe to use from several threads."""

    def __init__(self, sign_in: Callable[[], Session]) -> None:
        self._sign_in = sign_in
        self._session: Session | None = None
        self._users: Counter[httpx.Client] = Counter()
        self._watching: set[socket.socket] = set()
        self._closed = False
        self._lock = threading.Lock()

    def get(self, path: str, query: Mapping[str, str] | None = None) -> Json | None:
        """Return an object or a short listing, or None if there is no such path."""
        return self._unless(404, "GET", path, params=query)

    def read_text(self, path: str, query: Mapping[str, str], timeout_s: float) -> bytes:
        """Return a reply that is not JSON, such as a pod's log."""
        with self._reply("GET", path, params=query, timeout=timeout_s) as reply:
            return reply.read()

    def create(self, path: str, body: Json) -> Json | None:
        """Create an object and return it, or return None if it exists already."""
        return self._unless(409, "POST", path, json=body)

    def patch(self, path: str, changes: Json) -> Json | None:
        """Apply a merge patch and return the object, or return None if it is gone."""
        headers = {"Content-Type": "application/merge-patch+json"}
        return self._unless(404, "PATCH", path, json=changes, headers=headers)

    def patch_in_steps(self, path: str, steps: list[Json]) -> Json | None:
        """Apply a JSON patch, which reaches into lists. Return the object, or None if gone."""
        headers = {"Content-Type": "application/json-patch+json"}
        return self._unless(404, "PATCH", path, json=steps, headers=headers)

    def delete(self, path: str, **options: object) -> Json | None:
        """Delete an object and return its last state, or return None if it was gone."""
        return self._unless(404, "DELETE", path, json=options)

    def pages(self, path: str, query: Mapping[str, str]) -> Iterator[Json]:
        """Yield one consistent listing, a page at a time."""
        params = {**query, "limit": str(_PAGE)}
        while True:
            page = self._call("GET", path, params=params)
            yield page
            if not (more := page["metadata"].get("continue")):
                return
            params["continue"] = more

    def items(self, path: str, query: Mapping[str, str]) -> list[Json]:
        return [item for page in self.pages(path, query) for item in page["items"]]

    def changes(self, path: str, query: Mapping[str, str], version: str) -> Iterator[Json]:
        """Yield the watch events that follow `version`, until the server ends the watch."""
        params = {**query, "watch": "1", "resourceVersion": version, "allowWatchBookmarks": "1"}
        params["timeoutSeconds"] = str(_WATCH_S)
        timeout = httpx.Timeout(10, read=_SILENCE_S)
        with (
            self._reply("GET", path, params=params, timeout=timeout) as reply,
            self._interruptible(reply.extensions["network_stream"].get_extra_info("socket")),
        ):
            # `iter_lines` would also split at the Unicode line breaks that JSON may hold.
            rest = b""
            for chunk in reply.iter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    if event["type"] == "ERROR":
                        raise ApiError(event["object"]["code"], event["object"]["message"])
                    yield event

    def close(self) -> None:
        """Close the connections, which also ends the watches."""
        with self._lock:
            self._closed = True
            for connection in self._watching:
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)
            self._close_unused()

    @contextmanager
    def _interruptible(self, connection: socket.socket) -> Iterator[None]:
        """Let `close` shut this socket down while a watch is blocked on it."""
        with self._lock:
            self._watching.add(connection)
        try:
            yield
        finally:
            with self._lock:
                self._watching.remove(connection)

    def _unless(self, code: int, method: str, path: str, **request: Any) -> Json | None:
        """Make a call, and return None if the server refuses it with this status code."""
        try:
            return self._call(method, path, **request)
        except ApiError as error:
            if error.code == code:
                return None
            raise

    def _call(self, method: str, path: str, **request: Any) -> Json:
        with self._reply(method, path, **request) as reply:
            answer: Json = json.loads(reply.read())
            return answer

    @contextmanager
    def _reply(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        """Yield a successful reply as a stream. After a 401, sign in again and try once more."""
        refused = None
        while True:
            with self._client(refused) as client:
                try:
                    with client.stream(method, path, **request) as reply:
                        if reply.status_code != 401 or refused:
                            yield _accepted(reply)
                            return
                except (httpx.HTTPError, json.JSONDecodeError) as error:
                    cause = str(error) or type(error).__name__
                    raise BurstlaneError(
                        f"The Kubernetes API at {client.base_url} does not answer: {cause}"
                    ) from None
            refused = client

    @contextmanager
    def _client(self, refused: httpx.Client | None) -> Iterator[httpx.Client]:
        """Lend out the signed-in client. A new one is made if it has expired or was `refused`."""
        with self._lock:
            session = self._session
            if session is None or session.client is refused or time.time() >= session.expires_at:
                session = self._session = self._sign_in()
            self._users[session.client] += 1
        try:
            yield session.client
        finally:
            with self._lock:
                self._users[session.client] -= 1
                self._close_unused()

    def _close_unused(self) -> None:
        """Close the old clients that no thread is using.

        A thread whose socket is closed under it would go on to read the next socket's bytes.
        """
        current = self._session.client if self._session and not self._closed else None
        for client in [
            client for client, users in self._users.items() if not users and client is not current
        ]:
            del self._users[client]
            client.close()
        if self._closed:
            self._session = None


def _accepted(reply: httpx.Response) -> httpx.Response:
    if reply.is_success:
        return reply
    text = reply.read().decode(errors="replace")
    try:
        text = json.loads(text)["message"]
    except (ValueError, KeyError, TypeError):
        text = f"HTTP {reply.status_code} {text.strip()}"
    if reply.status_code == 401:
        text = "the credentials are not accepted. Renew them."
    raise ApiError(reply.status_code, f"Kubernetes refused: {text[:1000]}")
