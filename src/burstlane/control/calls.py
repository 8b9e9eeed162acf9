"""This module makes outside calls off the loop's thread, and retries them until they answer."""

import logging
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from burstlane.clouds.gangs import LaunchPendingError
from burstlane.control.clock import Clock
from burstlane.db.inbox import Inbox
from burstlane.model.events import Event

Call = Callable[[], Sequence[Event]]

_FIRST_RETRY_S = 0.5
_MAX_RETRY_S = 30

log = logging.getLogger(__name__)


@dataclass
class _Pending:
    """This is a call that has no answer yet. Its `future` is None while it waits for a retry."""

    pool: str
    call: Call
    retry: bool
    remember: bool
    future: Future[None] | None = None
    failures: int = 0
    retry_at: float = 0
    error: str | None = None


class Calls:
    """This class runs calls in named queues, and puts the events they return in the inbox.

    Each pool has a queue, whose calls run one at a time and in order. So a listing that was asked
    for before a launch can't show that launch.
    """

    def __init__(
        self,
        inbox: Inbox,
        clock: Clock,
        new_executor: Callable[[], Executor],
        wake: Callable[[], None],
        epoch: int | None = None,
    ) -> None:
        self._epoch = epoch
        self._inbox, self._clock, self._new_executor, self._wake = inbox, clock, new_executor, wake
        self._executors: dict[str, Executor] = {}
        self._pending: dict[Hashable, _Pending] = {}
        self._answered: set[Hashable] = set()
        self.heard_at: dict[str, float] = {}  # each pool's last answer, in monotonic time

    def once(
        self,
        key: Hashable,
        pool: str,
        make: Callable[[], Call],
        *,
        retry: bool = True,
        remember: bool = True,
    ) -> None:
        """Send the call that `make` returns, unless one with this key is pending or answered.

        Without `retry`, a failed call is dropped, and the caller asks again with what is true by
        then. Without `remember`, the key is free again as soon as it is answered.
        """
        if key not in self._pending and key not in self._answered:
            self._pending[key] = pending = _Pending(pool, make(), retry, remember)
            self._send(pending)

    def tell(self, events: Sequence[Event]) -> None:
        """Record news from a call that has no answer yet. Any thread may do so."""
        self._inbox.append_answer(lambda: events, self._epoch)

    def is_pending(self, key: Hashable) -> bool:
        return key in self._pending

    def is_answered(self, key: Hashable) -> bool:
        return key in self._answered

    def error_of(self, key: Hashable) -> str | None:
        """Return why a call that is still being retried last failed."""
        return self._pending[key].error if key in self._pending else None

    def forget(self, *keys: Hashable) -> None:
        """Stop retrying these calls, and free their keys."""
        for key in keys:
            self._pending.pop(key, None)
            self._answered.discard(key)

    def collect(self) -> float | None:
        """Take in answers and send retries. Return the monotonic time of the next retry."""
        now = self._clock.monotonic()
        for key, pending in list(self._pending.items()):
            if pending.future is None and now >= pending.retry_at:
                self._send(pending)
            if pending.future is None or not pending.future.done():
                continue
            if (error := pending.future.exception()) is None:
                if pending.remember:
                    self._answered.add(key)
                self.heard_at[pending.pool] = now
                del self._pending[key]
                continue
            if isinstance(error, LaunchPendingError):
                pending.future, pending.retry_at = None, now + error.retry_s
                continue
            log.warning(
                "%s in pool %s failed, and will be tried again: %r", key, pending.pool, error
            )
            if not pending.retry:
                del self._pending[key]
                continue
            pending.retry_at = now + min(
                _FIRST_RETRY_S * 2 ** min(pending.failures, 10), _MAX_RETRY_S
            )
            pending.error = str(error) or repr(error)
            pending.future, pending.failures = None, pending.failures + 1
        return min(
            (pending.retry_at for pending in self._pending.values() if not pending.future),
            default=None,
        )

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(cancel_futures=True)

    def _send(self, pending: _Pending) -> None:
        def answer() -> None:
            self._inbox.append_answer(pending.call, self._epoch)

        if pending.pool not in self._executors:
            self._executors[pending.pool] = self._new_executor()
        pending.future = self._executors[pending.pool].submit(answer)
        pending.future.add_done_callback(lambda _: self._wake())
