"""A task that has succeeded sends its outputs, as plain objects, to the bucket that it names."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from burstlane.model.wire.nodes import MemberSpec
from burstlane.model.workload.remote import RemotePlace
from burstlane.storage.remote.team_bucket import TeamBucket
from burstlane.storage.store import StorageError

# This is written last, so a reader who sees it has all of the member's files.
SUCCESS_MARK = "_SUCCESS"
_STARTED_MARK = "_STARTED"
_AT_ONCE = 4


class OutputsBucket:
    """Writes one member's files below its task's folder in the team's bucket."""

    def __init__(self, spec: MemberSpec, keys: Mapping[str, str]) -> None:
        self._bucket = TeamBucket(RemotePlace(**spec["destination"]), keys, patient=True)
        self._below = f"rank-{spec['rank']}/" if spec["rank"] else ""

    def check(self) -> None:
        """Raise StorageError now, and not after hours of work, if the bucket can't be written."""
        self._bucket.put(self._below + _STARTED_MARK, b"")
        with suppress(StorageError):  # The keys need no right to delete.
            self._bucket.delete(self._below + _STARTED_MARK)

    def send(self, files: Mapping[str, Path], check: Callable[[], None]) -> None:
        """Upload the files by these names. `check` raises once time has run out."""

        def send_one(name: str) -> None:
            check()
            self._bucket.put(self._below + name, files[name])

        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            list(threads.map(send_one, files))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        if files or not self._below:
            self._bucket.put(self._below + SUCCESS_MARK, b"")
