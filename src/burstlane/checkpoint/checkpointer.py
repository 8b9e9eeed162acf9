"""A training loop saves and restores its state through the `Checkpointer` that is defined here."""

from __future__ import annotations

import json
import os
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from burstlane.checkpoint.errors import CheckpointError, Interrupted, logger
from burstlane.checkpoint.format.layout import Box, RankPart
from burstlane.checkpoint.job.job_files import KeepRequest
from burstlane.checkpoint.job.loop_guard import LoopGuard
from burstlane.checkpoint.job.ranks import Ranks, connect
from burstlane.checkpoint.job.save_request import SaveRequest
from burstlane.checkpoint.job.schedule import Schedule
from burstlane.checkpoint.job.settings import MAX_STEP, checked_name, read_settings, whole_number
from burstlane.checkpoint.restoring import Restoration, Restored
from burstlane.checkpoint.signals import StopFlag
from burstlane.checkpoint.state.capture import capture
from burstlane.checkpoint.state.staging_buffer import StagingBuffer
from burstlane.checkpoint.writer import CapturedState, Saved, Writer
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.storage.locations import open_store
from burstlane.storage.manifests import SupersededError

if TYPE_CHECKING:
    from typing import Self


class Checkpointer:
    """Saves and restores a job's state. With a process group, every rank makes the same calls.

    Inside its `with` block, SIGTERM makes the next `save` or `maybe_save` save and then raise
    `Interrupted`. Leaving the block waits until the last save is durable.

    Args:
        location: A folder, or an s3://, gs:// or az:// URL. By default the attempt's own.
        keep: How many checkpoints stay.
        interval: For `maybe_save`: `auto`, `none` (only when told to stop) or a duration.
        interruption_rate: Per node-hour, for `auto`.
        notice: The time from SIGTERM to being killed, to warn if a save takes longer.
        total_steps: Lets the controller show how far the job has come.
        distributed: False if this process saves alone although there is a process group.
        name: Tells apart several trainings, one after another, that share the location.
            In a job, a second one without a name is refused.
    """

    _chooses_its_name = False

    def __init__(
        self,
        location: str | os.PathLike[str] | None = None,
        *,
        keep: int = 3,
        interval: str | float | None = None,
        interruption_rate: float | None = None,
        notice: str | float | None = None,
        total_steps: int | None = None,
        distributed: bool = True,
        name: str | None = None,
    ) -> None:
        settings = read_settings(location, keep, interval, interruption_rate, notice, total_steps)
        self.total_steps = settings.total_steps
        self._name = checked_name(name)
        self._fit: dict[str, Any] | None = None  # Set for a trainer's callback.
        self.last_saved: Saved | None = None
        self._progress_file = settings.progress_file
        self._save_request = SaveRequest(settings.progress_file)
        self._store = open_store(settings.location)
        if Path(self._store.url).is_file():
            raise InputError(f"{self._store.url} is a file. Give a folder to keep checkpoints in.")
        self._writer = Writer(self._store, settings)
        self._loop = LoopGuard(self._store, settings)
        self._staging = StagingBuffer()
        self._stop = StopFlag()
        self._schedule = Schedule(
            settings.interval, settings.gang_rate, settings.notice_s, time.monotonic()
        )
        self._distributed = distributed
        self._channels: tuple[Ranks, Ranks] | None = None
        self._thread: threading.Thread | None = None
        self._pending: Future[None] | None = None

    @property
    def location(self) -> str:
        return self._store.url

    @property
    def interval_s(self) -> float | None:
        """Return the current time between periodic saves, or None if there are none."""
        return self._schedule.interval_s

    def __enter__(self) -> Self:
        if os.environ.get("RANK", "0") == "0" or not self._distributed:
            self._writer.fence.stop_earlier_attempts()
        self._stop.listen()
        self._loop.entered()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self._loop.ended()
        if error is None:
            self.close()
        else:
            with suppress(BurstlaneError, Interrupted):  # It is logged, and must not hide `error`.
                self.close()

    def restore(
        self, into: Any = None, *, step: int | None = None, rng: bool = True
    ) -> Restored | None:
        """Restore the newest good checkpoint, or that of `step`. Return None if there is none.

        `into` is state like that given to `save`, and is filled in place. Without it, modules and
        the like come back as their state dicts, on the CPU. The global random number generators are
        wound back too, unless `rng` is False.
        """
        if step is not None:
            step = whole_number("step", step, 0, MAX_STEP)
        self.wait()
        self._ranks().from_leader(self._writer.fence.stop_earlier_attempts)
        if self._name is None and step is None and not self._chooses_its_name:
            self._loop.restoring(self._ranks())
        restoration = Restoration(self._store, self._ranks(), _value_of(into), step, self._name)
        found = restoration.run()
        self._writer.restored(restoration.verified, restoration.damaged)
        self._schedule.caught_up(time.monotonic())
        if found and rng:
            found.restore_rng()
        return found

    def save(self, step: int, state: Any) -> None:
        """Copy `state`, or what a function returns, and make it durable in the background.

        Waits first for the save before, if that is still under way.
        """
        self._loop.working()
        (stopping,) = self._ranks().any(self._stop.pending)
        self._save(step, state, stopping)

    def maybe_save(self, step: int, state: Any) -> bool:
        """Save if it is time to, and say whether it was. Call this after every step."""
        self._loop.working()
        pending = self._pending
        uploading = pending is not None and not pending.done()
        failed = pending is not None and not uploading and pending.exception() is not None
        now = time.monotonic()
        due = self._schedule.due(now)
        if self._ranks().rank != 0:
            due = False
        elif not uploading and self._save_request.take(now):
            due = True
        stopping, due, uploading, failed = self._ranks().any(
            self._stop.pending, due, uploading, failed
        )
        if stopping or (due and not uploading):
            self._save(step, state, stopping)
            return True
        if failed:
            self.wait()
        return False

    def request_stop(self) -> None:
        """Act as on SIGTERM. May be called from any thread, on any one rank."""
        self._stop.pending = True

    def wait(self) -> None:
        """Wait until the last save is durable, or raise why it is not."""
        if self._pending is not None:
            failure = self._pending.exception()
            self._pending = None
            if failure:
                raise failure

    def close(self) -> None:
        """Wait, and free the buffer. A request to stop that came too late is raised here."""
        try:
            self.wait()
        finally:
            if self._thread:
                self._thread.join()
            self._stop.stop_listening()
            self._staging.release()
            for channel in self._channels or ():
                channel.close()
            self._channels = None
        if self._stop.pending:
            raise self._interrupted()

    def _ranks(self, background: bool = False) -> Ranks:
        """Return the training thread's channel between the ranks, or the writer thread's."""
        # They are made on first use, as the process group may be set up after this object.
        self._channels = self._channels or (connect(self._distributed), connect(self._distributed))
        return self._channels[background]

    def _save(self, step: int, state: Any, stopping: bool) -> None:
        """Copy the state on every rank, and start the thread that writes the copy.

        When the job is stopping, wait for that write and then raise `Interrupted`.
        """
        started = time.monotonic()
        try:
            self.wait()
        except CheckpointError:
            if not stopping:  # Otherwise this is the last chance, so try again.
                raise
        copying = time.monotonic()
        ranks = self._ranks()
        staged: list[tuple[RankPart, dict[str, range]]] = []

        def stage() -> dict[str, Any]:
            number = whole_number("step", step, 0, MAX_STEP)
            part, blocks = capture(_value_of(state), ranks.rank, ranks.size)
            staged.append((part, self._staging.fill(blocks)))
            now = time.monotonic()
            return {
                "step": number,
                "shares": _shares(part),
                "stall_s": now - started,
                # This is what a timely save costs, with no buffer to make or wait for.
                "copy_s": now - copying - self._staging.allocation_s,
            }

        reports = ranks.gather(stage)
        _check_agreement(reports)
        stall_s, copy_s = (max(report[key] for report in reports) for key in ("stall_s", "copy_s"))
        part, spans = staged[0]
        captured = CapturedState(
            step=reports[0]["step"],
            part=part,
            memory=self._staging.memory,
            spans=spans,
            stall_s=stall_s,
            name=self._name,
            fit=self._fit,
            files=KeepRequest(),
        )
        self._schedule.caught_up(time.monotonic())
        done: Future[None] = Future()
        thread = threading.Thread(
            target=self._write,
            args=(captured, copy_s, done, self._thread),
            name="burstlane-checkpoint",
        )
        thread.start()
        self._thread, self._pending = thread, done
        if stopping:
            self.wait()
            raise self._interrupted()

    def _write(
        self,
        captured: CapturedState,
        copy_s: float,
        done: Future[None],
        before: threading.Thread | None,
    ) -> None:
        """Store and commit a copy of the state in the background. Put the outcome in `done`."""
        ranks = self._ranks(background=True)
        try:
            if before:
                before.join()  # It may still be tidying.
            self.last_saved = self._writer.write(captured, ranks)
            self._schedule.measured(copy_s, self.last_saved.upload_s)
            if ranks.rank == 0:
                self._report(self.last_saved, copy_s)
        except Exception as error:
            failure = _explained(error, captured.step)
            # It is logged at once, as the loop may not come back for a while.
            logger.error("%s", failure)
            done.set_exception(failure)
            return
        finally:
            captured.files.close()
        done.set_result(None)
        if ranks.rank == 0:
            self._writer.tidy()

    def _report(self, saved: Saved, copy_s: float) -> None:
        """Warn if a save cannot fit in the notice, and tell the supervisor about this save."""
        if warning := self._schedule.notice_warning():
            logger.warning("%s", warning)
        if not self._progress_file:
            return
        line = {
            "step": saved.step,
            "stall_s": copy_s,  # The controller plans later saves with it.
            "upload_s": saved.upload_s,
            "bytes": saved.stored_bytes,
            "interval_s": self.interval_s,
            "total_steps": self.total_steps,
        }
        try:
            with Path(self._progress_file).open("a") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            logger.warning("Step %d is saved, but could not be reported: %s", saved.step, error)

    def _interrupted(self) -> Interrupted:
        self._stop.pending = False
        step = self.last_saved.step if self.last_saved else None
        saved = "Nothing new was saved" if step is None else f"Step {step} is saved"
        logger.warning("Told to stop. %s in %s.", saved, self.location)
        return Interrupted(step)


def _value_of(state: Any) -> Any:
    return state() if isinstance(state, FunctionType | MethodType | partial) else state


def _shares(part: RankPart) -> list[tuple[str, int, int]]:
    """List each array that the ranks share, with its size and this rank's share in elements."""
    return [
        (
            f"{name} ({record.group})",
            Box.whole(record.shape).elements,
            record.box.elements if record.box else 0,
        )
        for name, record in part.arrays.items()
        if record.group
    ]


def _check_agreement(reports: list[dict[str, Any]]) -> None:
    """Refuse a save unless the ranks name one step and hold every shared element once."""
    steps = sorted({report["step"] for report in reports})
    if len(steps) > 1:
        raise InputError(f"The ranks are saving different steps, {steps}. Pass the same on each.")
    saved: Counter[tuple[str, int]] = Counter()
    for name, elements, share in (share for report in reports for share in report["shares"]):
        saved[name, elements] += share
    for (name, elements), count in saved.items():
        if count != elements:
            raise InputError(
                f"Between them the ranks hold {count} of the {elements} elements of {name}. "
                "Pass state with the same keys on every rank."
            )


def _explained(error: Exception, step: int) -> Exception:
    """Return the error that the training loop is given for a failed save."""
    if isinstance(error, SupersededError):
        return error
    failure = CheckpointError(f"The save of step {step} failed. {str(error) or repr(error)}")
    failure.__cause__ = error
    return failure
