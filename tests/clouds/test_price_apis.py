"""Each cloud's price API, its cache, and the order in which sources count."""

import json
import time
from decimal import Decimal
from unittest import mock

import pytest

from burstlane.cli.main import main
from burstlane.clouds.catalog.book import PriceBook
from burstlane.clouds.catalog.feeds import RETRY_S
from burstlane.clouds.catalog.offers import priced_offers
from burstlane.clouds.catalog.quotes import built_in_quotes
from burstlane.model.config.config import Config
from burstlane.model.config.prices import PriceSettings
from burstlane.model.money import MICROS, charge
from tests.support.cloud_stub import Refusal
from tests.support.price_apis import T4, price_apis, sku

pytestmark = pytest.mark.cloud


@pytest.fixture
def apis(tmp_path):
    with price_apis(tmp_path) as apis:
        yield apis


def keys(apis, cloud, region, **prices):
    burst = {"cloud": cloud, "region": region, "max_gpus": 8}
    pools = {"home": {"engine": "slurm", "country": "GB"}, "burst": burst}
    return {"pools": pools, "prices": apis.settings() | prices, "server": {"store": "store"}}


def offers(apis, home, cloud="azure", region="uksouth", zones=("1",), **prices):
    config = Config.model_validate(keys(apis, cloud, region, **prices))
    found = priced_offers("burst", config, home, zones=zones)
    return {(quote.type, quote.market, quote.zone): quote.price for quote in found}


def later(seconds):
    return mock.patch("time.time", return_value=time.time() + seconds)


def fail(call):
    raise Refusal(503, "Unavailable")


def test_m1_azure_spot_is_not_confused_with_low_priority(apis, tmp_path):
    found = offers(apis, tmp_path)
    assert found.keys() == {(T4, "spot", "1"), (T4, "on-demand", "1")}  # Nothing is sold at 0.
    cost = charge(found[T4, "spot", "1"], 7200) + charge(found[T4, "on-demand", "1"], 3600)
    assert cost == 6 * MICROS


def test_aws_spot_is_the_latest_price_of_each_zone(apis, tmp_path):
    a, b, c = zones = ["eu-west-2a", "eu-west-2b", "eu-west-2c"]
    assert offers(apis, tmp_path, "aws", "eu-west-2", zones) == {
        ("g5.xlarge", "spot", a): 500_000,
        ("g5.xlarge", "spot", b): 400_000,
        **{("g5.xlarge", "on-demand", zone): 1_277_000 for zone in (a, b, c)},
    }
    asked = {request.headers["Authorization"].split("/")[2] for request in apis.calls}
    assert asked == {"eu-west-2", "eu-central-1"}


def test_aws_spot_does_not_depend_on_the_price_list(apis, tmp_path):
    def deny(call):
        if call.headers["X-Amz-Target"]:
            raise Refusal(400, "AccessDeniedException")

    apis.on_call = deny
    found = offers(apis, tmp_path, "aws", "eu-west-2", ["eu-west-2b"])
    assert found == {("g5.xlarge", "spot", "eu-west-2b"): 400_000}


def test_googles_parts_add_up_to_its_published_prices(apis, tmp_path):
    found = offers(apis, tmp_path, "gcp", "us-central1")
    listed = {
        quote.type: quote.usd
        for quote in built_in_quotes()
        if (quote.region, quote.market) == ("us-central1", "on-demand")
    }
    for name in ("a2-highgpu-1g", "a2-megagpu-16g", "a2-ultragpu-1g", "a2-ultragpu-8g"):
        assert found[name, "on-demand", "1"] / MICROS == pytest.approx(float(listed[name]), 1e-5)
    assert found["a2-highgpu-1g", "spot", "1"] == 1_290_000
    # The L4 has no price, so a G2 is not sold for the price of its cores.
    assert not [key for key in found if not key[0].startswith("a2")]


def test_googles_t4_h200_and_b200_types_are_priced_from_their_parts(apis, tmp_path):
    apis.skus += [
        sku("N1 Predefined Instance Core running in Americas", 0.031611),
        sku("N1 Predefined Instance Ram running in Americas", 0.004237, unit="GiBy.h"),
        sku("Nvidia Tesla T4 GPU running in Americas", 0.35),
        sku("A3Ultra Instance Core running in Americas", 0.025),
        sku("A3Ultra Instance Ram running in Americas", 0.002, unit="GiBy.h"),
        sku("H200 141GB GPU running in Americas", 9),
        sku("Spot Preemptible A4 Nvidia B200 (1 gpu slice) running in US", 4, "Preemptible"),
    ]
    found = offers(apis, tmp_path, "gcp", "us-central1")
    assert found["n1-standard-4-t4x1", "on-demand", "1"] == 539_999
    h200 = 224 * 0.025 + 2952 * 0.002 + 8 * 9 + 12_000 * 0.08 / 730
    assert found["a3-ultragpu-8g", "on-demand", "1"] / MICROS == pytest.approx(h200)
    assert found["a4-highgpu-8g", "spot", "1"] == 32 * MICROS


def test_answers_are_kept_for_their_time_and_outlive_an_outage(apis, tmp_path, caplog):
    first = offers(apis, tmp_path)
    apis.reset()
    apis.meters[0]["retailPrice"] = 7
    assert (offers(apis, tmp_path), apis.calls) == (first, [])
    apis.on_call = fail
    with later(3601):
        assert offers(apis, tmp_path) == offers(apis, tmp_path) == first
    assert len(apis.calls) == 1 and "azure price API failed" in caplog.text
    apis.on_call = lambda call: None
    with later(3602 + RETRY_S):
        assert offers(apis, tmp_path)[T4, "on-demand", "1"] == 7 * MICROS


@pytest.mark.parametrize("damage", ["", "[1]", '{"fetched_at": 1e99, "rates": [["x"]]}'])
def test_a_damaged_cache_is_fetched_again(apis, tmp_path, damage):
    first = offers(apis, tmp_path)
    (file,) = (tmp_path / "prices").iterdir()
    file.write_text(damage)
    assert offers(apis, tmp_path, api=False) == {}
    assert offers(apis, tmp_path) == first


def test_an_answer_of_another_shape_keeps_the_built_in_prices(apis, tmp_path):
    apis.meters = [{"armSkuName": T4, "armRegionName": "westeurope"}]
    book = PriceBook(PriceSettings(**apis.settings()), tmp_path)
    assert "failed" in book.update("azure", ["westeurope"])[0]
    assert {quote.source for quote in book.quotes("azure", "westeurope")} == {"built-in"}


def test_a_negotiated_price_beats_the_api_market_by_market(apis, tmp_path):
    file = tmp_path / "deal.csv"
    file.write_text(f"cloud,region,instance_type,on_demand_usd_h\nAzure,UKSouth,{T4.lower()},3.2\n")
    found = offers(apis, tmp_path, file=str(file))
    assert found == {(T4, "on-demand", "1"): 3_200_000, (T4, "spot", "1"): MICROS}


def test_the_command_asks_only_for_pools_and_shows_the_age(apis, tmp_path, capsys):
    def run(*flags):
        assert main(["offers", "--json", "-c", str(tmp_path / "c.yaml"), *flags]) == 0
        return json.loads(capsys.readouterr().out)

    (tmp_path / "c.yaml").write_text(json.dumps(keys(apis, "azure", "uksouth")))
    run()
    assert all("'uksouth'" in request.query["$filter"] for request in apis.calls) and apis.calls
    apis.reset()
    with later(600):
        (row,) = run("--region", "uksouth", "--market", "spot")
    assert (Decimal(row["price"]), row["source"], row["pool"]) == (1, "api", "burst")
    assert row["age_s"] >= 600 and apis.calls == []
    apis.meters[1]["retailPrice"] = 1.25
    assert run("--region", "uksouth", "--market", "spot", "--refresh")[0]["price"] == "1.25"


def test_a_refresh_names_no_region_outside_the_tier(apis, tmp_path, capsys):
    (tmp_path / "c.yaml").write_text(json.dumps({"prices": apis.settings()}))
    flags = ["--json", "-c", str(tmp_path / "c.yaml"), "--tier", "uk-only", "--refresh"]
    assert main(["offers", *flags]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert {(row["region"], row["source"]) for row in rows if row["cloud"] != "gcp"} == {
        ("eu-west-2", "api"),
        ("uksouth", "api"),
    }
    filters = [request.query["$filter"] for request in apis.sent("GET", "retail")]
    assert all("'uksouth'" in query or "'ukwest'" in query for query in filters)
