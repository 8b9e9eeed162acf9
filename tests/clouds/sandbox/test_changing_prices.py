"""Spot prices that move, and the ceiling on them."""

from dataclasses import replace

import pytest

from burstlane.clouds.ceilings import with_ceilings
from burstlane.clouds.cloud import LaunchRefusedError
from burstlane.clouds.sandbox.market import SandboxMarket
from tests.support.policy import burst, offer
from tests.support.pools import pool_of

MOVING = offer(spot_prices=[["100s", 1.2], ["200s", 2.0], ["300s", 0.8]], spot_ceiling=1.5)


def test_a_node_pays_each_price_in_turn_and_is_reclaimed_above_its_ceiling():
    market = SandboxMarket("london", pool_of(**burst(MOVING)), epoch=1000)
    spot = market.offers(1150)[0]
    assert (spot.price, spot.ceiling) == (1_200_000, 1_500_000)
    assert market.prices(spot, 1150) == [(1150, 1_200_000), (1200, 1_500_000), (1300, 800_000)]
    assert market.reclaim_time(spot, "london-1-a", 1150) == 1200
    with pytest.raises(LaunchRefusedError, match="ceiling"):
        market.check_launch(spot, 1, {}, 1250)
    assert market.reclaim_time(spot, "london-1-a", 1300) is None


@pytest.mark.parametrize(("price", "ceiling"), [(1, 1.5), (2.5, 3), (4, 4)])
def test_a_real_clouds_ceiling_is_half_as_much_again_but_not_above_on_demand(price, ceiling):
    spot, on_demand = SandboxMarket("london", pool_of(**burst())).offers()
    offers = with_ceilings([replace(spot, price=round(price * 1e6)), on_demand])
    assert [each_offer.ceiling for each_offer in offers] == [round(ceiling * 1e6), 0]
