"""This module lists a pool's offers, on a cloud that can say which zones sell which instance
types.
"""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from burstlane.clouds.catalog.offers import priced_offers
from burstlane.clouds.cloud import CloudError, LaunchRefusedError
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.fleet import Offer

_KEEP_S, _RETRY_S = 6 * 3600, 60

# The zones that sell each instance type.
Zones = Mapping[str, Sequence[str]]

log = logging.getLogger(__name__)


class Stock:
    """Joins the zones that sell each type with the prices, and remembers the zones.

    `list_zones` asks the cloud, and its answer is kept for `keep_s`. Until it has answered, the
    pool's zones, or else `usual_zones`, are taken to sell every type. `access` is handed to the
    provider's price feeds.
    """

    def __init__(
        self,
        pool: str,
        config: Config,
        home: Path,
        list_zones: Callable[[], Zones],
        usual_zones: Sequence[str],
        *,
        keep_s: float = _KEEP_S,
        access: Any = None,
    ) -> None:
        self._name, self._config, self._home = pool, config, home
        self._list_zones, self._keep_s, self._access = list_zones, keep_s, access
        self._pool = config.pool_as(pool, CloudPool)
        self._zones: Zones | Sequence[str] = self._pool.zones or usual_zones
        self._list_at = -math.inf

    def offers(self) -> list[Offer]:
        """Return the priced offers of the pool's types, zones and markets."""
        if time.monotonic() >= self._list_at:
            try:
                self._zones, self._list_at = self._list_zones(), time.monotonic() + self._keep_s
            except (CloudError, LaunchRefusedError) as error:
                # Work is admitted all the same, and its launch then says what is wrong.
                log.warning("Pool %s: its zones can't be listed. %s", self._name, error)
                self._list_at = time.monotonic() + min(_RETRY_S, self._keep_s)
        pool = self._pool
        offers = priced_offers(
            self._name,
            self._config,
            self._home,
            zones=self._zones,
            types=pool.types,
            access=self._access,
        )
        return [
            offer
            for offer in offers
            if offer.market in pool.markets and (not pool.zones or offer.zone in pool.zones)
        ]
