"""A pool's offers, on a cloud that can say which zones sell which types."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from burstlane.clouds.catalog.offers import priced_offers
from burstlane.clouds.cloud import CloudError
from burstlane.model.config.config import Config
from burstlane.model.fleet import Offer

_KEEP_S, _RETRY_S = 6 * 3600, 60

Zones = Mapping[str, Sequence[str]]

log = logging.getLogger(__name__)


class Stock:
    """Until the cloud has answered, `usual_zones` are taken to sell every type."""

    def __init__(
        self,
        pool: str,
        config: Config,
        home: Path,
        ask: Callable[[], Zones],
        usual_zones: Sequence[str],
    ) -> None:
        self._name, self._config, self._home, self._ask = pool, config, home, ask
        self._zones: Zones | Sequence[str] = config.pools[pool].zones or usual_zones
        self._ask_at = -math.inf

    def offers(self) -> list[Offer]:
        pool = self._config.pools[self._name]
        if time.monotonic() >= self._ask_at:
            try:
                self._zones, self._ask_at = self._ask(), time.monotonic() + _KEEP_S
            except CloudError as error:
                log.warning("Pool %s: its zones can't be listed. %s", self._name, error)
                self._ask_at = time.monotonic() + _RETRY_S
        offers = priced_offers(
            self._name,
            self._config,
            self._home,
            zones=self._zones,
            types=pool.types,
        )
        in_zones = (it for it in offers if not pool.zones or it.zone in pool.zones)
        return [it for it in in_zones if it.market in pool.markets]
