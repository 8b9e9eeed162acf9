"""An attempt waits for a store that is full or away, rather than throw work away."""

import time
from collections.abc import Callable
from typing import TypeVar

from burstlane.model.units import format_duration
from burstlane.storage.store import StorageError, StoreFullError

# An attempt waits this long in all. It holds its GPUs meanwhile, and they may be rented.
ROOM_WITHIN_S = 600
_RETRY_S = 1

Result = TypeVar("Result")


class StoreWaiter:
    """Repeats writes that the store refuses, within one time limit for the whole attempt."""

    def __init__(
        self, warn: Callable[[str], None], stopped_within: Callable[[float], bool]
    ) -> None:
        self._warn, self._stopped_within = warn, stopped_within
        self._left_s: float = ROOM_WITHIN_S

    def wait_to(self, write: Callable[[], Result], *, through_outages: bool = False) -> Result:
        """Call `write` until it works. Raise its error once the time is up or a stop comes."""
        while True:
            began = time.monotonic()
            try:
                return write()
            except StorageError as error:
                is_full = isinstance(error, StoreFullError)
                if not (is_full or through_outages) or self._left_s <= 0 or self._stopped_within(0):
                    raise
                what = "room" if is_full else "the store"
                self._warn(f"It waits for {what}, up to {format_duration(ROOM_WITHIN_S)}: {error}")
                self._stopped_within(_RETRY_S)
                self._left_s -= time.monotonic() - began
