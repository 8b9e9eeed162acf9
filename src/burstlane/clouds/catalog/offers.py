"""This module builds a cloud pool's offers: what its zones sell, where a price is known."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from burstlane.clouds.catalog.book import PriceBook
from burstlane.clouds.catalog.disks import price_of_parts
from burstlane.clouds.catalog.quotes import micros_of, usd_rate
from burstlane.clouds.catalog.types import InstanceType
from burstlane.model.config.config import Config
from burstlane.model.config.pools import PricedPool
from burstlane.model.fleet import Offer, Shape

log = logging.getLogger(__name__)


def priced_offers(
    pool: str,
    config: Config,
    home: Path,
    *,
    zones: Mapping[str, Sequence[str]] | Sequence[str] | None,
    types: Sequence[str] = (),
    access: Any = None,
) -> tuple[Offer, ...]:
    """Return the pool's offers, cheapest first. A type with no price has no offer.

    `zones` may differ by type, and with None each price has its own zone, if any. `types` holds
    patterns, and with none every type is allowed. A price API that fails is logged, and older
    prices are used.
    """
    settings = config.pool_as(pool, PricedPool)
    cloud, region = settings.vendor, settings.region or ""
    book, rate = PriceBook(config.prices, home), usd_rate(config)
    for problem in book.update(cloud, [region], access=access) if config.prices.api else ():
        log.warning("Pool %s: %s", pool, problem)
    kinds, offers = book.types(cloud), []
    for quote in book.quotes(cloud, region):
        kind = kinds.get(quote.type)
        if not (kind and kind.cpus and kind.memory and is_allowed(quote.type, types)):
            continue
        unpriced = offer_of(pool, config, quote.type, kind, "")
        sold_in = zones.get(quote.type, ()) if isinstance(zones, Mapping) else zones
        offers += [
            replace(unpriced, zone=zone, market=quote.market, price=micros_of(quote, rate))
            for zone in ([quote.zone] if sold_in is None else sold_in)
            if quote.zone in ("", zone)
        ]
    return tuple(sorted(offers, key=lambda offer: (offer.price, offer.key)))


def offer_of(pool: str, config: Config, name: str, kind: InstanceType, zone: str) -> Offer:
    """Return an on-demand offer of this type, with a price for its parts and none for itself."""
    settings = config.pool_as(pool, PricedPool)
    shape = Shape.of(kind.gpus, None, kind.cpus, kind.memory, settings.disk_size)
    parts = price_of_parts(config, settings, settings.disks_for(name, shape.gpus))
    return Offer(pool, name, zone, "on-demand", 0, shape, settings.boot_time, disk_price=parts)


def is_allowed(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatchcase(name, pattern) for pattern in patterns)
