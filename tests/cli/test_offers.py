"""These tests run `burstlane offers` with no server and no network."""

import json
from decimal import Decimal

import pytest

from burstlane.cli.main import main
from tests.support.cloud_stub import loopback_only
from tests.support.parts import shared

SANDBOX = """
currency: GBP
tiers: {swiss: [CH]}
pools:
  home: {engine: local, country: GB}
  london:
    cloud: sandbox
    country: GB
    max_gpus: 4
    offers: [{type: a100x1, gpus: "A100:1", cpus: 8, on_demand: 3}]
"""


@pytest.fixture
def offers(capsys, tmp_path, monkeypatch):
    def run(*flags, config=None, code=0):
        if config:
            (tmp_path / "burstlane.yaml").write_text(config)
        assert main(["offers", "--json", *map(str, flags)]) == code
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    with loopback_only() as asked:
        yield run
    assert asked == []


def test_with_no_config_it_compares_three_clouds_inside_the_tier(offers):
    rows = offers("--gpus", "H100:8", "--tier", "uk-or-eu")
    assert {row["cloud"] for row in rows} == {"aws", "gcp", "azure"}
    assert {row["market"] for row in rows} == {"spot", "on-demand"}
    assert {row["gpus"] for row in rows} == {"H100-80GB:8"}
    assert {row["country"] for row in rows} <= {"GB", "SE", "NL", "BE", "DE", "FI", "FR"}
    prices = [Decimal(row["price"]) for row in rows]
    assert prices == sorted(prices) and prices[0] > 0
    assert all(row["source"] == "built-in" and row["as_of"] for row in rows)


def test_london_and_zurich_are_not_in_the_eu(offers):
    config = "tiers: {eu: [EU], swiss: [CH]}"
    places = {
        tier: {row["region"] for row in offers("--tier", tier, config=config)}
        for tier in ("eu", "swiss", "uk-only", "on-prem")
    }
    assert places["uk-only"] == {"eu-west-2", "europe-west2"}
    assert places["swiss"] == {"eu-central-2", "europe-west6"}
    assert places["eu"] and not places["eu"] & (places["uk-only"] | places["swiss"])
    assert places["on-prem"] == set()


def test_gpus_means_at_least(offers):
    assert {row["gpus"] for row in offers("--gpus", "a100-80gb:3")} == {
        "A100-80GB:4",
        "A100-80GB:8",
    }
    assert {(row["gpus"], row["price_per_gpu"]) for row in offers("--gpus", 0)} == {("0", None)}
    assert offers("--gpus", "Z9000") == []


def test_a_file_is_compared_alone_and_an_empty_price_is_no_offer(offers):
    rows = offers("--gpus", "H100:8", "--prices", shared("data/prices/gpu-instances.csv"))
    p5 = {
        (row["region"], row["market"]): row["price"] for row in rows if row["type"] == "p5.48xlarge"
    }
    assert p5["us-east-1", "on-demand"] == "55.04"
    assert ("eu-west-2", "spot") in p5 and ("eu-west-2", "on-demand") not in p5
    assert {row["source"] for row in rows} == {"file"}


def test_an_unknown_region_is_inside_no_tier(offers, tmp_path):
    (tmp_path / "p.csv").write_text("cloud,region,instance_type,spot_usd_h\naws,eu-x-9,g5.xlarge,1")
    assert len(offers("--prices", "p.csv")) == 1
    assert offers("--prices", "p.csv", "--tier", "uk-or-eu") == []


def test_prices_are_in_the_configs_currency(offers):
    assert [row["price"] for row in offers(config=SANDBOX)] == ["3.00"]
    rows = offers("--region", "us-east-1", "--gpus", "H100:8", config=SANDBOX + "usd_rate: 0.5")
    assert (rows[-1]["price"], rows[-1]["currency"]) == ("27.52", "GBP")
    assert offers("--cloud", "sandbox", "--tier", "swiss") == []


@pytest.mark.parametrize(
    ("flags", "config", "message"),
    [
        (["--tier", "uk-olny"], None, "Did you mean `uk-only`"),
        (["--region", "uk-south"], None, "Did you mean `uksouth`"),
        (["--gpus", "H100:x"], None, "whole number of GPUs"),
        (["--prices", "absent.csv"], None, "Can't read absent.csv"),
        ([], "currency: GBP", "Add `usd_rate`"),
        ([], "prices: absent.csv", "no file absent.csv"),
        ([], "prices: {endpoints: {gcp: 'http://example.com'}}", "not an endpoint"),
    ],
)
def test_refusals(offers, flags, config, message):
    assert message in offers(*flags, config=config, code=2)["error"]


def test_the_table_shows_each_prices_age(offers, capsys):
    assert main(["offers", "--gpus", "H100:8", "--region", "us-east-1"]) == 0
    header, _, dearest = capsys.readouterr().out.splitlines()
    assert header.split()[-2:] == ["FROM", "AGE"]
    assert dearest.split()[-4:-1] == ["$55.04", "$6.88", "built-in"]


def test_a_region_with_no_price_says_so_beside_one_that_has_them(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["offers", "--region", "ukwest", "--region", "ap-south-1"]) == 0
    shown = capsys.readouterr()
    assert "ap-south-1" in shown.out
    assert [line.split(".")[0] for line in shown.err.splitlines() if "No price" in line] == [
        "No price is known for ukwest"
    ]
