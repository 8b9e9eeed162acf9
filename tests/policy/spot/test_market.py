"""A spot market learns from launches and reclaims, and notices when its rate has drifted."""

import dataclasses
import json
import random

import pytest

from burstlane.db.codec import decode_fact
from burstlane.policy.spot.belief import PRIOR_SHARE, forecast_zone
from burstlane.policy.spot.drift import Basis, drift, has_drifted
from burstlane.policy.spot.market import SpotMarket
from burstlane.policy.state.topics import SPOT_HISTORY

H = 3600
BASIS = Basis(reserved_price=0.41, spot_price=0.6, time_at_gpus={8: 40, 16: 60})


def hold(market, rate, hours, gang=1, zone="a", gpus=1, seed=0):
    """Keep a gang running, replacing it whenever it is reclaimed. Yields after each time."""
    rng, now = random.Random(seed), 0.0
    while now < hours * H:
        for _ in range(gang):
            market.granted(zone, now, gpus)
        now += rng.expovariate(rate) * H
        for _ in range(gang):
            market.reclaimed(zone, now)
        yield now


def test_interruptions_are_counted_per_1000_gpu_hours():
    market = SpotMarket()
    for _ in range(2):
        market.granted("a", 0, gpus=8)
    market.reclaimed("a", 10 * H)
    market.released("a", 15 * H)
    total = market.as_of("a", 99 * H).total
    assert (total.node_hours, total.gpu_hours, total.per_1000_gpu_hours) == (25, 200, 5)


def test_reading_changes_nothing_and_the_market_survives_json():
    market = SpotMarket()
    market.refused("a", 0)
    market.granted("a", H, gpus=1)
    stored = json.dumps(dataclasses.asdict(market), allow_nan=False)
    market.interruption_rates(9 * H, 0.06)
    market.belief("b", 9 * H)
    assert decode_fact(SPOT_HISTORY, stored) == market


def test_rates_start_at_the_prior_and_follow_the_evidence():
    market = SpotMarket()
    assert market.interruption_rates(0, 0.06) == (pytest.approx(0.06), {})
    market.granted("steady", 0, gpus=1)
    *_, now = hold(market, rate=1.0, hours=300, zone="shaky")
    untried, rates = market.interruption_rates(now, 0.06)
    assert rates["shaky"] == pytest.approx(1.0, rel=0.15)
    assert rates["steady"] < 0.02 < 0.06 < untried < rates["shaky"]


def test_a_held_node_shows_capacity_and_silence_shows_nothing():
    market = SpotMarket()
    market.granted("held", 0, gpus=1)
    for minute in range(600):
        market.refused("dry", minute * 60)

    def share(zone, hours):
        return forecast_zone(market.belief(zone, hours * H), hours * H, True).share_hours

    assert share("held", 10) > 0.9
    assert share("dry", 10) < 0.15
    assert share("dry", 100) == pytest.approx(PRIOR_SHARE, abs=0.01)


def test_compressed_time_gives_the_same_belief():
    real, quick = SpotMarket(), SpotMarket(time_scale=H)
    for market, hour in ((real, H), (quick, 1)):
        market.granted("a", 0, gpus=1)
        market.reclaimed("a", 5 * hour)
    assert real.belief("a", 6 * H) == quick.belief("a", 6)


@pytest.mark.parametrize("gang", [1, 16])
def test_chance_alone_seldom_raises_the_alert_even_when_nodes_fall_together(gang):
    def ever_alerts(seed):
        market = SpotMarket()
        looks = hold(market, 0.06, 500, gang, seed=seed)
        return any(has_drifted(market.recent(now), 0.06) for now in looks)

    assert sum(map(ever_alerts, range(30))) <= 1


@pytest.mark.parametrize("rate", [0.6, 0.005])
def test_real_drift_is_found_in_both_directions(rate):
    market = SpotMarket()
    *_, now = hold(market, rate, 1000)
    assert has_drifted(market.recent(now), 0.06)


def test_the_alert_shows_how_the_crossover_and_the_floor_moved():
    market = SpotMarket()
    *_, now = hold(market, 1.0, 200, gpus=4)
    found = drift("london", market.recent(now), 0.06, BASIS)
    assert found.assumed.per_1000_gpu_hours == pytest.approx(15)
    assert found.seen.per_1000_gpu_hours == pytest.approx(250, rel=0.15)
    assert f"from 64.3% to {found.seen.crossover_duty_cycle:.1%}" in found.message
    assert "floor from 8 to 16 GPUs" in found.message
    assert not has_drifted(market.recent(now), 1.0)
