"""This store lies in a folder, on a local disk or a shared file system."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from burstlane.storage.store import (
    NO_ROOM,
    Data,
    Entry,
    MissingObjectError,
    StorageError,
    StoreFullError,
    check_key,
    check_prefix,
)

_UNFINISHED = ".burstlane-unfinished-"
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class FolderStore:
    """Keeps each object in a file, which takes its name only once it is on the disk."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).absolute()
        self.url = str(self.root)

    def put(self, key: str, data: Data) -> None:
        self.put_parts(key, [memoryview(data)])

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        with self._written(key, parts) as (unfinished, path):
            unfinished.replace(path)

    def create(self, key: str, data: Data) -> bool:
        with self._written(key, [memoryview(data)]) as (unfinished, path):
            try:
                os.link(unfinished, path)  # Unlike a rename, this never replaces, also on NFS.
            except FileExistsError:
                return False
        return True

    def copy(self, source_key: str, target_key: str) -> None:
        """Make a hard link, which takes no space. Objects are replaced, and never changed."""
        target = self._path(target_key)
        with self._reading(source_key) as source:
            _make_folder(target.parent)
            with suppress(FileExistsError):
                os.link(source, target, follow_symlinks=False)
            _sync_folder(target.parent)

    def get(self, key: str) -> bytes:
        with self._reading(key) as path:
            return path.read_bytes()

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        with self._reading(key) as path, path.open("rb", buffering=0) as file:
            file.seek(offset)
            for target in targets:
                while target:
                    count = file.readinto(target)
                    if not count:
                        raise MissingObjectError(f"{path} is cut short.")
                    target = target[count:]

    def exists(self, key: str) -> bool:
        with self._explained("look for", key):
            return self._path(key).is_file()

    def list(self, prefix: str = "") -> list[Entry]:
        with self._explained("list", prefix):
            entries = [entry for entry in self._walk(check_prefix(prefix)) if _finished(entry)]
        return sorted(entries, key=lambda entry: entry.key)

    def delete(self, key: str) -> None:
        with self._explained("delete", key), suppress(*_ABSENT):
            self._path(key).unlink()

    def discard_unfinished(self, prefix: str) -> None:
        with self._explained("list", prefix):
            for entry in self._walk(check_prefix(prefix)):
                if not _finished(entry):
                    self.delete(entry.key)
        if prefix:
            with suppress(OSError):  # Only an empty folder goes.
                (self.root / prefix).rmdir()

    def _path(self, key: str) -> Path:
        return self.root / check_key(key)

    def _walk(self, folder: str) -> Iterator[Entry]:
        """Yield the files at any depth below a folder, unfinished ones too."""
        try:
            with os.scandir(self.root / folder) as scan:
                children = [*scan]
        except _ABSENT:
            return
        for child in children:
            key = f"{folder}/{child.name}" if folder else child.name
            if child.is_dir(follow_symlinks=False):
                yield from self._walk(key)
            elif child.is_file():
                try:
                    status = child.stat()
                except FileNotFoundError:
                    continue
                yield Entry(key, status.st_size, status.st_mtime)

    @contextmanager
    def _written(self, key: str, parts: Sequence[memoryview]) -> Iterator[tuple[Path, Path]]:
        """Yield a hidden file that holds `parts` durably, and the path that it is to be given."""
        path = self._path(key)
        unfinished = path.with_name(_UNFINISHED + os.urandom(8).hex())
        with self._explained("write", key):
            _make_folder(path.parent)
            try:
                with unfinished.open("xb") as file:
                    file.writelines(parts)
                    file.flush()
                    os.fsync(file.fileno())
                yield unfinished, path
            finally:
                unfinished.unlink(missing_ok=True)
            _sync_folder(path.parent)

    @contextmanager
    def _reading(self, key: str) -> Iterator[Path]:
        with self._explained("read", key):
            try:
                yield self._path(key)
            except _ABSENT:
                raise MissingObjectError(f"There is no {key} in {self.url}.") from None

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in NO_ROOM:
                raise StoreFullError(
                    f"The store {self.root} is full: {error.strerror}. Give it more free space."
                ) from error
            raise StorageError(
                f"Could not {verb} {self.root / key}: {error.strerror or error}. "
                "Check the folder's free space and permissions."
            ) from error


def _finished(entry: Entry) -> bool:
    return not entry.key.rpartition("/")[2].startswith(_UNFINISHED)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync_folder(folder.parent)


def _sync_folder(folder: Path) -> None:
    """Sync a folder, as a new name in it survives a power cut only after that."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
