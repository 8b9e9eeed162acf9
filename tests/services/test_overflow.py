"""These tests check where a service's replicas go, and when."""

from itertools import pairwise

import pytest

from burstlane.model import events
from burstlane.model.errors import InputError
from burstlane.policy.state import topics
from tests.support.policy import HOUR, burst, home

SMALL = {"replicas": {"min": 1, "max": 3}, "concurrency": 4, "scaling": {"cooldown": 30}}
LANES = [{"name": "all", "pools": ["home", "london"], "max_wait": "10m"}]


def test_a_spike_overflows_to_on_demand_at_once_and_drains_back(serving):
    world = serving(lanes=LANES)
    world.hand_in("chat", **SMALL)
    assert (world.workload("chat").state, world.markets("chat")) == ("running", ["owned"])
    world.demand = 40
    world.run(60)
    assert world.markets("chat") == ["on-demand", "on-demand", "owned"]
    assert world.why("chat")["london", "spot"] == "market"
    assert "`replicas.max` is 3" in world.shown("chat")["summary"]
    leases = [node.lease_end - node.rented_at for node in world.controller.state.nodes.values()]
    assert leases == pytest.approx([12 * HOUR] * 2)
    world.demand = 0
    world.run(80)
    assert world.listed() == ["chat.0.1"]
    assert [attempt.outcome for attempt in world.attempts("chat")] == [None, "retired", "retired"]
    assert not world.cloud.live()
    assert any("chat goes from 1 to" in message for message in world.audit())


@pytest.mark.slow
def test_a_restart_in_a_spike_changes_nothing(serving):
    world = serving()
    world.hand_in("chat", **SMALL)
    world.demand = 40
    world.run(40)
    before = world.listed()
    world.restart()
    world.run(20)
    assert world.listed() == before and len(before) == len(world.attempts("chat")) == 3


@pytest.mark.parametrize(
    ("spec", "config", "reason"),
    [
        ({"latency": "critical"}, {}, "latency"),
        ({"tier": "on-prem"}, {}, "residency"),
        ({}, {"teams": {"default": {"budget": 1}}}, "budget"),
        ({}, {"teams": {"default": {"gpu_quota": 1}}}, "quota"),
        ({}, {"lanes": [{"name": "near", "pools": ["home"]}]}, "lane"),
    ],
)
def test_overflow_is_bound_like_any_job(serving, spec, config, reason):
    world = serving(**config)
    world.hand_in("chat", **SMALL | spec)
    world.demand = 40
    world.run(15)
    assert world.markets("chat") == ["owned"]
    assert world.why("chat")["london", "on-demand"] == reason


def test_the_baseline_displaces_a_job_that_checkpoints(serving):
    world = serving()
    world.submit("train", checkpoint="auto", priority=-1)
    world.run()
    world.hand_in("chat")
    world.run(10)
    assert world.markets("chat") == ["owned"]
    first, second = world.attempts("train")
    assert (first.outcome, second.pool) == ("displaced", "london")


@pytest.mark.slow
def test_a_baseline_that_is_shut_out_is_covered_only_while_requests_come(serving):
    world = serving()
    world.submit("train", takes=120)
    world.run()
    world.hand_in("chat", **SMALL)
    world.run(40)
    assert world.markets("chat") == [] and world.why("chat")["london", "on-demand"] == "baseline"
    world.demand = 1
    world.run(20)
    assert world.markets("chat") == ["on-demand"]
    world.run(90)
    assert world.markets("chat") == ["owned"]
    assert [attempt.outcome for attempt in world.attempts("train")] == ["succeeded"]


@pytest.mark.slow
def test_lasting_overflow_comes_home_when_there_is_room(serving):
    world = serving(pools={"home": home(gpus="A100:2"), "london": burst()})
    world.submit("train", takes=200)
    world.run()
    world.hand_in("chat", replicas={"min": 1, "max": 2}, concurrency=4)
    world.demand, fewest = 8, 2
    world.run(30, tick=10)
    assert world.markets("chat") == ["on-demand", "owned"]
    for _ in range(12):
        world.run(30, tick=30)
        fewest = min(fewest, len(world.listed()))
    assert (world.markets("chat"), fewest) == (["owned", "owned"], 2)


@pytest.mark.slow
def test_spot_is_spread_over_zones_with_on_demand_cover(serving):
    world = serving(pools={"home": home(), "london": burst(zones=["a", "b"])})
    world.hand_in("chat", market="spot", replicas={"min": 1, "max": 4}, concurrency=1)
    world.demand = 50
    world.run(60)
    nodes = world.controller.state.nodes.values()
    assert world.markets("chat") == ["on-demand", "owned", "spot", "spot"]
    spot = [node for node in nodes if node.offer.market == "spot"]
    assert len({node.offer.zone for node in spot}) == 2
    world.tell(events.NodeDraining, spot[0].id, "reclaimed")
    world.run(5)
    assert world.markets("chat") == ["on-demand", "on-demand", "owned", "spot"]


@pytest.mark.slow
def test_a_replica_that_never_works_is_retried_with_pauses_and_then_given_up(serving):
    world = serving()
    world.crashing.add("chat")
    world.hand_in("chat")
    world.run(30, tick=1)
    starts = [attempt.started_at for attempt in world.attempts("chat")]
    gaps = [later - sooner for sooner, later in pairwise(starts)]
    assert len(starts) == 5 and gaps == sorted(gaps) and gaps[-1] >= 8
    workload = world.workload("chat")
    assert (workload.state, workload.exit_code, world.routes()) == ("failed", 3, [])
    assert "never worked: exited with code 3" in workload.message


@pytest.mark.slow
def test_a_service_that_has_worked_is_restarted_for_ever(serving):
    world = serving()
    world.hand_in("chat")
    world.crashing.add("chat")
    world.engine.end(next(iter(world.engine.running)), code=3)
    world.run(150, tick=10)
    assert len(world.attempts("chat")) > 5
    assert "A replica failed" in world.shown("chat")["warnings"][0]
    world.crashing.clear()
    world.run(160, tick=20)
    assert (len(world.listed()), world.shown("chat")["warnings"]) == (1, [])


def test_cancelling_lets_replies_finish(serving):
    world = serving()
    world.hand_in("chat")
    world.streams["chat.0.1"] = 1
    world.run(5)
    world.tell(events.CancelRequested, "chat")
    world.run(20)
    assert world.listed("draining") == ["chat.0.1"] and world.engine.running
    world.streams.clear()
    world.run(10)
    assert (world.workload("chat").state, world.routes()) == ("cancelled", [])


def test_the_teams_own_replicas_are_the_baseline(serving):
    world = serving()
    urls = ["http://127.0.0.1:8001", "http://127.0.0.1:8002"]
    world.hand_in("chat", **SMALL | {"baseline": {"urls": urls}})
    world.unhealthy.update(urls)  # Until the gateway has tried them.
    world.run(1)
    world.unhealthy.clear()
    world.demand = 2
    world.run(15)
    assert world.workload("chat").state == "running" and not world.attempts("chat")
    assert len(world.listed("starting")) == 2
    world.unhealthy.update(urls)
    world.run(15)
    assert world.listed() and "fails its health check" in world.shown("chat")["warnings"][0]


@pytest.mark.slow
def test_a_known_event_stages_the_weights_and_rents_ahead(serving):
    weights = {"weights": {"tier": "open", "size": "30GB", "copies": {"home": "/weights"}}}
    pools = {"home": home(), "london": burst(boot_time=60, bandwidth="100MB/s", idle_timeout=10)}
    world = serving(pools=pools, datasets=weights)
    event = {"at": "2026-01-01T00:15Z", "duration": "2m", "replicas": 3}
    world.hand_in("chat", **SMALL, datasets=["weights"], schedule=[event])
    world.run(600, tick=30)
    assert world.controller.state.facts[topics.COPIES].get("london/weights")
    assert world.markets("chat") == ["owned"] and not world.cloud.live()
    world.run(285, tick=15)
    assert len(world.listed()) == 3 and not world.shown("chat")["warnings"]
    world.run(210, tick=30)
    assert world.markets("chat") == ["owned"]


@pytest.mark.slow
def test_a_known_event_without_capacity_raises_an_alert_beforehand(serving):
    world = serving(pools={"home": home(), "london": burst(max_gpus=1)})
    event = {"at": "2026-01-01T00:02Z", "duration": "1h", "replicas": 3}
    world.hand_in("chat", **SMALL, schedule=[event])
    world.run(110, tick=10)
    assert world.why("chat")["london", "on-demand"] == "cap"
    assert sum("lacks 1 of its replicas" in message for message in world.audit()) == 1


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"replicas": {"min": 3, "max": 2}}, "below `min`"),
        ({"replicas": 1001}, "less than or equal to 1000"),
        ({"replicas": 0}, "greater than or equal to 1"),
        ({"shards": 2}, "for a job, and this is a service"),
        ({"kind": "job", "health": "/up"}, "for a service, and this is a job"),
        ({"kind": "worker"}, "needs the queue"),
        ({"health": "http://x/up"}, "like /health"),
        ({"health": "/up\r\nHost: x"}, "like /health"),
        ({"env": {"PORT": 80}}, "Listen on $PORT"),
        ({"max_body": 0}, "refuse every body"),
        ({"links": ["nfs"]}, "no link 'nfs'"),
        ({"schedule": [{"at": "soon", "duration": "1h", "replicas": 1}]}, "is not a time"),
        ({"schedule": [{"at": "2027-01-01", "duration": "1h", "replicas": 2}]}, "max` is 1"),
        ({"baseline": {"urls": ["http://169.254.1.1"]}}, "kept for a cloud's metadata"),
        ({"baseline": {"deployment": "llm"}}, "not a Kubernetes cluster"),
        ({"baseline": {"urls": ["http://llm:80"]}, "trusted": False}, "replica_urls"),
    ],
)
def test_bad_files_are_refused_with_the_cause(idle, spec, words):
    with pytest.raises(InputError, match=r"service\.yaml:1") as refusal:
        idle.hand_in("chat", **spec)
    assert words in str(refusal.value)
