"""This module defines how snapshots of a task's folders lie in a store.

docs/reference/checkpoint-format.md has the format.

A name in a snapshot begins with the folder that it is in: `work/`, `outputs/` or `checkpoint/`.
"""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any

from burstlane.storage.manifests import Manifest, ManifestLog
from burstlane.storage.store import Store
from burstlane.storage.trees.tree import DamagedError, Listing, check_name, checked, read_chunk

WORK, OUTPUTS, CHECKPOINT = "work", "outputs", "checkpoint"
AREAS = (WORK, OUTPUTS, CHECKPOINT)

FORMAT = 2
_MAX_LISTING_BYTES = 2**30


@dataclass
class FolderSnapshot:
    """Lists what one member had made at one moment, apart from what it was sent."""

    files: Listing = field(default_factory=dict)
    # What it was sent, and has removed.
    deleted: list[str] = field(default_factory=list)
    # The largest of what it made past the limit.
    left: list[str] = field(default_factory=list)
    # The absolute paths of some files that it wrote outside its folders, and linked into them.
    elsewhere: list[str] = field(default_factory=list)
    # Files that have been seen to stay open and grow.
    logs: list[str] = field(default_factory=list)
    # The name of the checkpoint folder, which all the members of a gang are given.
    checkpoint_folder: str = CHECKPOINT
    # The absolute path of the folders, and those that they had in the jobs that this goes on from.
    roots: list[str] = field(default_factory=list)
    # The code that was sent, and when it was first unpacked.
    code: str | None = None
    sent_ns: int = 0


def checkpoint_folder_name(checkpoint_dir: str | None) -> str:
    return str(PurePosixPath(WORK, checkpoint_dir)) if checkpoint_dir else CHECKPOINT


def is_inside(name: str, folder: str) -> bool:
    return name.startswith(folder) and name[len(folder) : len(folder) + 1] in ("", "/")


def member_prefix(checkpoints: str, rank: int) -> str:
    return f"{checkpoints}/snapshots/{rank}"


def member_histories(store: Store, checkpoints: str) -> dict[int, list[Manifest]]:
    """Return each rank's manifests, newest first, less those that another rank has taken over."""
    root = f"{checkpoints}/snapshots/"
    paths = (entry.key.removeprefix(root).split("/") for entry in store.list(root))
    ranks = {int(path[0]) for path in paths if path[1:2] == ["log"] and path[0].isdecimal()}
    logs = {rank: ManifestLog(store, member_prefix(checkpoints, rank)) for rank in sorted(ranks)}
    histories = {rank: history for rank, log in logs.items() if (history := log.history())}
    taken = {mark for history in histories.values() for mark in adopted_by(history[0])}
    return {
        rank: history
        for rank, history in histories.items()
        if adoption_mark(rank, history[0]) not in taken
    }


def adoption_mark(rank: int, manifest: Manifest) -> str:
    """Name a snapshot of a rank that a smaller gang lacks, for the member that takes it over."""
    return f"{rank}.{manifest.sequence}"


def adopted_by(manifest: Manifest) -> list[str]:
    marks = manifest.body.get("adopted")
    return [mark for mark in marks if isinstance(mark, str)] if isinstance(marks, list) else []


def encode(snapshot: FolderSnapshot, prefix: str) -> bytes:
    """Return a snapshot's stored listing.

    Keys are written relative to `prefix`, so that a task's checkpoints can be copied whole.
    """
    start = len(prefix) + 1
    files = {
        name: stored | {"chunks": [key[start:] for key in stored["chunks"]]}
        for name, stored in snapshot.files.items()
    }
    return zlib.compress(json.dumps(vars(snapshot) | {"files": files}).encode(), 1)


def read_snapshot(
    store: Store, prefix: str, manifest: Manifest, checkpoint_folder: str
) -> FolderSnapshot:
    """Read and check the snapshot that a manifest names.

    Format 1 holds the checkpoint folder alone, so it has to be told that folder's name.
    """
    if "listing" not in manifest.body:
        files = checked(manifest.body.get("files"))
        named = {f"{checkpoint_folder}/{name}": stored for name, stored in files.items()}
        return FolderSnapshot(named, checkpoint_folder=checkpoint_folder)
    try:
        packed = read_chunk(store, f"{prefix}/{check_name(manifest.body['listing'])}")
        text = zlib.decompressobj().decompress(packed, _MAX_LISTING_BYTES)
        snapshot = _checked(json.loads(text))
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
        zlib.error,
    ) as error:
        raise DamagedError(f"A snapshot in {prefix} is malformed ({error!r:.200}).") from None
    for stored in snapshot.files.values():
        stored["chunks"] = [f"{prefix}/{key}" for key in stored["chunks"]]
    return snapshot


def _checked(fields: Any) -> FolderSnapshot:
    snapshot = FolderSnapshot(**{name: fields[name] for name in asdict(FolderSnapshot())})
    snapshot.files = checked(snapshot.files)
    names = [*snapshot.files, *snapshot.deleted, *snapshot.left, *snapshot.logs]
    for name in names:
        area, _, below = check_name(name).partition("/")
        if area not in AREAS or not below:
            raise ValueError(name)
    texts = [snapshot.checkpoint_folder, *snapshot.roots, *snapshot.elsewhere]
    if not all(isinstance(text, str) for text in texts) or not 0 <= snapshot.sent_ns < 2**63:
        raise ValueError("its description")
    return snapshot
