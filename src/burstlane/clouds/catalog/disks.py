"""This module works out what a node's disks and public address add to its price."""

from decimal import Decimal

from burstlane.clouds.catalog.quotes import HOURS_A_MONTH, usd_rate
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool, PricedPool
from burstlane.model.money import to_micros
from burstlane.model.providers.disks import FREE_IOPS, Disks

# These are list prices in US dollars for a month, in US regions. A type of disk that its provider
# does not list is assumed to cost as much as the most expensive one that any does.
_USD_PER_UNKNOWN_GIB = "0.17"
_USD_PER_LOCAL_GIB, _USD_PER_MIBPS, _USD_PER_IOPS = map(Decimal, ("0.08", "0.04", "0.005"))
_USD_PER_ADDRESS = Decimal("0.005") * HOURS_A_MONTH


def price_of_parts(config: Config, pool: PricedPool, disks: Disks) -> int:
    """Return the millionths that the disks and the public address cost for an hour."""
    rate = usd_rate(config)
    listed = Decimal(pool.provider.disk_usd_per_gib.get(disks.type, _USD_PER_UNKNOWN_GIB)) * rate
    extras_usd = _USD_PER_LOCAL_GIB * disks.local_ssd_gib * disks.local_ssds
    extras_usd += _USD_PER_ADDRESS * (isinstance(pool, CloudPool) and pool.public_address)
    if disks.mibps:
        extras_usd += _USD_PER_MIBPS * (disks.mibps - disks.free_mibps)
        extras_usd += _USD_PER_IOPS * (disks.iops - FREE_IOPS)
    monthly = config.prices.disks.get(pool.vendor, listed) * disks.billed_gib + extras_usd * rate
    return to_micros(monthly / HOURS_A_MONTH)
