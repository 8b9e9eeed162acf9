"""Says which inputs a pool's nodes have to fetch, and whether outputs may go to their bucket."""

from collections.abc import Sequence

from burstlane.model.config.config import Config
from burstlane.model.workload.remote import RemotePlace, ResolvedInput


def inputs_fetched_in(
    config: Config, inputs: Sequence[ResolvedInput], pool: str, given: Sequence[str]
) -> list[ResolvedInput]:
    """Return the `inputs`, and those of the `given` datasets that the pool has no copy of."""
    return [
        found
        for found in inputs
        if not found.is_dataset
        or (
            found.name in given
            and not (found.name in config.datasets and pool in config.datasets[found.name].copies)
        )
    ]


def misplaced_destination(
    config: Config, place: RemotePlace | None, tiers: Sequence[str]
) -> str | None:
    """Return why work with these tiers may not send its outputs there, or None if it may."""
    if place is None:
        return None
    # A tier that lists a pool vouches for its stores, but not for whatever bucket a user names.
    broken = [tier for tier in tiers if not config.inside(tier, place.country, place.on_prem, None)]
    if not broken:
        return None
    where = f"in {place.country}" if place.country else "in no known country"
    return (
        f"its `outputs` would go to {place.url}, which is {where}, outside tier "
        f"{', '.join(broken)}; name another, or list it in the config's `buckets`"
    )
