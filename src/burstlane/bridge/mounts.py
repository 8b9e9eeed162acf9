"""This module mounts home's NFS exports on a rented machine."""

from collections.abc import Iterable
from pathlib import Path

from burstlane.bridge.system import install, run
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.nodes import NfsMount

# `retry=0` reports a server that refuses at once, where mount would try again for two minutes.
_OPTIONS = ("nosuid", "nodev", "hard", "retry=0")
_MOUNT_WITHIN_S = 90


def mount_all(mounts: Iterable[NfsMount]) -> None:
    """Mount each export that is not mounted yet, a folder before those that lie inside it."""
    for mount in sorted(mounts, key=lambda mount: mount["at"]):
        source, at = mount["source"], mount["at"]
        if _is_mounted(source, at):
            continue
        install("mount.nfs4")
        options = ",".join((*_OPTIONS, *mount["options"]))
        try:
            Path(at).mkdir(parents=True, exist_ok=True)
            run("mount", "-t", "nfs4", "-o", options, source, at, timeout_s=_MOUNT_WITHIN_S)
        except (BurstlaneError, OSError) as error:
            raise BurstlaneError(
                f"{source} can't be mounted at {at}: {error} "
                "Export it by NFS 4 to the nodes' network, `bridge.network`."
            ) from None


def _is_mounted(source: str, at: str) -> bool:
    """An image may have a disk of its own at the same place, which does not count."""
    rows = (line.split() for line in Path("/proc/self/mounts").read_text().splitlines())
    server = source.partition(":")[0]
    return any(row[1] == at and row[0].startswith(f"{server}:") for row in rows)
