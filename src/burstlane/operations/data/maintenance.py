"""This module looks after the stores in the background: where they are, and what has expired."""

import logging
import threading
import time
from collections.abc import Callable

from burstlane.control.loop import Loop
from burstlane.control.outboxes.collector import Outboxes
from burstlane.control.stores.byte_counts import ByteCounter
from burstlane.control.stores.pool_stores import Stores
from burstlane.model.config.stores import BucketLocation
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import StoresLocated
from burstlane.operations.data.code_expiry import CodeExpirer
from burstlane.operations.data.dataset_copies import Copier
from burstlane.operations.data.retention import Expirer

log = logging.getLogger(__name__)

_ROUND_S = 30
_RELOCATE_S = 900
_EXPIRE_S = 3600


class StorageMaintenance:
    """One thread locates buckets and deletes dataset copies, and another carries out retention."""

    def __init__(
        self,
        loop: Loop,
        copier: Copier,
        expirer: Expirer,
        code_expirer: CodeExpirer,
        outboxes: Outboxes,
        counter: ByteCounter,
        stores: Callable[[], Stores],
    ) -> None:
        self._code_expirer = code_expirer
        self._outboxes, self._counter = outboxes, counter
        self._loop, self._copier, self._expirer, self._stores = loop, copier, expirer, stores
        self._reloaded = threading.Event()
        self._woken, self._stopped = threading.Event(), False
        self._locate_at = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()
        # Retention has its own thread, since its first round may take hours.
        threading.Thread(target=self._expire, daemon=True).start()

    def wake(self) -> None:
        self._woken.set()
        self._reloaded.set()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def locate(self, stores: Stores) -> dict[str, BucketLocation]:
        """Ask the clouds where the buckets are, tell the loop, and return the answers."""
        if places := stores.locate():
            self._loop.inbox.append([StoresLocated(time.time(), places)])
        unknown = any(place.problem for place in places.values())
        self._locate_at = time.monotonic() + (_ROUND_S if unknown else _RELOCATE_S)
        return places

    def _run(self) -> None:
        while True:
            lives = (dataset.keep_copies for dataset in self._stores().config.datasets.values())
            self._woken.wait(min(_ROUND_S, max(min(lives, default=_ROUND_S), 1)))
            self._woken.clear()
            if self._stopped:
                return
            try:
                self._run_round(self._stores())
            except (BurstlaneError, OSError) as error:
                log.warning("The stores could not be looked after: %s", error)

    def _expire(self) -> None:
        while not self._stopped:
            self._reloaded.clear()
            try:
                if leads := self._loop.leads:
                    self._expirer.run_round(self._stores())
                    self._clear_away(self._stores())
            except Exception as error:  # Whatever it was, there has to be a next round.
                foreseen = isinstance(error, BurstlaneError | OSError)
                log.warning("Nothing more expires for now: %s", error, exc_info=not foreseen)
            self._reloaded.wait(_EXPIRE_S if leads else _ROUND_S)

    def _clear_away(self, stores: Stores) -> None:
        period = stores.config.retention.code_period
        # No code expires while paused after a restore, when the records may lack work that uses it.
        if period and self._loop.ask(lambda controller: controller.acts):
            self._code_expirer.run_round(stores.base, period)
        self._outboxes.clear_away()

    def _run_round(self, stores: Stores) -> None:
        self._counter.report_the_rest()
        if time.monotonic() >= self._locate_at:
            self.locate(stores)
        if self._loop.leads and self._loop.ask(lambda controller: controller.acts):
            for outcome in self._copier.delete_expired(stores, time.time()):
                if isinstance(outcome, BurstlaneError):
                    log.warning("An expired copy of a dataset stays for now: %s", outcome)
                else:
                    self._loop.inbox.append([outcome])
