"""These tests cover crashes, fencing and the sweep."""

import copy
from dataclasses import replace
from unittest.mock import Mock

import pytest
from sqlalchemy import insert

from burstlane.clouds.cloud import Machine, ThrottledError
from burstlane.control import controller
from burstlane.control.adapters import Adapters
from burstlane.db import tables
from burstlane.db.database import DatabaseError, DeposedError
from burstlane.db.rows import load_state
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.events import NodeDraining
from burstlane.policy.scheduler.decide import decide
from tests.support.policy import HOUR, burst, fleet_of, home
from tests.support.simulated import Simulation

pytestmark = pytest.mark.usefixtures("location")


def test_a_state_loaded_from_its_rows_decides_alike(tmp_path):
    pools = {"home": home(), "london": burst(max_gpus=3, boot_time=20, lease=100, idle_timeout=15)}
    world = Simulation(tmp_path, pools=pools, teams={"default": {"budget": 4}})
    world.submit("gang", takes=70, nodes=2, checkpoint="auto", duration="1m")
    world.submit("shards", takes=30, shards=4)
    world.submit("later", takes=10, after="gang")
    world.submit("long", takes=150, duration="2m")
    acted = 0
    for turn in range(40):
        world.run(10)
        if turn == 3:
            world.tell(NodeDraining, world.cloud.live()[0].id, "reclaimed")
            world.run()
        live = copy.deepcopy(world.controller.state)
        with world.database.reading() as connection:
            loaded = load_state(connection, live.fleet)
        for name in ("workloads", "tasks", "attempts", "nodes"):
            assert getattr(loaded, name) == getattr(live, name)
        plans = [decide(state, world.clock.now() + 60) for state in (live, loaded)]
        assert (plans[0].actions, plans[0].renewals) == (plans[1].actions, plans[1].renewals)
        acted += bool(plans[0].actions)
    assert acted > 5
    assert world.workload("later").state == "succeeded"


def test_nothing_is_launched_unless_its_intent_was_committed(tmp_path, monkeypatch):
    def full_disk(*_):
        raise DatabaseError("disk full")

    world = Simulation(tmp_path)
    world.submit("a", takes=10)
    with monkeypatch.context() as patch, pytest.raises(DatabaseError):
        patch.setattr(controller, "write_journal", full_disk)
        world.run()
    assert world.cloud.tried == []
    world.run(30)
    assert (world.workload("a").state, len(world.cloud.vms)) == ("succeeded", 1)


def test_a_deposed_leader_commits_nothing(tmp_path):
    world = Simulation(tmp_path)
    old = world.controller
    world.restart()
    world.submit("a")
    with pytest.raises(DeposedError):
        old.step()
    assert (world.cloud.tried, len(world.inbox.oldest())) == ([], 1)


def test_an_event_that_cannot_be_read_is_set_aside(tmp_path):
    world = Simulation(tmp_path)
    with world.database.writing() as connection:
        connection.execute(insert(tables.inbox), {"kind": "NodeGone", "data": "{}"})
    world.submit("a", takes=10)
    with pytest.raises(ValueError, match="validation error"):
        world.run()
    world.run(30)
    assert world.workload("a").state == "succeeded"
    assert any("could not be applied" in message for message in world.audit())


def test_a_machine_with_our_tags_and_no_record_is_ended_and_charged(tmp_path):
    world = Simulation(tmp_path)
    world.cloud.vms["stray"] = Machine(
        "stray", "stray", {"team": "default"}, 10**6, world.clock.now() - HOUR
    )
    world.run(5)
    assert world.cloud.live()
    world.run(60)
    assert world.cloud.live() == []
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=5)


def test_a_machine_that_shows_late_is_waited_for_but_not_for_ever(tmp_path):
    world = Simulation(tmp_path)
    world.cloud.hides = True
    world.submit("a")
    world.run(280)
    (name,) = world.controller.state.nodes
    world.run(40)
    assert name not in world.controller.state.nodes


@pytest.mark.parametrize("trouble", ["listing fails", "restart", "clock jumps"])
def test_time_in_which_the_cloud_was_not_seen_does_not_count_against_a_node(tmp_path, trouble):
    world = Simulation(tmp_path, pools={"home": home(gpus=0), "london": burst(join_timeout=60)})
    world.cloud.never_joins = True
    world.submit("a")
    world.run(10)
    if trouble == "listing fails":
        world.cloud.failing = True
        world.run(300)
        world.cloud.failing = False
    elif trouble == "restart":
        world.clock.elapsed += 300
        world.restart()
    else:
        world.clock.jump = 300
    world.run(10)
    assert len(world.cloud.vms) == len(world.cloud.live()) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pools": {"home": home()}}, "'london' has work or nodes"),
        ({"currency": "GBP"}, "in USD"),
        ({"teams": {"renamed": {}}}, "'default' has unfinished work"),
    ],
)
def test_a_config_that_would_strand_nodes_or_mix_currencies_is_refused(tmp_path, change, message):
    world = Simulation(tmp_path)
    world.submit("a", takes=20)
    world.run(10)
    config = Config.model_validate(world.config.model_dump(exclude_unset=True) | change)
    with pytest.raises(InputError, match=message):
        world.controller.configure(Adapters(fleet_of(config), world.adapters.engines, world.clouds))
    world.run(30)
    assert world.workload("a").state == "succeeded"


def test_a_config_may_not_drop_an_owned_node_that_is_in_use(tmp_path):
    world = Simulation(tmp_path, pools={"home": home(nodes=2)})
    world.submit("a", nodes=2)
    world.run()
    smaller = fleet_of(Config.model_validate({"pools": {"home": home()}}))
    with pytest.raises(InputError, match="'home' has work"):
        world.controller.configure(Adapters(smaller, world.adapters.engines, {}))


def test_a_clock_that_is_ahead_of_the_cloud_stops_renting_and_says_so(tmp_path, monkeypatch):
    world = Simulation(tmp_path)
    launch = world.cloud.launch

    def behind(order):
        return [replace(vm, started_at=vm.started_at - 600) for vm in launch(order)]

    monkeypatch.setattr(world.cloud, "launch", behind)
    world.submit("a")
    world.run(600)
    assert (len(world.cloud.vms), world.cloud.live(), world.attempts("a")) == (1, [], [])
    assert sum("clock is 10m ahead of the cloud's" in line for line in world.audit()) == 1


def test_a_launch_is_still_booked_if_its_first_retry_after_a_long_outage_fails(tmp_path):
    world = Simulation(tmp_path)
    world.cloud.lose_replies = True
    world.submit("a", takes=60)
    world.run(1)
    world.clock.elapsed += HOUR
    world.cloud.terminate(*world.cloud.vms, "lease")
    world.clock.elapsed += HOUR
    launch, world.cloud.lose_replies = world.cloud.launch, False
    world.cloud.launch = Mock(side_effect=ThrottledError("slow down"))
    world.restart()
    world.run(1)
    world.cloud.launch = launch
    world.run(600)
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=10)
