"""An attempt waits for a store that is full or away, rather than throw work away."""

import time
from collections.abc import Callable
from typing import TypeVar

from burstlane.model.units import HOUR, format_duration
from burstlane.storage.store import StorageError, StoreFullError

# An attempt waits this long in all for room. What did fit keeps the store full meanwhile.
ROOM_WITHIN_S = 600
# Outputs wait for a store that is away. The attempt holds its GPUs, and they may be rented.
_FAILED_PATIENCE_S, _LEAST_SUCCEEDED_PATIENCE_S = 600, 6 * HOUR
_RETRY_S = 1

Result = TypeVar("Result")


def patience_for_outputs(ran_s: float, *, succeeded: bool) -> float:
    """Return how long the outputs of a command that ran for `ran_s` wait for a store that is away.

    Until the wait is as long as the run, it costs less than doing the work again.
    """
    return max(ran_s, _LEAST_SUCCEEDED_PATIENCE_S) if succeeded else _FAILED_PATIENCE_S


class StoreWaiter:
    """Repeats writes that the store refuses. The attempt's waits for room share one time limit."""

    def __init__(
        self, warn: Callable[[str], None], stopped_within: Callable[[float], bool]
    ) -> None:
        self._warn, self._stopped_within = warn, stopped_within
        self._room_left_s: float = ROOM_WITHIN_S

    def wait_to(self, write: Callable[[], Result], *, outage_s: float = 0) -> Result:
        """Call `write` until it works. Raise its error once the time is up or a stop comes.

        `outage_s` is how long to wait for a store that fails for another reason than being full.
        """
        outage_left_s, announced = outage_s, set()
        while True:
            began = time.monotonic()
            try:
                return write()
            except StorageError as error:
                is_full = isinstance(error, StoreFullError)
                left_s = self._room_left_s if is_full else outage_left_s
                if left_s <= 0 or self._stopped_within(0):
                    raise
                what, limit_s = ("room", ROOM_WITHIN_S) if is_full else ("the store", outage_s)
                if what not in announced:  # Each try's error may name another object.
                    announced.add(what)
                    self._warn(f"It waits for {what}, up to {format_duration(limit_s)}: {error}")
                self._stopped_within(_RETRY_S)
                if is_full:
                    self._room_left_s -= time.monotonic() - began
                else:
                    outage_left_s -= time.monotonic() - began
