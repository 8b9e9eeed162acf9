"""Prices what nodes fetch from buckets and hubs, and what they send to a team's own bucket."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from burstlane.model.config.config import Config
from burstlane.model.money import MICROS
from burstlane.model.providers.built_in import BUCKET_PROVIDERS
from burstlane.model.providers.egress import egress_per_gb
from burstlane.model.providers.provider import ASSUMED_EGRESS
from burstlane.model.units import GB
from burstlane.model.workload.remote import RemotePlace, ResolvedInput
from burstlane.policy.eligibility.remote_data import inputs_fetched_in
from burstlane.policy.state import topics
from burstlane.policy.state.view import StateView


class InputFetch(NamedTuple):
    """One node's download of one input."""

    found: ResolvedInput
    key: str
    """Its key in `topics.INPUT_COPIES`."""
    cost: int
    seconds: float


def input_fetches(
    state: StateView,
    team: str,
    inputs: Sequence[ResolvedInput],
    pool: str,
    given: Sequence[str],
    nodes: Sequence[str],
) -> list[InputFetch]:
    """Return the downloads that these nodes have yet to make. An empty name is any new node.

    An owned pool counts as one node, since a cluster does not say beforehand which it will pick.
    """
    config, fetched = state.fleet.config, state.facts[topics.INPUT_COPIES].values
    settings, fetches = config.pools[pool], []
    for found in inputs_fetched_in(config, inputs, pool, given):
        per_gb = _price_of_leaving(config, found, pool) + settings.ingress_per_gb
        cost, seconds = int(per_gb * found.size * MICROS / GB), found.size / settings.bandwidth
        for holder in (pool,) if settings.owned else nodes:
            key = f"{pool}/{holder} {team} {found.version}"
            if not holder or key not in fetched:
                fetches.append(InputFetch(found, key, cost, seconds))
    return fetches


def cost_of_sending(config: Config, place: RemotePlace | None, pool: str, size: int) -> int:
    """Return what it costs to send this many bytes of outputs from the pool to their bucket."""
    if place is None or _is_beside(config, place, pool):
        return 0
    return int(egress_per_gb(config, pool, config.home_of(pool)) * size * MICROS / GB)


def _price_of_leaving(config: Config, found: ResolvedInput, pool: str) -> Decimal:
    """Return the list price of a GB that goes from the input's bucket to the pool."""
    place = found.place
    # A hub, a server of one's own and a public bucket send the team no bill.
    if place.endpoint or not found.has_keys or _is_beside(config, place, pool):
        return Decimal(0)
    provider = BUCKET_PROVIDERS[place.scheme]
    listed = provider.egress or ASSUMED_EGRESS
    usd = listed.same_cloud if config.pools[pool].cloud == provider.name else listed.elsewhere
    return usd * Decimal(str(config.usd_rate or 1))


def _is_beside(config: Config, place: RemotePlace, pool: str) -> bool:
    """Return whether the bucket is in the pool's own cloud and region."""
    settings = config.pools[pool]
    is_same_cloud = settings.cloud == BUCKET_PROVIDERS[place.scheme].name
    return is_same_cloud and not place.endpoint and settings.region in place.region.split("+")
