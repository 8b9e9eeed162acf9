"""A member keeps a mirror of its own keys, to answer for them while the server is away."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.backends.layered import is_bulk
from burstlane.storage.store import Data, Entry


def is_mirrored_whole(key: str) -> bool:
    """Say whether a key's content is kept, as for manifests and listings, or only its size."""
    return not is_bulk(key) or key.endswith(".json")


class Mirror:
    """Keeps a file for each key. It need not survive a power cut, so nothing is synced."""

    def __init__(self, folder: Path) -> None:
        self._files, self._unfinished = FolderStore(folder / "keys"), folder

    def note(self, key: str, parts: Sequence[Data]) -> None:
        size = sum(memoryview(part).nbytes for part in parts)
        self._write(key, parts if is_mirrored_whole(key) else (), size)

    def note_size(self, key: str, size: int) -> None:
        self._write(key, (), size)

    def forget(self, key: str) -> None:
        self._files.delete(key)

    def exists(self, key: str) -> bool:
        return self._files.exists(key)

    def get(self, key: str) -> bytes:
        return self._files.get(key)

    def list(self, prefix: str) -> list[Entry]:
        return self._files.list(prefix)

    def _write(self, key: str, parts: Sequence[Data], size: int) -> None:
        path, unfinished = self._files.root / key, self._unfinished / os.urandom(8).hex()
        path.parent.mkdir(parents=True, exist_ok=True)
        with unfinished.open("wb") as file:
            file.writelines(parts)
            file.truncate(size)  # What is not written is a hole, and takes no space.
        unfinished.replace(path)
