"""When to take snapshots of a job's folders, and telling the server what has been saved.

A snapshot shows one moment. The job's processes are paused for it, and what they are likely to
change next is read before they go on. The rest is read and uploaded while they run. If they change
something before it has been read, later snapshots read everything during the pause.
"""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from burstlane.model.errors import BurstlaneError
from burstlane.model.units import format_duration
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.store import StoreFullError
from burstlane.supervisor.files import save_boundaries, size_limit
from burstlane.supervisor.files.capture_requests import CaptureRequest
from burstlane.supervisor.files.gangs import Timeline
from burstlane.supervisor.files.inventory import Inventory, outwait_tick, size_of
from burstlane.supervisor.files.linked_files import Elsewhere
from burstlane.supervisor.files.observer import FolderObserver, Observation
from burstlane.supervisor.files.progress import Progress
from burstlane.supervisor.files.snapshots import ChangedError, Snapshots, UnfinishedSnapshot
from burstlane.supervisor.files.writers import BULK_BYTES_PER_S
from burstlane.supervisor.network.reports import Reporter
from burstlane.supervisor.processes import JobProcesses

_POLL_S, _HURRIED_POLL_S, _LIMIT_POLL_S = 0.2, 0.02, 1
# Looking at the folders, and pausing the job, may each take this share of the time.
_DUTY = 0.05
_MAX_POLL_S = 10
# What is no checkpoint is kept less often: after this share of the run so far, within these bounds.
_OTHER_SHARE, _OTHER_LEAST_S, _OTHER_MOST_S = 0.05, 1, 60
_READ_PAUSED_BYTES, _READ_PAUSED_FILES = 64 * 2**20, 2000
# The job may be paused while it holds a lock that the store needs.
_STORE_SILENT_S = 30
# How long a snapshot that is due waits for files that are no part of a checkpoint.
_OPEN_FILES_S = 10
_MANY_FILES = 20
_AT_REST_S = 1.5
_STUCK_S = 300
_AFTER_FAILURE_S = 2


class _OvertakenError(Exception):
    """A newer snapshot is about to be taken."""


class SnapshotUploader:
    def __init__(
        self,
        spec: MemberSpec,
        inventory: Inventory,
        snapshots: Snapshots,
        timeline: Timeline,
        elsewhere: Elsewhere,
        job: JobProcesses,
        reporter: Reporter,
        warn: Callable[[str], None],
        check_workspace: Callable[[], None],
    ) -> None:
        """`check_workspace` raises if the folders have become another attempt's."""
        self._snapshots, self._job, self._reporter, self._warn = snapshots, job, reporter, warn
        self._check_workspace, self._due_s = check_workspace, spec["checkpoint_due_s"]
        self._timeline, self._is_in_a_gang = (
            timeline,
            int(spec["env"].get("BURSTLANE_NODES", 1)) > 1,
        )
        self._elsewhere = elsewhere
        self._observer = FolderObserver(spec, inventory, snapshots, warn)
        self._progress = Progress(inventory.workspace.progress)
        self._spool = inventory.workspace.root / "spool"
        self._spool.mkdir()
        self._news: SimpleQueue[CaptureRequest | None] = SimpleQueue()
        self._requests: list[CaptureRequest] = []
        self._turn = threading.Lock()  # It is held for each look, and what follows from that.
        self._draft: UnfinishedSnapshot | None = None
        self._idle = threading.Event()
        self._idle.set()
        self._began = self._last_snapshot_at = time.monotonic()
        self._unsaved_since: float | None = None
        # The inode of each file of the first save that has been missed since then.
        self._missed_save: dict[str, int] = {}
        self._not_before = self._next_limit_check = self._patient_until = 0.0
        self._reads_all_paused = self._uses_library = self._saved_any = False
        self._is_over = self._is_overtaken = False

    @property
    def checkpoints(self) -> bool:
        return self._observer.checkpoints

    @property
    def lost(self) -> set[str]:
        return self._observer.lost

    def start(self) -> None:
        self._began = self._last_snapshot_at = time.monotonic()
        self._next_limit_check = self._began + _LIMIT_POLL_S
        threading.Thread(target=self._watch, daemon=True).start()

    def on_request(self, request: CaptureRequest) -> None:
        self._observer.checkpoints = self._uses_library = True
        self._news.put(request)

    def let_a_save_end(self, within_s: float) -> None:
        """Wait for a save that the job is in the middle of, so that no signal cuts it short."""
        self._observer.notice_checkpoints()
        began = time.monotonic()
        self._patient_until = began + within_s
        while self._waits_for_saves():
            with self._turn, suppress(OSError):
                seen = self._observe()
                waited_s = (time.monotonic() - began) * save_boundaries.HURRY
                if not self._is_saving(seen) and save_boundaries.has_paused(
                    seen.look, seen.saves, waited_s
                ):
                    return
            time.sleep(_HURRIED_POLL_S)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Hold the job still while it is signalled, and note what it is writing."""
        observer = self._observer
        with self._turn, self._paused_between_saves():
            observer.notice_checkpoints()
            with suppress(OSError):
                if self.checkpoints:
                    seen = self._observe()
                    # The job may begin a last save over this one, and not live to finish it.
                    is_cheap = self._idle.is_set() and seen.unsaved_bytes() < _READ_PAUSED_BYTES
                    is_whole = not (observer.signalled_at or observer.half_written(seen))
                    if seen.saves and is_cheap and is_whole:
                        self._begin_snapshot(seen, [], everything=True)
            observer.writers.doubt_open_files()
            observer.signalled_at = observer.signalled_at or time.time()
            yield

    @contextmanager
    def _paused_between_saves(self) -> Iterator[None]:
        """A job that saves often may begin again between the end of one save and the pause."""
        while True:
            with self._job.paused():
                is_saving = False
                with suppress(OSError):
                    is_saving = self._waits_for_saves() and self._is_saving(self._observe())
                if not is_saving:
                    self._patient_until = 0  # Later signals are not held up.
                    yield
                    return
            time.sleep(_HURRIED_POLL_S)

    def _waits_for_saves(self) -> bool:
        is_patient = time.monotonic() < self._patient_until
        return is_patient and self.checkpoints and not self._uses_library

    def _is_saving(self, seen: Observation) -> bool:
        halves = self._observer.half_written(seen)
        return bool(halves) and time.time() - seen.last_write([*halves, *seen.saves]) < _AT_REST_S

    def has_finished_saving(self) -> bool:
        """Say whether a checkpoint that is not in the store yet has lain untouched for a while."""
        with self._turn, suppress(OSError):
            seen = self._observe()
            is_at_rest = time.time() - seen.last_write(seen.saves) > _AT_REST_S
            is_waiting = self._requests or not self._idle.is_set()
            return bool(seen.saves) and is_at_rest and not (seen.unfinished or is_waiting)
        return False

    def finish(self, code: int, check: Callable[[], None], *, stopped: bool) -> None:
        """Take the last snapshot, once every process has ended. `check` may raise to end that."""
        with self._turn:
            self._is_over = True
        self._news.put(None)
        self._report_progress()
        seen = self._observer.at_the_end(code, stopped=stopped)
        if seen and (draft := self._draft):
            self._is_overtaken = not draft.is_half_stored()
        while not self._idle.wait(_HURRIED_POLL_S):
            check()
        self._is_overtaken = False
        if seen:
            self._observer.compare(seen)
        if self.checkpoints:
            self._timeline.note(time.time(), has_unsaved=not seen or bool(seen.unsaved))
            self._tell_the_gang()
        if seen and seen.unsaved:
            self._store(self._new_draft(seen, check, spooled=False), seen, [])

    def _watch(self) -> None:
        pause_s = _POLL_S
        while True:
            with suppress(Empty):
                news = self._news.get(timeout=pause_s)
                self._requests += [news] if news else []
            with self._turn:
                if self._is_over:
                    return
                began = time.thread_time()
                try:
                    self._look_and_act()
                except Exception as error:  # Without this thread, the library would wait for ever.
                    self._fail(error, self._take_requests())
            self._tell_the_gang()
            # A job that is nearly always writing has to be caught between two saves.
            waited_s = time.monotonic() - (self._unsaved_since or math.inf)
            pause_s = _HURRIED_POLL_S if self._requests or waited_s > _AT_REST_S else _POLL_S
            pause_s = min(max(pause_s, (time.thread_time() - began) / _DUTY), _MAX_POLL_S)
            if not self.checkpoints:
                pause_s = _POLL_S

    def _look_and_act(self) -> None:
        observer, now = self._observer, time.monotonic()
        self._report_progress()
        if self._due_s is not None and not self._saved_any and now - self._began > self._due_s:
            self._warn(f"It has saved no checkpoint in {format_duration(self._due_s)}.")
        observer.notice_checkpoints()
        if not self.checkpoints:
            if now > self._next_limit_check:
                observer.check_the_limit()
                self._next_limit_check = now + max((time.monotonic() - now) / _DUTY, _LIMIT_POLL_S)
        elif self._requests and self._idle.is_set():
            self._serve_the_library()
        else:
            was_idle, seen = self._idle.is_set(), self._observe()
            if was_idle and not observer.signalled_at and self._is_due(seen):
                self._snapshot_if(self._is_due)

    def _observe(self, saved_at: float = 0) -> Observation:
        seen = self._observer.observe(self._job.running, saved_at)
        self._timeline.note(seen.look.at, has_unsaved=bool(seen.unsaved))
        return seen

    def _tell_the_gang(self) -> None:
        if self._is_in_a_gang and not self._uses_library:
            self._timeline.publish()

    def _is_due(self, seen: Observation) -> bool:
        now = time.monotonic()
        since = self._unsaved_since = (self._unsaved_since or now) if seen.unsaved else None
        other_s = min(max((now - self._began) * _OTHER_SHARE, _OTHER_LEAST_S), _OTHER_MOST_S)
        if since is None or now < self._not_before:
            return False
        if not seen.saves and now < self._last_snapshot_at + other_s:
            self._unsaved_since = None
            return False
        if since == now or not self._missed_save:
            present = (name for name in seen.saves if name in seen.files)
            self._missed_save = {name: seen.files[name].st_ino for name in present}
        if now - since > _OPEN_FILES_S:
            never_rests = self._never_rests(seen, now - since)
            self._observer.leave_out_new_files(seen, since=0 if never_rests else None)
        if halves := self._observer.half_written(seen):
            if now - since > _STUCK_S:
                named = size_limit.some_of(halves[:1])
                self._warn(f"{named} stays half-written, so no checkpoint can be kept.")
            return False
        return save_boundaries.has_paused(seen.look, seen.saves, now - since)

    def _never_rests(self, seen: Observation, waited_s: float) -> bool:
        """Say whether the job has gone through several saves, or many items, with no pause."""
        files = seen.files
        was_replaced = any(
            name not in files or files[name].st_ino != inode
            for name, inode in self._missed_save.items()
        )
        is_slow = seen.unsaved_bytes() < BULK_BYTES_PER_S * waited_s
        return was_replaced or (len(seen.saves) >= _MANY_FILES and is_slow)

    def _serve_the_library(self) -> None:
        while not self._news.empty():
            self._requests += filter(None, [self._news.get()])
        first, last = self._requests[0].at, self._requests[-1].at

        def is_ready(seen: Observation) -> bool:
            self._observer.leave_out_new_files(seen, since=last)
            return not seen.unfinished or time.time() - first > _OPEN_FILES_S

        seen = self._observe(last)
        if not seen.unsaved:
            for request in self._take_requests():
                request.answer(None)
        elif is_ready(seen):
            self._snapshot_if(is_ready, last)

    def _snapshot_if(self, is_ready: Callable[[Observation], bool], saved_at: float = 0) -> None:
        began = time.monotonic()
        with self._job.paused() as is_still:
            seen = self._observe(saved_at)
            # A thread that is still in a system call may be emptying a file that it has yet to
            # open. A command that has just died holds nothing open, and proves nothing by that.
            is_known = (is_still or not seen.has_empty_file()) and self._job.command_is_running()
            if (is_known or saved_at) and is_ready(seen):
                requests = self._take_requests() if saved_at else []
                self._begin_snapshot(seen, requests, everything=self._reads_all_paused)
        self._not_before = began + (time.monotonic() - began) / _DUTY

    def _begin_snapshot(
        self, seen: Observation, requests: list[CaptureRequest], *, everything: bool
    ) -> None:
        """Call with the job paused."""
        draft = self._draft = self._new_draft(seen, self._check_overtaken, spooled=True)
        open_now = self._observer.writers.open
        appended_to = {name for name, file in open_now.items() if file.appends}
        self._unsaved_since, self._last_snapshot_at = None, time.monotonic()
        failure: Exception | None = None
        try:
            outwait_tick(draft.unread.values())
            draft.uploads.patience_s = _STORE_SILENT_S
            draft.read(open_now.keys() & draft.unread.keys() - appended_to)
            later = appended_to if everything else _too_much_for_a_pause(draft)
            draft.read(draft.unread.keys() - later)
            draft.uploads.patience_s = None
        except (BurstlaneError, OSError, ChangedError) as error:
            failure = error
        self._idle.clear()
        arguments = (draft, seen, requests, appended_to, failure)
        threading.Thread(target=self._store_behind_the_job, args=arguments, daemon=True).start()

    def _new_draft(
        self, seen: Observation, check: Callable[[], None], *, spooled: bool
    ) -> UnfinishedSnapshot:
        writers, spool = self._observer.writers, self._spool if spooled else None
        reread = writers.updated_in_place
        draft = self._snapshots.draft(
            seen.files, seen.look.deleted, seen.left, spool, check, reread
        )
        draft.snapshot.logs = sorted(writers.logs & seen.files.keys())
        draft.is_progress = self._observer.is_progress(seen)
        writers.updated_in_place = reread & writers.open.keys()
        return draft

    def _store_behind_the_job(
        self,
        draft: UnfinishedSnapshot,
        seen: Observation,
        requests: list[CaptureRequest],
        appended_to: set[str],
        failure: Exception | None,
    ) -> None:
        try:
            self._store(draft, seen, requests, appended_to, failure)
        finally:
            self._draft = None
            self._idle.set()
            self._news.put(None)

    def _store(
        self,
        draft: UnfinishedSnapshot,
        seen: Observation,
        requests: list[CaptureRequest],
        appended_to: Collection[str] = (),
        failure: Exception | None = None,
    ) -> None:
        try:
            if failure:
                raise failure
            draft.read(draft.unread, appended_to)
            draft.snapshot.elsewhere = self._elsewhere.to_note(seen.files)
            self._check_workspace()
            times = self._timeline.describe(seen.look.at, seen.last_write(seen.saves))
            self._snapshots.commit(draft, times, for_library=bool(requests))
            self._timeline.committed(times)
        except Exception as error:
            self._observer.writers.updated_in_place |= draft.reread
            if isinstance(error, ChangedError):
                self._reads_all_paused = True
                for request in requests:
                    self._news.put(request)
            elif not isinstance(error, _OvertakenError):
                self._fail(error, requests)
            self._snapshots.discard(draft, is_full=isinstance(error, StoreFullError))
            return
        for request in requests:
            request.answer(None)
        if draft.is_progress and not self._uses_library:
            self._saved_any = True
            self._reporter.report("checkpoint", at=seen.look.at, size=self._snapshots.size())
        self._snapshots.tidy()

    def _check_overtaken(self) -> None:
        if self._is_overtaken:
            raise _OvertakenError

    def _take_requests(self) -> list[CaptureRequest]:
        requests, self._requests = self._requests, []
        return requests

    def _fail(self, error: Exception, requests: list[CaptureRequest]) -> None:
        self._warn(f"The checkpoint could not be kept: {error}")
        self._not_before = time.monotonic() + _AFTER_FAILURE_S
        for request in requests:
            request.answer(str(error))

    def _report_progress(self) -> None:
        if (numbers := self._progress.news()) is not None:
            if "size" in numbers:
                numbers["size"] += self._snapshots.size()
            self._saved_any = True
            self._reporter.report("checkpoint", **numbers)


def _too_much_for_a_pause(draft: UnfinishedSnapshot) -> set[str]:
    """Return what is left for later, once the files that changed last have been chosen."""
    unread, later = draft.unread, set[str]()
    room_bytes, room_files = _READ_PAUSED_BYTES, _READ_PAUSED_FILES
    for name in sorted(unread, key=lambda name: unread[name].st_ctime_ns, reverse=True):
        if room_files and (size := size_of(unread[name])) <= room_bytes:
            room_bytes, room_files = room_bytes - size, room_files - 1
        else:
            later.add(name)
    return later
