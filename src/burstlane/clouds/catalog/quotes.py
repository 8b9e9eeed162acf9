"""This module defines a quoted price, and reads the two sources that need no network."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Literal

from burstlane.clouds.catalog.price_files import ListPrice
from burstlane.clouds.catalog.types import built_in_rows
from burstlane.clouds.registry import real_providers
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.fleet import Market
from burstlane.model.money import to_micros

Source = Literal["file", "api", "built-in"]
MARKETS: tuple[Market, ...] = ("on-demand", "spot")
# As the clouds reckon what they price by the month.
HOURS_A_MONTH = 730


@dataclass(frozen=True)
class Quote:
    """A quote is one price of an instance type, with its source and its date."""

    cloud: str
    region: str
    type: str
    market: Market
    usd: Decimal  # an hour, for the whole instance
    source: Source
    as_of: float | None
    zone: str = ""  # empty if it holds for the whole region


def built_in_quotes(cloud: str = "*") -> list[Quote]:
    """Return the list prices that come with one provider's package, or with all of them."""
    clouds = real_providers() if cloud == "*" else [cloud]
    return [quote for name in clouds for quote in _table_quotes(name)]


@cache
def _table_quotes(cloud: str) -> tuple[Quote, ...]:
    return tuple(
        Quote(cloud, row["region"], name, market, Decimal(usd), "built-in", as_of)
        for row in built_in_rows(cloud, "gpu-prices", "cpu-prices")
        for name, as_of in [(row["instance_type"], _moment(row["as_of"]))]
        for market, usd in zip(MARKETS, (row["on_demand_usd_h"], row["spot_usd_h"]), strict=True)
        if usd
    )


def file_quotes(rows: Iterable[ListPrice]) -> Iterator[Quote]:
    for row in rows:
        for market, usd in zip(MARKETS, (row.on_demand, row.spot), strict=True):
            if usd:
                yield Quote(
                    row.cloud, row.region, row.type, market, usd, "file", _moment(row.as_of)
                )


def usd_rate(config: Config) -> Decimal:
    if config.usd_rate is None and config.currency != "USD":
        raise InputError(
            f"The clouds' prices are in US dollars, and the config is in {config.currency}. "
            f"Add `usd_rate`, the {config.currency} for one dollar."
        )
    return Decimal(str(config.usd_rate or 1))


def micros_of(quote: Quote, rate: Decimal) -> int:
    return max(to_micros(quote.usd * rate), 1)


def _moment(date: str) -> float | None:
    try:
        return datetime.fromisoformat(date[:10]).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None
