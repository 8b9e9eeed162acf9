"""Each cloud under the real controller, and one cloud standing in for another."""

from contextlib import ExitStack
from unittest import mock

import pytest

from burstlane.model.config.pools import REPRICE_EVERY_S
from tests.support import aws, azure, gcp
from tests.support.bursting import Bursting
from tests.support.cloud_stub import Refusal

pytestmark = pytest.mark.cloud

# Spot is cheapest on Azure, then on Google Cloud, and any spot is cheaper than any on-demand.
PRICES = """\
cloud,region,instance_type,on_demand_usd_h,spot_usd_h
azure,uksouth,Standard_NC4as_T4_v3,3.0,0.2
gcp,europe-west2,g2-standard-4,2.0,0.4
aws,eu-west-2,g5.xlarge,4.0,0.8
"""


@pytest.fixture(scope="module")
def harnesses(tmp_path_factory):
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(module.harness(tmp_path_factory.mktemp(name)))
            for name, module in (("aws", aws), ("gcp", gcp), ("azure", azure))
        }


class World(Bursting):
    """Each pool is named after its cloud."""

    def __init__(self, folder, accounts, **keys):
        self.accounts, pools = accounts, {}
        for name, account in accounts.items():
            account.reset()
            pools[name] = {"endpoint": account.url, "poll_interval": 0, "max_gpus": 8}
            pools[name] |= account.pool_keys() | keys
        if "azure" in pools:
            pools["azure"]["network"] = pools["azure"]["azure"]["resource_group"] = azure.GROUP
        (folder / "prices.csv").write_text(PRICES)
        super().__init__(folder, pools, {"api": False, "file": str(folder / "prices.csv")})

    def run(self, seconds=0, tick=5):
        end = self.clock.elapsed + seconds
        while True:
            super().run(min(tick, end - self.clock.elapsed), tick)
            for account in self.accounts.values():
                account.settle()
            if self.clock.elapsed >= end:
                return

    def machines(self):
        everything = (
            (name, *charge) for name, of in self.accounts.items() for charge in of.billing()
        )
        return [(cloud, node) for cloud, kind, node in everything if kind == "machine"]

    def markets(self):
        return [
            (node.offer.pool, node.offer.market) for node in self.controller.state.nodes.values()
        ]


@pytest.fixture(params=["gcp", "azure"])
def one(request, harnesses):
    return {request.param: harnesses[request.param]}


def test_a_slow_launch_outlasts_a_restart_and_a_reclaim_and_leaves_nothing(one, tmp_path):
    world, (account,) = World(tmp_path, one, idle_timeout=10), one.values()
    account.late = True
    world.submit("a", takes=100)
    Bursting.run(world)
    assert [node.phase for node in world.controller.state.nodes.values()] == ["launching"]
    world.restart()
    world.run(10)
    world.join()
    world.run(5)
    ((_, first),) = world.machines()
    assert ([member.node for member in world.engine.started], world.workload("a").warnings) == (
        [first],
        (),
    )

    account.reclaim(first)
    world.engine.end(world.engine.started[0], stopped="reclaimed")
    world.run(20)
    world.join()
    ((_, second),) = world.machines()
    assert [member.node for member in world.engine.started] == [first, second]
    world.run(200, tick=25)
    assert (world.workload("a").state, account.billing()) == ("succeeded", [])
    assert world.controller.state.nodes == {} and world.booked() > 0


def test_c4_every_clouds_spot_is_tried_once_and_then_the_cheapest_on_demand(harnesses, tmp_path):
    world = World(tmp_path, harnesses)
    harnesses["aws"].sell_out()
    harnesses["azure"].sell_out()

    def no_spot(call):
        if call.method == "POST" and "SPOT" in str(call.body):
            raise Refusal(503, "ZONE_RESOURCE_POOL_EXHAUSTED")

    harnesses["gcp"].on_call = no_spot
    world.submit("a")
    world.run()
    refused = [
        line.split()[1].partition("-")[0] for line in world.audit() if "not launched" in line
    ]
    assert refused == ["azure"] * 2 + ["gcp"] * 2 + ["aws"] * 2
    assert (world.markets(), world.clock.elapsed) == ([("gcp", "on-demand")], 0)
    assert [cloud for cloud, _ in world.machines()] == ["gcp"]
    world.run(130, tick=65)
    assert harnesses["azure"].billing() == harnesses["aws"].billing() == []


def test_c5_a_gang_passes_a_quota_and_bad_credentials_for_the_third_cloud(harnesses, tmp_path):
    world = World(tmp_path, harnesses, markets="spot")
    harnesses["azure"].limit_quota(1)
    harnesses["gcp"].deny(True)
    world.submit("a", nodes=2)
    world.run()
    assert world.why("a")["azure", "spot"] == "quota"
    assert "Google Cloud refuses the credentials" in world.words("a")
    assert [cloud for cloud, _ in world.machines()] == ["aws", "aws"]


def test_m4_work_that_no_cloud_may_take_makes_no_call_at_all(harnesses, tmp_path):
    world = World(tmp_path, harnesses)
    for account in harnesses.values():
        account.calls.clear()
    world.submit("a", datasets=["notes"])  # It is for the EU, and all three are in London.
    world.restart()
    world.run(2 * REPRICE_EVERY_S, tick=100)
    assert {world.why("a")[name, "spot"] for name in harnesses} == {"residency"}
    assert [account.calls for account in harnesses.values()] == [[], [], []]


@pytest.mark.parametrize("name", ["aws", "gcp", "azure"])
def test_a_reservation_is_filled_first_and_is_still_counted_after_a_restart(
    harnesses, name, tmp_path
):
    account = harnesses[name]
    account.reset()
    listed = account.reserve("held", 1)
    with mock.patch.object(account, "reset"):  # It would forget the reservation.
        world = World(tmp_path, {name: account}, reservations=listed)
    world.submit("a")
    world.run(10)
    world.restart()
    world.submit("b")
    world.run(10)
    first, second = world.controller.state.nodes.values()
    assert (first.offer.price, account.is_prepaid(first.id)) == (0, True)
    assert (second.offer.market, account.is_prepaid(second.id)) == ("spot", False)
    assert "held is paid for" in world.words("a")
