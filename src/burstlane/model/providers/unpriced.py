"""This module names what a real cloud's pool may rent but has no price for, so that nobody has
to guess.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from burstlane.model.config.pools import Pool, PricedPool
from burstlane.model.fleet import Market, Offer

PRICE_FIX = "Run `burstlane offers --refresh`, or add a price file."
_MOST_NAMED = 5


def unpriced(pool: Pool, offers: Sequence[Offer], market: Market) -> list[str]:
    """Return the pool's `types` that have no offer on this market.

    For a pool that lists no types, it returns "GPU types" or "CPU types" if all of those lack one.
    """
    if not isinstance(pool, PricedPool) or market not in pool.markets:
        return []
    sold = [offer for offer in offers if offer.market == market and not offer.prepaid]
    if pool.types:
        names = {offer.type for offer in sold}
        return [
            pattern
            for pattern in pool.types
            if not any(fnmatchcase(name, pattern) for name in names)
        ]
    has_gpus = {bool(offer.shape.gpus) for offer in sold}
    kinds = ((True, pool.max_gpus, "GPU types"), (False, pool.max_cpu_nodes, "CPU types"))
    return [words for with_gpus, cap, words in kinds if cap and with_gpus not in has_gpus]


def missing_prices(pool: Pool, offers: Sequence[Offer], market: Market) -> str:
    """Return a clause that names what has no price on this market, or nothing if all has one."""
    if not (missing := unpriced(pool, offers, market)):
        return ""
    more = f" and {len(missing) - _MOST_NAMED} more" * (len(missing) > _MOST_NAMED)
    named = ", ".join(missing[:_MOST_NAMED]) + more
    return f"no {market} price is known for {named} in the pool's zones of {pool.region}"


def with_missing_prices(detail: str, pool: Pool, offers: Sequence[Offer], market: Market) -> str:
    """Return `detail`, which says why a market is closed to some work, with any missing prices."""
    missing = missing_prices(pool, offers, market)
    return f"{detail.rstrip('.')}; {missing}. {PRICE_FIX}" if missing else detail
