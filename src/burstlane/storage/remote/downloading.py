"""Opens an input's source, and downloads its files side by side."""

import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from burstlane.model.workload.remote import HUB_SCHEME, RemotePlace
from burstlane.storage.remote.source import InputSource, RemoteFile
from burstlane.storage.store import StorageError
from burstlane.storage.trees.tree import path_inside

PIECE_BYTES = 64 * 2**20
_AT_ONCE = 8
_PAUSES_S = (0.2, 1, 5, 15, 40)


def open_source(
    place: RemotePlace, keys: Mapping[str, str], commit: str | None, *, patient: bool
) -> InputSource:
    """Return the source at a place, opened with the team's keys. Nothing is called yet."""
    if place.scheme == HUB_SCHEME:
        from burstlane.storage.remote.hub import HubRepository

        return HubRepository(place, keys, commit)
    from burstlane.storage.remote.team_bucket import TeamBucket

    return TeamBucket(place, keys, patient=patient)


def download(source: InputSource, files: Sequence[RemoteFile], folder: Path) -> None:
    """Write the files below the folder, read-only, and check those whose hash is known."""
    paths = {file: path_inside(folder, file.name) for file in files}
    for path in paths.values():
        path.touch()
    abandoned = threading.Event()

    def fetch(piece: tuple[RemoteFile, int]) -> None:
        for pause_s in (*_PAUSES_S, None):
            try:
                return _write_piece(source, *piece, paths[piece[0]], abandoned)
            except StorageError:
                if pause_s is None or abandoned.wait(pause_s):
                    raise
        return None

    pieces = [(file, start) for file in files for start in range(0, file.size, PIECE_BYTES)]
    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(threads.map(fetch, pieces))
        list(threads.map(_finish, paths, paths.values()))
    finally:
        # An attempt that is told to stop must not wait for a large download.
        abandoned.set()
        threads.shutdown(wait=False, cancel_futures=True)


def _write_piece(
    source: InputSource, file: RemoteFile, start: int, path: Path, abandoned: threading.Event
) -> None:
    end = min(start + PIECE_BYTES, file.size)
    with path.open("r+b") as target:
        target.seek(start)
        for block in source.read(file, start, end):
            if abandoned.is_set() or target.tell() + len(block) > end:
                break
            target.write(block)
        if target.tell() != end:
            raise StorageError(f"The download of {file.name} was cut short.")


def _finish(file: RemoteFile, path: Path) -> None:
    """Check a file against the hash that the hub gave, and make it durable and read-only."""
    kind, _, expected = file.version.partition(":")
    with path.open("rb") as content:
        if kind in ("sha256", "git"):
            start = hashlib.sha1(b"blob %d\0" % file.size) if kind == "git" else hashlib.sha256()
            if hashlib.file_digest(content, lambda: start).hexdigest() != expected:
                raise StorageError(f"{file.name} arrived damaged. Run the job again.")
        if file.size > PIECE_BYTES:
            os.fsync(content.fileno())
    path.chmod(0o444)
