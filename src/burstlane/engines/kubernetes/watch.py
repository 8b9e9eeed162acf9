"""This module keeps a copy of one Kubernetes collection up to date.

lightkube's own watch starts over after 410 Gone without saying what was deleted meanwhile.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from burstlane.engines.kubernetes.api import ApiError, Json, KubernetesApi
from burstlane.model.errors import BurstlaneError

Item = TypeVar("Item")

_FIRST_LISTING_S = 30
_FIRST_RETRY_S = 0.25
_MAX_RETRY_S = 5
_ABSENT_RETRY_S = 30

log = logging.getLogger(__name__)


class Watch(Generic[Item]):
    """A watch has a thread that lists the collection, follows it, and lists again after a gap."""

    def __init__(
        self,
        api: KubernetesApi,
        path: str,
        query: Mapping[str, str],
        read: Callable[[Json], Item],
        on_deleted: Callable[[Item], None] | None = None,
        *,
        optional: bool = False,
    ) -> None:
        """`read` keeps what is needed of an object, since a large cluster's pods fill gigabytes.

        `on_deleted` is given an object's last state, before the object leaves the copy. An
        `optional` collection is empty while the cluster lacks it, or we lack the right to it.
        """
        self._api, self._path, self._query = api, path, query
        self._read, self._on_deleted, self._optional = read, on_deleted, optional
        self._items: dict[str, Item] = {}  # by uid
        self._problem: str | None = f"Kubernetes has not listed {path} in {_FIRST_LISTING_S} s."
        self._lock = threading.Lock()
        self._tried, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name=f"watch {path}", daemon=True)

    def start(self) -> None:
        with self._lock:
            if self._thread.ident is None:
                self._thread.start()

    def items(self) -> list[Item]:
        """Return the objects. Raises while they are stale: a failed listing is not an empty one."""
        self.start()
        self._tried.wait(_FIRST_LISTING_S)
        with self._lock:
            if self._problem:
                raise BurstlaneError(self._problem)
            return list(self._items.values())

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        """List and watch until closed, and pause for longer after each failure."""
        pause_s = _FIRST_RETRY_S
        while not self._closed.is_set():
            try:
                version = self._list()
                while not self._closed.is_set():
                    version, pause_s = self._watch(version), _FIRST_RETRY_S
                    self._closed.wait(0.05)  # A proxy may end every watch at once.
            except Exception as error:
                code = error.code if isinstance(error, ApiError) else None
                if self._optional and code in (403, 404):
                    self._replace({})
                    self._closed.wait(_ABSENT_RETRY_S)
                elif code != 410:
                    self._fail(error)
            self._closed.wait(pause_s)
            pause_s = min(pause_s * 2, _MAX_RETRY_S)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, BurstlaneError) and not self._closed.is_set():
            log.exception("The watch on %s failed.", self._path)
        with self._lock:
            self._problem = str(error) or repr(error)
        self._tried.set()

    def _list(self) -> str:
        """Replace the copy with a fresh listing, and return its resource version."""
        fresh: dict[str, Item] = {}
        version = ""
        for page in self._api.pages(self._path, self._query):
            fresh |= {item["metadata"]["uid"]: self._read(item) for item in page["items"]}
            version = page["metadata"]["resourceVersion"]
        self._replace(fresh)
        return version

    def _replace(self, items: dict[str, Item]) -> None:
        with self._lock:
            self._items, self._problem = items, None
        self._tried.set()

    def _watch(self, version: str) -> str:
        """Apply changes until the server ends the watch, and return the last version seen."""
        for event in self._api.changes(self._path, self._query, version):
            if self._closed.is_set():
                break
            metadata = event["object"]["metadata"]
            version = metadata["resourceVersion"]
            if event["type"] == "DELETED":
                if self._on_deleted:
                    self._on_deleted(self._read(event["object"]))
                with self._lock:
                    self._items.pop(metadata["uid"], None)
            elif event["type"] != "BOOKMARK":
                item = self._read(event["object"])
                with self._lock:
                    self._items[metadata["uid"]] = item
        return version
