"""A job may write files outside its folders, and link to them from inside.

A snapshot holds only the link, so they do not come back on another machine. Their paths are noted,
so that a job that resumes without them, and does not make them again, is not called a success.
"""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from burstlane.storage.trees.snapshots import is_inside
from burstlane.supervisor.files.inventory import Inventory, Statuses

# A sample is enough, since they are lost together.
_MAX_LINKS, _MAX_FILES_PER_LINK, _MAX_NOTED = 1000, 200, 1000


class LinkedFiles:
    """Tracks the files outside the job's folders that it wrote and linked to."""

    def __init__(
        self, inventory: Inventory, read_only: Iterable[str], noted: Iterable[str]
    ) -> None:
        """`noted` has the paths that the snapshot which it resumes from had."""
        self._inventory, self._began = inventory, time.time()
        safe = (str(inventory.workspace.root), *read_only)
        self._safe = [os.path.realpath(path) for path in safe]
        self._earlier = set(noted)
        self._missing = self._earlier.copy()

    def missing(self) -> list[str]:
        """Return the files that earlier attempts linked to, and that this one has not made."""
        self._missing = {path for path in self._missing if not os.path.lexists(path)}
        return sorted(self._missing)

    def to_note(self, files: Statuses) -> list[str]:
        """Return the paths of such files, for a snapshot of `files` to record."""
        links = (name for name, status in files.items() if stat.S_ISLNK(status.st_mode))
        targets = {
            os.path.realpath(self._inventory.path(name)) for name in islice(links, _MAX_LINKS)
        }
        found = self.missing()
        for target in sorted(targets):
            if any(is_inside(target, folder) for folder in self._safe):
                continue
            for path in islice(_files_at(target), _MAX_FILES_PER_LINK):
                with suppress(OSError):
                    if path in self._earlier or os.lstat(path).st_ctime >= self._began:
                        found.append(path)
        return found[:_MAX_NOTED]


def _files_at(path: str) -> Iterator[str]:
    if Path(path).is_file():
        yield path
    for folder, _, names in os.walk(path):
        yield from (f"{folder}/{name}" for name in names)
