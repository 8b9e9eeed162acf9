"""This module calls the price APIs, behind a cache on disk that also remembers their failures."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from burstlane.clouds.catalog.quotes import Quote
from burstlane.clouds.catalog.types import InstanceType
from burstlane.clouds.registry import install_hint, provider_of
from burstlane.model.config.prices import PriceSettings
from burstlane.model.fleet import Market
from burstlane.system.json_files import read_json, write_json

TIMEOUT_S = 20
MAX_PAGES = 200
# After a failure, so that an API that is down does not slow every look at the offers.
RETRY_S = 300
_MAX_USD = 100_000


@dataclass(frozen=True)
class PriceQuery:
    """A feed is asked for the prices of these types in these regions."""

    regions: Sequence[str]
    types: Mapping[str, InstanceType]
    endpoint: str | None
    access: Any  # how the cloud's own module would reach it, where that differs from the default


class ListedPrice(NamedTuple):
    """A feed yields this hourly price. With no zone it holds for the whole region."""

    region: str
    type: str
    market: Market
    usd: Decimal
    zone: str = ""


class _Entry(BaseModel):
    """One file of the cache."""

    fetched_at: float = 0
    failed_at: float = 0
    types: list[str] = []  # that were asked about
    rates: list[tuple[str, Market, Annotated[Decimal, Field(gt=0)], str]] = []


# One of a provider's price APIs. Its descriptor names each in `price_feeds`.
Feed = Callable[[PriceQuery], Iterable[ListedPrice]]


class Feeds:
    """This calls the price APIs, and keeps their answers in one file for each feed and region."""

    def __init__(self, home: Path, settings: PriceSettings) -> None:
        self._folder, self._settings = home / "prices", settings

    def update(
        self,
        cloud: str,
        regions: Sequence[str],
        types: Mapping[str, InstanceType],
        *,
        force: bool = False,
        access: Any = None,
    ) -> list[str]:
        """Ask for what is stale. Returns what went wrong; the older prices then stay."""
        problems, now = [], time.time()
        endpoint = self._settings.endpoints.get(cloud)
        for feed, reference in provider_of(cloud).price_feeds.items():
            files = {region: self._folder / f"{cloud}.{region}.{feed}.json" for region in regions}
            kept = {region: _read(file) for region, file in files.items()}
            due = [region for region in regions if force or self._is_due(kept[region], types, now)]
            if not due:
                continue
            try:
                fetch: Feed = resolve_name(reference)
                rates = list(fetch(PriceQuery(due, types, endpoint, access)))
                news = {region: _entry(rates, region, types, now) for region in due}
            except Exception as error:  # Any SDK's, or an answer of another shape than we know.
                problems.append(_describe(cloud, error))
                news = {region: kept[region] | {"failed_at": now} for region in due}
            try:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                for region, entry in news.items():
                    write_json(files[region], entry)
            except OSError as error:
                problems.append(f"Can't keep prices in {self._folder}: {error.strerror}.")
        return list(dict.fromkeys(problems))

    def quotes(self, cloud: str = "*", region: str = "*") -> list[Quote]:
        """Return what the APIs last said, however long ago."""
        found: list[Quote] = []
        for file in sorted(self._folder.glob(f"{cloud}.{region}.*.json")):
            entry, (seller, place) = _read(file), file.name.split(".")[:2]
            found += (
                Quote(seller, place, name, market, Decimal(usd), "api", entry["fetched_at"], zone)
                for name, market, usd, zone in entry.get("rates", ())
            )
        return found

    def _is_due(self, entry: dict[str, Any], types: Iterable[str], now: float) -> bool:
        if 0 <= now - entry.get("failed_at", 0) < RETRY_S:
            return False
        is_fresh = 0 <= now - entry.get("fetched_at", 0) < self._settings.max_age
        return not (is_fresh and set(types) <= set(entry["types"]))


def _read(file: Path) -> dict[str, Any]:
    """Return a file of the cache, or nothing if it is absent or damaged."""
    try:
        entry: dict[str, Any] = _Entry.model_validate(read_json(file)).model_dump(mode="json")
    except (OSError, ValidationError):
        return {}
    return entry


def _entry(
    rates: list[ListedPrice], region: str, types: Iterable[str], now: float
) -> dict[str, Any]:
    # The lists hold zeros for what is not on sale yet. Nothing is free.
    rows = [
        (rate.type, rate.market, str(rate.usd), rate.zone)
        for rate in rates
        if rate.region == region and 0 < rate.usd < _MAX_USD
    ]
    return {"fetched_at": now, "types": sorted(types), "rates": rows}


def _describe(cloud: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"The {cloud} price API needs its SDK. {install_hint(cloud)}"
    cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    return (
        f"The {cloud} price API failed: {cause}. Older prices stay in use. "
        "Check the credentials and the network, or set `prices: {api: false}`."
    )
