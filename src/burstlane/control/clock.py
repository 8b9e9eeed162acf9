"""The loop is handed its clock, so that tests can run hours in an instant."""

import time
from typing import Protocol


class Clock(Protocol):
    """A clock tells both the time of day and a time that only moves forward."""

    def now(self) -> float:
        """Return Unix time, for leases and the books."""

    def monotonic(self) -> float:
        """Return a time for deadlines, which setting the system's clock does not change."""


class SystemClock:
    """This is the real clock."""

    def now(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()
