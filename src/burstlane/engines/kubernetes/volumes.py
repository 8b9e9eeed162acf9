"""This module turns the paths that an attempt needs into a pod's volumes."""

from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from burstlane.engines.engine import Mount, OrderRefusedError
from burstlane.engines.kubernetes.api import Json
from burstlane.model.config.kubernetes import POD_ROOT, KubernetesSettings, Volume


def innermost(path: str, folders: Iterable[str]) -> str | None:
    """Return the deepest of the folders that holds the path, or None if none does."""
    holders = [folder for folder in folders if PurePosixPath(path).is_relative_to(folder)]
    return max(holders, key=len, default=None)


class Volumes:
    """A pod sees only the paths that it asked for, not the rest of the volume that holds them.

    Each is a `subPath` of a folder that the operator named. The kubelet keeps a `subPath` inside
    its volume, whereas a `hostPath` of a user's choosing could be a link to anywhere on the node.
    """

    def __init__(self, settings: KubernetesSettings, node_folders: Collection[str]) -> None:
        self._declared, self._node_folders = settings.volumes, node_folders
        self._sources: dict[str, Json] = {}
        self._mounts: dict[str, Json] = {}

    @property
    def sources(self) -> list[Json]:
        return list(self._sources.values())

    @property
    def mounts(self) -> list[Json]:
        return [self._mounts[path] for path in sorted(self._mounts)]

    def add(self, mount: Mount, *, part: str = "", at: str | None = None) -> None:
        """Give the pod the folder `part` below the mount's path, at that path or at `at`."""
        path = at or str(PurePosixPath(mount.path))
        if at is None and (path == "/" or innermost(path, [POD_ROOT])):
            raise OrderRefusedError(f"A pod can't mount {path}. Name a folder elsewhere.")
        root = (
            innermost(mount.path, self._declared)
            or innermost(mount.path, self._node_folders)
            or mount.path
        )
        volume = self._declared.get(root) or Volume(host_path=root)
        # A claim that one pod lists twice never mounts.
        source = self._sources.setdefault(
            volume.claim or root, {"name": f"volume-{len(self._sources)}"} | _source(volume)
        )
        inside = str(PurePosixPath(mount.path, part).relative_to(root))
        writable = mount.writable or not self._mounts.get(path, {}).get("readOnly", True)
        self._mounts[path] = {
            "name": source["name"],
            "mountPath": path,
            "readOnly": volume.read_only or not writable,
        } | ({} if inside == "." else {"subPath": inside})


def _source(volume: Volume) -> Json:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    if volume.nfs:
        server, _, path = volume.nfs.partition(":/")
        return {"nfs": {"server": server, "path": f"/{path}"}}
    return {"hostPath": {"path": volume.host_path}}
