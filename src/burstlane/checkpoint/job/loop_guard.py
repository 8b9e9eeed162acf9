"""A job's second loop without a name is refused, as it would resume from the first and do no work.

A loop is a Checkpointer that restores and then saves. Nothing shows whether a second one is another
training or more of the first, so it is not given checkpoints of its own on a guess.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from burstlane.checkpoint.job.ranks import Ranks
from burstlane.checkpoint.job.settings import Settings
from burstlane.model.errors import InputError
from burstlane.storage.store import StorageError, Store

_REFUSALS = "tasks"  # Like the fences, its keys stay in one store when a job moves between pools.


class LoopGuard:
    """Notes an attempt's loop in a file on the first rank's node, where later ones find it."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._attempt = settings.attempt or 0
        self._refusal_key = f"{_REFUSALS}/refused-{_digest(settings.task_location)}"
        self._note: Path | None = None
        if settings.attempt and settings.progress_file:
            # torchrun's restart runs the script again, and ranks that act alone each have a loop.
            launch = [os.environ.get(name) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK")]
            run = _digest(settings.task_location, settings.attempt, store.url, launch)
            self._note = Path(f"{settings.progress_file}.loop-{run}")
        self._in_block = False
        self._leads = False
        self._line: str | None = None  # Where the script called `restore`.
        self._follows_another = False
        self._working = False

    def entered(self) -> None:
        self._in_block = True

    def restoring(self, ranks: Ranks) -> None:
        """Refuse the line that an earlier loop restored from. Any other may be just a reader."""
        if self._line is not None:
            return
        line, self._leads = _calling_line(), ranks.rank == 0
        self._follows_another = ranks.from_leader(lambda: self._has_predecessor(line))
        self._line = line

    def working(self) -> None:
        """Note that this is a loop and no reader, or refuse it if it is the second."""
        if self._follows_another:
            raise self._refusal()
        if self._line is not None and not self._working:
            self._working = True
            # Without a `with` block there may be no call to say that the loop has ended.
            self._write_note(ended=not self._in_block)

    def ended(self) -> None:
        if self._working:
            self._write_note(ended=True)

    def _has_predecessor(self, line: str) -> bool:
        """Say whether another loop ran in this attempt. Raise if it restored from the same line."""
        if self._note is None:
            return False
        if self._was_refused_before():
            raise self._refusal()
        try:
            earlier = json.loads(self._note.read_text())
        except (OSError, ValueError):
            return False
        started_again = earlier["command"] == sys.argv and earlier["process"] != os.getpid()
        if started_again and not earlier["ended"]:
            return False  # The script crashed, and `run` tries it once more.
        if earlier["line"] == line:
            raise self._refusal()
        return True

    def _was_refused_before(self) -> bool:
        """Say whether an earlier attempt was refused.

        A later attempt may skip the first loop, and would take the second for the only one.
        """
        with suppress(StorageError):
            refusals = self._store.list(_REFUSALS) if self._attempt > 1 else []
            return any(entry.key == self._refusal_key for entry in refusals)
        return False

    def _write_note(self, ended: bool) -> None:
        if self._note and self._leads:
            note = {"line": self._line, "command": sys.argv, "process": os.getpid(), "ended": ended}
            with suppress(OSError):
                self._note.write_text(json.dumps(note, default=str))

    def _refusal(self) -> InputError:
        """Record the refusal for later attempts, and return the error to raise."""
        if self._leads:
            with suppress(StorageError):
                self._store.create(self._refusal_key, b"")
        return InputError(
            f"This job has more than one loop with no name in {self._store.url}, so one would "
            "resume from another's checkpoint and skip its own work. Give each Checkpointer or "
            'FinishedItems a name, as in name=f"fold-{fold}". Those that are meant to go on from '
            "each other, or to read each other's checkpoints, take the same name."
        )


def _calling_line() -> str:
    """Identify the script's line that called the library."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("burstlane.checkpoint."):
        frame = frame.f_back
    if frame is None:
        return ""
    code = frame.f_code  # Scripts given to `python -c` all have the same file name.
    return _digest(os.path.realpath(code.co_filename), frame.f_lineno, code.co_names)


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
