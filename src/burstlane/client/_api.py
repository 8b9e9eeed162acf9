"""burstlane's own commands use this to call routes that the public client does not offer."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from burstlane.client._client import Client, _path, _submission, _unix_user
from burstlane.client._logs import LogReader
from burstlane.model.errors import InputError
from burstlane.system.http import Response

if TYPE_CHECKING:
    from burstlane.client._inside import Entrance


class Api:
    """This calls any route of the API over a client's connection."""

    def __init__(self, client: Client | None = None) -> None:
        self._client = client or Client()

    def report_uploads(self, on_progress: Callable[[int, int], None]) -> None:
        self._client._http.on_progress = on_progress

    def probe(self, workload: dict[str, Any], pool: str, user: str | None = None) -> str:
        """Submit a workload to this one pool, whatever the lanes say, and return its id."""
        body = {
            "probe": pool,
            "user": user or _unix_user(),
            "idempotency_key": os.urandom(16).hex(),
        }
        return self._client._hand_in(_submission(workload) | body)["id"]

    def entrance(self, name: str, task: int | None, node: int) -> "Entrance":
        """Return what opens tunnels into one node of a workload's task."""
        return self._client._entrance(name, task, node)

    def log_reader(self, name: str, task: int | None, attempt: int | None) -> LogReader:
        return LogReader(self._client._http, _path(name), task, attempt)

    def get(self, path: str, **query: object) -> Any:
        return self._client._get(path, **query)

    def post(self, path: str, body: object = None) -> Any:
        return self._client._http.json("POST", path, body)

    def put(self, path: str, body: object) -> Any:
        return self._client._http.json("PUT", path, body)

    def delete(self, path: str) -> Any:
        return self._client._http.json("DELETE", path)

    def open(
        self, method: str, path: str, body: bytes | None = None
    ) -> AbstractContextManager[Response]:
        return self._client._http.open(method, path, body)


def segment(name: str) -> str:
    """Check and quote a user's word, so that it is one part of a URL's path."""
    if not 0 < len(name) <= 200 or "/" in name or not name.isprintable():
        raise InputError(f"{name[:80]!r} is not a name. Use letters, digits, `.`, `_` and `-`.")
    return quote(name)
