"""The real controller with the AWS module. Only the engine pretends."""

import pytest

from burstlane.control.observe import prices as repricing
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
        pools = {it: aws.pool_keys(REGIONS[it]) | {"max_gpus": 8} | keys for it in names}
        self.aws = aws
        super().__init__(folder, pools, aws.top_keys()["prices"])

    def tried(self):
        return [
            (
                self.aws.backend(it.region)
                .get_subnet(it.parameters["NetworkInterface.1.SubnetId"])
                .availability_zone,
                it.parameters["InstanceType"],
                it.parameters.get("InstanceMarketOptions.MarketType", "on-demand"),
            )
            for it in self.aws.sent("RunInstances")
        ]


def sold_out(aws, when):
    def hook(call):
        if call.action == "RunInstances" and when(call):
            raise Refusal("InsufficientInstanceCapacity", 500)

    aws.on_call = hook


def test_c4_the_next_zone_type_region_and_then_on_demand_are_tried_without_waiting(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london", "dublin", types=["g5.xlarge", "g5.2xlarge"])
    sold_out(aws, lambda call: "InstanceMarketOptions.MarketType" in call.parameters)
    it.submit("a")
    it.run()
    tried = it.tried()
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
    assert (len(aws.nodes()), it.clock.elapsed) == (1, 0)


def test_c4_slow_refusals_do_not_keep_on_demand_from_its_turn(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london", types=["g5.xlarge", "g5.2xlarge"], cool_off=100)

    def slowly(call):
        it.clock.elapsed += 60
        assert len(it.tried()) < 8
        return "InstanceMarketOptions.MarketType" in call.parameters

    sold_out(aws, slowly)
    it.submit("a")
    it.run()
    assert [market for *_, market in it.tried()] == ["spot"] * 4 + ["on-demand"]


def test_one_kind_of_gpus_quota_does_not_hold_up_another(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london", types=["g5.xlarge", "p4d.24xlarge"], markets="on-demand")

    def no_p_quota(call):
        if call.parameters.get("InstanceType") == "p4d.24xlarge":
            raise Refusal("VcpuLimitExceeded")

    aws.on_call = no_p_quota
    it.submit("large", gpus="A100:8")
    it.run()
    it.submit("small", gpus="A10G:1")
    it.run()
    assert [kind for _, kind, _ in it.tried()] == ["p4d.24xlarge", "g5.xlarge"]


def test_c5_a_gang_that_outgrows_a_quota_is_undone_charged_and_runs_elsewhere(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london", "dublin", markets="on-demand")
    aws.limit_quota(1)
    it.submit("a", nodes=2)
    it.run()
    assert [zone for zone, *_ in it.tried()] == ["eu-west-2a"] * 2 + ["eu-west-1a"] * 2
    assert (len(aws.nodes("eu-west-2")), len(aws.nodes("eu-west-1"))) == (0, 2)
    assert it.why("a")["london", "on-demand"] == "quota"
    assert any("london-1" in line and "returned (released), cost" in line for line in it.audit())


def test_c1_a_crash_after_the_launch_was_accepted_makes_one_machine(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london")

    def lose_the_reply(call):
        if call.action == "RunInstances":
            raise Refusal("InternalError", 500)

    aws.late, aws.after_call = True, lose_the_reply
    it.submit("a")
    it.run(1)
    it.restart()
    # Bad credentials now say nothing about the first try, so nothing else is rented.
    aws.deny(True)
    it.run(2)
    assert [node.phase for node in it.controller.state.nodes.values()] == ["launching"]
    aws.deny(False)
    aws.after_call = lambda call: None
    it.run(20)
    it.join()
    assert [member.node for member in it.engine.started] == aws.nodes()
    assert len(aws.nodes()) == 1


def test_throttling_is_waited_out_and_bad_credentials_set_the_pool_aside(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london")
    aws.throttle(True)
    it.submit("a")
    it.run(5)
    assert "AWS is throttling" in it.words("a")
    aws.throttle(False)
    it.run(10)
    assert [zone for zone, *_ in it.tried()] == ["eu-west-2a"]

    aws.deny(True)
    it.submit("b")
    it.run()
    assert it.workload("b").state == "queued"
    assert "AWS rejects the credentials" in it.words("b")


@pytest.mark.parametrize(("dataset", "inside"), [("claims", "london"), ("notes", "dublin")])
def test_m4_a_restricted_job_waits_for_its_own_region_however_cheap_the_others(
    aws, tmp_path, dataset, inside
):
    it = OnAws(tmp_path, aws, *REGIONS, cool_off=20)
    # The stand-in keeps real time, and a server whose clock is ahead of it rents nothing.
    it.clock.jump -= 2 * repricing.EVERY_S
    sold_out(aws, lambda call: call.region == REGIONS[inside])
    aws.calls.clear()
    it.submit("a", datasets=[dataset], deadline="2h", duration="1h", priority=100)
    it.run(25)
    assert (it.workload("a").state, aws.billing()) == ("queued", [])
    reasons = {(pool, reason) for (pool, _), reason in it.why("a").items() if pool != "home"}
    assert reasons == {(name, "no-capacity" if name == inside else "residency") for name in REGIONS}
    assert f"sold out in {REGIONS[inside]}" in it.words("a")
    it.run(repricing.EVERY_S, tick=repricing.EVERY_S)
    assert {call.region for call in aws.calls} == {REGIONS[inside]}
    assert not [name for name in {*REGIONS.values()} - {REGIONS[inside]} if name in str(aws.calls)]

    aws.on_call = lambda call: None
    it.run(25)
    assert len(aws.nodes(REGIONS[inside])) == len(aws.nodes()) == 1
    tags = aws.sent("RunInstances")[-1].tags_for("instance")
    assert tags["burstlane-tier"] == DATASETS[dataset]["tier"]


def test_a_cheap_region_that_has_prices_and_no_pool_is_never_called(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london")
    aws.sell_out()
    it.submit("a", datasets=["claims"])
    it.run(10)
    assert it.workload("a").state == "queued"
    assert {call.region for call in aws.calls} == {"eu-west-2"}
    assert "us-east-1" not in str(aws.calls)


def test_a_lease_reaches_its_tag_and_a_new_price_reaches_offers_and_books(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london", lease=400, boot_time=1)
    it.submit("a")
    it.run()
    it.join()
    (node,) = it.controller.state.nodes.values()
    first = node.lease_end
    prices = aws.folder / "aws-prices.csv"
    prices.write_text(PRICES.replace("1.30,0.50", "1.30,0.55"))
    try:
        it.run(repricing.EVERY_S + 40, tick=40)
    finally:
        prices.write_text(PRICES)
    (machine,) = it.adapters.clouds["london"].machines()
    assert first + 100 < machine.lease_end == pytest.approx(node.lease_end, abs=1)
    assert min(offer.price for offer in it.controller.state.fleet.offers["london"]) == 550_000
    # A rise is dated from the last look, which was the launch.
    assert (node.offer.price, [price for _, price in node.meter.prices]) == (500_000, [550_000])


def test_a_pool_is_swept_for_good_once_it_has_rented_and_after_a_restore(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london", "dublin")
    it.submit("a", datasets=["claims"])
    it.run()
    it.tell(ReleaseRequested, (), True, "root")
    it.run(5)
    assert it.controller.state.nodes == {}
    for name, cloud in it.adapters.clouds.items():
        cloud.launch(launch_of(cloud, f"{name}-99", installation=it.database.installation))
    it.restart()
    it.run(20)
    assert aws.nodes() == ["dublin-99"]
    it.controller.state.facts[topics.RECOVERY].set("source/dublin", {"at": 0})
    it.run(20)
    assert aws.billing() == []


def test_offers_that_have_aged_are_read_as_soon_as_work_waits_for_the_pool(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london")
    aws.calls.clear()
    it.run(2 * repricing.EVERY_S, tick=repricing.EVERY_S)
    assert aws.calls == []
    it.tell(ReleaseRequested, (), True, "root")  # So that it has to wait.
    it.submit("a")
    it.run()
    assert aws.sent("DescribeInstanceTypeOfferings") and not aws.sent("RunInstances")


def test_a_pool_that_has_nodes_cannot_move_to_another_region(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london")
    moved = it.adapters_for({"london": aws.pool_keys("eu-west-1") | {"max_gpus": 8}})
    it.submit("a")
    it.run()
    with pytest.raises(InputError, match="'london' has work or nodes"):
        it.controller.configure(moved)
    it.adapters = moved
    with pytest.raises(InputError, match="'london' has work or nodes"):
        it.restart()


@pytest.mark.parametrize(("reclaimed", "seconds"), [(False, 60), (True, 10)])
def test_a_short_life_is_booked_as_a_minute_unless_aws_ends_it(aws, tmp_path, reclaimed, seconds):
    it = OnAws(tmp_path, aws, "london")
    it.submit("a")
    it.run()
    (node,) = it.controller.state.nodes.values()
    reason = "reclaimed" if reclaimed else "released"
    it.inbox.append([NodeGone(node.booked_until + 10, node.id, reason)])
    it.run()
    hourly = node.offer.price + node.offer.disk_price
    assert it.booked() == pytest.approx(hourly * seconds / 3600, abs=2)


def test_credentials_that_lapse_in_mid_gang_keep_its_first_node_on_record(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london")
    aws.after_call = lambda call: call.action == "RunInstances" and aws.deny(True)
    it.submit("a", nodes=2)
    it.run()
    assert len(aws.nodes()) == 1 and aws.nodes()[0] in it.controller.state.nodes
    aws.after_call = lambda call: None
    aws.deny(False)
    it.run(5)
    assert aws.nodes() == sorted(it.controller.state.nodes) and len(aws.nodes()) == 2


def test_a_lease_reaches_its_tag_while_paused_after_a_restore(aws, tmp_path):
    it = OnAws(tmp_path, aws, "london", lease=400, boot_time=1)
    it.submit("a")
    it.run()
    it.join()
    (node,) = it.controller.state.nodes.values()
    first = node.lease_end
    it.controller.state.facts[topics.RECOVERY].set("paused", {"taken_at": it.clock.now()})
    it.run(300, tick=50)
    (machine,) = it.adapters.clouds["london"].machines()
    assert first + 100 < machine.lease_end == pytest.approx(node.lease_end, abs=1)
