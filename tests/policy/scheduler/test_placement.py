"""Home first, then patience, then the least expected cost."""

import copy

import pytest

from burstlane.model.events import CancelRequested
from burstlane.policy.scheduler.admission import NeverRunsError, dry_run
from burstlane.policy.scheduler.decide import decide
from tests.support.policy import HOUR, Rehearsal, burst, home, offer

HOME, SPOT, ON_DEMAND = ("home", "owned"), ("london", "spot"), ("london", "on-demand")
PATIENT = [{"name": "all", "pools": ["home", "london"], "max_wait": "10m"}]


def with_full_home(*offers, lanes=(), teams=None, **pool):
    pools = {"home": home(), "london": burst(*offers, **pool)}
    it = Rehearsal(pools=pools, lanes=lanes, teams=teams or {})
    it.submit("filler", takes=100 * HOUR)
    return it


def test_home_goes_first_and_the_other_options_are_priced():
    it = Rehearsal()
    it.submit("a", duration="1h", checkpoint="auto")
    assert it.why("a") == {
        HOME: ("chosen", "home-first"),
        SPOT: ("possible", "home-first"),
        ON_DEMAND: ("possible", "home-first"),
    }
    assert it.option("a", *ON_DEMAND).expected_cost == 3_000_000
    assert 1_000_000 < it.option("a", *SPOT).expected_cost < 1_100_000


def test_bursts_when_the_wait_is_over_and_not_a_second_sooner():
    it = with_full_home(lanes=PATIENT)
    it.submit("a")
    it.advance(599)
    assert it.places("a") == []
    assert it.why("a")[ON_DEMAND] == ("possible", "max-wait")
    it.advance(1)
    assert it.places("a") == [ON_DEMAND]
    assert it.why("a")[HOME] == ("refused", "no-capacity")


@pytest.mark.parametrize(("busy_for", "places"), [("11m", [ON_DEMAND]), ("9m", [])])
def test_bursts_at_once_only_if_home_plainly_stays_busy(busy_for, places):
    it = Rehearsal(lanes=PATIENT)
    it.submit("filler", duration=busy_for)
    it.submit("a")
    assert it.places("a") == places


def test_a_deadline_cuts_the_wait_short():
    it = with_full_home(lanes=[PATIENT[0] | {"max_wait": "10h"}])
    it.submit("a", duration="1h", deadline="2h")
    it.advance(2 * HOUR)
    assert it.places("a") == [ON_DEMAND]
    assert it.workloads["a"].state == "succeeded"


@pytest.mark.parametrize(
    ("spec", "place"),
    [
        ({"checkpoint": "auto", "duration": "10h"}, SPOT),
        ({"checkpoint": "10m"}, SPOT),
        ({"duration": "10h"}, ON_DEMAND),
        ({"shards": 2, "duration": "10m"}, SPOT),
        ({"sweep": {"lr": [1, 2]}, "duration": "10m"}, SPOT),
        ({"shards": 2, "duration": "10h"}, ON_DEMAND),
        ({"duration": "10h", "market": "spot"}, SPOT),
        ({"checkpoint": "auto", "market": "on-demand"}, ON_DEMAND),
    ],
)
def test_market(spec, place):
    it = with_full_home()
    it.submit("a", **spec)
    assert set(it.places("a")) == {place}


def test_forcing_spot_warns_with_the_odds():
    it = with_full_home()
    it.submit("a", duration="10h", market="spot")
    assert "45%" in it.warnings[0]


@pytest.mark.parametrize(("nodes", "place"), [(2, SPOT), (64, ON_DEMAND)])
def test_a_gang_leaves_spot_where_restarts_outweigh_the_discount(nodes, place):
    it = with_full_home(offer(spot=1.8), max_gpus=64)
    it.submit("a", nodes=nodes, checkpoint="auto", duration="10h")
    assert it.places("a") == [place]
    assert (it.why("a")[SPOT] == ("refused", "not-spot-safe")) == (place == ON_DEMAND)


@pytest.mark.parametrize(("shards", "rented"), [(1, ["small"]), (8, ["large"])])
def test_idle_gpus_count_unless_other_tasks_fill_them(shards, rented):
    large = offer(type="large", gpus="A100:8", cpus=64, on_demand=16, spot=None)
    it = with_full_home(offer(type="small", spot=None), large)
    it.submit("a", shards=shards, duration="1h")
    assert [node.offer.type for node in it.nodes.values()] == rented


def test_an_offer_short_of_cpus_is_never_chosen():
    it = with_full_home(offer(type="starved", cpus=3, on_demand=1), offer(type="fed", cpus=4))
    it.submit("a")
    assert [node.offer.type for node in it.nodes.values()] == ["fed"]


def test_cpu_work_bursts_to_cpu_nodes_within_their_cap():
    cpu = offer(type="cpu", gpus=0, cpus=32, on_demand=9)
    it = with_full_home(offer(), cpu, max_cpu_nodes=1)
    it.submit("a", gpus=0, cpus=20)
    it.submit("b", gpus=0, cpus=20)
    assert [node.offer.type for node in it.nodes.values()] == ["cpu"]
    assert it.why("b")[ON_DEMAND] == ("refused", "cap")


def test_sidecars_count_in_the_fit():
    it = Rehearsal(pools={"home": home(gpus="A100:2", cpus=8)})
    for name in "ab":
        it.submit(name, cpus=2, sidecars=[{"run": "true", "cpus": 3}])
    assert (it.places("a"), it.places("b")) == ([HOME], [])


def test_alternatives_and_gpu_memory():
    big = offer(type="big", gpus="H100:1", on_demand=9)
    it = with_full_home(offer(), big)
    it.submit("a", gpus=["a100", "h100"], gpu_memory="80GB")
    assert it.option("a", *ON_DEMAND).type == "big"
    assert it.why("a")[HOME] == ("refused", "no-fit")


def test_a_rented_node_is_reused_and_then_returned():
    it = with_full_home(idle_timeout="5m")
    it.submit("a", takes=60)
    it.advance(120)
    it.submit("b", takes=60)
    assert it.why("b")[ON_DEMAND] == ("chosen", "reuse")
    it.advance(359)
    assert len(it.state.nodes) == 1
    it.advance(1)
    assert (len(it.nodes), len(it.state.nodes)) == (1, 0)
    assert it.spent() == pytest.approx(3 * 480 / HOUR)


def test_never_rents_twice_while_a_node_boots():
    it = with_full_home(boot_time="5m")
    it.submit("a")
    for index in range(5):
        it.advance(30)
        it.submit(f"noise{index}", latency="critical")
    assert len(it.nodes) == 1


def test_goes_home_if_room_opens_while_its_node_boots():
    it = Rehearsal(pools={"home": home(), "london": burst(boot_time="5m")})
    it.submit("filler", takes=60)
    it.submit("a")
    it.advance(60)
    assert it.places("a") == [HOME]
    assert it.state.nodes == {}


def test_booting_nodes_count_against_the_cap():
    it = with_full_home(max_gpus=2, boot_time="5m")
    for name in "abc":
        it.submit(name)
    assert len(it.nodes) == 2
    assert it.why("c")[ON_DEMAND] == ("refused", "cap")


def test_an_idle_node_of_one_team_gives_way_to_another():
    it = with_full_home(max_gpus=1, idle_timeout="1h", teams={"x": {}, "y": {}})
    it.submit("a", team="x", takes=10)
    it.advance(20)
    it.submit("b", team="y")
    assert [node.team for node in it.state.nodes.values()] == ["y"]


def test_quota_counts_home_and_rented_gpus():
    it = with_full_home(teams={"x": {"gpu_quota": 2}})
    it.submit("a", takes=60)
    it.submit("b")
    assert it.why("b")[ON_DEMAND] == ("refused", "quota")
    it.advance(60)
    assert it.places("b") == [ON_DEMAND]


def test_priority_then_age():
    it = Rehearsal(pools={"home": home()})
    for name, priority in [("first", 0), ("old", 0), ("young", 0), ("urgent", 5), ("lazy", -1)]:
        it.submit(name, priority=priority, takes=10)
        it.advance(1)
    it.advance(100)
    assert [a.workload for a in it.attempts.values()] == ["first", "urgent", "old", "young", "lazy"]


def test_small_work_passes_a_large_job_only_if_it_ends_in_time():
    it = Rehearsal(pools={"home": home(gpus="A100:2")})
    it.submit("running", duration="1h")
    it.submit("large", gpus=2)
    it.submit("long", duration="2h", priority=-1)
    it.submit("short", duration="30m", takes=1800)
    assert (it.places("long"), it.places("short")) == ([], [HOME])
    it.advance(HOUR)
    assert it.places("large") == [HOME]


def test_durations_are_learnt_from_earlier_runs():
    it = with_full_home()
    it.submit("a", takes=600)
    it.advance(HOUR)
    job = it.workloads["a"].job
    options = dry_run(it.state, job, it.world.now).options
    assert [o.expected_cost for o in options if o.verdict == "chosen"] == [500_000]


def test_a_pipeline_waits_and_falls_with_its_first_stage():
    it = Rehearsal()
    it.submit("a", takes=60)
    it.submit("b", after="a")
    it.submit("c", after="b")
    assert it.places("b") == []
    it.advance(60)
    assert it.places("b") == [HOME]
    it.happen(CancelRequested, "b")
    assert [it.workloads[name].state for name in "abc"] == ["succeeded", "cancelled", "cancelled"]


@pytest.mark.parametrize(
    ("spec", "lines"),
    [
        ({"gpus": "H100:1"}, ["home: no-fit", "london: no-fit"]),
        ({"nodes": 9}, ["home: no-fit", "london: cap"]),
        ({"nodes": 2, "latency": "critical"}, ["home: no-fit", "london: latency"]),
        ({"nodes": 2, "tier": "on-prem"}, ["home: no-fit", "london: residency"]),
        ({"image": "python:3"}, ["home: no-fit", "remove `image`"]),
    ],
)
def test_work_that_can_never_run_is_refused_with_each_pools_reason(spec, lines):
    with pytest.raises(NeverRunsError) as refusal:
        Rehearsal().submit("a", **spec)
    assert all(line in str(refusal.value) for line in lines)


def test_deciding_changes_nothing():
    it = with_full_home()
    it.submit("a", shards=3, run_now=False)
    before = copy.deepcopy((it.state.tasks, it.state.nodes, it.state.counters.values))
    first = decide(it.state, it.world.now)
    assert len(first.actions) == 6
    assert decide(it.state, it.world.now) == first
    assert (it.state.tasks, it.state.nodes, it.state.counters.values) == before
