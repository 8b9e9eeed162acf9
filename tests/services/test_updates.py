"""These tests submit a live service's name again, which updates it."""

from types import SimpleNamespace

import pytest

from burstlane.db import service_versions
from burstlane.model import events
from burstlane.model.errors import InputError
from burstlane.model.roles import Caller
from burstlane.policy.state import topics
from burstlane.policy.views.gateway_table import route_for_gateway
from burstlane.server.routes.rollbacks import _stop_or_find_earlier
from tests.support.policy import burst, home

TWO = {"home": home(gpus="A100:2"), "london": burst(idle_timeout=10)}


def fewest_ready(world, seconds):
    counts = []
    for _ in range(seconds // 5):
        world.run(5)
        counts.append(len(world.listed()))
    return min(counts)


def test_an_update_never_has_fewer_replicas_and_ends_at_home(serving):
    world = serving(pools=TWO)
    world.hand_in("chat", replicas=2)
    world.hand_in("chat", replicas=2)
    assert fewest_ready(world, 10) == 2
    assert "Version chat2 is taking over from chat." in world.shown("chat2")["summary"]
    assert fewest_ready(world, 60) == 2
    assert "taking over" not in world.shown("chat2")["summary"]
    assert world.markets("chat2") == ["owned", "owned"] and not world.cloud.live()
    assert world.workload("chat2").state == "running"
    assert world.routes()[0]["route"]["id"] == "chat"
    assert not world.live("chat") and any("chat succeeded" in message for message in world.audit())


@pytest.mark.slow
def test_with_nowhere_to_surge_one_old_replica_makes_room(serving):
    world = serving(pools={"home": home(gpus="A100:2")})
    world.hand_in("chat", replicas=2)
    world.hand_in("chat", replicas=2)
    assert fewest_ready(world, 90) == 1
    assert (world.markets("chat"), world.markets("chat2")) == ([], ["owned", "owned"])


@pytest.mark.slow
def test_a_version_that_crashes_is_stopped_and_the_old_one_restored(serving):
    world = serving(pools={"home": home(gpus="A100:2")})
    world.hand_in("chat", replicas=2)
    world.crashing.add("chat2")
    world.hand_in("chat", replicas=2)
    world.run(45)
    assert world.workload("chat2").state == "failed" and len(world.attempts("chat2")) == 1
    assert [workload.partition(".")[0] for workload in world.listed()] == ["chat", "chat"]
    assert "The update to chat2 was stopped: exited with code 3" in str(world.shown("chat"))


@pytest.mark.slow
def test_a_version_that_is_healthy_but_fails_its_requests_is_stopped(serving):
    world = serving(pools=TWO)
    world.hand_in("chat")
    world.demand = 8
    world.failing.add("chat2")
    world.hand_in("chat")
    world.run(25)
    assert "of its first" in world.workload("chat2").message
    assert world.listed() == ["chat.0.1"]


@pytest.mark.slow
def test_a_version_that_gateways_cannot_reach_is_stopped(serving):
    world = serving(pools=TWO)
    world.hand_in("chat")
    world.hand_in("chat")
    world.unhealthy.add(world.live("chat2")[0].url)
    world.run(25)
    assert world.workload("chat2").ended_at is None and "chat.0.1" in world.listed()
    world.run(25)
    assert "no gateway gets a healthy answer" in world.workload("chat2").message
    world.unhealthy.add(world.live("chat")[0].url)
    world.run(5)
    assert "No gateway gets a healthy answer from http" in world.shown("chat")["warnings"][-1]


def test_an_update_goes_on_after_its_replica_was_out_of_reach_for_a_moment(serving):
    world = serving(pools=TWO)
    world.hand_in("chat")
    world.hand_in("chat")
    world.unhealthy.add(world.live("chat2")[0].url)
    world.run(15)
    world.unhealthy.clear()
    world.run(15)
    assert (world.workload("chat").state, world.listed()) == ("succeeded", ["chat2.0.1"])


def test_cancelling_a_service_in_an_update_ends_both_versions(serving):
    world = serving(pools=TWO)
    world.hand_in("chat")
    world.hand_in("chat")
    world.tell(events.CancelRequested, "chat2", None, None, "all")
    world.run(20)
    assert not world.controller.state.workloads and not world.engine.running


@pytest.mark.parametrize("versions", ["this", "update"])
def test_cancelling_the_new_version_stops_only_the_update(serving, versions):
    world = serving(pools=TWO)
    world.hand_in("chat")
    world.hand_in("chat")
    world.tell(events.CancelRequested, "chat2", None, None, versions)
    assert fewest_ready(world, 20) == 1
    assert (world.workload("chat2").state, world.listed()) == ("cancelled", ["chat.0.1"])


def test_a_rollback_that_comes_too_late_ends_nothing(serving):
    world = serving(pools=TWO)
    world.hand_in("chat")
    world.hand_in("chat")
    world.run(25)
    world.tell(events.CancelRequested, "chat2", None, None, "update")
    world.run(10)
    assert world.listed() == ["chat2.0.1"]


def rolled_back(world, heard_after_s=0, leaving="chat2", *, by_id=True):
    """Return the version that a rollback goes to, and whether that has to be submitted again."""

    def append(news):
        world.run(heard_after_s)
        world.inbox.append(news)

    inbox = SimpleNamespace(append=append, wait_until_handled=world.run)
    installation = SimpleNamespace(
        loop=SimpleNamespace(inbox=inbox), reading=world.database.reading
    )
    caller, workload = Caller("alice", {}), world.workload(leaving)
    version = _stop_or_find_earlier(installation, caller, workload, by_id=by_id)
    return version.job.id, version.scaling.ending is not None


@pytest.mark.parametrize(("heard_after_s", "is_submitted"), [(0, False), (25, True)])
def test_a_rollback_holds_even_if_the_update_finishes_first(serving, heard_after_s, is_submitted):
    world = serving(pools=TWO)
    world.hand_in("chat")
    world.hand_in("chat")
    assert rolled_back(world, heard_after_s) == ("chat", is_submitted)


def with_a_failing_third_version(serving):
    world = serving(pools=TWO)
    for _ in range(2):
        world.hand_in("chat")
        world.run(30)
    world.failing.add("chat3")
    world.demand = 4
    world.hand_in("chat")
    assert world.workload("chat3").scaling.ending is None
    return world


# A name finds the live version, once the update has ended.
@pytest.mark.parametrize(("leaving", "by_id"), [("chat3", True), ("chat2", False)])
def test_a_rollback_of_an_update_that_has_just_failed_goes_no_further(serving, leaving, by_id):
    world = with_a_failing_third_version(serving)
    world.run(60)
    assert world.workload("chat3").state == "failed"
    with pytest.raises(InputError, match=r"to chat3 has already stopped.*rollback chat2`"):
        rolled_back(world, leaving=leaving, by_id=by_id)
    assert rolled_back(world, leaving="chat2") == ("chat", True)


def test_an_update_that_fails_as_its_rollback_is_heard_leaves_the_version_before(serving):
    world = with_a_failing_third_version(serving)
    assert rolled_back(world, 60, "chat3") == ("chat2", False)
    assert world.workload("chat3").state == "failed"


def test_a_rollback_does_not_stop_a_later_update_than_it_names(serving):
    world = with_a_failing_third_version(serving)
    with pytest.raises(InputError, match="chat3 of chat has come after chat2"):
        rolled_back(world, leaving="chat2")
    assert world.workload("chat3").scaling.ending is None


def test_a_version_that_only_its_own_replicas_served_can_be_rolled_back_to(serving):
    world = serving(pools=TWO)
    for url in ("http://127.0.0.1:1", "http://127.0.0.1:2"):
        world.hand_in("chat", baseline={"urls": [url]})
        world.run(20)
    assert rolled_back(world) == ("chat", True)


def test_an_ordinary_update_raises_no_alert(serving):
    def report_metrics(name):
        [attempt] = world.live(name)
        world.tell(events.MemberMeasured, attempt.id, 0, 5, None, None, None, 0, 0, None)

    world = serving(pools=TWO)
    world.hand_in("chat")
    report_metrics("chat")
    world.run(10)
    world.hand_in("chat")
    # The old replica's last reading is taken as it stops, and the new one has yet to send any.
    world.tell(events.MemberMeasured, "chat.0.1", 0, 5, None, None, None, None, None, None)
    world.run(20)
    report_metrics("chat2")
    world.run(20)
    assert not any("Not known" in message for message in world.audit())
    world.run(60)
    assert "Not known now: model-server" in str(world.shown("chat2")["warnings"])


def test_a_service_that_fails_for_good_keeps_its_card_and_its_alert(serving):
    def cards():
        with world.database.reading() as connection:
            return service_versions.failed_for_good(connection, None, world.clock.now())

    world = serving(pools=TWO)
    world.crashing.add("chat")
    world.hand_in("chat")
    world.run(60)
    raised = world.controller.state.facts[topics.ALERTED].values
    [card] = cards()
    assert card.state == "failed" and "failed/default/chat" in raised
    assert "failed for good: it failed 5 times" in world.shown("chat")["warnings"][0]
    assert world.shown("chat")["summary"].startswith("It has ended.")
    world.hand_in("chat")
    assert not cards() and "failed/default/chat" not in raised


def test_no_other_service_can_take_a_model(serving):
    world = serving(pools=TWO)
    world.hand_in("chat", model="small")
    world.hand_in("other", model=["large", "small"])
    world.hand_in("chat", model="renamed")
    assert world.workload("other").state == "failed"
    assert world.routes()[0]["route"]["models"] == ["renamed", "small"]


def test_in_an_update_the_stricter_version_binds_requests(serving):
    world = serving(pools={"home": home(gpus=0), "london": burst(), "near": home()})
    world.hand_in("chat", public=True, replicas={"min": 1, "max": 2}, concurrency=1)
    world.demand = 9
    world.run(20)
    assert len(world.listed()) == 2
    world.hand_in("chat", tier="on-prem")
    [entry] = world.routes()
    assert not entry["route"]["public"] and entry["route"]["hold_s"] == 30 * 60
    assert [replica["pool"] for replica in entry["route"]["replicas"]] == ["near"]

    def refused(**place):
        gateway = {"country": None, "pool": None, "embedded": False} | place
        route = route_for_gateway(world.config, entry, gateway)
        return not route["replicas"] and "tier on-prem" in route["refused"]

    assert refused() and refused(country="GB") and refused(pool="london")
    assert not refused(pool="near") and not refused(embedded=True)


@pytest.mark.parametrize(("name", "team"), [("chat", "b"), ("Chat", "b"), ("CHAT", "a")])
def test_no_other_service_can_take_a_url(serving, name, team):
    world = serving(teams={"a": {}, "b": {}})
    world.hand_in("chat", team="a", gpus=0)
    second = world.hand_in(name, team=team, gpus=0, public=True)
    assert "part of the URL" in world.workload(second.id).message
    assert [route["head"] for route in world.routes()] == ["chat"]
