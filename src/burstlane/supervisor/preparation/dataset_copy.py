"""A node's copy of a dataset is made equal to its source, whichever of the two has changed."""

import fcntl
import json
import os
import shutil
import stat
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

from burstlane.storage.locations import store_access
from burstlane.storage.trees.datasets import files_of, path_of, read_listing, version_of
from burstlane.storage.trees.tree import make_readable, remove, restore, scan


class _Wanted(NamedTuple):
    """Describes one file or folder of the source."""

    is_folder: bool
    # This changes whenever the source does.
    version: list[object]
    # A copy gets its time last, so these show that one was finished before the record was written.
    size_and_time: tuple[int, int]


class DatasetCopy:
    """Updates a node's copy of a dataset. Inside its `with` block no other attempt does."""

    def __init__(self, cache: Path) -> None:
        self._cache, self._data = cache, cache / "data"
        # For each entry, the versions of the source and of the copy when they were last equal.
        self._record = cache / "versions.json"

    def __enter__(self) -> Self:
        self._data.mkdir(parents=True, exist_ok=True)
        self._lock = (self._cache / "lock").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def mirror(self, source: Path) -> Path:
        """Copy from a path that this node sees, and return the copy's."""
        found, unfinished = files_of(source), self._cache / "unfinished"
        wanted = {
            name: _Wanted(stat.S_ISDIR(status.st_mode), [*version_of(status)], _stamp(status))
            for name, status in found.items()
        }
        with self._updating(wanted) as stale:
            for name in stale:
                target = self._data / name
                if wanted[name].is_folder:
                    target.mkdir(exist_ok=True)
                    target.chmod(found[name].st_mode & 0o777 | 0o700)
                else:
                    unfinished.unlink(missing_ok=True)
                    shutil.copy2(path_of(source, name), unfinished, follow_symlinks=False)
                    unfinished.replace(target)
        return self._data / source.name

    def fetch(self, dataset: str) -> Path:
        """Copy from the region's copy, once the server has brought that up to date."""
        from burstlane.storage.backends.signed import SignedStore

        access, pause_s = store_access(), 0.05
        assert access is not None
        store = SignedStore(access)
        while not store.ask("stage", dataset)["ready"]:
            time.sleep(pause_s := min(pause_s * 1.5, 5))
        listing = read_listing(store, dataset)
        wanted = {
            name: _Wanted(
                bool(file.get("folder")),
                [
                    file["mode"],
                    file["modified_ns"],
                    file["link"],
                    file.get("digest") or file["chunks"],
                ],
                (file["size"], file["modified_ns"]),
            )
            for name, file in listing.items()
        }
        with self._updating(wanted) as stale:
            restore(store, {name: listing[name] for name in stale}, self._data)
            for name in stale:
                if (file := listing[name])["link"] is None and not file.get("folder"):
                    (self._data / name).chmod(file["mode"] | 0o400)
        # The server may have read another of the dataset's `copies`, by another name.
        return self._data / next(iter(listing)).partition("/")[0]

    @contextmanager
    def _updating(self, wanted: Mapping[str, _Wanted]) -> Iterator[list[str]]:
        """Remove what differs from the source, and yield what to copy, each folder first."""
        recorded: dict[str, object] = {}
        with suppress(OSError, ValueError):
            recorded = json.loads(self._record.read_text())
        present = self._present()

        def is_equal(name: str) -> bool:
            source, copy = wanted[name], present.get(name)
            if copy is None or name in recorded:
                return copy is not None and recorded[name] == [source.version, version_of(copy)]
            return stat.S_ISREG(copy.st_mode) and _stamp(copy) == source.size_and_time

        stale = sorted(name for name in wanted if not is_equal(name))
        unwanted, outdated = present.keys() - wanted.keys(), present.keys() & stale
        for name in sorted(unwanted | outdated, reverse=True):
            is_folder = stat.S_ISDIR(present[name].st_mode)
            stays_a_folder = is_folder and name in wanted and wanted[name].is_folder
            if not stays_a_folder:
                remove(self._data / name)
        yield stale
        if stale or recorded.keys() != wanted.keys():
            present = self._present()
            versions = {name: [wanted[name].version, version_of(present[name])] for name in wanted}
            self._record.write_text(json.dumps(versions))

    def _present(self) -> dict[str, os.stat_result]:
        with suppress(PermissionError):
            found = scan(self._data, folders_too=True)
            folders = (status for status in found.values() if stat.S_ISDIR(status.st_mode))
            if all(status.st_mode & 0o700 == 0o700 for status in folders):
                return found
        make_readable(self._data)  # A job has locked a folder.
        return scan(self._data, folders_too=True)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
