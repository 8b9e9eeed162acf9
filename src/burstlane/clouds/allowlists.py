"""This module lists the regions that a cloud's own policy should allow, worked out from the
config.
"""

from burstlane.clouds.registry import provider_of
from burstlane.model.config.config import Config
from burstlane.model.tiers import OPEN


def pool_regions(config: Config, cloud: str) -> list[str]:
    return sorted(
        {pool.region for pool in config.pools.values() if pool.cloud == cloud and pool.region}
    )


def tier_regions(config: Config, cloud: str) -> dict[str, list[str]]:
    """Return the regions that each tier allows. `open` is left out, and an empty list allows
    nothing.
    """
    pools = {name: pool.region for name, pool in config.pools.items() if pool.cloud == cloud}
    found = {}
    for tier in config.tier_names:
        if tier == OPEN:
            continue
        places = provider_of(cloud).regions.items()
        regions = {
            region for region, country in places if config.inside(tier, country, False, None)
        }
        regions |= {
            region
            for name, region in pools.items()
            if region and not config.tiers_broken([tier], name)
        }
        found[tier] = sorted(regions)
    return found
