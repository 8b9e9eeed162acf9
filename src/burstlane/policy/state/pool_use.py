"""Says which clouds are worth calling, and whether a new config would lose a pool's nodes."""

from burstlane.model.config.config import Config
from burstlane.policy.state import topics
from burstlane.policy.state.state import State
from burstlane.policy.state.view import StateView


def note_use(state: State, pool: str) -> None:
    """Count a rent in the pool. This is committed with the rent, before the cloud is called."""
    if state.audited and state.fleet.config.pools[pool].is_real_cloud:
        state.facts.count(f"nodes/{pool}")


def is_untouched(state: StateView, pool: str) -> bool:
    """Return whether nothing with our tags can be in the pool, so its region need not be called.

    A backup may predate the pool's first rent, so after a restore no pool is untouched.
    """
    settings = state.fleet.config.pools[pool]
    if settings.owned or settings.provider.sweeps_unused_pools:
        return False
    return not (
        state.facts[topics.COUNTERS].get(f"nodes/{pool}")
        or state.facts[topics.RECOVERY].get(f"source/{pool}")
    )


def is_wanted(state: StateView, pool: str) -> bool:
    """Return whether some work that waits is eligible for the pool."""
    return any(pool in sub_queue.eligibility.given for sub_queue in state.queue.sub_queues.values())


def has_moved(state: StateView, config: Config, pool: str) -> bool:
    """Return whether `config` would look for the pool's nodes somewhere else, and so lose them."""
    nodes = [node for node in state.nodes.values() if node.offer.pool == pool]
    before, after = state.fleet.config.pools[pool], config.pools[pool]
    if not nodes:
        return False
    if after.owned or before.location != after.location:
        return True
    # At a start there is no earlier config, but on some clouds a zone's name shows its region.
    if after.region and after.provider.zones_name_their_region:
        return not all(after.provider.has_zone(after.region, node.offer.zone) for node in nodes)
    return False
