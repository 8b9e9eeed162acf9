"""The real controller with the AWS module. Only the engine pretends."""

import pytest

from burstlane.model.config.pools import REPRICE_EVERY_S
from burstlane.model.errors import InputError
from burstlane.model.events import NodeGone, ReleaseRequested
from burstlane.policy.state import topics
from tests.support.aws import PRICES, Refusal
from tests.support.bursting import DATASETS, Bursting
from tests.support.launches import launch_of

pytestmark = pytest.mark.cloud

REGIONS = {"london": "eu-west-2", "dublin": "eu-west-1"}
REGIONS |= {"zurich": "eu-central-2", "virginia": "us-east-1"}


class OnAws(Bursting):
    def __init__(self, folder, aws, *names, **keys):
        pools = {pool: aws.pool_keys(REGIONS[pool]) | {"max_gpus": 8} | keys for pool in names}
        self.aws = aws
        super().__init__(folder, pools, aws.top_keys()["prices"])

    def tried(self):
        return [
            (
                self.aws.backend(request.region)
                .get_subnet(request.parameters["NetworkInterface.1.SubnetId"])
                .availability_zone,
                request.parameters["InstanceType"],
                request.parameters.get("InstanceMarketOptions.MarketType", "on-demand"),
            )
            for request in self.aws.sent("RunInstances")
        ]


def sold_out(aws, when):
    def hook(call):
        if call.action == "RunInstances" and when(call):
            raise Refusal("InsufficientInstanceCapacity", 500)

    aws.on_call = hook


def test_c4_the_next_zone_type_region_and_then_on_demand_are_tried_without_waiting(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london", "dublin", types=["g5.xlarge", "g5.2xlarge"])
    sold_out(aws, lambda call: "InstanceMarketOptions.MarketType" in call.parameters)
    world.submit("a")
    world.run()
    tried = world.tried()
    assert tried[:6] == [
        (region + zone, kind, "spot")
        for region, kind in (
            ("eu-west-2", "g5.xlarge"),
            ("eu-west-2", "g5.2xlarge"),
            ("eu-west-1", "g5.xlarge"),
        )
        for zone in "ab"
    ]
    assert tried[-1] == ("eu-west-2a", "g5.xlarge", "on-demand")
    assert len(set(tried)) == len(tried)
    assert (len(aws.nodes()), world.clock.elapsed) == (1, 0)


def test_c4_slow_refusals_do_not_keep_on_demand_from_its_turn(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london", types=["g5.xlarge", "g5.2xlarge"], cool_off=100)

    def slowly(call):
        world.clock.elapsed += 60
        assert len(world.tried()) < 8
        return "InstanceMarketOptions.MarketType" in call.parameters

    sold_out(aws, slowly)
    world.submit("a")
    world.run()
    assert [market for *_, market in world.tried()] == ["spot"] * 4 + ["on-demand"]


def test_one_kind_of_gpus_quota_does_not_hold_up_another(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london", types=["g5.xlarge", "p4d.24xlarge"], markets="on-demand")

    def no_p_quota(call):
        if call.parameters.get("InstanceType") == "p4d.24xlarge":
            raise Refusal("VcpuLimitExceeded")

    aws.on_call = no_p_quota
    world.submit("large", gpus="A100:8")
    world.run()
    world.submit("small", gpus="A10G:1")
    world.run()
    assert [kind for _, kind, _ in world.tried()] == ["p4d.24xlarge", "g5.xlarge"]


def test_c5_a_gang_that_outgrows_a_quota_is_undone_charged_and_runs_elsewhere(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london", "dublin", markets="on-demand")
    aws.limit_quota(1)
    world.submit("a", nodes=2)
    world.run()
    assert [zone for zone, *_ in world.tried()] == ["eu-west-2a"] * 2 + ["eu-west-1a"] * 2
    assert (len(aws.nodes("eu-west-2")), len(aws.nodes("eu-west-1"))) == (0, 2)
    assert world.why("a")["london", "on-demand"] == "quota"
    assert any("london-1" in line and "returned (released), cost" in line for line in world.audit())


def test_c1_a_crash_after_the_launch_was_accepted_makes_one_machine(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london")

    def lose_the_reply(call):
        if call.action == "RunInstances":
            raise Refusal("InternalError", 500)

    aws.late, aws.after_call = True, lose_the_reply
    world.submit("a")
    world.run(1)
    world.restart()
    # Bad credentials now say nothing about the first try, so nothing else is rented.
    aws.deny(True)
    world.run(2)
    assert [node.phase for node in world.controller.state.nodes.values()] == ["launching"]
    aws.deny(False)
    aws.after_call = lambda call: None
    world.run(20)
    world.join()
    assert [member.node for member in world.engine.started] == aws.nodes()
    assert len(aws.nodes()) == 1


def test_throttling_is_waited_out_and_bad_credentials_set_the_pool_aside(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london")
    aws.throttle(True)
    world.submit("a")
    world.run(5)
    assert "AWS is throttling" in world.words("a")
    aws.throttle(False)
    world.run(10)
    assert [zone for zone, *_ in world.tried()] == ["eu-west-2a"]

    aws.deny(True)
    world.submit("b")
    world.run()
    assert world.workload("b").state == "queued"
    assert "AWS rejects the credentials" in world.words("b")


@pytest.mark.parametrize(("dataset", "inside"), [("claims", "london"), ("notes", "dublin")])
def test_m4_a_restricted_job_waits_for_its_own_region_however_cheap_the_others(
    aws, tmp_path, dataset, inside
):
    world = OnAws(tmp_path, aws, *REGIONS, cool_off=20)
    # The stand-in keeps real time, and a server whose clock is ahead of it rents nothing.
    world.clock.jump -= 2 * REPRICE_EVERY_S
    sold_out(aws, lambda call: call.region == REGIONS[inside])
    aws.calls.clear()
    world.submit("a", datasets=[dataset], deadline="2h", duration="1h", priority=100)
    world.run(25)
    assert (world.workload("a").state, aws.billing()) == ("queued", [])
    reasons = {(pool, reason) for (pool, _), reason in world.why("a").items() if pool != "home"}
    assert reasons == {(name, "no-capacity" if name == inside else "residency") for name in REGIONS}
    assert f"sold out in {REGIONS[inside]}" in world.words("a")
    world.run(REPRICE_EVERY_S, tick=REPRICE_EVERY_S)
    assert {call.region for call in aws.calls} == {REGIONS[inside]}
    assert not [name for name in {*REGIONS.values()} - {REGIONS[inside]} if name in str(aws.calls)]

    aws.on_call = lambda call: None
    world.run(25)
    assert len(aws.nodes(REGIONS[inside])) == len(aws.nodes()) == 1
    tags = aws.sent("RunInstances")[-1].tags_for("instance")
    assert tags["burstlane-tier"] == DATASETS[dataset]["tier"]


def test_a_cheap_region_that_has_prices_and_no_pool_is_never_called(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london")
    aws.sell_out()
    world.submit("a", datasets=["claims"])
    world.run(10)
    assert world.workload("a").state == "queued"
    assert {call.region for call in aws.calls} == {"eu-west-2"}
    assert "us-east-1" not in str(aws.calls)


def test_a_lease_reaches_its_tag_and_a_new_price_reaches_offers_and_books(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london", lease=400, boot_time=1)
    world.submit("a")
    world.run()
    world.join()
    (node,) = world.controller.state.nodes.values()
    first = node.lease_end
    prices = aws.folder / "aws-prices.csv"
    prices.write_text(PRICES.replace("1.30,0.50", "1.30,0.55"))
    try:
        world.run(REPRICE_EVERY_S + 40, tick=40)
    finally:
        prices.write_text(PRICES)
    (machine,) = world.adapters.clouds["london"].machines()
    assert first + 100 < machine.lease_end == pytest.approx(node.lease_end, abs=1)
    assert min(offer.price for offer in world.controller.state.fleet.offers["london"]) == 550_000
    # A rise is dated from the last look, which was the launch.
    assert (node.offer.price, [price for _, price in node.meter.prices]) == (500_000, [550_000])


def test_a_pool_is_swept_for_good_once_it_has_rented_and_after_a_restore(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london", "dublin")
    world.submit("a", datasets=["claims"])
    world.run()
    world.tell(ReleaseRequested, (), True, "root")
    world.run(5)
    assert world.controller.state.nodes == {}
    for name, cloud in world.adapters.clouds.items():
        cloud.launch(launch_of(cloud, f"{name}-99", installation=world.database.installation))
    world.restart()
    world.run(20)
    assert aws.nodes() == ["dublin-99"]
    world.controller.state.facts[topics.RECOVERY].set("source/dublin", {"at": 0})
    world.run(20)
    assert aws.billing() == []


def test_offers_that_have_aged_are_read_as_soon_as_work_waits_for_the_pool(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london")
    aws.calls.clear()
    world.run(2 * REPRICE_EVERY_S, tick=REPRICE_EVERY_S)
    assert aws.calls == []
    world.tell(ReleaseRequested, (), True, "root")  # So that it has to wait.
    world.submit("a")
    world.run()
    assert aws.sent("DescribeInstanceTypeOfferings") and not aws.sent("RunInstances")


def test_a_pool_that_has_nodes_cannot_move_to_another_region(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london")
    moved = world.adapters_for({"london": aws.pool_keys("eu-west-1") | {"max_gpus": 8}})
    world.submit("a")
    world.run()
    with pytest.raises(InputError, match="'london' has work or nodes"):
        world.controller.configure(moved)
    world.adapters = moved
    with pytest.raises(InputError, match="'london' has work or nodes"):
        world.restart()


@pytest.mark.parametrize(("reclaimed", "seconds"), [(False, 60), (True, 10)])
def test_a_short_life_is_booked_as_a_minute_unless_aws_ends_it(aws, tmp_path, reclaimed, seconds):
    world = OnAws(tmp_path, aws, "london")
    world.submit("a")
    world.run()
    (node,) = world.controller.state.nodes.values()
    reason = "reclaimed" if reclaimed else "released"
    world.inbox.append([NodeGone(node.booked_until + 10, node.id, reason)])
    world.run()
    hourly = node.offer.price + node.offer.disk_price
    assert world.booked() == pytest.approx(hourly * seconds / 3600, abs=2)


def test_credentials_that_lapse_in_mid_gang_keep_its_first_node_on_record(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london")
    aws.after_call = lambda call: call.action == "RunInstances" and aws.deny(True)
    world.submit("a", nodes=2)
    world.run()
    assert len(aws.nodes()) == 1 and aws.nodes()[0] in world.controller.state.nodes
    aws.after_call = lambda call: None
    aws.deny(False)
    world.run(5)
    assert aws.nodes() == sorted(world.controller.state.nodes) and len(aws.nodes()) == 2


def test_a_lease_reaches_its_tag_while_paused_after_a_restore(aws, tmp_path):
    world = OnAws(tmp_path, aws, "london", lease=400, boot_time=1)
    world.submit("a")
    world.run()
    world.join()
    (node,) = world.controller.state.nodes.values()
    first = node.lease_end
    world.controller.state.facts[topics.RECOVERY].set("paused", {"taken_at": world.clock.now()})
    world.run(300, tick=50)
    (machine,) = world.adapters.clouds["london"].machines()
    assert first + 100 < machine.lease_end == pytest.approx(node.lease_end, abs=1)
