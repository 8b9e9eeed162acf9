"""These tests cover failures that users of other schedulers have met. J is a job's life, C a cloud
launch.

J4 and J5 need real processes, and are in tests/live. C3 is about a cloud's own addresses and cards.
"""

import pytest

from burstlane.model.events import CancelRequested, NodeDraining
from tests.support.policy import burst, home, offer
from tests.support.simulated import Simulation

SPOT, ON_DEMAND = ("london", "spot"), ("london", "on-demand")

pytestmark = pytest.mark.usefixtures("location")


def with_cloud(folder, *offers, **pool):
    return Simulation(folder, pools={"home": home(gpus=0), "london": burst(*offers, **pool)})


def test_j1_equal_jobs_start_in_order_across_a_restart(tmp_path):
    world = Simulation(tmp_path, pools={"home": home(gpus="A100:4")})
    names = ["f", "a", "e", "b", "d", "c"]
    for name in names:
        world.submit(name, takes=10, gpus=4)
    world.run(15)
    assert len(world.engine.started) == 2
    world.restart()
    world.run(90)
    assert [member.attempt[0] for member in world.engine.started] == names


def test_j2_a_gang_gets_all_its_nodes_or_none(tmp_path):
    world = Simulation(tmp_path, pools={"home": home(nodes=4)})
    world.submit("a", takes=10, nodes=4)
    world.submit("b", takes=10, nodes=4)
    world.run()
    assert [member.attempt for member in world.engine.started] == ["a.0.1"] * 4
    world.run(30)
    assert world.workload("b").state == "succeeded"


def test_j6_silence_from_a_healthy_job_does_not_restart_it(tmp_path):
    world = with_cloud(tmp_path)
    world.submit("a", takes=400)
    world.run(20)
    world.cloud.terminate(world.cloud.live()[0].id, "lost")
    world.run(20)
    for silent_s in (10, 10, 90):
        world.engine.failing = world.cloud.failing = True
        world.run(silent_s)
        world.engine.failing = world.cloud.failing = False
        world.run(10)
    world.run(300)
    assert [attempt.outcome for attempt in world.attempts("a")] == ["lost", "succeeded"]


def test_j7_a_free_owned_site_is_used_at_once(tmp_path):
    pools = {"home": home(gpus="A100:2"), "annex": home(gpus="A100:2"), "london": burst()}
    world = Simulation(tmp_path, pools=pools)
    world.submit("filler", gpus=2)
    world.submit("a", gpus=2)
    world.run()
    assert [attempt.pool for attempt in world.attempts("a")] == ["annex"]
    assert (world.cloud.tried, len(world.controller.state.queue)) == ([], 0)


def test_c1_a_crash_in_mid_launch_makes_one_machine(tmp_path):
    world = with_cloud(tmp_path)
    world.cloud.lose_replies = True
    world.submit("a", takes=60)
    world.run(20)
    assert world.controller.state.nodes.gpus_by_pool["london"] == 1
    world.cloud.lose_replies = False
    world.restart()
    world.run(90)
    assert world.workload("a").state == "succeeded"
    assert [attempt.slots[0].node for attempt in world.attempts("a")] == list(world.cloud.vms)


def test_c2_a_job_cancelled_during_recovery_leaves_no_machine(tmp_path):
    world = with_cloud(tmp_path, boot_time=30)
    world.submit("a", checkpoint="auto")
    world.run(60)
    world.cloud.lose_replies = True
    world.tell(NodeDraining, world.cloud.live()[0].id, "reclaimed")
    world.run(10)
    world.tell(CancelRequested, "a")
    world.run(25)
    world.cloud.lose_replies = False
    world.run(60)
    assert (world.workload("a").state, len(world.attempts("a"))) == ("cancelled", 1)
    assert (len(world.cloud.vms), world.cloud.live()) == (2, [])
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=5)


def test_c4_sold_out_spot_is_tried_once_a_zone_and_again_after_the_cool_off(tmp_path):
    world = with_cloud(
        tmp_path, offer(spot_capacity=1), zones=["a", "b"], cool_off="2m", idle_timeout=0
    )
    for name in ("x", "y"):
        world.submit(name, checkpoint="auto", takes=60)
    world.run(5)
    world.cloud.tried.clear()
    world.restart()  # Forgets what was set aside, so both zones are news again.
    world.submit("a", checkpoint="auto", duration="5m", takes=300)
    world.run(10)
    assert sorted(world.cloud.tried[:2]) == [("spot", "a"), ("spot", "b")]
    assert [market for market, _ in world.cloud.tried[2:]] == ["on-demand"]
    world.run(400)
    world.submit("later", checkpoint="auto")
    world.run(10)
    assert world.attempts("later")[0].market == "spot"


def test_c5_a_quota_is_named_and_the_regions_other_zones_are_skipped(tmp_path):
    tight = burst(offer(spot=None, on_demand=1), quota=1, zones=["a", "b", "c"])
    pools = {"home": home(gpus=0), "london": tight, "paris": burst(offer(spot=None), quota=4)}
    world = Simulation(tmp_path, pools=pools)
    world.submit("a", nodes=2)
    world.run(10)
    assert world.attempts("a")[0].pool == "paris"
    assert (len(world.cloud.tried), world.cloud.vms) == (1, {})
    assert world.why("a")[ON_DEMAND] == "quota"
    assert any("not launched (quota)" in message for message in world.audit())


def test_c6_machines_that_never_join_are_not_made_without_end(tmp_path):
    world = with_cloud(tmp_path, join_timeout=60)
    world.cloud.never_joins = True
    world.submit("a")
    world.run(600)
    assert [60 <= vm.ended_at - vm.started_at <= 70 for vm in world.cloud.vms.values()] == [
        True
    ] * 3
    workload = world.workload("a")
    assert "never joined" in workload.decision.options[-1].detail
    assert ["It cost about $0.05" in warning for warning in workload.warnings] == [True] * 3


@pytest.mark.parametrize(("job_first", "machines"), [(True, 1), (False, 2)])
def test_c7_a_job_never_lands_on_a_node_that_is_going_back(tmp_path, job_first, machines):
    world = with_cloud(tmp_path, idle_timeout=60)
    world.submit("first", takes=10)
    world.run(30)
    world.clock.elapsed += world.attempts("first")[0].ended_at + 60 - world.clock.now()
    if not job_first:
        world.controller.step()
    world.submit("a", takes=10)
    world.run(30)
    assert [attempt.outcome for attempt in world.attempts("a")] == ["succeeded"]
    assert len(world.cloud.vms) == machines
