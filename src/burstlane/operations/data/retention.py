"""This module carries out `retention`.

The loop's thread writes down what has expired, and another thread deletes it.
"""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from sqlalchemy import Connection

from burstlane.control.clock import Clock
from burstlane.control.controller import Controller
from burstlane.control.stores.pool_stores import Stores
from burstlane.db import expiries, queries
from burstlane.db.books import audit_log
from burstlane.db.database import Database
from burstlane.model import keys
from burstlane.model.config.retention import Part
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.view import StateView
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import StorageError, Store

log = logging.getLogger(__name__)

RunOnLoop = Callable[[Callable[[Controller], bool]], bool]
# Batches are small, so that the loop is held up for no more than a moment.
_BATCH_SIZE = 100


class Expirer:
    """The expirer deletes ended workloads' logs, checkpoints, outputs and records."""

    def __init__(self, database: Database, run_on_loop: RunOnLoop, clock: Clock) -> None:
        """`run_on_loop` runs a function on the loop's thread."""
        self._database, self._run_on_loop, self._clock = database, run_on_loop, clock
        self._origin = clock.now() - clock.monotonic()

    def run_round(self, stores: Stores) -> None:
        """Mark what is due and delete its files. What can't be deleted waits for the next round."""
        # A clock that is set forward by mistake must not age everything at once.
        now = min(self._clock.now(), self._origin + self._clock.monotonic())
        with self._database.reading() as connection:
            due = expiries.due(connection, stores.config.retention, now)
            services = queries.live_services(connection)
        if period := stores.config.retention.period("logs"):
            for service in services:
                try:
                    self._delete_replicas_logs(stores, service, now, period)
                except StorageError as error:
                    log.warning("Old logs of %s stay for now: %s", services[service], error)
        for first in range(0, len(due), _BATCH_SIZE):
            if not self._write(partial(_mark, due[first : first + _BATCH_SIZE], now)):
                return
        with self._database.reading() as connection:
            undeleted = list(expiries.undeleted(connection).items())
        for first in range(0, len(undeleted), _BATCH_SIZE):
            done = [
                expired
                for expired in undeleted[first : first + _BATCH_SIZE]
                if self._delete(stores, *expired)
            ]
            if not self._write(partial(_finish, done)):
                return

    def _write(self, write: Callable[[Connection, StateView], None]) -> bool:
        """Run a write on the loop's thread, and return whether it was run.

        It is not run on a standby, nor while paused after a restore.
        """

        def on_the_loop(controller: Controller) -> bool:
            if controller.epoch is None or not controller.acts:
                return False
            with self._database.leading(controller.epoch) as connection:
                write(connection, controller.state)
            return True

        return self._run_on_loop(on_the_loop)

    def _delete(self, stores: Stores, workload: str, parts: list[Part]) -> bool:
        """Delete these parts of a workload from every store, and return whether that succeeded."""
        attempts = self._attempts(workload)
        with self._database.reading() as connection:
            job = queries.find_workload(connection, workload).job
        # A task that never ran may still have been given a copy of another job's checkpoints.
        given = range(job.spec.task_count if job.continues.checkpoints_of else 0)
        tasks = {attempt.task for attempt in attempts} | {f"{workload}.{index}" for index in given}
        folders: dict[Part, set[str]] = {
            "logs": {keys.logs_key(workload)},
            "checkpoints": set(map(keys.checkpoints_key, tasks)),
            "outputs": {keys.outputs_key(attempt.id) for attempt in attempts},
        }
        try:
            for store in _stores_of(stores, attempts, job.continues.pools):
                for key in (key for part in parts for key in folders.get(part, ())):
                    _delete_folder(store, key)
        except StorageError as error:
            log.warning("Expired files of workload %s stay for now: %s", workload, error)
            return False
        return True

    def _delete_replicas_logs(
        self, stores: Stores, service: str, now: float, period: float
    ) -> None:
        """Delete the logs of a service's replicas that ended over `period` ago.

        A service may never end. Nothing is marked: the logs that are left show what is still to do.
        """
        old = [
            attempt
            for attempt in self._attempts(service)
            if attempt.ended_at and attempt.ended_at <= now - period
        ]
        logs = keys.logs_key(service)
        streams = {
            keys.log_stream(attempt.id, rank)
            for attempt in old
            for rank in range(len(attempt.slots))
        }
        found = [
            (store, stream)
            for store in (_stores_of(stores, old) if old else ())
            for stream in streams & {entry.key.split("/")[2] for entry in store.list(logs)}
        ]

        def note(connection: Connection, state: StateView) -> None:
            job = queries.find_workload(connection, service).job
            message = f"{len(found)} of the logs of {job.name}'s ended replicas expired"
            audit_log.record(connection, "expire", message, at=now, team=job.team, workload=job.id)

        if found and self._write(note):
            for store, stream in found:
                _delete_folder(store, f"{logs}/{stream}")

    def _attempts(self, workload: str) -> list[Attempt]:
        with self._database.reading() as connection:
            return queries.attempts_of(connection, [workload])[workload]


def _mark(ids: Sequence[str], now: float, connection: Connection, state: StateView) -> None:
    live = (workload.job for workload in state.workloads.values())
    expiries.mark(connection, ids, state.fleet.config.retention, now, live)


def _finish(done: list[tuple[str, list[Part]]], connection: Connection, _: StateView) -> None:
    for workload, parts in done:
        expiries.finish(connection, workload, parts)


def _stores_of(
    stores: Stores, attempts: list[Attempt], inherited: Sequence[str] = ()
) -> list[Store]:
    pools, used = stores.config.pools, {attempt.pool for attempt in attempts} | set(inherited)
    own = (stores.of_pool(name) for name, pool in pools.items() if pool.store and name in used)
    return [stores.base, *own]


def _delete_folder(store: Store, key: str) -> None:
    if not isinstance(store, FolderStore):
        for entry in store.list(key):
            store.delete(entry.key)
        return
    # This takes empty folders and half-written files too, and follows none of a job's links.
    folder = store.root / key
    try:
        with suppress(FileNotFoundError):
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
    except OSError as error:
        raise StorageError(f"Could not delete {folder}: {error}. Check its permissions.") from error
