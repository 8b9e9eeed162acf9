"""This module lists a managed cluster's offers: its cloud's, or those that its pool spells out."""

from dataclasses import replace
from pathlib import Path

from burstlane.clouds.catalog.offers import is_allowed, priced_offers
from burstlane.model.config.config import Config
from burstlane.model.fleet import Market, Offer, Shape
from burstlane.model.money import to_micros
from burstlane.model.providers.managed import ANY_ZONE, ManagedPool


def cluster_offers(name: str, config: Config, home: Path) -> list[Offer]:
    """Return the pool's offers, cheapest first. The cluster itself is not asked."""
    pool = config.pool_as(name, ManagedPool)
    if pool.offers:
        offers = _spelt_out(name, pool)
    else:
        offers = priced_offers(name, config, home, zones=pool.zones or None, types=pool.types)
    # Where the autoscaler chooses the zone, the dearest one's price is the one that holds.
    dearest = {
        offer.key: offer
        for offer in (replace(offer, zone=offer.zone or ANY_ZONE) for offer in offers)
        if offer.market in pool.markets
    }
    return sorted(dearest.values(), key=lambda offer: (offer.price, offer.key))


def _spelt_out(name: str, pool: ManagedPool) -> tuple[Offer, ...]:
    offers = []
    for listed in (listed for listed in pool.offers if is_allowed(listed.type, pool.types)):
        shape = Shape.of(listed.gpus, listed.gpu_memory, listed.cpus, listed.memory, listed.disk)
        markets: tuple[Market, ...] = ("spot", "on-demand")
        offers += [
            Offer(name, listed.type, zone, market, to_micros(price), shape, pool.boot_time)
            for market, price in zip(markets, (listed.spot, listed.on_demand), strict=True)
            if price is not None
            for zone in pool.zones or [ANY_ZONE]
        ]
    return tuple(offers)
