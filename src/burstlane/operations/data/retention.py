"""Carrying out `retention`. The loop writes down what has expired; another thread deletes it."""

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
from burstlane.policy.transitions.apply import State
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import StorageError, Store

log = logging.getLogger(__name__)

RunOnLoop = Callable[[Callable[[Controller], bool]], bool]
# So that the loop is held up for no more than a moment.
_AT_ONCE = 100


class Expirer:
    def __init__(self, database: Database, ask: RunOnLoop, clock: Clock) -> None:
        """`ask` runs a function on the loop's thread."""
        self._database, self._ask, self._clock = database, ask, clock
        self._origin = clock.now() - clock.monotonic()

    def run_round(self, stores: Stores) -> None:
        """What can't be deleted now is left for the next round."""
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
        for first in range(0, len(due), _AT_ONCE):
            if not self._write(partial(_mark, due[first : first + _AT_ONCE], now)):
                return
        with self._database.reading() as connection:
            undeleted = list(expiries.undeleted(connection).items())
        for first in range(0, len(undeleted), _AT_ONCE):
            done = [it for it in undeleted[first : first + _AT_ONCE] if self._delete(stores, *it)]
            if not self._write(partial(_finish, done)):
                return

    def _write(self, write: Callable[[Connection, State], None]) -> bool:
        """False, and nothing is written, on a standby and while paused after a restore."""

        def on_the_loop(controller: Controller) -> bool:
            if controller.epoch is None or not controller.acts:
                return False
            with self._database.leading(controller.epoch) as connection:
                write(connection, controller.state)
            return True

        return self._ask(on_the_loop)

    def _delete(self, stores: Stores, workload: str, parts: list[Part]) -> bool:
        attempts = self._attempts(workload)
        with self._database.reading() as connection:
            job = queries.find_workload(connection, workload).job
        # A task that never ran may still have been given a copy of another job's checkpoints.
        given = range(job.spec.task_count if job.continues.checkpoints_of else 0)
        tasks = {attempt.task for attempt in attempts} | {f"{workload}.{index}" for index in given}
        folders: dict[Part, set[str]] = {
            "logs": {keys.logs_key(workload)},
            "checkpoints": set(map(keys.checkpoints_key, tasks)),
            "outputs": {keys.outputs_key(it.id) for it in attempts},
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
        """A service may never end. The logs that are left show what is still to be done."""
        old = [it for it in self._attempts(service) if it.ended_at and it.ended_at <= now - period]
        logs = keys.logs_key(service)
        streams = {keys.log_stream(it.id, rank) for it in old for rank in range(len(it.slots))}
        found = [
            (store, stream)
            for store in (_stores_of(stores, old) if old else ())
            for stream in streams & {it.key.split("/")[2] for it in store.list(logs)}
        ]

        def note(connection: Connection, state: State) -> None:
            job = queries.find_workload(connection, service).job
            message = f"{len(found)} of the logs of {job.name}'s ended replicas expired"
            audit_log.record(connection, "expire", message, at=now, team=job.team, workload=job.id)

        if found and self._write(note):
            for store, stream in found:
                _delete_folder(store, f"{logs}/{stream}")

    def _attempts(self, workload: str) -> list[Attempt]:
        with self._database.reading() as connection:
            return queries.attempts_of(connection, [workload])[workload]


def _mark(ids: Sequence[str], now: float, connection: Connection, state: State) -> None:
    live = (it.job for it in state.workloads.values())
    expiries.mark(connection, ids, state.fleet.config.retention, now, live)


def _finish(done: list[tuple[str, list[Part]]], connection: Connection, _: State) -> None:
    for workload, parts in done:
        expiries.finish(connection, workload, parts)


def _stores_of(
    stores: Stores, attempts: list[Attempt], inherited: Sequence[str] = ()
) -> list[Store]:
    pools, used = stores.config.pools, {it.pool for it in attempts} | set(inherited)
    own = (stores.of_pool(name) for name, it in pools.items() if it.store and name in used)
    return [stores.base, *own]


def _delete_folder(store: Store, key: str) -> None:
    if not isinstance(store, FolderStore):
        for entry in store.list(key):
            store.delete(entry.key)
        return
    # With its empty folders and half-written files, and following none of a job's links.
    folder = store.root / key
    try:
        with suppress(FileNotFoundError):
            folder.unlink() if folder.is_symlink() else shutil.rmtree(folder)
    except OSError as error:
        raise StorageError(f"Could not delete {folder}: {error}. Check its permissions.") from error
