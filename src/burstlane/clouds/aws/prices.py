"""This module fetches AWS's prices: on-demand from the Price List API, spot from EC2's own
history, by zone.
"""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import boto3
from botocore.config import Config

from burstlane.clouds.catalog.feeds import TIMEOUT_S, ListedPrice, PriceQuery

# The Price List API is served from three regions only, and each knows every region's prices.
_SERVED_FROM = {"eu": "eu-central-1", "ap": "ap-south-1"}
_PLAIN_LINUX = {
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


def on_demand(price_query: PriceQuery) -> Iterator[ListedPrice]:
    """Yield the on-demand prices for plain Linux, from the Price List API."""
    for region in price_query.regions:
        client = _client(price_query, "pricing", _SERVED_FROM.get(region[:2], "us-east-1"))
        terms = {"regionCode": region, **_PLAIN_LINUX}
        filters = [
            {"Type": "TERM_MATCH", "Field": key, "Value": value} for key, value in terms.items()
        ]
        pages = client.get_paginator("get_products")
        for text in pages.paginate(ServiceCode="AmazonEC2", Filters=filters).search("PriceList"):
            product = json.loads(text)
            name = product["product"]["attributes"].get("instanceType")
            if name not in price_query.types:
                continue
            for term in product["terms"].get("OnDemand", {}).values():
                for price in term["priceDimensions"].values():
                    if price["unit"] == "Hrs" and "USD" in price["pricePerUnit"]:
                        yield ListedPrice(
                            region, name, "on-demand", Decimal(price["pricePerUnit"]["USD"])
                        )


def spot(price_query: PriceQuery) -> Iterator[ListedPrice]:
    """Yield each zone's current spot prices, from EC2's price history."""
    for region in price_query.regions:
        pages = _client(price_query, "ec2", region).get_paginator("describe_spot_price_history")
        # A history that starts now holds the last change before now, which is today's price.
        history = pages.paginate(
            StartTime=datetime.now(UTC),
            ProductDescriptions=["Linux/UNIX"],
            Filters=[{"Name": "instance-type", "Values": sorted(price_query.types)}],
        ).search("SpotPriceHistory")
        latest = {
            (change["InstanceType"], change["AvailabilityZone"]): Decimal(change["SpotPrice"])
            for change in sorted(history, key=lambda change: change["Timestamp"])
        }
        for (name, zone), usd in latest.items():
            if name in price_query.types:
                yield ListedPrice(region, name, "spot", usd, zone)


def _client(price_query: PriceQuery, service: str, region: str) -> Any:
    if price_query.access and not price_query.endpoint:
        return price_query.access(service, region)
    limits = Config(connect_timeout=5, read_timeout=TIMEOUT_S, retries={"total_max_attempts": 2})
    return boto3.Session().client(service, region, endpoint_url=price_query.endpoint, config=limits)
