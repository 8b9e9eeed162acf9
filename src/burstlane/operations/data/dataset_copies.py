"""This module copies datasets to pools when they are needed there, and deletes unused copies."""

import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

from burstlane.control.stores.pool_stores import Stores, as_found
from burstlane.db import queries
from burstlane.db.database import Database
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config, is_url
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import CopyDeleted
from burstlane.model.fleet import Fleet
from burstlane.model.tiers import OPEN
from burstlane.model.units import format_duration
from burstlane.policy.eligibility.data_paths import bucket_location_of, copy_key, misplaced_bucket
from burstlane.policy.eligibility.residency import with_those_inside
from burstlane.policy.state import topics
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.store import Store
from burstlane.storage.trees.datasets import dataset_key, delete_copy, upload

_MAX_WAITING = 100_000


class Copier:
    """The copier uploads on background threads, with one at a time working on each copy."""

    def __init__(self, database: Database, home: AppFolder) -> None:
        self._database, self._home = database, home
        self._lock = threading.Lock()
        self._working_on: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._latest: dict[str, Future[None]] = {}
        self._awaited: dict[tuple[str, str], Future[None]] = {}

    def is_ready(self, stores: Stores, pool: str, dataset: str, attempt: str) -> bool:
        """Start bringing the pool's copy up to date for an attempt, and return whether it is.

        Each attempt has the copy compared with its source. Raises InputError if it can't be made.
        """
        key = _stored_as(stores.config, pool, dataset)
        with self._lock:
            if (attempt, key) not in self._awaited:
                # One that has begun may have read the source before it last changed.
                if (latest := self._latest.get(key)) is None or latest.running() or latest.done():
                    self._latest[key] = self._start(stores, pool, dataset, self._working_on[key])
                if len(self._awaited) >= _MAX_WAITING:
                    del self._awaited[next(iter(self._awaited))]
                self._awaited[attempt, key] = self._latest[key]
            copying = self._awaited[attempt, key]
        if copying.done() and (error := copying.exception()):
            raise InputError(f"dataset {dataset!r} could not be copied to {pool}: {error}")
        return copying.done()

    def delete_expired(self, stores: Stores, now: float) -> Iterator[CopyDeleted | BurstlaneError]:
        """Delete the expired copies, and yield an event or an error for each.

        One that is in use stays, and so does one that can't be deleted, for the next round.
        """
        config = stores.config
        for key, why in self._expired(config, now).items():
            pool, _, dataset = key.partition("/")
            with self._lock:
                working = self._working_on[_stored_as(config, pool, dataset)]
            try:
                with working:
                    if key not in self._expired(config, now):
                        continue
                    if config.pools[pool].store:
                        delete_copy(stores.of_pool(pool), dataset)
                    elif config.pools[pool].linked and not self._is_shared(config, key, now):
                        delete_copy(stores.base, dataset)
                    for name in config.pools:  # The local engine's own copies.
                        if copy_key(config, name, dataset) == _current_key(config, key):
                            folder = Path(self._home.path, "datasets", name, dataset)
                            shutil.rmtree(folder, ignore_errors=True)
            except BurstlaneError as error:
                yield error
            else:
                yield CopyDeleted(now, pool, dataset, why)

    def _is_shared(self, config: Config, key: str, now: float) -> bool:
        """Return whether another pool keeps using the same copy in the server's store."""
        pool, _, dataset = key.partition("/")
        with self._database.reading() as connection:
            copies = queries.facts_on(connection, topics.COPIES)
        kept = copies.keys() - self._expired(config, now)
        return any(
            f"{name}/{dataset}" in kept
            for name in config.pools
            if _stored_as(config, name, dataset) == _stored_as(config, pool, dataset)
        )

    def _expired(self, config: Config, now: float) -> dict[str, str]:
        """Return why each copy that no live attempt uses is to be deleted, by its key."""
        with self._database.reading() as connection:
            copies = queries.facts_on(connection, topics.COPIES)
            expired = copies_to_delete(as_found(connection, Fleet(config)), copies, now)
            live = queries.live_attempts(connection) if expired else ()
            used = {
                copy_key(config, attempt.pool, staging.given)
                for _, attempt in live
                for staging in attempt.stagings
            }
        return {key: why for key, why in expired.items() if _current_key(config, key) not in used}

    def _start(self, stores: Stores, pool: str, name: str, working: threading.Lock) -> Future[None]:
        """Start an upload on a thread of its own, once `working` is free."""
        done: Future[None] = Future()

        def copy() -> None:
            try:
                with working:
                    done.set_running_or_notify_cancel()
                    upload(_store_for(stores, pool), name, source_of(stores.config, name))
            except Exception as error:  # The attempt that waits for it reports it.
                done.set_exception(error)
            else:
                done.set_result(None)

        threading.Thread(target=copy, daemon=True).start()
        return done


def _stored_as(config: Config, pool: str, dataset: str) -> str:
    """Return a key for the stored copy. Direct pools with no bucket share one, on the server."""
    settings = config.pools[pool]
    return (
        f"/{dataset}" if settings.linked and not settings.store else copy_key(config, pool, dataset)
    )


def _store_for(stores: Stores, pool: str) -> Store:
    if stores.config.pools[pool].store:
        return stores.of_pool(pool)
    if isinstance(stores.base, FolderStore):  # A cluster's users can pass through its folder.
        stores.base.root.mkdir(parents=True, exist_ok=True)
        (stores.base.root / dataset_key("")).mkdir(0o700, exist_ok=True)
    return stores.base


def source_of(config: Config, dataset: str) -> Path:
    """Return a copy of the dataset that the server can read, or raise InputError."""
    paths = [Path(copy) for copy in config.datasets[dataset].copies.values() if not is_url(copy)]
    if found := next((path for path in paths if path.exists()), None):
        return found
    raise InputError(
        f"the server sees none of its copies ({', '.join(map(str, paths))}). Mount one on the "
        "server's machine, or set the dataset's `in_place`."
    )


def copies_to_delete(fleet: Fleet, copies: Mapping[str, float], now: float) -> dict[str, str]:
    """Return why each copy is to be deleted, by key. `copies` has when each was last used."""
    reasons = {key: _reason_to_delete(fleet, key, now - used_at) for key, used_at in copies.items()}
    kept = {_current_key(fleet.config, key) for key, why in reasons.items() if not why}
    return {
        key: why
        for key, why in reasons.items()
        if why and _current_key(fleet.config, key) not in kept
    }


def _current_key(config: Config, key: str) -> str:
    """Return a copy's key under this config.

    A reload may have put another pool first among those that share the bucket.
    """
    pool, _, dataset = key.partition("/")
    return copy_key(config, pool, dataset) if pool in config.pools else key


def _reason_to_delete(fleet: Fleet, key: str, unused_s: float) -> str | None:
    """Return why a copy is to be deleted, or None if it stays."""
    config, (name, _, dataset) = fleet.config, key.partition("/")
    pool, settings = config.pools.get(name), config.datasets.get(dataset)
    # A copy on a cluster's own nodes is out of the server's reach.
    if pool is None or (pool.owned and pool.shared and not pool.store):
        return None
    if settings is None:
        return "the dataset has left the config"
    if settings.in_place:
        return "the dataset is now read in place"
    key = _current_key(config, key)
    sharing = [other for other in config.pools if copy_key(config, other, dataset) == key]
    is_located = (place := bucket_location_of(fleet, name)) is not None and not place.problem
    tiers = sorted({config.datasets[inner].tier for inner in with_those_inside(config, [dataset])})
    if all(
        config.tiers_broken(tiers, other) or (is_located and misplaced_bucket(fleet, tiers, other))
        for other in sharing
    ):
        return f"it is outside tier {', '.join(tier for tier in tiers if tier != OPEN)}"
    expired = unused_s >= settings.keep_copies
    return (
        f"no work has started on it for {format_duration(settings.keep_copies)}"
        if expired
        else None
    )
