"""The uploader reads and stores the snapshots that the watcher decides on, one at a time.

A snapshot shows one moment. The job's processes are paused for it, and what they are likely to
change next is read before they go on. The rest is read and uploaded while they run. If they change
something before it has been read, later snapshots read everything during the pause.
"""

import threading
from collections.abc import Callable, Collection
from pathlib import Path

from burstlane.model.errors import BurstlaneError
from burstlane.storage.store import StoreFullError
from burstlane.supervisor.files.capture_requests import CaptureRequest
from burstlane.supervisor.files.gangs import Timeline
from burstlane.supervisor.files.inventory import outwait_tick, size_of
from burstlane.supervisor.files.linked_files import LinkedFiles
from burstlane.supervisor.files.observer import FolderObserver, Observation
from burstlane.supervisor.files.snapshots import ChangedError, Snapshots, UnfinishedSnapshot

READ_PAUSED_BYTES, _READ_PAUSED_FILES = 64 * 2**20, 2000
# The job may be paused while it holds a lock that the store needs.
_STORE_SILENT_S = 30
_POLL_S = 0.02


class _OvertakenError(Exception):
    """A newer snapshot is about to be taken."""


class SnapshotUploader:
    """Turns an observation of a paused job's folders into a committed snapshot.

    Args:
        spool: A folder to make, for chunks that are read faster than they are uploaded.
        check_workspace: Raises if the folders have become another attempt's.
        wake: Is given each request that needs another snapshot, and None when an upload ends.
        on_progress: Is given the time of each committed snapshot that holds new work.
        on_failure: Is given the error of a failed snapshot, and the requests that awaited it.
    """

    def __init__(
        self,
        snapshots: Snapshots,
        observer: FolderObserver,
        timeline: Timeline,
        linked_files: LinkedFiles,
        *,
        spool: Path,
        check_workspace: Callable[[], None],
        wake: Callable[[CaptureRequest | None], None],
        on_progress: Callable[[float], None],
        on_failure: Callable[[Exception, list[CaptureRequest]], None],
    ) -> None:
        self._snapshots, self._observer, self._timeline = snapshots, observer, timeline
        self._linked_files, self._check_workspace = linked_files, check_workspace
        self._wake, self._on_progress, self._on_failure = wake, on_progress, on_failure
        self._spool = spool
        self._spool.mkdir()
        self._pending: UnfinishedSnapshot | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._reads_all_paused = self._is_overtaken = False

    @property
    def is_idle(self) -> bool:
        return self._idle.is_set()

    def begin(
        self, observation: Observation, requests: list[CaptureRequest], *, everything: bool
    ) -> None:
        """Read what the job may change next, and store the snapshot in the background.

        Call this with the job paused. With `everything`, only the files that it appends to are left
        to be read while it runs.
        """
        pending = self._pending = self._new_snapshot(
            observation, self._check_overtaken, spooled=True
        )
        open_now = self._observer.writers.open
        appended_to = {name for name, file in open_now.items() if file.appends}
        failure: Exception | None = None
        try:
            outwait_tick(pending.unread.values())
            pending.uploads.patience_s = _STORE_SILENT_S
            pending.read(open_now.keys() & pending.unread.keys() - appended_to)
            reads_all = everything or self._reads_all_paused
            later = appended_to if reads_all else _too_much_for_a_pause(pending)
            pending.read(pending.unread.keys() - later)
            pending.uploads.patience_s = None
        except (BurstlaneError, OSError, ChangedError) as error:
            failure = error
        self._idle.clear()
        arguments = (pending, observation, requests, appended_to, failure)
        threading.Thread(target=self._store_behind_the_job, args=arguments, daemon=True).start()

    def wait_until_idle(self, check: Callable[[], None], *, is_replaced: bool) -> None:
        """Wait for the snapshot that is under way, for as long as `check` does not raise.

        If a newer one is about to replace it, it is given up unless half of it is stored.
        """
        if is_replaced and (pending := self._pending):
            self._is_overtaken = not pending.is_half_stored()
        while not self._idle.wait(_POLL_S):
            check()
        self._is_overtaken = False

    def store_now(self, observation: Observation, check: Callable[[], None]) -> None:
        """Store a snapshot on this thread, once the job has ended and can change nothing."""
        self._store(self._new_snapshot(observation, check, spooled=False), observation, [])

    def _new_snapshot(
        self, observation: Observation, check: Callable[[], None], *, spooled: bool
    ) -> UnfinishedSnapshot:
        writers, spool = self._observer.writers, self._spool if spooled else None
        reread = writers.updated_in_place
        pending = self._snapshots.begin(
            observation.files, observation.listing.deleted, observation.left, spool, check, reread
        )
        pending.snapshot.logs = sorted(writers.logs & observation.files.keys())
        pending.is_progress = self._observer.is_progress(observation)
        writers.updated_in_place = reread & writers.open.keys()
        return pending

    def _store_behind_the_job(
        self,
        pending: UnfinishedSnapshot,
        observation: Observation,
        requests: list[CaptureRequest],
        appended_to: set[str],
        failure: Exception | None,
    ) -> None:
        """Store a snapshot while the job runs, and then wake the watcher."""
        try:
            self._store(pending, observation, requests, appended_to, failure)
        finally:
            self._pending = None
            self._idle.set()
            self._wake(None)

    def _store(
        self,
        pending: UnfinishedSnapshot,
        observation: Observation,
        requests: list[CaptureRequest],
        appended_to: Collection[str] = (),
        failure: Exception | None = None,
    ) -> None:
        """Read the remaining files and commit the snapshot, or give it up."""
        try:
            if failure:
                raise failure
            pending.read(pending.unread, appended_to)
            pending.snapshot.elsewhere = self._linked_files.to_note(observation.files)
            self._check_workspace()
            times = self._timeline.describe(
                observation.listing.at, observation.last_write(observation.saves)
            )
            self._snapshots.commit(pending, times, for_library=bool(requests))
            self._timeline.committed(times)
        except Exception as error:
            self._observer.writers.updated_in_place |= pending.reread
            if isinstance(error, ChangedError):
                self._reads_all_paused = True
                for request in requests:
                    self._wake(request)
            elif not isinstance(error, _OvertakenError):
                self._on_failure(error, requests)
            self._snapshots.discard(pending, is_full=isinstance(error, StoreFullError))
            return
        for request in requests:
            request.answer(None)
        if pending.is_progress:
            self._on_progress(observation.listing.at)
        self._snapshots.tidy()

    def _check_overtaken(self) -> None:
        if self._is_overtaken:
            raise _OvertakenError


def _too_much_for_a_pause(pending: UnfinishedSnapshot) -> set[str]:
    """Return what is left for later, once the files that changed last have been chosen."""
    unread, later = pending.unread, set[str]()
    bytes_left, files_left = READ_PAUSED_BYTES, _READ_PAUSED_FILES
    for name in sorted(unread, key=lambda name: unread[name].st_ctime_ns, reverse=True):
        if files_left and (size := size_of(unread[name])) <= bytes_left:
            bytes_left, files_left = bytes_left - size, files_left - 1
        else:
            later.add(name)
    return later
