"""A file's time says when a member was last in use, so that a job can end itself when idle."""

import math
import os
import time
from contextlib import suppress
from pathlib import Path

ACTIVITY_FILE = "BURSTLANE_ACTIVITY_FILE"

_RESOLUTION_S = 1
# An editor's server or a notebook's kernel that only waits stays below these.
_WORKING_GPU, _WORKING_CORES = 0.02, 0.25


class Activity:
    """Touches the file whenever data passes through a tunnel, or the member computes."""

    def __init__(self, file: Path) -> None:
        self.file, self._noted_at = file, -math.inf

    def begin(self) -> None:
        with suppress(OSError):
            os.close(os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644))

    def note(self) -> None:
        if (now := time.monotonic()) - self._noted_at >= _RESOLUTION_S:
            self._noted_at = now
            with suppress(OSError):
                os.utime(self.file, follow_symlinks=False)

    def note_use(self, gpu: float, cores: float) -> None:
        if gpu >= _WORKING_GPU or cores >= _WORKING_CORES:
            self.note()
