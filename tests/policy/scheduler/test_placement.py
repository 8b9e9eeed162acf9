"""Work goes home first, then waits for home, and then bursts at the least expected cost."""

import math

import pytest

from burstlane.model.events import CancelRequested
from burstlane.policy.scheduler import refusals
from burstlane.policy.scheduler.admission import NeverRunsError, dry_run
from burstlane.policy.scheduler.decide import decide
from tests.support.policy import HOUR, Rehearsal, burst, home, offer
from tests.support.state import unchanged

HOME, SPOT, ON_DEMAND = ("home", "owned"), ("london", "spot"), ("london", "on-demand")
PATIENT = [{"name": "all", "pools": ["home", "london"], "max_wait": "10m"}]


def with_full_home(*offers, lanes=(), teams=None, **pool):
    pools = {"home": home(), "london": burst(*offers, **pool)}
    rehearsal = Rehearsal(pools=pools, lanes=lanes, teams=teams or {})
    rehearsal.submit("filler", takes=100 * HOUR)
    return rehearsal


def test_home_goes_first_and_the_other_options_are_priced():
    rehearsal = Rehearsal()
    rehearsal.submit("a", duration="1h", checkpoint="auto")
    assert rehearsal.why("a") == {
        HOME: ("chosen", "home-first"),
        SPOT: ("possible", "home-first"),
        ON_DEMAND: ("possible", "home-first"),
    }
    assert rehearsal.option("a", *ON_DEMAND).expected_cost == 3_000_000
    assert 1_000_000 < rehearsal.option("a", *SPOT).expected_cost < 1_100_000


def test_bursts_when_the_wait_is_over_and_not_a_second_sooner():
    rehearsal = with_full_home(lanes=PATIENT)
    rehearsal.submit("a")
    rehearsal.advance(599)
    assert rehearsal.places("a") == []
    assert rehearsal.why("a")[ON_DEMAND] == ("possible", "max-wait")
    rehearsal.advance(1)
    assert rehearsal.places("a") == [ON_DEMAND]
    assert rehearsal.why("a")[HOME] == ("refused", "no-capacity")


@pytest.mark.parametrize(("busy_for", "places"), [("11m", [ON_DEMAND]), ("9m", [])])
def test_bursts_at_once_only_if_home_plainly_stays_busy(busy_for, places):
    rehearsal = Rehearsal(lanes=PATIENT)
    rehearsal.submit("filler", duration=busy_for)
    rehearsal.submit("a")
    assert rehearsal.places("a") == places


@pytest.mark.parametrize("budget", [10, 25, 60])
def test_the_longest_job_that_the_budget_covers_bursts_from_behind_dearer_ones(budget, monkeypatch):
    def bursting():
        rehearsal = with_full_home(lanes=PATIENT, teams={"vision": {"budget": budget}})
        for tenths in range(300, 0, -5):
            rehearsal.submit(f"job-{tenths}", duration=tenths / 10 * HOUR)
        rehearsal.advance(660)
        return [name for name in rehearsal.workloads if rehearsal.places(name) == [ON_DEMAND]]

    with_the_short_cut = bursting()
    monkeypatch.setattr(refusals, "_refused_from_s", lambda *_: math.inf)
    assert with_the_short_cut == bursting() != []
    assert "job-300" not in with_the_short_cut


def test_a_deadline_cuts_the_wait_short():
    rehearsal = with_full_home(lanes=[PATIENT[0] | {"max_wait": "10h"}])
    rehearsal.submit("a", duration="1h", deadline="2h")
    rehearsal.advance(2 * HOUR)
    assert rehearsal.places("a") == [ON_DEMAND]
    assert rehearsal.workloads["a"].state == "succeeded"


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
    rehearsal = with_full_home()
    rehearsal.submit("a", **spec)
    assert set(rehearsal.places("a")) == {place}


def test_forcing_spot_warns_with_the_odds():
    rehearsal = with_full_home()
    rehearsal.submit("a", duration="10h", market="spot")
    assert "45%" in rehearsal.warnings[0]


@pytest.mark.parametrize(("nodes", "place"), [(2, SPOT), (64, ON_DEMAND)])
def test_a_gang_leaves_spot_where_restarts_outweigh_the_discount(nodes, place):
    rehearsal = with_full_home(offer(spot=1.8), max_gpus=64)
    rehearsal.submit("a", nodes=nodes, checkpoint="auto", duration="10h")
    assert rehearsal.places("a") == [place]
    assert (rehearsal.why("a")[SPOT] == ("refused", "not-spot-safe")) == (place == ON_DEMAND)


@pytest.mark.parametrize(("shards", "rented"), [(1, ["small"]), (8, ["large"])])
def test_idle_gpus_count_unless_other_tasks_fill_them(shards, rented):
    large = offer(type="large", gpus="A100:8", cpus=64, on_demand=16, spot=None)
    rehearsal = with_full_home(offer(type="small", spot=None), large)
    rehearsal.submit("a", shards=shards, duration="1h")
    assert [node.offer.type for node in rehearsal.nodes.values()] == rented


def test_an_offer_short_of_cpus_is_never_chosen():
    rehearsal = with_full_home(
        offer(type="starved", cpus=3, on_demand=1), offer(type="fed", cpus=4)
    )
    rehearsal.submit("a")
    assert [node.offer.type for node in rehearsal.nodes.values()] == ["fed"]


def test_cpu_work_bursts_to_cpu_nodes_within_their_cap():
    cpu = offer(type="cpu", gpus=0, cpus=32, on_demand=9)
    rehearsal = with_full_home(offer(), cpu, max_cpu_nodes=1)
    rehearsal.submit("a", gpus=0, cpus=20)
    rehearsal.submit("b", gpus=0, cpus=20)
    assert [node.offer.type for node in rehearsal.nodes.values()] == ["cpu"]
    assert rehearsal.why("b")[ON_DEMAND] == ("refused", "cap")


def test_sidecars_count_in_the_fit():
    rehearsal = Rehearsal(pools={"home": home(gpus="A100:2", cpus=8)})
    for name in "ab":
        rehearsal.submit(name, cpus=2, sidecars=[{"run": "true", "cpus": 3}])
    assert (rehearsal.places("a"), rehearsal.places("b")) == ([HOME], [])


def test_alternatives_and_gpu_memory():
    big = offer(type="big", gpus="H100:1", on_demand=9)
    rehearsal = with_full_home(offer(), big)
    rehearsal.submit("a", gpus=["a100", "h100"], gpu_memory="80GB")
    assert rehearsal.option("a", *ON_DEMAND).type == "big"
    assert rehearsal.why("a")[HOME] == ("refused", "no-fit")


def test_a_rented_node_is_reused_and_then_returned():
    rehearsal = with_full_home(idle_timeout="5m")
    rehearsal.submit("a", takes=60)
    rehearsal.advance(120)
    rehearsal.submit("b", takes=60)
    assert rehearsal.why("b")[ON_DEMAND] == ("chosen", "reuse")
    rehearsal.advance(359)
    assert len(rehearsal.state.nodes) == 1
    rehearsal.advance(1)
    assert (len(rehearsal.nodes), len(rehearsal.state.nodes)) == (1, 0)
    assert rehearsal.spent() == pytest.approx(3 * 480 / HOUR)


def test_never_rents_twice_while_a_node_boots():
    rehearsal = with_full_home(boot_time="5m")
    rehearsal.submit("a")
    for index in range(5):
        rehearsal.advance(30)
        rehearsal.submit(f"noise{index}", latency="critical")
    assert len(rehearsal.nodes) == 1


def test_goes_home_if_capacity_opens_while_its_node_boots():
    rehearsal = Rehearsal(pools={"home": home(), "london": burst(boot_time="5m")})
    rehearsal.submit("filler", takes=60)
    rehearsal.submit("a")
    rehearsal.advance(60)
    assert rehearsal.places("a") == [HOME]
    assert rehearsal.state.nodes == {}


def test_booting_nodes_count_against_the_cap():
    rehearsal = with_full_home(max_gpus=2, boot_time="5m")
    for name in "abc":
        rehearsal.submit(name)
    assert len(rehearsal.nodes) == 2
    assert rehearsal.why("c")[ON_DEMAND] == ("refused", "cap")


def test_an_idle_node_of_one_team_gives_way_to_another():
    rehearsal = with_full_home(max_gpus=1, idle_timeout="1h", teams={"x": {}, "y": {}})
    rehearsal.submit("a", team="x", takes=10)
    rehearsal.advance(20)
    rehearsal.submit("b", team="y")
    assert [node.team for node in rehearsal.state.nodes.values()] == ["y"]


def test_quota_counts_home_and_rented_gpus():
    rehearsal = with_full_home(teams={"x": {"gpu_quota": 2}})
    rehearsal.submit("a", takes=60)
    rehearsal.submit("b")
    assert rehearsal.why("b")[ON_DEMAND] == ("refused", "quota")
    rehearsal.advance(60)
    assert rehearsal.places("b") == [ON_DEMAND]


def test_priority_then_age():
    rehearsal = Rehearsal(pools={"home": home()})
    for name, priority in [("first", 0), ("old", 0), ("young", 0), ("urgent", 5), ("lazy", -1)]:
        rehearsal.submit(name, priority=priority, takes=10)
        rehearsal.advance(1)
    rehearsal.advance(100)
    assert [a.workload for a in rehearsal.attempts.values()] == [
        "first",
        "urgent",
        "old",
        "young",
        "lazy",
    ]


def test_small_work_passes_a_large_job_only_if_it_ends_in_time():
    rehearsal = Rehearsal(pools={"home": home(gpus="A100:2")})
    rehearsal.submit("running", duration="1h")
    rehearsal.submit("large", gpus=2)
    rehearsal.submit("long", duration="2h", priority=-1)
    rehearsal.submit("short", duration="30m", takes=1800)
    assert (rehearsal.places("long"), rehearsal.places("short")) == ([], [HOME])
    rehearsal.advance(HOUR)
    assert rehearsal.places("large") == [HOME]


def test_durations_are_learnt_from_earlier_runs():
    rehearsal = with_full_home()
    rehearsal.submit("a", takes=600)
    rehearsal.advance(HOUR)
    job = rehearsal.workloads["a"].job
    options = dry_run(rehearsal.state, job, rehearsal.world.now).options
    assert [o.expected_cost for o in options if o.verdict == "chosen"] == [500_000]


def test_a_pipeline_waits_and_falls_with_its_first_stage():
    rehearsal = Rehearsal()
    rehearsal.submit("a", takes=60)
    rehearsal.submit("b", after="a")
    rehearsal.submit("c", after="b")
    assert rehearsal.places("b") == []
    rehearsal.advance(60)
    assert rehearsal.places("b") == [HOME]
    rehearsal.happen(CancelRequested, "b")
    assert [rehearsal.workloads[name].state for name in "abc"] == [
        "succeeded",
        "cancelled",
        "cancelled",
    ]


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
    rehearsal = with_full_home()
    rehearsal.submit("a", shards=3, run_now=False)
    with unchanged(rehearsal.state):
        first = decide(rehearsal.state, rehearsal.world.now)
        assert decide(rehearsal.state, rehearsal.world.now) == first
    assert len(first.actions) == 6
