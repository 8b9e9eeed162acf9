"""Follows the path that a pool's data takes: where its buckets really are, and who copies to it.

Restricted data may use a pool only if that whole path lies inside its tiers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from burstlane.model.config.config import Config
from burstlane.model.config.stores import BucketLocation
from burstlane.model.fleet import Fleet

_UNASKED = BucketLocation(problem="it has not been asked yet")


def with_findings(fleet: Fleet, places: Mapping[str, Any], failed: Mapping[str, str]) -> Fleet:
    """Return the fleet with the buckets' stored locations and the checks that have failed."""
    if not (places or failed or fleet.places or fleet.failed):
        return fleet
    found = {key: BucketLocation(*stored) for key, stored in places.items()}
    return replace(fleet, places=found, failed=dict(failed))


def data_path_refusal(fleet: Fleet, tiers: Sequence[str], pool: str) -> str | None:
    """Return why work that these tiers bind may not use the pool, or None if it may."""
    for key, detail in fleet.failed.items():
        name, _, check = key.partition("/")
        if name == pool:
            return (
                f"its {check} check has failed, so it takes no restricted data until "
                f"`burstlane doctor` passes: {detail}"
            )
    return misplaced_bucket(fleet, tiers, None) or misplaced_bucket(fleet, tiers, pool)


def misplaced_bucket(fleet: Fleet, tiers: Sequence[str], pool: str | None) -> str | None:
    """Return why the pool's bucket, or with no pool the server's, may not hold such data."""
    config = fleet.config
    if pool is None:
        url = config.server.store if config.server else None
        place = fleet.places.get(url or "")  # Only a cloud's bucket has one.
    else:
        store = config.pools[pool].store
        url, place = store.url if store else None, bucket_location_of(fleet, pool)
    if place is None:
        return None
    # A tier that lists the pool vouches for a bucket in the pool's own country, and no further.
    beside = (
        pool if pool and place.country and place.country == config.pools[pool].country else None
    )
    broken = [
        tier for tier in tiers if not config.inside(tier, place.country, place.on_prem, beside)
    ]
    return f"the store {url} is {place}, outside tier {', '.join(broken)}" if broken else None


def bucket_location_of(fleet: Fleet, pool: str) -> BucketLocation | None:
    """Return where the pool's bucket is, as stated or as its cloud said, or None if it has none."""
    store = fleet.config.pools[pool].store
    if store and (store.country or store.on_prem):
        return BucketLocation("", store.country, store.on_prem)
    return fleet.places.get(store.key, _UNASKED) if store else None


def sends_home(config: Config, pool: str) -> bool:
    """Return whether all that the pool's work stores leaves the cloud at once, for the server."""
    has_bucket = config.pools[pool].store or "://" in (
        (config.server and config.server.store) or ""
    )
    return config.pools[pool].linked and not has_bucket


def is_copied_by_server(config: Config, pool: str) -> bool:
    """Return whether the pool's nodes get datasets from a copy that the server puts in a store."""
    return config.pools[pool].store is not None or config.pools[pool].linked


def copy_key(config: Config, pool: str, dataset: str) -> str:
    """Return the key of a pool's copy of a dataset. Pools with one bucket share the first's key."""
    if store := config.pools[pool].store:
        pool = next(
            name
            for name, other in config.pools.items()
            if other.store and other.store.key == store.key
        )
    return f"{pool}/{dataset}"


def is_read_in_place(config: Config, dataset: str) -> bool:
    return dataset in config.datasets and config.datasets[dataset].in_place
