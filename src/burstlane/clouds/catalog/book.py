"""This module keeps all prices in one place: the operator's file beats the APIs, which beat the
built-in list.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burstlane.clouds.catalog.feeds import Feeds
from burstlane.clouds.catalog.price_files import read_all_prices
from burstlane.clouds.catalog.quotes import Quote, built_in_quotes, file_quotes
from burstlane.clouds.catalog.types import InstanceType, instance_type, known_types
from burstlane.model.config.prices import PriceSettings


class PriceBook:
    """A price book answers what each instance type is and costs, from the best source that
    knows.
    """

    def __init__(self, settings: PriceSettings, home: Path) -> None:
        self._rows = read_all_prices(settings.file) if settings.file else []
        self._feeds = Feeds(home, settings)

    def types(self, cloud: str) -> dict[str, InstanceType]:
        """Return the built-in types, with what the operator's file adds or corrects."""
        return dict(known_types(cloud)) | {
            row.type: instance_type(
                row.gpu_model, row.gpus, row.gpu_memory_gb, row.cpus or 0, row.memory_gib or 0
            )
            for row in self._rows
            if row.cloud == cloud
        }

    def update(
        self, cloud: str, regions: Sequence[str], *, force: bool = False, access: Any = None
    ) -> list[str]:
        """Call the cloud's price API for the regions whose prices are stale, and return any
        problems.
        """
        return self._feeds.update(cloud, regions, self.types(cloud), force=force, access=access)

    def negotiated(self) -> list[Quote]:
        return list(file_quotes(self._rows))

    def quotes(self, cloud: str = "*", region: str = "*") -> list[Quote]:
        """Return the price that holds for each type, market and place. This makes no call."""
        own, live = self.negotiated(), self._feeds.quotes(cloud, region)
        # What an API no longer lists is not on sale, whatever the old table says.
        answered = {(quote.cloud, quote.region, quote.market) for quote in live}
        old = [
            quote
            for quote in built_in_quotes(cloud)
            if (quote.cloud, quote.region, quote.market) not in answered
        ]
        agreed = {(quote.cloud, quote.region, quote.type, quote.market) for quote in own}
        public = [
            quote
            for quote in live + old
            if (quote.cloud, quote.region, quote.type, quote.market) not in agreed
        ]
        return [
            quote
            for quote in own + public
            if cloud in ("*", quote.cloud) and region in ("*", quote.region)
        ]
