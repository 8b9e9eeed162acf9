"""This module opens every store for the server, and finds out where each is."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from sqlalchemy import Connection

from burstlane.clouds.buckets import locate, options_for
from burstlane.control.stores.confined import confined
from burstlane.control.stores.server_store import store_of, store_url
from burstlane.db import queries
from burstlane.model.app_folder import AppFolder
from burstlane.model.config.config import Config
from burstlane.model.config.stores import BucketLocation, PoolStore
from burstlane.model.fleet import Fleet
from burstlane.model.providers.built_in import BUCKET_KINDS
from burstlane.policy.eligibility.data_paths import with_findings
from burstlane.policy.state import topics
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.backends.layered import LayeredStore
from burstlane.storage.store import Store


class Stores:
    """These are the server's store and the pools' own, for one config. Making it calls nothing."""

    def __init__(self, config: Config, home: AppFolder) -> None:
        self.config, self.base = config, store_of(config, home)
        # It is spelt as in the config, which is how the policy looks up its place.
        self.base_key = store_url(config, home)
        self.places: dict[str, BucketLocation] = {}
        self._buckets: dict[tuple[str, str], BucketStore] = {}
        self.has_buckets = "://" in self.base.url or any(
            pool.store for pool in config.pools.values()
        )
        self._for_jobs = confined(self.base)

    def locate(self) -> dict[str, BucketLocation]:
        """Ask the clouds, all at once, where their buckets are. Return the answers by store key."""
        wanted = {pool.store.key: pool.store for pool in self.config.pools.values() if pool.store}
        if in_a_cloud := _in_a_cloud(self.base.url):
            wanted[self.base_key] = in_a_cloud
        if not wanted:
            return {}
        with ThreadPoolExecutor(8) as threads:
            answers = threads.map(lambda store: locate(self.config, store), wanted.values())
            found = dict(zip(wanted, answers, strict=True))
        self.places |= {key: place for key, place in found.items() if not place.problem}
        return found

    def of_pool(self, pool: str) -> BucketStore:
        store = self.config.pools[pool].store
        assert store is not None
        region = self.places.get(store.key, BucketLocation()).region
        if (store.key, region) not in self._buckets:
            url = urlsplit(store.url)
            self._buckets[store.key, region] = BucketStore(
                url.scheme,
                url.netloc,
                url.path.strip("/"),
                **options_for(self.config.pools[pool], store, region),
            )
        return self._buckets[store.key, region]

    def across(self, pools: Iterable[str]) -> Store:
        """Return the server's store, layered with these pools' own stores."""
        others = [self.of_pool(pool) for pool in pools if self.config.pools[pool].store]
        return LayeredStore(self.base, others) if others else self.base

    def for_attempt(self, pool: str, earlier: Iterable[str]) -> LayeredStore:
        """Return the store as an attempt in `pool` sees it, after others in the `earlier` pools."""
        own = self.of_pool(pool) if self.config.pools[pool].store else None
        return LayeredStore(self._for_jobs, [*map(self.of_pool, earlier)], own)


def as_found(connection: Connection, fleet: Fleet) -> Fleet:
    """Return the fleet with the bucket locations and failed checks that are stored."""
    places = queries.facts_on(connection, topics.STORE_PLACES)
    return with_findings(fleet, places, queries.facts_on(connection, topics.FAILED_CHECKS))


def _in_a_cloud(url: str) -> PoolStore | None:
    """Return the server's store as a bucket that a cloud can locate, or None if it is not one.

    At an endpoint of the operator's own, `server.country` says where the bucket is.
    """
    kind = BUCKET_KINDS.get(urlsplit(url).scheme)
    if kind is None or any(map(os.environ.get, kind.endpoint_variables)):
        return None
    account = os.environ.get(kind.account_variable) if kind.account_variable else None
    return PoolStore.model_construct(url=url, account=account)
