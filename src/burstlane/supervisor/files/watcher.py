"""The watcher chooses when to take snapshots of a job's folders, and reports what is saved.

A snapshot is taken between two of the job's saves, when the checkpoint library asks for one, just
before the job is signalled, and at its end. The uploader then reads and stores it.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

from burstlane.model.units import format_duration
from burstlane.model.wire.nodes import MemberSpec
from burstlane.supervisor.files import save_boundaries, size_limit
from burstlane.supervisor.files.capture_requests import CaptureRequest
from burstlane.supervisor.files.gangs import Timeline
from burstlane.supervisor.files.inventory import Inventory
from burstlane.supervisor.files.linked_files import LinkedFiles
from burstlane.supervisor.files.observer import FolderObserver, Observation
from burstlane.supervisor.files.progress import Progress
from burstlane.supervisor.files.snapshots import Snapshots
from burstlane.supervisor.files.uploader import READ_PAUSED_BYTES, SnapshotUploader
from burstlane.supervisor.files.writers import BULK_BYTES_PER_S
from burstlane.supervisor.network.reports import Reporter
from burstlane.supervisor.processes import JobProcesses

_POLL_S, _HURRIED_POLL_S, _LIMIT_POLL_S = 0.2, 0.02, 1
# Looking at the folders, and pausing the job, may each take this share of the time.
_DUTY = 0.05
_MAX_POLL_S = 10
# What is no checkpoint is kept less often: after this share of the run so far, within these bounds.
_OTHER_SHARE, _OTHER_LEAST_S, _OTHER_MOST_S = 0.05, 1, 60
# A snapshot that is due waits this long for files that are no part of a checkpoint.
_OPEN_FILES_S = 10
_MANY_FILES = 20
_AT_REST_S = 1.5
_STUCK_S = 300
_AFTER_FAILURE_S = 2


class SnapshotWatcher:
    """Watches a job's folders on a thread of its own, and chooses the moments for snapshots."""

    def __init__(
        self,
        spec: MemberSpec,
        inventory: Inventory,
        snapshots: Snapshots,
        timeline: Timeline,
        linked_files: LinkedFiles,
        job: JobProcesses,
        reporter: Reporter,
        warn: Callable[[str], None],
        check_workspace: Callable[[], None],
    ) -> None:
        """`check_workspace` raises if the folders have become another attempt's."""
        self._snapshots, self._job, self._reporter, self._warn = snapshots, job, reporter, warn
        self._timeline, self._due_s = timeline, spec["checkpoint_due_s"]
        self._is_in_a_gang = int(spec["env"].get("BURSTLANE_NODES", 1)) > 1
        self._observer = FolderObserver(spec, inventory, snapshots, warn)
        self._progress = Progress(inventory.workspace.progress)
        self._wakeups: SimpleQueue[CaptureRequest | None] = SimpleQueue()
        self._requests: list[CaptureRequest] = []
        self._lock = threading.Lock()  # It is held for each listing, and what follows from that.
        self._uploader = SnapshotUploader(
            snapshots,
            self._observer,
            timeline,
            linked_files,
            spool=inventory.workspace.root / "spool",
            check_workspace=check_workspace,
            wake=self._wakeups.put,
            on_progress=self._report_snapshot,
            on_failure=self._fail,
        )
        self._began = self._last_snapshot_at = time.monotonic()
        self._unsaved_since: float | None = None
        # The inode of each file of the first save that has been missed since then.
        self._missed_save: dict[str, int] = {}
        self._not_before = self._next_limit_check = self._patient_until = 0.0
        self._uses_library = self._saved_any = self._is_over = False

    @property
    def checkpoints(self) -> bool:
        """Say whether the job checkpoints, which is when its folders get snapshots."""
        return self._observer.checkpoints

    @property
    def lost(self) -> set[str]:
        """Return what an earlier attempt made past the size limit, and this one lacks."""
        return self._observer.lost

    def start(self) -> None:
        self._began = self._last_snapshot_at = time.monotonic()
        self._next_limit_check = self._began + _LIMIT_POLL_S
        threading.Thread(target=self._watch, daemon=True).start()

    def on_request(self, request: CaptureRequest) -> None:
        self._observer.checkpoints = self._uses_library = True
        self._wakeups.put(request)

    def let_a_save_end(self, within_s: float) -> None:
        """Wait for a save that the job is in the middle of, so that no signal cuts it short."""
        self._observer.notice_checkpoints()
        began = time.monotonic()
        self._patient_until = began + within_s
        while self._waits_for_saves():
            with self._lock, suppress(OSError):
                observation = self._observe()
                waited_s = (time.monotonic() - began) * save_boundaries.HURRY
                if not self._is_saving(observation) and save_boundaries.has_paused(
                    observation.listing, observation.saves, waited_s
                ):
                    return
            time.sleep(_HURRIED_POLL_S)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Hold the job still while it is signalled, and note what it is writing."""
        observer = self._observer
        with self._lock, self._paused_between_saves():
            observer.notice_checkpoints()
            with suppress(OSError):
                if self.checkpoints:
                    observation = self._observe()
                    # The job may begin a last save over this one, and not live to finish it.
                    is_small = observation.unsaved_bytes() < READ_PAUSED_BYTES
                    is_cheap = self._uploader.is_idle and is_small
                    is_whole = not (observer.signalled_at or observer.half_written(observation))
                    if observation.saves and is_cheap and is_whole:
                        self._begin_snapshot(observation, [], everything=True)
            observer.writers.doubt_open_files()
            observer.signalled_at = observer.signalled_at or time.time()
            yield

    @contextmanager
    def _paused_between_saves(self) -> Iterator[None]:
        """Pause the job at a moment when it is not saving, for as long as patience lasts.

        A job that saves often may begin again between the end of one save and the pause.
        """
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

    def _is_saving(self, observation: Observation) -> bool:
        half_written = self._observer.half_written(observation)
        if not half_written:
            return False
        return (
            time.time() - observation.last_write([*half_written, *observation.saves]) < _AT_REST_S
        )

    def has_finished_saving(self) -> bool:
        """Say whether a checkpoint that is not in the store yet has lain untouched for a while."""
        with self._lock, suppress(OSError):
            observation = self._observe()
            is_at_rest = time.time() - observation.last_write(observation.saves) > _AT_REST_S
            is_waiting = self._requests or not self._uploader.is_idle
            return (
                bool(observation.saves)
                and is_at_rest
                and not (observation.unfinished or is_waiting)
            )
        return False

    def finish(self, code: int, check: Callable[[], None], *, stopped: bool) -> None:
        """Take the last snapshot, once every process has ended. `check` may raise to end that."""
        with self._lock:
            self._is_over = True
        self._wakeups.put(None)
        self._report_progress()
        observation = self._observer.at_the_end(code, stopped=stopped)
        self._uploader.wait_until_idle(check, is_replaced=observation is not None)
        if observation:
            self._observer.compare(observation)
        if self.checkpoints:
            self._timeline.note(
                time.time(), has_unsaved=not observation or bool(observation.unsaved)
            )
            self._tell_the_gang()
        if observation and observation.unsaved:
            self._uploader.store_now(observation, check)

    def _watch(self) -> None:
        """Observe the folders until the job ends, as often as their size allows."""
        pause_s = _POLL_S
        while True:
            with suppress(Empty):
                request = self._wakeups.get(timeout=pause_s)
                self._requests += [request] if request else []
            with self._lock:
                if self._is_over:
                    return
                began = time.thread_time()
                try:
                    self._observe_and_act()
                except Exception as error:  # Without this thread, the library would wait for ever.
                    self._fail(error, self._take_requests())
            self._tell_the_gang()
            # A job that is nearly always writing has to be caught between two saves.
            waited_s = time.monotonic() - (self._unsaved_since or math.inf)
            pause_s = _HURRIED_POLL_S if self._requests or waited_s > _AT_REST_S else _POLL_S
            pause_s = min(max(pause_s, (time.thread_time() - began) / _DUTY), _MAX_POLL_S)
            if not self.checkpoints:
                pause_s = _POLL_S

    def _observe_and_act(self) -> None:
        """Report any new save, and take a snapshot if the library asks or one is due."""
        observer, now = self._observer, time.monotonic()
        self._report_progress()
        if self._due_s is not None and not self._saved_any and now - self._began > self._due_s:
            self._warn(f"It has saved no checkpoint in {format_duration(self._due_s)}.")
        observer.notice_checkpoints()
        if not self.checkpoints:
            if now > self._next_limit_check:
                observer.check_the_limit()
                self._next_limit_check = now + max((time.monotonic() - now) / _DUTY, _LIMIT_POLL_S)
        elif self._requests and self._uploader.is_idle:
            self._serve_the_library()
        else:
            was_idle, observation = self._uploader.is_idle, self._observe()
            if was_idle and not observer.signalled_at and self._is_due(observation):
                self._snapshot_if(self._is_due)

    def _observe(self, saved_at: float = 0) -> Observation:
        observation = self._observer.observe(self._job.running, saved_at)
        self._timeline.note(observation.listing.at, has_unsaved=bool(observation.unsaved))
        return observation

    def _tell_the_gang(self) -> None:
        if self._is_in_a_gang and not self._uses_library:
            self._timeline.publish()

    def _is_due(self, observation: Observation) -> bool:
        """Say whether to take a snapshot: there are changes, and the job is between saves."""
        now = time.monotonic()
        since = self._unsaved_since = (self._unsaved_since or now) if observation.unsaved else None
        other_s = min(max((now - self._began) * _OTHER_SHARE, _OTHER_LEAST_S), _OTHER_MOST_S)
        if since is None or now < self._not_before:
            return False
        if not observation.saves and now < self._last_snapshot_at + other_s:
            self._unsaved_since = None
            return False
        if since == now or not self._missed_save:
            present = (name for name in observation.saves if name in observation.files)
            self._missed_save = {name: observation.files[name].st_ino for name in present}
        if now - since > _OPEN_FILES_S:
            never_rests = self._never_rests(observation, now - since)
            self._observer.leave_out_new_files(observation, since=0 if never_rests else None)
        if half_written := self._observer.half_written(observation):
            if now - since > _STUCK_S:
                named = size_limit.some_of(half_written[:1])
                self._warn(f"{named} stays half-written, so no checkpoint can be kept.")
            return False
        return save_boundaries.has_paused(observation.listing, observation.saves, now - since)

    def _never_rests(self, observation: Observation, waited_s: float) -> bool:
        """Say whether the job has gone through several saves, or many items, with no pause."""
        files = observation.files
        was_replaced = any(
            name not in files or files[name].st_ino != inode
            for name, inode in self._missed_save.items()
        )
        is_slow = observation.unsaved_bytes() < BULK_BYTES_PER_S * waited_s
        return was_replaced or (len(observation.saves) >= _MANY_FILES and is_slow)

    def _serve_the_library(self) -> None:
        """Answer the library's requests, after a snapshot if anything is unsaved."""
        while not self._wakeups.empty():
            self._requests += filter(None, [self._wakeups.get()])
        first, last = self._requests[0].at, self._requests[-1].at

        def is_ready(observation: Observation) -> bool:
            self._observer.leave_out_new_files(observation, since=last)
            return not observation.unfinished or time.time() - first > _OPEN_FILES_S

        observation = self._observe(last)
        if not observation.unsaved:
            for request in self._take_requests():
                request.answer(None)
        elif is_ready(observation):
            self._snapshot_if(is_ready, last)

    def _snapshot_if(self, is_ready: Callable[[Observation], bool], saved_at: float = 0) -> None:
        """Pause the job, observe again, and begin a snapshot if `is_ready` still agrees."""
        began = time.monotonic()
        with self._job.paused() as is_still:
            observation = self._observe(saved_at)
            # A thread that is still in a system call may be emptying a file that it has yet to
            # open. A command that has just died holds nothing open, and proves nothing by that.
            is_settled = is_still or not observation.has_empty_file()
            is_known = is_settled and self._job.command_is_running()
            if (is_known or saved_at) and is_ready(observation):
                requests = self._take_requests() if saved_at else []
                self._begin_snapshot(observation, requests)
        self._not_before = began + (time.monotonic() - began) / _DUTY

    def _begin_snapshot(
        self, observation: Observation, requests: list[CaptureRequest], *, everything: bool = False
    ) -> None:
        self._unsaved_since, self._last_snapshot_at = None, time.monotonic()
        self._uploader.begin(observation, requests, everything=everything)

    def _report_snapshot(self, taken_at: float) -> None:
        """Tell the server of a snapshot that holds progress, unless the library reports saves."""
        if not self._uses_library:
            self._saved_any = True
            self._reporter.report("checkpoint", at=taken_at, size=self._snapshots.size())

    def _take_requests(self) -> list[CaptureRequest]:
        requests, self._requests = self._requests, []
        return requests

    def _fail(self, error: Exception, requests: list[CaptureRequest]) -> None:
        self._warn(f"The checkpoint could not be kept: {error}")
        self._not_before = time.monotonic() + _AFTER_FAILURE_S
        for request in requests:
            request.answer(str(error))

    def _report_progress(self) -> None:
        if (numbers := self._progress.newest_save()) is not None:
            if "size" in numbers:
                numbers["size"] += self._snapshots.size()
            self._saved_any = True
            self._reporter.report("checkpoint", **numbers)
