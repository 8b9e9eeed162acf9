"""This module has a folder store in which no key can lead through a symbolic link."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from burstlane.control.stores.server_store import SharedFolder
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import Data, Entry, Store, check_key, check_prefix

_OPEN_FILES = Path("/proc/self/fd")


def confined(store: Store) -> Store:
    """Return a view of the store that follows no links, where that is needed and possible.

    A bucket has no links, and a system without /proc has no way to hold a folder open.
    """
    return (
        _Confined(store.url) if isinstance(store, FolderStore) and _OPEN_FILES.is_dir() else store
    )


class _Confined(SharedFolder):
    """The server uses this store to act on a job's word, where that job may have left links."""

    def put(self, key: str, data: Data) -> None:
        self.put_parts(key, [memoryview(data)])

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        with self._explained("write", key), self._beside(key, make=True) as (folder, name):
            folder.put_parts(name, parts)

    def create(self, key: str, data: Data) -> bool:
        with self._explained("write", key), self._beside(key, make=True) as (folder, name):
            return folder.create(name, data)

    def exists(self, key: str) -> bool:
        with suppress(OSError), self._beside(key) as (folder, name):
            return folder.exists(name) and not (folder.root / name).is_symlink()
        return False

    def list(self, prefix: str = "") -> list[Entry]:
        above = check_prefix(prefix)
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            self._beside(f"{above}/-") as (folder, _),
        ):
            return [
                Entry(f"{above}/{entry.key}", entry.size, entry.modified) for entry in folder.list()
            ]
        return []

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), self._beside(key) as (folder, name):
            folder.delete(name)

    @contextmanager
    def _beside(self, key: str, *, make: bool = False) -> Iterator[tuple[FolderStore, str]]:
        """Yield the key's folder, held open so that no link can replace it, and its name there."""
        *folders, name = check_key(key).split("/")
        if make:
            self.root.mkdir(parents=True, exist_ok=True)
        held = os.open(self.root, os.O_RDONLY)
        try:
            for part in folders:
                with suppress(FileExistsError):
                    if make:
                        os.mkdir(part, dir_fd=held)
                inner = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=held)
                os.close(held)
                held = inner
            yield FolderStore(_OPEN_FILES / str(held)), name
        finally:
            os.close(held)
