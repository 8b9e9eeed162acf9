"""These are the checks of `burstlane doctor` that the server does by itself. They rent nothing."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from burstlane.clouds.checks import each_with_time
from burstlane.clouds.cloud import Cloud
from burstlane.control.act.enrolment import is_bridged, is_joined
from burstlane.control.outboxes.check import try_outbox
from burstlane.control.stores.pool_stores import Stores
from burstlane.model.api.doctor import CheckView, ProbePool, finding
from burstlane.model.config.config import Config
from burstlane.model.config.pools import BurstPool, Pool
from burstlane.model.config.stores import BucketLocation
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Fleet, Offer
from burstlane.model.money import decimal_string
from burstlane.operations.data.dataset_copies import source_of
from burstlane.policy.eligibility.data_paths import is_copied_by_server, misplaced_bucket
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.store import Store
from burstlane.system import http

_STORE_FIX = "Check that it exists, and that the server may read, write, list, delete and sign."
_BRIEF_CREDENTIALS = (
    " With the server away, nodes can store there only until its temporary credentials end, often"
    " after an hour. For longer, give the store a `signer`."
)
_REGION_FIX = (
    "Give it a bucket in its own country (`burstlane export terraform` writes one), or a "
    "`country` if the store is a server of your own."
)


def of_clouds(clouds: Mapping[str, Cloud]) -> Iterator[CheckView]:
    """Run every cloud's own checks, several at once."""
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda cloud: cloud.check(), clouds.values())
        for pool, findings in zip(clouds, answers, strict=True):
            for found in findings:
                yield finding(
                    found.check, pool, found.level, found.detail, found.fix, found.seconds
                )


def timed(findings: Iterable[CheckView]) -> Iterator[CheckView]:
    """Note on each finding how long it took to make."""
    for found, seconds in each_with_time(findings):
        found["seconds"] = seconds
        yield found


def of_nodes(fleet: Fleet) -> Iterator[CheckView]:
    """Check that each engine answers, and that nodes have enough CPUs for their GPUs."""
    config = fleet.config
    for name, pool in config.pools.items():
        if name in fleet.away:
            fix = "Check the cluster, and the server's credentials for it."
            yield finding("engine", name, "failure", f"No answer: {fleet.away[name]}", fix)
        elif pool.owned:
            nodes = fleet.owned.get(name, ())
            up, fix = sum(node.up for node in nodes), "Bring the cluster's nodes up."
            detail = f"{up} of {len(nodes)} nodes are up."
            yield finding("engine", name, "ok" if up else "failure", detail, "" if up else fix)
        kept = config.reserve_in(name).cpus
        shapes = {node.id: node.shape for node in fleet.owned.get(name, ())}
        shapes |= {offer.type: offer.shape for offer in fleet.offers.get(name, ())}
        ratios = {
            label: (shape.millicpus / 1000 + kept) / shape.gpus
            for label, shape in shapes.items()
            if shape.gpus
        }
        least = config.min_cpus_per_gpu_in(name)
        if short := sorted(label for label, ratio in ratios.items() if ratio < least):
            effect = "data loading may starve their GPUs" if pool.owned else "they are never rented"
            detail = f"{', '.join(short[:5])}: under {least:g} CPUs per GPU, so {effect}."
            fix = "Use machines with more CPUs, or lower `min_cpus_per_gpu`."
            useless = not pool.owned and len(short) == len(ratios)
            yield finding("cpus-per-gpu", name, "failure" if useless else "warning", detail, fix)
        elif ratios:
            detail = f"There are at least {min(ratios.values()):.3g} CPUs per GPU."
            yield finding("cpus-per-gpu", name, "ok", detail)


def of_stores(
    fleet: Fleet, stores: Stores, places: Mapping[str, BucketLocation]
) -> Iterator[CheckView]:
    """Check that each store works, where it is, and that its pools' nodes could reach it."""
    config = fleet.config
    yield try_store(stores.base, None, signed=any(map(config.signs_for, config.pools)))
    # The controller may not have taken these answers in yet.
    fleet = replace(fleet, places={**places, **_answered(fleet.places), **_answered(places)})
    if place := places.get(stores.base_key):
        yield _region_of_server(fleet, place)
    for name, pool in config.pools.items():
        if pool.store:
            yield try_store(stores.of_pool(name), name, signed=True)
            yield _region(fleet, name, places[pool.store.key])
        elif "://" in stores.base.url and not config.signs_for(name):
            detail = "Its jobs share one way into the bucket, so each can read all of it."
            fix = "Set `server.store_access: signed`, or give the pool a `store`."
            yield finding("store-access", name, "warning", detail, fix)
        elif (
            "://" not in stores.base.url
            and is_joined(config, name)
            and not pool.sees(stores.base.url)
        ):
            detail = f"Every job there fails unless its node mounts the store, {stores.base.url}."
            fix = "Give the pool a `store`. Or mount it in `bridge.setup`, and list it in `mounts`."
            yield finding("store-access", name, "warning", detail, fix)
        # With a store of its own, a node still fetches its code from the server's.
        unlisted = stores.base_key in places or (pool.store and not pool.store.endpoint)
        if unlisted and is_joined(config, name) and not config.bridge.internet:
            detail = "Nodes with restricted data shut out the internet, and so their store."
            fix = (
                "Give the storage a private address, as `burstlane export terraform` does, or "
                "list its host or ranges in `bridge.internet`."
            )
            yield finding("store-access", name, "warning", detail, fix)
    copied = [
        name for name, dataset in config.datasets.items() if dataset.copies and not dataset.in_place
    ]
    for name in copied if any(is_copied_by_server(config, pool) for pool in config.pools) else ():
        try:
            yield finding("datasets", None, "ok", f"{name} is at {source_of(config, name)}.")
        except BurstlaneError as error:
            cause, _, fix = str(error).partition("). ")
            yield finding("datasets", None, "warning", f"{name} can't be copied: {cause}).", fix)


def probe_pools(fleet: Fleet) -> Iterator[ProbePool]:
    """Describe each pool for the command's probe jobs, with the cheapest offer that proves it."""
    config = fleet.config
    for name, pool in config.pools.items():
        home = config.pools[config.engine_pool(name)]
        offer = None if pool.owned else _offer_to_probe(pool, fleet.offers.get(name, ()))
        rents_machines = not (pool.owned or pool.rents_processes)
        yield ProbePool(
            name=name,
            engine=home.engine or _built_in_engine(pool),
            rented=not pool.owned,
            real=rents_machines,
            bridged=is_bridged(config, name) or (rents_machines and not pool.is_real_cloud),
            unprobed=_why_unprobed(config, name),
            per_user=home.runs_as_submitter,
            gpus=offer.shape.gpus if offer else 0,
            market=offer.market if offer else "auto",
            price=decimal_string(offer.price + offer.disk_price) if offer else None,
        )


def _built_in_engine(pool: Pool) -> str:
    """Return the name of what runs work in a burst pool that joins no owned one."""
    return "kubernetes" if pool.runs_in_pods else "direct" if pool.direct else "local"


def _offer_to_probe(pool: BurstPool, offers: Sequence[Offer]) -> Offer | None:
    """Return the cheapest of the offers that the pool's caps allow, on demand if possible."""
    allowed = [
        offer for offer in offers if (pool.max_gpus if offer.shape.gpus else pool.max_cpu_nodes)
    ]
    if pool.linked:  # Only a node with GPUs proves the image, the driver and their quota.
        allowed = [offer for offer in allowed if 0 < offer.shape.gpus <= pool.max_gpus] or allowed
    # On spot, a probe could fail only because the market is sold out.
    return min(allowed, key=lambda offer: (offer.market == "spot", offer.price), default=None)


def _why_unprobed(config: Config, name: str) -> str | None:
    """Return why the pool's isolation between teams needs no probe, or None if it does."""
    pool = config.pools[name]
    if len(config.team_names) < 2:
        return "There is only one team."
    if pool.is_local and not pool.isolates_attempts:
        return "It takes only admins' work, as it has no `isolation`."
    return None


def _answered(places: Mapping[str, BucketLocation]) -> dict[str, BucketLocation]:
    return {key: place for key, place in places.items() if not place.problem}


def _tiers_in_use(config: Config) -> list[str]:
    in_use = {dataset.tier for dataset in config.datasets.values()}
    return sorted(
        in_use | {team.default_tier for team in config.teams.values() if team.default_tier}
    )


def _region_of_server(fleet: Fleet, place: BucketLocation) -> CheckView:
    """Check that the server's store is inside every tier, since all work leaves files in it."""
    if problem := misplaced_bucket(fleet, _tiers_in_use(fleet.config), None):
        fix = "Move `server.store` inside every tier in use. Pools can have a `store` of their own."
        return finding("bucket-region", None, "failure", f"Such work can't run: {problem}.", fix)
    stated = fleet.config.server and fleet.config.server.country
    detail = f"The server's store is {place}."
    if place.country is None or (stated and place.country != stated):
        fix = f"Move it to a single region in {stated or 'one country'}, the server's `country`."
        return finding("bucket-region", None, "failure", detail, fix)
    return finding("bucket-region", None, "ok", detail)


def _region(fleet: Fleet, name: str, place: BucketLocation) -> CheckView:
    """Check that a pool's store is inside the pool's tiers, and in the region of its nodes."""
    config, pool = fleet.config, fleet.config.pools[name]
    tiers = [tier for tier in _tiers_in_use(config) if not config.tiers_broken([tier], name)]
    if problem := misplaced_bucket(fleet, tiers, name):
        return finding(
            "bucket-region", name, "failure", f"Its data can't go: {problem}.", _REGION_FIX
        )
    detail = f"Its store is {place}" + ("." if place.region or place.problem else ", as you state.")
    if place.country != pool.country or place.region not in ("", pool.region or place.region):
        detail += " That is not where its nodes are."
        return finding("bucket-region", name, "warning", detail, _REGION_FIX)
    return finding("bucket-region", name, "ok", detail)


def try_store(store: Store, pool: str | None, *, signed: bool) -> CheckView:
    """Write, read, list and delete an object of random bytes, which no tier binds."""
    key, data = f"doctor/{os.urandom(8).hex()}", os.urandom(32)
    caveat = ""
    try:
        store.put(key, data)
        try:
            if store.get(key) != data or store.create(key, b"again"):
                raise BurstlaneError("It gave back other bytes, or let an object be made twice.")
            if key not in (entry.key for entry in store.list("doctor")):
                raise BurstlaneError("It does not list an object that it holds.")
            if signed and isinstance(store, BucketStore):
                _try_signing(store, key)
                if try_outbox(store, key):
                    caveat = _BRIEF_CREDENTIALS
        finally:
            store.delete(key)
        if store.exists(key):
            raise BurstlaneError("It keeps an object that was deleted.")
    except (BurstlaneError, *http.REQUEST_ERRORS) as error:
        return finding("store", pool, "failure", f"{store.url}: {error}", _STORE_FIX)
    return finding("store", pool, "ok", f"{store.url} was written, read and cleared.{caveat}")


def _try_signing(store: BucketStore, key: str) -> None:
    """Write and read an object through signed URLs, as an attempt does."""
    data = os.urandom(32)
    url, headers = store.sign("PUT", key, 60)
    headers["Content-Type"] = "application/octet-stream"
    http.fetch(url, headers, data, method="PUT", timeout_s=20, use_proxy=False)
    if http.fetch(store.sign("GET", key, 60)[0], timeout_s=20, use_proxy=False) != data:
        raise BurstlaneError("What was written to a signed URL did not come back.")
