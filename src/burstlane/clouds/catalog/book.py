"""All prices in one place: the operator's file beats the APIs, which beat the built-in list."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from burstlane.clouds.catalog.feeds import Feeds
from burstlane.clouds.catalog.price_files import read_all_prices
from burstlane.clouds.catalog.quotes import Quote, built_in_quotes, file_quotes
from burstlane.clouds.catalog.types import InstanceType, instance_type, known_types
from burstlane.model.config.prices import PriceSettings


class PriceBook:
    def __init__(self, settings: PriceSettings, home: Path) -> None:
        self._rows = read_all_prices(settings.file) if settings.file else []
        self._feeds = Feeds(home, settings)

    def types(self, cloud: str) -> dict[str, InstanceType]:
        """The built-in types, with what the file adds or corrects."""
        return dict(known_types(cloud)) | {
            it.type: instance_type(
                it.gpu_model, it.gpus, it.gpu_memory_gb, it.cpus or 0, it.memory_gib or 0
            )
            for it in self._rows
            if it.cloud == cloud
        }

    def update(
        self, cloud: str, regions: Sequence[str], *, force: bool = False, access: Any = None
    ) -> list[str]:
        """Calls the cloud's price API for those regions whose prices are stale."""
        return self._feeds.update(cloud, regions, self.types(cloud), force=force, access=access)

    def negotiated(self) -> list[Quote]:
        return list(file_quotes(self._rows))

    def quotes(self, cloud: str = "*", region: str = "*") -> list[Quote]:
        """The price that holds for each type, market and place. It makes no call."""
        own, live = self.negotiated(), self._feeds.quotes(cloud, region)
        # What an API no longer lists is not on sale, whatever the old table says.
        answered = {(it.cloud, it.region, it.market) for it in live}
        old = [
            it for it in built_in_quotes(cloud) if (it.cloud, it.region, it.market) not in answered
        ]
        agreed = {(it.cloud, it.region, it.type, it.market) for it in own}
        public = [
            it for it in live + old if (it.cloud, it.region, it.type, it.market) not in agreed
        ]
        return [
            it for it in own + public if cloud in ("*", it.cloud) and region in ("*", it.region)
        ]
