"""Crashes, fencing and the sweep."""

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
    it = Simulation(tmp_path, pools=pools, teams={"default": {"budget": 4}})
    it.submit("gang", takes=70, nodes=2, checkpoint="auto", duration="1m")
    it.submit("shards", takes=30, shards=4)
    it.submit("later", takes=10, after="gang")
    it.submit("long", takes=150, duration="2m")
    acted = 0
    for turn in range(40):
        it.run(10)
        if turn == 3:
            it.tell(NodeDraining, it.cloud.live()[0].id, "reclaimed")
            it.run()
        live = copy.deepcopy(it.controller.state)
        with it.database.reading() as connection:
            loaded = load_state(connection, live.fleet)
        for name in ("workloads", "tasks", "attempts", "nodes"):
            assert getattr(loaded, name) == getattr(live, name)
        plans = [decide(state, it.clock.now() + 60) for state in (live, loaded)]
        assert (plans[0].actions, plans[0].renewals) == (plans[1].actions, plans[1].renewals)
        acted += bool(plans[0].actions)
    assert acted > 5
    assert it.workload("later").state == "succeeded"


def test_nothing_is_launched_unless_its_intent_was_committed(tmp_path, monkeypatch):
    def full_disk(*_):
        raise DatabaseError("disk full")

    it = Simulation(tmp_path)
    it.submit("a", takes=10)
    with monkeypatch.context() as patch, pytest.raises(DatabaseError):
        patch.setattr(controller, "write_journal", full_disk)
        it.run()
    assert it.cloud.tried == []
    it.run(30)
    assert (it.workload("a").state, len(it.cloud.vms)) == ("succeeded", 1)


def test_a_deposed_leader_commits_nothing(tmp_path):
    it = Simulation(tmp_path)
    old = it.controller
    it.restart()
    it.submit("a")
    with pytest.raises(DeposedError):
        old.step()
    assert (it.cloud.tried, len(it.inbox.oldest())) == ([], 1)


def test_an_event_that_cannot_be_read_is_set_aside(tmp_path):
    it = Simulation(tmp_path)
    with it.database.writing() as connection:
        connection.execute(insert(tables.inbox), {"kind": "NodeGone", "data": "{}"})
    it.submit("a", takes=10)
    with pytest.raises(ValueError, match="validation error"):
        it.run()
    it.run(30)
    assert it.workload("a").state == "succeeded"
    assert any("could not be applied" in message for message in it.audit())


def test_a_machine_with_our_tags_and_no_record_is_ended_and_charged(tmp_path):
    it = Simulation(tmp_path)
    it.cloud.vms["stray"] = Machine(
        "stray", "stray", {"team": "default"}, 10**6, it.clock.now() - HOUR
    )
    it.run(5)
    assert it.cloud.live()
    it.run(60)
    assert it.cloud.live() == []
    assert it.booked() == pytest.approx(it.cloud.bill(), abs=5)


def test_a_machine_that_shows_late_is_waited_for_but_not_for_ever(tmp_path):
    it = Simulation(tmp_path)
    it.cloud.hides = True
    it.submit("a")
    it.run(280)
    (name,) = it.controller.state.nodes
    it.run(40)
    assert name not in it.controller.state.nodes


@pytest.mark.parametrize("trouble", ["listing fails", "restart", "clock jumps"])
def test_time_in_which_the_cloud_was_not_seen_does_not_count_against_a_node(tmp_path, trouble):
    it = Simulation(tmp_path, pools={"home": home(gpus=0), "london": burst(join_timeout=60)})
    it.cloud.never_joins = True
    it.submit("a")
    it.run(10)
    if trouble == "listing fails":
        it.cloud.failing = True
        it.run(300)
        it.cloud.failing = False
    elif trouble == "restart":
        it.clock.elapsed += 300
        it.restart()
    else:
        it.clock.jump = 300
    it.run(10)
    assert len(it.cloud.vms) == len(it.cloud.live()) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pools": {"home": home()}}, "'london' has work or nodes"),
        ({"currency": "GBP"}, "in USD"),
        ({"teams": {"renamed": {}}}, "'default' has unfinished work"),
    ],
)
def test_a_config_that_would_strand_nodes_or_mix_currencies_is_refused(tmp_path, change, message):
    it = Simulation(tmp_path)
    it.submit("a", takes=20)
    it.run(10)
    config = Config.model_validate(it.config.model_dump(exclude_unset=True) | change)
    with pytest.raises(InputError, match=message):
        it.controller.configure(Adapters(fleet_of(config), it.adapters.engines, it.clouds))
    it.run(30)
    assert it.workload("a").state == "succeeded"


def test_a_config_may_not_drop_an_owned_node_that_is_in_use(tmp_path):
    it = Simulation(tmp_path, pools={"home": home(nodes=2)})
    it.submit("a", nodes=2)
    it.run()
    smaller = fleet_of(Config.model_validate({"pools": {"home": home()}}))
    with pytest.raises(InputError, match="'home' has work"):
        it.controller.configure(Adapters(smaller, it.adapters.engines, {}))


def test_a_clock_that_is_ahead_of_the_cloud_stops_renting_and_says_so(tmp_path, monkeypatch):
    it = Simulation(tmp_path)
    launch = it.cloud.launch

    def behind(order):
        return [replace(vm, started_at=vm.started_at - 600) for vm in launch(order)]

    monkeypatch.setattr(it.cloud, "launch", behind)
    it.submit("a")
    it.run(600)
    assert (len(it.cloud.vms), it.cloud.live(), it.attempts("a")) == (1, [], [])
    assert sum("clock is 10m ahead of the cloud's" in line for line in it.audit()) == 1


def test_a_launch_is_still_booked_if_its_first_retry_after_a_long_outage_fails(tmp_path):
    it = Simulation(tmp_path)
    it.cloud.lose_replies = True
    it.submit("a", takes=60)
    it.run(1)
    it.clock.elapsed += HOUR
    it.cloud.terminate(*it.cloud.vms, "lease")
    it.clock.elapsed += HOUR
    launch, it.cloud.lose_replies = it.cloud.launch, False
    it.cloud.launch = Mock(side_effect=ThrottledError("slow down"))
    it.restart()
    it.run(1)
    it.cloud.launch = launch
    it.run(600)
    assert it.booked() == pytest.approx(it.cloud.bill(), abs=10)
