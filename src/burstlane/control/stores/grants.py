"""This module says what one attempt may read and write in the stores, and for how long."""

import re
from dataclasses import dataclass

from sqlalchemy import Connection

from burstlane.control.stores.byte_counts import Sender
from burstlane.control.stores.pool_stores import Stores, as_found
from burstlane.control.stores.store_access import pools_used
from burstlane.db import queries
from burstlane.db.books.dataset_locations import DatasetLocation
from burstlane.model import keys
from burstlane.model.fleet import Fleet
from burstlane.model.roles import ForbiddenError
from burstlane.policy.eligibility.data_paths import (
    bucket_location_of,
    is_copied_by_server,
    is_read_in_place,
    misplaced_bucket,
    sends_home,
)
from burstlane.policy.eligibility.permissions import may_read
from burstlane.policy.eligibility.residency import datasets_given, tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.backends.layered import LayeredStore
from burstlane.storage.store import check_key
from burstlane.storage.trees.datasets import dataset_key

# Anybody who knows a digest may read it, as in a shared folder. Nobody may list them.
_CODE = re.compile(r"code/[0-9a-f]{64}\.tar\.gz")


@dataclass(frozen=True)
class StoreGrant:
    """A grant lists the keys that one attempt may use. `no_writing` says why it may write none."""

    workload: str
    store: LayeredStore
    # These two hold the prefixes of keys.
    writable: tuple[str, ...]
    readable: tuple[str, ...]
    datasets: tuple[str, ...]  # that it may have copied to its pool's store
    no_writing: str | None
    dataset_locations: tuple[DatasetLocation, ...]  # of what it writes, for `audit residency`
    sender: Sender | None = None  # if what it writes leaves a cloud, and is paid for

    @property
    def bucket(self) -> BucketStore | None:
        """Return the bucket to which the attempt's bulk goes, if it goes to one."""
        target = self.store.target(keys.logs_key(self.workload))
        return target if isinstance(target, BucketStore) else None

    def require_read(self, key: str) -> None:
        if not (f"{check_key(key)}/".startswith(self.readable) or _CODE.fullmatch(key)):
            raise ForbiddenError(f"{key[:200]} is not this job's to read.")

    def require_write(self, key: str) -> None:
        if not check_key(key).startswith(self.writable):
            raise ForbiddenError(f"{key[:200]} is not this attempt's to write.")
        if self.no_writing:
            raise ForbiddenError(f"Nothing may be written: {self.no_writing}.")


def grant_for(
    connection: Connection, fleet: Fleet, stores: Stores, pool: str, attempt: str, run: str
) -> StoreGrant:
    """Return an attempt's grant, or raise ForbiddenError if the attempt is over.

    The server itself put `pool`, `attempt` and `run` in the attempt's token, so they can be
    trusted.
    """
    config, task = stores.config, attempt.rpartition(".")[0]
    workload = queries.find_workload(connection, attempt.partition(".")[0])
    job, known = workload.job, queries.find_attempt(connection, attempt)  # A ticket has none yet.
    over = known is not None and (known.outcome is not None or known.pool != pool)
    if workload.ended_at is not None or over or pool not in config.pools:
        raise ForbiddenError(f"Attempt {attempt} is over, and so is its access to the store.")
    fleet, scheduling_class = as_found(connection, fleet), scheduling_class_of(job)
    given = tuple(staging.given for staging in known.stagings) if known else None
    given = datasets_given(config, scheduling_class, pool) if given is None else given
    tiers = tiers_of(config, scheduling_class, given)
    copied = tuple(
        name
        for name in given
        if is_copied_by_server(config, pool) and name in config.datasets
        if may_read(config, job.team, name) and not is_read_in_place(config, name)
    )
    stream = keys.log_stream(attempt, 0).removesuffix("0")
    writable = (
        f"{keys.checkpoints_key(task)}/",
        f"{keys.outputs_key(attempt)}/",
        f"{keys.run_key(run)}/",
        f"{keys.logs_key(job.id)}/{stream}",
        f"results/{job.id}/{stream}",
    )
    stages = [queries.find_workload(connection, earlier).job for earlier in job.after]
    inputs = {name for stage in stages for name in (stage.id, *stage.continues.kept_jobs)}
    readable = (
        *writable,
        *(keys.outputs_key(f"{earlier}.") for earlier in sorted(inputs)),
        *(f"{dataset_key(name)}/" for name in copied),
    )
    dataset_locations: tuple[DatasetLocation, ...] = ()
    if (store := config.pools[pool].store) and (place := bucket_location_of(fleet, pool)):
        where = (pool, place.region, place.country or "", place.on_prem, store.url, job.team)
        names = sorted({*given, *job.inherited_datasets})
        dataset_locations = tuple(DatasetLocation(name, "stored", *where) for name in names)
    sender = None
    if known and sends_home(config, pool):
        sender = Sender(attempt, job.team, job.spec.type, pool, known.market)
    return StoreGrant(
        job.id,
        stores.for_attempt(pool, pools_used(connection, config, job)),
        writable,
        readable,
        copied,
        misplaced_bucket(fleet, tiers, None) or misplaced_bucket(fleet, tiers, pool),
        dataset_locations,
        sender,
    )
