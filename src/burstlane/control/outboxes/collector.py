"""This module decides when outboxes are taken in, and clears away those of no more use."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from functools import partial

from burstlane.control.outboxes.outbox import Outbox, OutboxIndex, delete_all
from burstlane.control.stores.grants import grant_for
from burstlane.control.stores.pool_stores import Stores
from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.model.errors import NotFoundError
from burstlane.model.fleet import Fleet
from burstlane.model.roles import ForbiddenError
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.outbox import OUTBOXES
from burstlane.storage.store import StorageError

# Copying a large checkpoint takes longer than a caller may be held up, so callers ask again.
_HAND_IN_WAIT_S, _ENDING_WAIT_S = 2, 0.5
_MAX_REMEMBERED = 10_000
_LOCKS = 64


class Outboxes:
    """This class takes outboxes in on background threads, while callers ask whether it is done."""

    def __init__(
        self, database: Database, stores: Callable[[], Stores], fleet: Callable[[], Fleet]
    ) -> None:
        self._database, self._stores, self._fleet = database, stores, fleet
        self._lock = threading.Lock()
        self._work: dict[tuple[object, ...], Future[None]] = {}
        self._failures: dict[str, str] = {}  # It has each run's last error.
        # One outbox is taken in by one thread at a time.
        self._outbox_locks = [threading.Lock() for _ in range(_LOCKS)]

    def hand_in(self, outbox: Outbox, index: OutboxIndex) -> bool:
        """Take in a running member's outbox, and return whether that has been done."""

        def take() -> None:
            with self._lock_of(outbox):
                outbox.take(index)

        return self._is_done((outbox.key, index.version), take, _HAND_IN_WAIT_S)

    def collect(self, pool: str, attempt: str, run: str, ranks: Collection[int]) -> bool:
        """Take in what these ended members left, and return whether that has been done.

        Until then their attempt must not be judged: its result may be there, and its successor
        would start from an older checkpoint. Raises StorageError, or as `Outbox.take` does.
        """
        stores = self._stores()
        config = stores.config
        if not ranks or pool not in config.pools or not config.signs_for(pool):
            return True
        if not (config.pools[pool].store or isinstance(stores.base, BucketStore)):
            return True
        take = partial(self._take_the_rest, stores, pool, attempt, run, ranks)
        try:
            is_done = self._is_done((attempt, run, *ranks), take, _ENDING_WAIT_S)
        except StorageError as error:
            self._failures[run] = str(error)
            raise
        # The error is repeated during a retry, so that the caller's deadline keeps running.
        if not is_done and run in self._failures:
            raise StorageError(self._failures[run])
        self._failures.pop(run, None)
        return is_done

    def clear_away(self) -> None:
        """Delete what ended attempts left: spare slots, and whatever they wrote too late."""
        stores = self._stores()
        buckets = [stores.of_pool(name) for name, pool in stores.config.pools.items() if pool.store]
        buckets += [stores.base] if isinstance(stores.base, BucketStore) else []
        for bucket in dict.fromkeys(buckets):
            by_attempt: defaultdict[str, list[str]] = defaultdict(list)
            for entry in bucket.list(OUTBOXES):
                by_attempt[entry.key.split("/")[1]].append(entry.key)
            for attempt, keys in by_attempt.items():
                with self._database.reading() as connection:
                    known = queries.find_attempt(connection, attempt)
                # One that is unknown may be another installation's, or newer than a backup.
                if known and known.outcome is not None:
                    delete_all(bucket, keys)

    def _take_the_rest(
        self, stores: Stores, pool: str, attempt: str, run: str, ranks: Collection[int]
    ) -> None:
        try:
            with self._database.reading() as connection:
                grant = grant_for(connection, self._fleet(), stores, pool, attempt, run)
        except (ForbiddenError, NotFoundError):
            return  # It has been judged already, so nothing of it counts any more.
        for outbox in (Outbox(grant, attempt, run, rank) for rank in ranks):
            with self._lock_of(outbox):
                outbox.take_the_rest()

    def _lock_of(self, outbox: Outbox) -> threading.Lock:
        return self._outbox_locks[hash(outbox.key) % _LOCKS]

    def _is_done(self, name: tuple[object, ...], work: Callable[[], None], wait_s: float) -> bool:
        """Start the work if it is new, and return whether it finishes within `wait_s`."""
        with self._lock:
            is_new = name not in self._work
            if is_new and len(self._work) >= _MAX_REMEMBERED:
                del self._work[next(iter(self._work))]
            outcome = self._work.setdefault(name, Future())
        if is_new:
            threading.Thread(target=_run, args=(work, outcome), daemon=True).start()
        if not wait([outcome], wait_s).done:
            return False
        with self._lock:
            self._work.pop(name, None)
        outcome.result()
        return True


def _run(work: Callable[[], None], outcome: Future[None]) -> None:
    try:
        work()
    except Exception as error:  # Whoever asks next is told.
        outcome.set_exception(error)
    else:
        outcome.set_result(None)
