"""Which clouds are worth calling, and where a pool's nodes must stay findable."""

from burstlane.model.config.config import Config
from burstlane.model.config.pools import Pool
from burstlane.model.providers.regions import REGIONS
from burstlane.policy.state import topics
from burstlane.policy.state.state import State
from burstlane.policy.state.view import StateView


def note_use(state: State, pool: str) -> None:
    """Committed with the rent itself, and so before the cloud is called."""
    if state.audited and state.fleet.config.pools[pool].cloud in REGIONS:
        state.facts.count(f"nodes/{pool}")


def is_untouched(state: StateView, pool: str) -> bool:
    """Whether nothing with our tags can be there, so that its region need not be called.

    A backup may predate the pool's first rent, so after a restore no pool is.
    """
    if state.fleet.config.pools[pool].cloud not in REGIONS:
        return False
    return not (
        state.facts[topics.COUNTERS].get(f"nodes/{pool}")
        or state.facts[topics.RECOVERY].get(f"source/{pool}")
    )


def is_wanted(state: StateView, pool: str) -> bool:
    """Whether some work that waits is allowed there."""
    return any(pool in line.eligibility.given for line in state.queue.sub_queues.values())


def has_moved(state: StateView, config: Config, pool: str) -> bool:
    """Whether `config` would look for the pool's nodes somewhere else, and so lose them."""
    nodes = [it for it in state.nodes.values() if it.offer.pool == pool]
    before, after = state.fleet.config.pools[pool], config.pools[pool]
    if nodes and _place(before) != _place(after):
        return True
    # At a start there is no earlier config, but these two name a zone after its region.
    if after.cloud in ("aws", "gcp"):
        return any(it.offer.zone[:-1].rstrip("-") != after.region for it in nodes)
    return False


def _place(pool: Pool) -> tuple[str | None, ...]:
    azure = pool.azure
    return pool.cloud, pool.region, pool.gcp.project, azure.subscription, azure.resource_group
