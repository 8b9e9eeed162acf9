"""This module records every place where a dataset, or anything made from it, has been."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from sqlalchemy import Connection, select

from burstlane.db import tables
from burstlane.db.queries import facts_on
from burstlane.db.upserts import add_up
from burstlane.model.api.books import PlaceView
from burstlane.model.api.workloads import timestamp
from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.policy.eligibility.data_paths import copy_key, is_read_in_place
from burstlane.policy.eligibility.residency import with_those_inside
from burstlane.policy.state import topics
from burstlane.policy.state.records import Attempt

_ROWS = tables.whereabouts.c


class DatasetLocation(NamedTuple):
    """A location describes its place as it was then, as a pool may be moved or removed later."""

    dataset: str
    # `copy`: the operator's own. `staged`: one that we made. `read`: work read it here.
    # `derived`: work read what was made from it. `stored`: that work's files in the store.
    form: str
    pool: str
    region: str
    country: str
    on_prem: bool
    path: str
    team: str


def of_config(config: Config) -> list[DatasetLocation]:
    """Return the locations of the copies that the config lists."""
    return [
        _in_pool(config, name, "copy", pool, "", path)
        for name, dataset in config.datasets.items()
        for pool, path in dataset.copies.items()
    ]


def of_submission(config: Config, job: Submission) -> list[DatasetLocation]:
    """Return the store as a location of each dataset that a new job inherits.

    The job's code is in the store from now on, and may have come from inside a dataset.
    """
    return [_in_store(config, name, job.team) for name in job.inherited_datasets]


def of_attempt(
    config: Config, job: Submission, attempt: Attempt, seen: Iterable[str]
) -> list[DatasetLocation]:
    """Return the locations to which an attempt brings its datasets, or files made from them.

    `seen` is what its task's earlier attempts read, which a checkpoint may hold.
    """
    pool, team = attempt.pool, job.team
    read = {staging.given for staging in attempt.stagings}
    staged = {staging.given for staging in attempt.stagings if staging.source is not None}
    staged = {name for name in staged if not is_read_in_place(config, name)}
    derived = {*job.inherited_datasets, *seen} - read
    read, staged, derived = (set(with_those_inside(config, one)) for one in (read, staged, derived))
    forms = (("read", read), ("staged", staged), ("derived", derived))
    found = [_in_pool(config, name, form, pool, team) for form, names in forms for name in names]
    return sorted(found + [_in_store(config, name, team) for name in read | derived])


def note(
    connection: Connection, observations: Iterable[tuple[DatasetLocation, float, str | None, bool]]
) -> None:
    """Record locations. Each comes with its time, its workload, and whether it begins a visit."""
    rows: dict[DatasetLocation, dict[str, Any]] = {}
    for location, at, workload, begins in observations:
        row = rows.setdefault(location, location._asdict() | {"first": at, "times": 0})
        row |= {"last": at, "last_workload": workload, "times": row["times"] + begins}
    if rows:
        dialect, latest = connection.dialect.name, ("last", "last_workload")
        connection.execute(
            add_up(tables.whereabouts, dialect, ("times",), latest), [*rows.values()]
        )


def places(
    connection: Connection, config: Config, datasets: Collection[str] | None = None
) -> list[PlaceView]:
    """Return every recorded location, oldest first, judged by the config's present tiers."""
    query = select(tables.whereabouts).order_by(_ROWS.first, *tables.whereabouts.primary_key)
    if datasets is not None:
        query = query.where(_ROWS.dataset.in_(datasets))
    copies = facts_on(connection, topics.COPIES)
    return [_view(config, row, copies) for row in connection.execute(query)]


def _in_words(row: Any) -> str:
    what = {
        "copy": f"the copy at {row.path} in pool {row.pool}",
        "staged": f"the copy that was staged in pool {row.pool}",
        "stored": f"team {row.team}'s checkpoints, logs and outputs from it in {row.path}",
    }
    return f"{what[row.form]} ({row.region or row.country or 'country not set'})"


def _view(config: Config, row: Any, copies: Collection[str]) -> PlaceView:
    """Describe a location, with what has to be removed if it lies outside its dataset's tier."""
    dataset = config.datasets.get(row.dataset)
    # A server on a local pool's machine is inside a tier that lists that pool.
    beside = [name for name, pool_config in config.pools.items() if pool_config.is_local]
    inside = dataset is not None and any(
        config.inside(dataset.tier, row.country or None, row.on_prem, pool)
        for pool in ([row.pool] if row.pool else [None, *beside])
    )
    listed = dataset is not None and dataset.copies.get(row.pool) == row.path
    remains = listed if row.form == "copy" else row.form in ("staged", "stored")
    if row.form == "staged" and row.pool in config.pools:  # It may have expired.
        remains = copy_key(config, row.pool, row.dataset) in copies
    return PlaceView(
        dataset=row.dataset,
        tier=dataset.tier if dataset else None,
        form=row.form,
        pool=row.pool or None,
        region=row.region or None,
        country=row.country or None,
        on_prem=row.on_prem,
        path=row.path or None,
        team=row.team or None,
        first=timestamp(row.first),
        last=timestamp(row.last),
        times=row.times,
        last_workload=row.last_workload,
        inside=inside,
        remove=_in_words(row) if remains and not inside else None,
    )


def _in_pool(
    config: Config, dataset: str, form: str, pool: str, team: str, path: str = ""
) -> DatasetLocation:
    settings = config.pools.get(pool)
    where = (
        (settings.region or "", settings.country or "", settings.on_prem)
        if settings
        else ("", "", False)
    )
    return DatasetLocation(dataset, form, pool, *where, path, team)


def _in_store(config: Config, dataset: str, team: str) -> DatasetLocation:
    server, path = config.server, "the server's home"
    if server:
        where = (server.country or "", server.on_prem, server.store or path)
    else:
        # With no `server` section there is no shared store, so it is on a local pool's machine.
        local = next((pool for pool in config.pools.values() if pool.is_local), None)
        where = (local.country or "", local.on_prem, path) if local else ("", False, path)
    return DatasetLocation(dataset, "stored", "", "", *where, team)
