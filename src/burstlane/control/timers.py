"""These deadlines count only the time in which their source could be seen."""

from collections.abc import Hashable

# A longer gap between two looks is time in which nothing could be seen.
_MAX_GAP_S = 10


class Timers:
    """Timers measure how long each problem has lasted.

    Each look calls `tick`, and then `overdue` for every problem that it sees. The others start
    anew.
    """

    def __init__(self) -> None:
        self._at: float | None = None
        self._gap = 0.0
        self._before: dict[Hashable, float] = {}
        self._waited: dict[Hashable, float] = {}

    @property
    def running(self) -> bool:
        return bool(self._waited)

    def tick(self, monotonic: float) -> None:
        self._gap = 0 if self._at is None else min(monotonic - self._at, _MAX_GAP_S)
        self._before, self._waited, self._at = self._waited, {}, monotonic

    def blind(self) -> None:
        """Note that a look has failed, so that the time since the last one does not count."""
        self._at = None

    def overdue(self, what: Hashable, limit_s: float) -> bool:
        """Note that a problem is still there, and return whether it has lasted for `limit_s`."""
        waited = self._waited[what] = self._before.get(what, -self._gap) + self._gap
        return waited >= limit_s
