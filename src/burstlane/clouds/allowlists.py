"""The regions that a cloud's own policy should allow, worked out from the config."""

from burstlane.clouds.registry import provider_of
from burstlane.model.config.config import Config
from burstlane.model.tiers import OPEN


def pool_regions(config: Config, cloud: str) -> list[str]:
    return sorted({it.region for it in config.pools.values() if it.cloud == cloud and it.region})


def tier_regions(config: Config, cloud: str) -> dict[str, list[str]]:
    """Every tier but `open`, which has no list. An empty list allows nothing."""
    pools = {name: it.region for name, it in config.pools.items() if it.cloud == cloud}
    found = {}
    for tier in config.tier_names:
        if tier == OPEN:
            continue
        places = provider_of(cloud).regions.items()
        regions = {it for it, country in places if config.inside(tier, country, False, None)}
        regions |= {
            it for name, it in pools.items() if it and not config.tiers_broken([tier], name)
        }
        found[tier] = sorted(regions)
    return found
