"""These are the three clouds' price APIs on loopback, with the look-alike rows that the real ones
hold.
"""

import json
import os
import re
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode

from tests.support.cloud_stub import PAGE, Refusal, Stub, route, serving, set_only
from tests.support.gcp import log_in

T4 = "Standard_NC4as_T4_v3"


def meter(name, price, **changes):
    row = {"armSkuName": T4, "armRegionName": "uksouth", "meterName": name, "retailPrice": price}
    row |= {"productName": "Virtual Machines NCasT4 v3 Series", "type": "Consumption"}
    return row | {"unitOfMeasure": "1 Hour", "effectiveStartDate": "2024-01-01T00:00:00Z"} | changes


def sku(description, usd, usage="OnDemand", unit="h", region="us-central1"):
    price = {"units": str(int(usd)), "nanos": round(usd % 1 * 1e9)}
    expression = {"usageUnit": unit, "tieredRates": [{"unitPrice": price}]}
    about = {"description": description, "category": {"usageType": usage}}
    return about | {"serviceRegions": [region], "pricingInfo": [{"pricingExpression": expression}]}


def product(name, usd, **changes):
    about = {"instanceType": name, "regionCode": "eu-west-2", "operatingSystem": "Linux"}
    about |= {"tenancy": "Shared", "preInstalledSw": "NA", "capacitystatus": "Used"}
    price = {"priceDimensions": {"d": {"unit": "Hrs", "pricePerUnit": {"USD": usd}}}}
    attributes = about | {"marketoption": "OnDemand"} | changes
    return {"product": {"attributes": attributes}, "terms": {"OnDemand": {"t": price}}}


class PriceApis(Stub):
    """This one server answers for the price APIs of AWS, Google Cloud and Azure."""

    def reset(self):
        super().reset()
        self.meters = [
            meter("NC4as T4 v3", 4),
            meter("NC4as T4 v3 Spot", 1, effectiveStartDate="2025-01-01T00:00:00Z"),
            meter("NC4as T4 v3 Spot", 1.5),
            meter("NC4as T4 v3 Spot", 0.1, effectiveStartDate="2999-01-01T00:00:00Z"),
            meter("NC4as T4 v3 Low Priority", 2),
            meter("NC4as T4 v3", 5, productName="Virtual Machines NCasT4 v3 Series Windows"),
            meter("NC4as T4 v3", 6, productName="NCasT4 v3 Series Cloud Services"),
            meter("NC4as T4 v3", 3, type="DevTestConsumption"),
            meter("NC4as T4 v3", 9000, type="Reservation"),
            meter("D4s v5", 0, armSkuName="Standard_D4s_v5"),
        ]
        self.skus = [
            sku("A2 Instance Core running in Americas", 0.031611),
            sku("A2 Instance Ram running in Americas", 0.004237, unit="GiBy.h"),
            sku("Nvidia Tesla A100 GPU running in Americas", 2.933908),
            sku("Nvidia Tesla A100 80GB GPU running in Americas", 3.92808),
            sku("SSD backed Local Storage", 0.08, unit="GiBy.mo"),
            sku("Commitment v1: Nvidia Tesla A100 GPU running in Americas", 1, "Commit1Yr"),
            sku("Nvidia Tesla A100 GPU attached to DWS Defined Duration VMs running in US", 1),
            sku("Nvidia Tesla A100 GPU running in Netherlands", 9, region="europe-west4"),
            sku("Spot Preemptible A2 Instance Core running in Americas", 0.01, "Preemptible"),
            sku("Spot Preemptible A2 Instance Ram running in Americas", 0.002, "Preemptible"),
            sku(
                "Nvidia Tesla A100 GPU attached to Spot Preemptible VMs running in Americas",
                1,
                "Preemptible",
            ),
            sku("G2 Instance Core running in Americas", 0.025),
            sku("G2 Instance Ram running in Americas", 0.003),
        ]
        self.products = [
            product("x9.unknown", "1.0"),
            product("g5.2xlarge", "0.0000000000"),
            product("g5.xlarge", "1.2770000000"),
            product("g5.xlarge", "1.5", operatingSystem="Windows"),
            product("g5.xlarge", "0.1", capacitystatus="UnusedCapacityReservation"),
        ]
        self.history = [("a", "0.50", 2), ("a", "0.90", 1), ("b", "0.40", 1)]  # zone, price, day

    def settings(self):
        return {"endpoints": dict.fromkeys(("aws", "gcp", "azure"), self.url)}

    @route("POST", "/token")
    def _token(self, call):
        return {"access_token": "good", "expires_in": 3600}

    @route("GET", "/api/retail/prices")
    def _retail(self, call):
        named = re.findall(r"eq '([^']*)'", call.query["$filter"])
        if len(named) > 20:
            raise Refusal(400, "BadRequest", "Invalid OData parameters supplied")
        rows = [
            meter
            for meter in self.meters
            if {meter["armSkuName"], meter["armRegionName"]} <= set(named)
        ]
        rows, start = _page(rows, call.query.get("$skip"))
        query = urlencode(call.query | {"$skip": start})
        return {"Items": rows, "NextPageLink": start and f"{self.url}{call.path}?{query}"}

    @route("GET", "/v1/services/6F81-5844-456A/skus")
    def _catalogue(self, call):
        if call.headers["Authorization"] != "Bearer good":
            raise Refusal(403, "PERMISSION_DENIED")
        rows, start = _page(self.skus, call.query.get("pageToken"))
        return {"skus": rows, "nextPageToken": start or ""}

    @route("POST", "/")
    def _aws(self, call):
        if call.headers["X-Amz-Target"]:
            wanted = {term["Field"]: term["Value"] for term in call.body["Filters"]}.items()
            rows = [
                product
                for product in self.products
                if wanted <= product["product"]["attributes"].items()
            ]
            rows, start = _page(rows, call.body.get("NextToken"))
            return {"PriceList": list(map(json.dumps, rows)), "NextToken": start}
        region = call.headers["Authorization"].split("/")[2]
        rows, start = _page(self.history, dict(parse_qsl(call.body.decode())).get("NextToken"))
        items = "".join(
            f"<item><instanceType>g5.xlarge</instanceType><spotPrice>{price}</spotPrice>"
            f"<timestamp>2026-01-0{day}T00:00:00Z</timestamp>"
            f"<availabilityZone>{region}{zone}</availabilityZone></item>"
            for zone, price, day in rows
        )
        listing = f"<spotPriceHistorySet>{items}</spotPriceHistorySet>"
        return f"<Response>{listing}<nextToken>{start or ''}</nextToken></Response>"


def _page(rows, token):
    end = int(token or 0) + PAGE
    return rows[end - PAGE : end], str(end) if end < len(rows) else None


@contextmanager
def price_apis(folder):
    with serving(PriceApis()) as apis:
        log_in(folder, apis.url)
        login = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
        login |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        set_only(("AWS_",), login | {"AWS_EC2_METADATA_DISABLED": "true"})
        yield apis
