"""This module fetches Azure's prices, from the Retail Prices API, which needs no login."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from urllib.parse import quote, urlsplit

from burstlane.clouds.catalog.feeds import MAX_PAGES, TIMEOUT_S, ListedPrice, PriceQuery
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Market
from burstlane.system import http

ENDPOINT = "https://prices.azure.com"
_NAMES_A_QUERY = 10  # It refuses long filters.
_MAX_PAGE_BYTES = 32 * 2**20


def rates(price_query: PriceQuery) -> Iterator[ListedPrice]:
    """Yield the current on-demand and spot price of each size."""
    names = sorted(price_query.types)
    today = datetime.now(UTC).isoformat()
    for region in price_query.regions:
        items: list[dict[str, Any]] = []
        for at in range(0, len(names), _NAMES_A_QUERY):
            items += _items(
                price_query.endpoint or ENDPOINT, region, names[at : at + _NAMES_A_QUERY]
            )
        # A meter is listed with its past and coming prices. The last to have begun holds.
        current = {
            (item["armSkuName"], market): Decimal(item["retailPrice"])
            for item in sorted(items, key=lambda item: item["effectiveStartDate"])
            if (market := _market(item))
            and item["effectiveStartDate"] <= today < (item.get("effectiveEndDate") or "9999")
        }
        yield from (
            ListedPrice(region, name, market, usd) for (name, market), usd in current.items()
        )


def _market(item: dict[str, Any]) -> Market | None:
    """Return the row's market, or None for the many rows that are not a Linux VM by the hour."""
    product = item["productName"].replace(" ", "").lower()
    if (item["type"], item["unitOfMeasure"]) != ("Consumption", "1 Hour"):
        return None
    # Low priority is Azure Batch's own market, and looks deceptively like spot.
    if "windows" in product or "cloudservices" in product or "Low Priority" in item["meterName"]:
        return None
    return "spot" if "Spot" in item["meterName"] else "on-demand"


def _items(endpoint: str, region: str, names: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the price list's rows for these sizes in a region, from every page."""
    sizes = " or ".join(f"armSkuName eq {_literal(name)}" for name in names)
    wanted = f"serviceName eq 'Virtual Machines' and armRegionName eq {_literal(region)}"
    url = f"{endpoint}/api/retail/prices?$filter={quote(f'{wanted} and ({sizes})')}"
    for _ in range(MAX_PAGES):
        answer = http.fetch(url, timeout_s=TIMEOUT_S, max_bytes=_MAX_PAGE_BYTES)
        page = json.loads(answer, parse_float=Decimal)
        yield from page["Items"]
        if not page.get("NextPageLink"):
            return
        # Only the link's query is followed, so that a mirror can't send us elsewhere.
        query = quote(urlsplit(page["NextPageLink"]).query, safe="%$=&'()+")
        url = f"{endpoint}/api/retail/prices?{query}"
    raise BurstlaneError(f"its answer has over {MAX_PAGES} pages")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
