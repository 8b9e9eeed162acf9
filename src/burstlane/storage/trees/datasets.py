"""A dataset's copy in a bucket is chunks named by their content, and a listing written last."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NotRequired

from burstlane.model.errors import InputError
from burstlane.storage.store import MissingObjectError, StorageError, Store
from burstlane.storage.trees.tree import (
    DamagedError,
    Listing,
    StoredFile,
    chunks_of,
    read_chunk,
    scan,
    store_files,
)

MAX_FILES = 1_000_000
_READERS = 8


class DatasetFile(StoredFile):
    """Describes one file of a dataset's copy, with what shows that its source has changed."""

    # The source's ctime. A tool can set a file's other time, as `cp -p` does, but not this one.
    changed_ns: NotRequired[int]


def dataset_key(name: str) -> str:
    return f"datasets/{name}"


def files_of(source: Path) -> dict[str, os.stat_result]:
    """Return its files, links and folders, by their paths from the folder above.

    No link is followed: it may lead to stricter data.
    """
    if not source.is_dir():
        return {source.name: source.stat()}
    found = scan(source, folders_too=True)
    if len(found) > MAX_FILES:
        raise InputError(f"{source} has over {MAX_FILES:,} files. Pack them into larger ones.")
    for database in (name for name in found if name.rpartition("/")[2] == "burstlane.db"):
        raise InputError(
            f"{(source / database).parent} is burstlane's own home, with every job's files, so the "
            "dataset around it can't be copied. Move one of them."
        )
    for link in (source / name for name, status in found.items() if stat.S_ISLNK(status.st_mode)):
        if link.readlink().is_absolute() or not link.resolve().is_relative_to(source.resolve()):
            raise InputError(
                f"{link} is a link that leads out of its dataset, so it can't be copied. "
                "Make it a file, or a relative link inside the dataset's folder."
            )
    inside = {f"{source.name}/{name}": status for name, status in found.items()}
    return {source.name: source.stat(), **inside}


def path_of(source: Path, name: str) -> Path:
    """Return where an entry of `files_of` lies. The dataset's own path may be a link."""
    return source.resolve() / name.partition("/")[2]


def version_of(status: os.stat_result) -> list[int]:
    """Return what changes whenever a file does. A folder's times only tell of what is in it."""
    if stat.S_ISDIR(status.st_mode):
        return [status.st_mode]
    return [status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def read_listing(store: Store, name: str) -> dict[str, DatasetFile]:
    listing: dict[str, DatasetFile] = json.loads(store.get(f"{dataset_key(name)}/listing.json"))
    return listing


def upload(store: Store, name: str, source: Path) -> int:
    """Bring the copy up to date, and return the bytes of the files that had to be sent."""
    key, before = dataset_key(name), {}
    with suppress(MissingObjectError, ValueError):
        before = read_listing(store, name)
    present = {entry.key for entry in store.list(f"{key}/chunks")}
    wanted = files_of(source)
    kept = {
        file: stored
        for file, stored in before.items()
        if file in wanted and _is_current(stored, wanted[file])
        if present.issuperset(stored["chunks"])
    }
    changed = {file: path_of(source, file) for file in wanted if file not in kept}
    sent = store_files(store, f"{key}/chunks", changed, present)
    _read_back(store, sent)
    for file, path in changed.items():
        if version_of(path.lstat()) != version_of(wanted[file]):
            raise StorageError(f"{path} changed while it was copied. Try again once it is written.")
    stored = {**kept, **sent}
    listing = {
        file: {**stored[file], "changed_ns": now.st_ctime_ns} for file, now in wanted.items()
    }
    if listing != before:
        store.put(f"{key}/listing.json", json.dumps(listing).encode())
        # A node may still be fetching the version before.
        for chunk in present - chunks_of(stored) - chunks_of(dict(before)):
            store.delete(chunk)
    return sum(file["size"] for file in sent.values())


def delete_copy(store: Store, name: str) -> None:
    store.delete(f"{dataset_key(name)}/listing.json")
    for entry in store.list(dataset_key(name)):
        store.delete(entry.key)


def _is_current(stored: DatasetFile, status: os.stat_result) -> bool:
    now = (status.st_size, status.st_mtime_ns, status.st_mode & 0o777, status.st_ctime_ns)
    changed_ns = stored.get("changed_ns", status.st_ctime_ns)
    then = (stored["size"], stored["modified_ns"], stored["mode"], changed_ns)
    # Links and folders have no content, so they cost nothing to list again.
    return stat.S_ISREG(status.st_mode) and then == now and not stored.get("folder")


def _read_back(store: Store, sent: Listing) -> None:
    """Read every chunk in full. One that is damaged goes, so that the next try sends it again."""

    def check(chunk: str) -> None:
        try:
            read_chunk(store, chunk)
        except DamagedError:
            store.delete(chunk)
            raise

    with ThreadPoolExecutor(_READERS) as readers:
        list(readers.map(check, chunks_of(sent)))
