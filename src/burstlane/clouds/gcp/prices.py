"""This module fetches Google Cloud's prices, from the Cloud Billing catalogue.

It prices cores, memory, GPUs and local disks apart, so a machine's price is their sum. The names
of the parts are as recorded by Nils Knieling's google-cloud-pricing-cost-calculator and by
CloudPilot AI's Karpenter provider (both Apache-2.0).
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import google.auth
from google.auth.transport.requests import AuthorizedSession

from burstlane.clouds.catalog.feeds import MAX_PAGES, TIMEOUT_S, ListedPrice, PriceQuery
from burstlane.clouds.catalog.quotes import HOURS_A_MONTH, MARKETS
from burstlane.clouds.catalog.types import InstanceType
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Market

ENDPOINT = "https://cloudbilling.googleapis.com"
_COMPUTE_ENGINE = "6F81-5844-456A"
_FIELDS = "nextPageToken,skus(description,category/usageType,serviceRegions,pricingInfo)"
_USAGE: dict[str, Market] = {"OnDemand": "on-demand", "Preemptible": "spot"}
_DESCRIPTION = re.compile(
    r"(?:Spot Preemptible )?(.+?)(?: attached to Spot Preemptible VMs)?(?: (?:running )?in .+)?"
)
_SSD = "SSD backed Local Storage"
_SAME = {"Nvidia H100 80GB Plus GPU": "Nvidia H100 80GB Mega GPU"}
# By the start of a type's name: what its cores and memory are called, its GPU, and the GiB of
# local disk that come with each GPU.
_FAMILIES = {
    "a2-ultragpu": ("A2", "Nvidia Tesla A100 80GB GPU", 375),
    "a2-": ("A2", "Nvidia Tesla A100 GPU", 0),
    "a3-highgpu": ("A3", "Nvidia H100 80GB GPU", 750),
    "a3-megagpu": ("A3Plus", "Nvidia H100 80GB Mega GPU", 750),
    "a3-ultragpu": ("A3Ultra", "H200 141GB GPU", 1500),
    "a4-highgpu": ("", "A4 Nvidia B200 (1 gpu slice)", 0),  # A slice includes all the rest.
    "n1-standard": ("N1 Predefined", "Nvidia Tesla T4 GPU", 0),
    "g2-": ("G2", "Nvidia L4 GPU", 0),
    "g4-": ("G4", "RTX 6000 96GB", 0),
    "e2-": ("E2", "", 0),
    "n2-": ("N2", "", 0),
}


def rates(price_query: PriceQuery) -> Iterator[ListedPrice]:
    """Yield each machine type's price, as the sum of the prices of its parts."""
    parts: dict[tuple[str, Market, str], Decimal] = {}
    for sku in _skus(price_query.endpoint or ENDPOINT):
        market = _USAGE.get(sku["category"]["usageType"])
        named = _DESCRIPTION.fullmatch(sku["description"])
        regions = set(price_query.regions).intersection(sku.get("serviceRegions", ()))
        if market and named and regions and (usd := _hourly(sku)):
            parts |= {(region, market, _SAME.get(named[1], named[1])): usd for region in regions}
    for name, kind in price_query.types.items():
        bill = _bill_of_parts(name, kind)
        for region in price_query.regions:
            for market in MARKETS:
                # With a part unpriced the machine is unpriced, not cheap.
                if bill and all((region, market, part) in parts for part in bill):
                    usd = sum(
                        (parts[region, market, part] * bill[part] for part in bill), Decimal(0)
                    )
                    yield ListedPrice(region, name, market, round(usd, 6))


def _bill_of_parts(name: str, kind: InstanceType) -> dict[str, Decimal]:
    family = next((parts for start, parts in _FAMILIES.items() if name.startswith(start)), None)
    if family is None:
        return {}
    series, gpu, disk_gib = family
    amounts = {
        f"{series} Instance Core": kind.cpus if series else 0,
        f"{series} Instance Ram": kind.memory / 2**30 if series else 0,
        gpu: kind.gpus.number,
        _SSD: kind.gpus.number * disk_gib,
    }
    return {part: Decimal(amount) for part, amount in amounts.items() if amount}


def _hourly(sku: dict[str, Any]) -> Decimal | None:
    expression = sku["pricingInfo"][-1]["pricingExpression"] if sku.get("pricingInfo") else {}
    if not expression.get("tieredRates"):
        return None
    price = expression["tieredRates"][-1]["unitPrice"]
    usd = Decimal(price.get("units", 0)) + Decimal(price.get("nanos", 0)) / 10**9
    return usd / HOURS_A_MONTH if expression["usageUnit"].endswith("mo") else usd


def _skus(endpoint: str) -> Iterator[dict[str, Any]]:
    """Yield every item of Compute Engine's billing catalogue."""
    credentials, _ = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])
    url = f"{endpoint}/v1/services/{_COMPUTE_ENGINE}/skus"
    query = {"currencyCode": "USD", "pageSize": "5000", "fields": _FIELDS}
    with AuthorizedSession(credentials) as session:  # type: ignore[no-untyped-call]
        for _ in range(MAX_PAGES):
            answer = session.get(url, params=query, timeout=TIMEOUT_S)
            if not answer.ok:
                raise BurstlaneError(f"HTTP {answer.status_code}: {answer.text[:400]}")
            page = answer.json()
            yield from page.get("skus", ())
            if not page.get("nextPageToken"):
                return
            query["pageToken"] = page["nextPageToken"]
    raise BurstlaneError(f"its answer has over {MAX_PAGES} pages")
