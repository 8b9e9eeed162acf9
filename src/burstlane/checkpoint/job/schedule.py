"""The schedule says when the next save is due. It reads no clock: times are passed in."""

import math
import statistics
from collections import deque

from burstlane.checkpoint.job.settings import Interval
from burstlane.economics.interruptions import best_interval
from burstlane.model.units import HOUR, format_duration

# A pool that is never reclaimed still loses a node now and then.
INTERVAL_WITHOUT_INTERRUPTIONS_S = HOUR
_REMEMBERED = 5


class Schedule:
    """Times the periodic saves, from the settings and from how long recent saves took."""

    def __init__(
        self, interval: Interval, gang_rate: float, notice_s: float | None, now: float
    ) -> None:
        self._interval = interval
        self._gang_rate = gang_rate
        self._notice_s = notice_s
        self._unsaved_since = now
        self._last_step_at: float | None = None
        self._step_s: deque[float] = deque(maxlen=_REMEMBERED)
        self._stall_s: deque[float] = deque(maxlen=_REMEMBERED)
        self._upload_s: deque[float] = deque(maxlen=_REMEMBERED)
        self._warned = False
        # None means no periodic saves. Under `auto` the first is due at once, to be measured.
        self.interval_s = None if interval == "none" else 0.0 if interval == "auto" else interval

    def due(self, now: float) -> bool:
        """Say whether a save is due. It is called once a step, and so also times the steps."""
        if self._last_step_at is not None:
            self._step_s.append(now - self._last_step_at)
        self._last_step_at = now
        return self.interval_s is not None and now - self._unsaved_since >= self.interval_s

    def caught_up(self, now: float) -> None:
        """Note that the state has just been copied out or restored."""
        self._unsaved_since = now
        if self._last_step_at is not None:
            self._last_step_at = now

    def measured(self, stall_s: float, upload_s: float) -> None:
        """Note what a save cost, and under `auto` work out the interval again."""
        self._stall_s.append(stall_s)
        self._upload_s.append(upload_s)
        if self._interval == "auto":
            best = best_interval(self._gang_rate, statistics.median(self._stall_s))
            wanted = best if math.isfinite(best) else INTERVAL_WITHOUT_INTERRUPTIONS_S
            self.interval_s = max(wanted, statistics.median(self._upload_s))

    def notice_warning(self) -> str | None:
        """Return a warning, once, when measurements show that a last-minute save would be lost."""
        if self._warned or self._notice_s is None or not self._stall_s:
            return None
        step_s = statistics.median(self._step_s.copy() or [0.0])
        save_s = statistics.median(self._stall_s) + statistics.median(self._upload_s)
        if step_s + save_s <= self._notice_s:
            return None
        self._warned = True
        return (
            f"A save can't fit in the {format_duration(self._notice_s)} notice: finishing a step "
            f"takes {format_duration(step_s)} and saving {format_duration(save_s)}. An "
            "interruption will lose the work since the last periodic save. Use faster or nearer "
            "storage, save less state, or allow a longer `grace`."
        )
