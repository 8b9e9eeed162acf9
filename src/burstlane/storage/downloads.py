"""This module remembers which files burstlane downloaded here, and what binds their content.

A file is known again by its path, by an extended attribute, which follows it through renames and
edits and which other users see too, and by its content, which finds copies. A folder of outputs
also says so itself, on whatever machine it is copied to.
"""

import json
import os
import sqlite3
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NotRequired, TypedDict

import xxhash

from burstlane.model.errors import BurstlaneError

if TYPE_CHECKING:
    from burstlane.model.api.workloads import WorkloadView

# In a folder of outputs: which run was downloaded there, its files, and their provenance.
RECORD = ".burstlane-outputs.json"

_ATTRIBUTE = "user.burstlane.provenance"
_COMPARED_BYTES = 2**20
_TABLES = """
CREATE TABLE IF NOT EXISTS paths (path BLOB PRIMARY KEY, provenance TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS contents (
    size INTEGER, digest BLOB, provenance TEXT, since REAL, PRIMARY KEY (size, digest, provenance)
) WITHOUT ROWID;
"""


class Provenance(TypedDict):
    """Names the workload that a file came from, with the tiers and datasets that bind it."""

    workload: str
    tiers: list[str]
    datasets: list[str]
    # It belongs to the installation, as a backup does, and is never sent with a job.
    private: NotRequired[bool]


PRIVATE = Provenance(workload="", tiers=[], datasets=[], private=True)


def provenance_of(workload: "WorkloadView") -> Provenance:
    """Return what binds a workload's files. It needs the full view, not a row of a listing."""
    tiers, datasets = workload.get("tiers", []), workload.get("datasets", [])
    return Provenance(workload=workload["name"], tiers=tiers, datasets=datasets)


class Downloads:
    """Records downloaded files in a database, and recognises them when they are sent again."""

    def __init__(self, home: Path) -> None:
        self._file = home / "downloads.db"

    def record(self, files: Iterable[Path], provenance: Provenance) -> None:
        """Note where the files have just come from, in place of what was at their paths before."""
        binds = provenance["tiers"] or provenance["datasets"] or provenance.get("private")
        if not binds and not self._file.exists():
            return
        text, paths, contents = json.dumps(provenance, sort_keys=True), [], []
        for file in files:
            paths.append((_path_key(file), text))
            if not binds:
                continue
            with suppress(OSError, AttributeError):  # Not every system has these attributes.
                os.setxattr(file, _ATTRIBUTE, text.encode(), follow_symlinks=False)
            with suppress(OSError):
                if stat.S_ISREG((status := file.lstat()).st_mode) and status.st_size:
                    contents.append((status.st_size, _digest(file), text, status.st_ctime))
        with self._open() as database:
            if binds:
                database.executemany("INSERT OR REPLACE INTO paths VALUES (?, ?)", paths)
                database.executemany("INSERT OR IGNORE INTO contents VALUES (?, ?, ?, ?)", contents)
            else:
                database.executemany("DELETE FROM paths WHERE path = ?", [row[:1] for row in paths])

    def among(self, files: Iterable[Path]) -> Iterator[tuple[Path, Provenance]]:
        """Yield each of the files, named by real paths, that is a download or a copy of one."""
        files = [file for file in files if file.is_file() and not file.is_symlink()]
        for file in files:
            with suppress(OSError, AttributeError, ValueError):
                yield file, json.loads(os.getxattr(file, _ATTRIBUTE))
        yield from _listed_in_records(set(files))
        if self._file.exists():
            with self._open() as database:
                for file in files:
                    yield from ((file, json.loads(text)) for text in _look_up(database, file))

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self._file, timeout=60)) as database, database:
                database.executescript(_TABLES)
                yield database
        except sqlite3.Error as error:
            raise BurstlaneError(
                f"{self._file} lists the downloads that tiers bind, and can't be used: {error}. "
                "If it is damaged, delete those downloads and then this file."
            ) from None


def _listed_in_records(files: set[Path]) -> Iterator[tuple[Path, Provenance]]:
    """Yield those of the files that a downloaded folder's own record lists as bound."""
    for folder in {
        above for parent in {file.parent for file in files} for above in (parent, *parent.parents)
    }:
        with suppress(OSError, ValueError, LookupError, TypeError):
            record = json.loads((folder / RECORD).read_bytes())
            provenance = record["provenance"]
            if provenance["tiers"] or provenance["datasets"]:
                listed = (folder / name for name in record["names"])
                yield from ((file, provenance) for file in listed if file in files)


def _look_up(database: sqlite3.Connection, file: Path) -> Iterator[str]:
    """Yield each provenance that the database has for a file's path or for its content."""
    status = file.stat()
    rows = database.execute("SELECT provenance FROM paths WHERE path = ?", [os.fsencode(file)])
    yield from (text for (text,) in rows)
    if database.execute("SELECT 1 FROM contents WHERE size = ?", [status.st_size]).fetchone():
        # A file from before the download is no copy of it, but what the job itself copied.
        rows = database.execute(
            "SELECT provenance FROM contents WHERE size = ? AND digest = ? AND since <= ?",
            [status.st_size, _digest(file), status.st_ctime],
        )
        yield from (text for (text,) in rows)


def _path_key(file: Path) -> bytes:
    return os.fsencode(os.path.realpath(file))


def _digest(file: Path) -> bytes:
    with file.open("rb") as content:
        return xxhash.xxh3_128_digest(content.read(_COMPARED_BYTES))
