"""Flags, files and defaults settle what a plan assumes."""

import csv

import pytest

from burstlane.clouds.catalog.price_files import read_prices
from burstlane.clouds.list_prices import LIST_PRICES
from burstlane.clouds.sandbox.trace import read_trace
from burstlane.model.errors import InputError
from burstlane.planner import stated_assumptions
from burstlane.planner.assumptions import assume
from burstlane.planner.history import History, Series
from tests.support.parts import REPOSITORY, shared
from tests.support.plans import hourly, jobs

HISTORY = jobs([(0, 1, 1, "vision")])


def given(file=None, history=HISTORY, prices=None, **flags):
    said = [stated_assumptions.from_file(file, "a.yaml", "USD")] if file is not None else []
    flagged = stated_assumptions.from_flags(
        {key: str(value) for key, value in flags.items()}, "USD"
    )
    return assume(history, [*said, flagged], prices=prices)


def sources(assumptions):
    return {entry["flag"]: entry["source"] for entry in assumptions.listing()}


def test_a_flag_beats_the_file_which_beats_the_default():
    assumed = given("boot_time: 2m\nidle_timeout: 1m", boot_time="30s")
    assert (assumed.boot_time, assumed.idle_timeout, assumed.restart_time) == (30, 60, 300)
    said = sources(assumed)
    assert said["--boot-time"] == "the command line"
    assert (said["--idle-timeout"], said["--restart-time"]) == ("a.yaml", "default")
    assert "2026-07-30" in said["--on-demand-price"]


def test_a_team_inherits_what_it_does_not_say():
    assumed = given(
        "tier: open\nteams:\n  vision: {checkpoint: yes, data_size: 2 TB}", max_wait="1h"
    )
    profile = assumed.profiles["vision"]
    assert (profile.tier, profile.checkpoint, profile.data_size) == ("open", True, 2 * 10**12)
    assert (profile.max_wait, profile.latency, assumed.profile.checkpoint) == (3600, None, None)


def test_a_file_as_people_save_it():
    lines = ["currency: gbp", "usd_rate: 0.8", "fleet: 1,000", "fleet_cost: £730k", "country: NO"]
    assumed = given("\r\n".join(lines).encode("utf-8-sig"))
    assert (assumed.currency, assumed.fleet, assumed.owned_price, assumed.country) == (
        "GBP",
        1000,
        1,
        "NO",
    )
    assert assumed.on_demand_price == pytest.approx(0.8 * LIST_PRICES["A100"].on_demand)


def test_the_other_prices_follow_the_one_that_is_given():
    assumed = given("spot_price: 9", on_demand_price=10, spot_discount="40%", commitment="1y")
    assert (assumed.spot_price, assumed.owned_price) == pytest.approx((6, 6.3), abs=0.01)


def test_the_history_gives_the_model_and_the_fleet():
    h100 = jobs([(0, 9, 1), (1, 1, 1)], gpu_model=["NVIDIA H100 80GB HBM3", "a100"])
    assert given(history=h100).on_demand_price == LIST_PRICES["H100"].on_demand
    unpriced = given(history=jobs([(0, 1, 1)], gpu_model=["v100"]))
    assert "no price for the history's V100" in sources(unpriced)["--gpu"]
    assert given(history=History(series=Series(hourly([1]), capacity=hourly([40])))).fleet == 40


def test_a_price_file_gives_the_cheapest_gpu_hour_of_the_region():
    prices = read_prices(shared("data/prices"))
    assumed = given(prices=prices, gpu="h100", region="us-east-1")
    assert (assumed.on_demand_price, assumed.spot_discount) == pytest.approx((6.88, 0.62), abs=0.01)
    assert assumed.cloud_country is None
    with pytest.raises(InputError, match="Did you mean `us-east-1`"):
        given(prices=prices, gpu="h100", region="us-eest-1")


def test_a_trace_gives_the_rate_and_the_availability(tmp_path):
    rows = "a,0,36000,1\na,36000,54000,0\na,54000,72000,1\n"
    (tmp_path / "availability.csv").write_text(f"zone,start_s,end_s,available\n{rows}")
    assumed = assume(HISTORY, trace=read_trace(tmp_path))
    assert (assumed.interruption_rate, assumed.spot_availability) == pytest.approx(
        (1 / 15, 0.75), abs=1e-4
    )


def test_the_built_in_prices_are_the_public_lists():
    def rows(name):
        with shared(f"data/prices/{name}.csv").open() as file:
            return [row for row in csv.DictReader(file) if row["region"] == "us-central1"]

    listed = {row["instance_type"]: row for row in rows("gpu-instances")}
    terms = {(row["instance_type"], row["term_months"]): row for row in rows("commitments")}
    for price in LIST_PRICES.values():
        public = [listed[price.machine][key] for key in ("on_demand_usd_h", "spot_usd_h")]
        public += [terms[price.machine, months]["committed_usd_h"] for months in ("12", "36")]
        ours = [price.on_demand, price.spot, price.committed_1y, price.committed_3y]
        assert ours == pytest.approx(list(map(float, public)), abs=1e-4)


@pytest.mark.parametrize(
    ("file", "flags", "message"),
    [
        ("fleet: 8\nfleeet_cost: 1", {}, r"a.yaml:2: fleeet_cost: unknown key.*`fleet_cost`"),
        ("teams:\n  vision:\n    teir: open", {}, r"a.yaml:3: .*`tier`"),
        ("teams:\n  vision: {tier: onprem}", {}, r"a.yaml:2: .*`on-prem`"),
        ("teams: {a: {}}\ntypes: {b: {}}", {}, "by team or by type"),
        ("fleet: [1, 2]", {}, "one value"),
        ("owned_price: £1", {}, "not in USD"),
        ("owned_price: 1,20", {}, "point for decimals"),
        ("currency: EUR", {"currency": "GBP"}, "a.yaml says EUR and the command line says GBP"),
        ("", {}, "empty"),
        (None, {"currency": "GBP"}, "--usd-rate"),
        (None, {"fleet_cost": 5000}, "needs its size"),
        (None, {"fleet": 1.5}, "--fleet: '1.5' is not a whole number"),
        (None, {"interruption_rate": "nan"}, "--interruption-rate"),
        (None, {"spot_discount": 40}, "like 40% or 0.4"),
        (None, {"spot_discount": 0.4, "spot_price": 1}, "Keep one"),
        (None, {"on_demand_price": 0}, "No GPU is free"),
        (None, {"gpu": "V100"}, "no price for the V100.*--on-demand-price"),
        (None, {"region": "eastus"}, "--prices"),
        (None, {"checkpoint": "maybe"}, "neither yes nor no"),
    ],
)
def test_what_is_wrong_is_named(file, flags, message):
    with pytest.raises(InputError, match=message):
        given(file, **flags)


def test_the_manual_lists_every_setting():
    manual = (REPOSITORY / "docs/tasks/plan/planner.md").read_text()
    assert [key for key in stated_assumptions.SETTINGS if f"`{key}`" not in manual] == []
