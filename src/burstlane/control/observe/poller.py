"""This module reads something outside at a steady pace, on a thread of its own."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Protocol

from burstlane.control.clock import Clock
from burstlane.model.errors import BurstlaneError

_SLOW_S = 60

log = logging.getLogger(__name__)


class PolledSource(Protocol):
    """A source is something to read again and again, such as a queue's length."""

    def read(self) -> Any: ...

    def close(self) -> None: ...


class Poller:
    """A poller opens its source when first needed, and again after each failure."""

    def __init__(
        self,
        open_source: Callable[[], PolledSource],
        every_s: float,
        clock: Clock,
        new_executor: Callable[[], Executor],
        wake: Callable[[], None],
    ) -> None:
        self._open, self._every_s, self._clock, self._wake = open_source, every_s, clock, wake
        self._executor = new_executor()
        self._source: PolledSource | None = None
        self._answer: Future[tuple[Any, str | None]] | None = None
        self._asked_at = -math.inf
        self._unforeseen: str | None = None

    @property
    def due(self) -> float:
        """Return the monotonic time at which to call `take`. An answer wakes the loop by itself."""
        return self._asked_at + (_SLOW_S if self._answer else self._every_s)

    def take(self) -> tuple[Any, str | None] | None:
        """Start a reading if one is due, and return any news as a pair: a reading and an error."""
        now = self._clock.monotonic()
        if self._answer is None and now >= self.due:
            self._answer, self._asked_at = self._executor.submit(self._read), now
            self._answer.add_done_callback(lambda _: self._wake())
        if self._answer and self._answer.done():
            answer, self._answer = self._answer.result(), None
            return answer
        if self._answer and now >= self.due:
            self._asked_at = now
            return None, f"no answer in {_SLOW_S}s"
        return None

    def close(self) -> None:
        self._executor.submit(self._hang_up)
        self._executor.shutdown(wait=False)

    def _read(self) -> tuple[Any, str | None]:
        try:
            self._source = self._source or self._open()
            return self._source.read(), None
        except Exception as error:
            if not isinstance(error, BurstlaneError | OSError) and repr(error) != self._unforeseen:
                self._unforeseen = repr(error)
                log.exception("A reading failed, and will be tried again.")
            # It is opened anew, in case its secret has been changed.
            self._hang_up()
            return None, (str(error) or repr(error))[:500]

    def _hang_up(self) -> None:
        source, self._source = self._source, None
        try:
            if source:
                source.close()
        except (BurstlaneError, OSError) as error:
            log.warning("A connection could not be closed: %s", error)
