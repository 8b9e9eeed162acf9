"""This module opens a pool's bucket, and asks its cloud where it really is.

A bucket's name and the config prove nothing about its place. Each kind of bucket has a `Locate` and
an `Options` function in its provider's folder, which the provider's descriptor names.
"""

import re
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, TypeVar

from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool, Pool
from burstlane.model.config.stores import BucketLocation, PoolStore
from burstlane.model.errors import BurstlaneError
from burstlane.model.providers.built_in import BUCKET_KINDS, BUCKET_PROVIDERS
from burstlane.system import http

_Pool = TypeVar("_Pool", bound=CloudPool)

# It is given the config and the store, and returns the regions that hold the bucket's data.
Locate = Callable[[Config, PoolStore], list[str]]
# It is given a pool, its store, and the bucket's region if that is known. It returns the options of
# a `BucketStore`, and calls nothing. Left to itself, obstore knows only some kinds of login and can
# sign with fewer still, so the options bring the login that rents the pool's machines.
Options = Callable[[Pool, PoolStore, str], dict[str, Any]]


def locate(config: Config, store: PoolStore) -> BucketLocation:
    """Return where a bucket is. This never raises: one that can't be found is in no country."""
    if store.is_own_server:
        return BucketLocation("", store.country, store.on_prem)
    regions_of: Locate = resolve_name(BUCKET_KINDS[store.scheme].locate)
    try:
        regions = regions_of(config, store)
    except (BurstlaneError, *http.REQUEST_ERRORS, LookupError, ImportError) as error:
        return BucketLocation(problem=str(error)[:300] or type(error).__name__)
    regions = [re.sub(r"[^a-z0-9-]", "", region.lower())[:60] for region in regions]
    countries = {BUCKET_PROVIDERS[store.scheme].regions.get(region) for region in regions}
    return BucketLocation("+".join(regions), countries.pop() if len(countries) == 1 else None)


def options_for(pool: Pool, store: PoolStore, region: str) -> dict[str, Any]:
    """Return the options with which a `BucketStore` opens the pool's store and signs for it."""
    options: Options = resolve_name(BUCKET_KINDS[store.scheme].options)
    plain_http = {"allow_http": store.endpoint.startswith("http:")} if store.endpoint else {}
    return plain_http | options(pool, store, region)


def pools_that_can_ask(
    config: Config, store: PoolStore, pool_type: type[_Pool]
) -> list[tuple[str, _Pool]]:
    """Return the names and settings of a provider's pools, best first for asking about a store.

    Those that use the store come first, because theirs is the account that holds it.
    """
    return sorted(config.pools_of(pool_type).items(), key=lambda named: named[1].store != store)


def pool_that_asks(config: Config, store: PoolStore, pool_type: type[_Pool]) -> tuple[str, _Pool]:
    """Return the pool whose login asks about a store. Raise BurstlaneError if there is none."""
    if not (pools := pools_that_can_ask(config, store, pool_type)):
        raise BurstlaneError(f"it takes a pool on {pool_type.provider.name} to ask")
    return pools[0]
