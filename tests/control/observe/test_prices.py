"""These tests cover spot nodes on clouds that list a price for each offer, and none for each
machine.
"""

from dataclasses import replace

import pytest

from burstlane.clouds.ceilings import with_ceilings
from burstlane.control.act import enrolment
from burstlane.model.config.pools import REPRICE_EVERY_S
from burstlane.policy.money.budget_report import budget_report
from tests.support.policy import HOUR, burst, home, offer
from tests.support.pools import passing_for
from tests.support.simulated import Simulation

LOOK_S = REPRICE_EVERY_S
REGIONS = {"gcp": "europe-west2", "azure": "uksouth"}


@pytest.fixture(autouse=True)
def _no_bridge(monkeypatch):
    monkeypatch.setattr(enrolment, "is_real", lambda config, pool: False)


class Listed(Simulation):
    """Spot is listed at a dollar an hour, so its ceiling is 1.50."""

    def __init__(self, folder, cloud):
        london = burst(offer(on_demand=3, spot=1), zones=[f"{REGIONS[cloud]}-a"], lease="10h")
        pools = {"home": home(gpus=0), "london": london}
        super().__init__(folder, pools=pools, teams={"default": {"budget": 100}})
        fleet, self.spot = self.adapters.fleet, 1
        configured = fleet.config.pools
        configured["london"] = passing_for(configured["london"], cloud, region=REGIONS[cloud])
        usual = fleet.offers["london"]
        self.cloud.offers = lambda: [
            replace(listed_offer, price=round(self.spot * 10**6))
            if listed_offer.market == "spot"
            else listed_offer
            for listed_offer in usual
        ]
        fleet.offers["london"] = tuple(with_ceilings(usual))
        self.restart()
        self.submit("a", takes=100 * HOUR, duration="1h", checkpoint="auto", market="spot")
        self.run()
        (self.node,) = self.controller.state.nodes

    def standing(self):
        (team,) = budget_report(self.controller.state, self.clock.now())["teams"]
        return float(team["spent"]), float(team["reserved"])


def test_what_is_held_above_the_price_is_given_back(tmp_path):
    world = Listed(tmp_path, "gcp")
    world.run(6 * HOUR, tick=LOOK_S)
    node, now = world.controller.state.nodes[world.node], world.clock.now()
    since_renewal_h, left_h = (now - node.booked_until) / HOUR, (node.lease_end - now) / HOUR
    assert since_renewal_h <= 1
    assert world.standing() == pytest.approx((6, 0.5 * since_renewal_h + 1.5 * left_h), abs=0.01)


@pytest.mark.parametrize(("price", "spent"), [(1.4, 1 + 2 * 1.4), (0.5, 3)])
def test_time_that_nobody_watched_is_booked_at_the_dearer_price(tmp_path, price, spent):
    world = Listed(tmp_path, "azure")
    world.run(HOUR, tick=LOOK_S)
    world.clock.elapsed += 2 * HOUR - LOOK_S
    world.spot = price
    world.restart()
    world.run(LOOK_S, tick=LOOK_S)
    assert world.standing()[0] == pytest.approx(spent)


@pytest.mark.parametrize(("cloud", "billed"), [("gcp", 2.4), ("azure", 1.5)])
def test_a_node_whose_price_passes_its_ceiling_is_given_back(tmp_path, cloud, billed):
    world = Listed(tmp_path, cloud)
    world.run(HOUR, tick=LOOK_S)
    world.spot = 2.4
    world.run(LOOK_S, tick=LOOK_S)
    world.run(10)
    assert world.cloud.vms[world.node].ended_at is not None
    assert world.attempts("a")[0].outcome == "reclaimed"
    assert world.booked() / 10**6 == pytest.approx(1 + billed * LOOK_S / HOUR, abs=0.01)
