"""This module follows the objects that are marked for adoption, and the namespaces that are."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json, KubernetesApi, path_of
from burstlane.engines.kubernetes.native.objects import NativeObject, collection_path, read_native
from burstlane.engines.kubernetes.watch import Watch
from burstlane.model.config.kubernetes_kinds import ObjectKind

_MARKED = {"labelSelector": marks.ADOPT}
_UNMARKED = {"labelSelector": f"!{marks.ADOPT},!{marks.OWNER}"}


class NativeWatches:
    """These watches cover every kind in the table. One that the cluster lacks has no objects."""

    def __init__(self, api: KubernetesApi, kinds: Mapping[str, ObjectKind]) -> None:
        self._api, self.kinds = api, kinds
        self._marked: list[Watch[NativeObject]] = [
            Watch(
                api,
                collection_path(kind),
                _MARKED,
                partial(read_native, name, kind),
                optional=name != "Job",
            )
            for name, kind in kinds.items()
        ]
        # These start only once a namespace has opted in.
        self._unmarked = [
            Watch(api, collection_path(kind), _UNMARKED, partial(_live, name, kind), optional=True)
            for name, kind in kinds.items()
        ]
        self._namespaces = Watch(api, path_of("namespaces"), _MARKED, _mark_of, optional=True)

    def marked(self) -> dict[str, NativeObject]:
        for watch in self._marked:
            watch.start()
        return {found.id: found for watch in self._marked for found in watch.items()}

    def unmarked(self) -> list[NativeObject]:
        """Return the unfinished objects that are neither marked nor burstlane's own."""
        return [found for watch in self._unmarked for found in watch.items() if found]

    def namespaces(self) -> dict[str, str]:
        """Return the value of the mark on each namespace that has one."""
        return dict(self._namespaces.items())

    def now(self, kind_name: str, namespace: str, name: str) -> NativeObject | None:
        """Return an object straight from the API server, since a watch may be a moment behind."""
        if (kind := self.kinds.get(kind_name)) is None:
            return None
        query = {"fieldSelector": f"metadata.name={name}"}
        listing = self._api.get(collection_path(kind, namespace), query) or {"items": []}
        return next((read_native(kind_name, kind, body) for body in listing["items"]), None)

    def close(self) -> None:
        watches: list[Watch[Any]] = [*self._marked, *self._unmarked, self._namespaces]
        for watch in watches:
            watch.close()


def _live(kind_name: str, kind: ObjectKind, body: Json) -> NativeObject | None:
    found = read_native(kind_name, kind, body)
    return None if found.finished or found.deleting else found


def _mark_of(namespace: Json) -> tuple[str, str]:
    metadata = namespace["metadata"]
    return metadata["name"], metadata.get("labels", {}).get(marks.ADOPT, "")
