"""The production `decide` meets deadlines, on a virtual clock."""

import random
from dataclasses import replace

import pytest

from burstlane.clouds.sandbox.trace import read_trace
from burstlane.model.events import Checkpointed
from tests.support.parts import shared
from tests.support.policy import HOUR, START, Rehearsal, burst, home, offer

SPOT, ON_DEMAND = ("london", "spot"), ("london", "on-demand")
JOB = {"checkpoint": "10m", "duration": "10h", "deadline": "20h", "takes": 10 * HOUR}


def away_from_home(*offers, teams=None, **pool):
    pools = {"home": home(gpus=0), "london": burst(*offers, **{"cool_off": "10m"} | pool)}
    return Rehearsal(pools=pools, teams=teams or {})


def in_time(rehearsal, name="a"):
    workload = rehearsal.workloads[name]
    deadline = workload.job.submitted_at + workload.job.spec.deadline
    return workload.state == "succeeded" and workload.ended_at <= deadline


def test_a_loose_deadline_uses_spot_and_a_tight_one_on_demand():
    rehearsal = away_from_home(boot_time="5m")
    rehearsal.submit("loose", **JOB)
    rehearsal.submit("tight", **JOB | {"deadline": "11h20m"})
    assert rehearsal.why("loose")[SPOT] == ("chosen", "cheapest")
    assert "to spare" in rehearsal.workloads["loose"].decision.summary
    assert rehearsal.why("tight")[SPOT] == ("refused", "deadline")
    assert rehearsal.why("tight")[ON_DEMAND] == ("chosen", "deadline")
    assert rehearsal.workloads["tight"].warnings == ()


@pytest.mark.parametrize("hours", [0.01, 10, 100])
def test_waits_for_spot_and_still_ends_in_time_though_the_estimate_was_short(hours):
    rehearsal = away_from_home(offer(spot_capacity=0), cool_off=hours * 600)
    work_s = hours * HOUR
    rehearsal.submit(
        "a", checkpoint="auto", duration=work_s, deadline=4 * work_s, takes=1.09 * work_s
    )
    assert rehearsal.places("a") == []
    assert rehearsal.why("a")[ON_DEMAND] == ("possible", "deadline")
    rehearsal.advance(5 * work_s)
    assert set(rehearsal.places("a")) == {ON_DEMAND}
    assert in_time(rehearsal)


@pytest.mark.parametrize("more", [{"deadline": None}, {"duration": None}])
def test_with_no_deadline_or_no_estimate_it_does_not_wait_for_spot(more):
    rehearsal = away_from_home(offer(spot_capacity=0))
    rehearsal.submit("a", **JOB | more)
    assert rehearsal.places("a") == [ON_DEMAND]


@pytest.mark.parametrize("seed", range(8))
def test_meets_the_deadline_however_often_spot_is_reclaimed(seed):
    draw = random.Random(seed)
    rehearsal = away_from_home(reclaim_rate=draw.choice([0.3, 2, 10]), seed=seed, boot_time="10m")
    rehearsal.submit("a", **JOB | {"deadline": draw.uniform(12, 16) * HOUR})
    rehearsal.advance(20 * HOUR)
    assert in_time(rehearsal)


def test_on_a_real_trace_it_is_in_time_and_cheaper_than_with_no_deadline_to_plan_by():
    trace = read_trace(shared("data/spot/aws-2023-08-v100x16"))

    def cost(day, **more):
        rehearsal = away_from_home(boot_time="10m", zones=["us-west-2a"])
        markets = rehearsal.world.markets
        markets["london"] = replace(markets["london"], trace=trace, epoch=START - day * 24 * HOUR)
        rehearsal.submit("a", **JOB | more)
        rehearsal.advance(30 * HOUR)
        assert more or in_time(rehearsal)
        return rehearsal.spent()

    days = range(0, 14, 2)
    assert sum(map(cost, days)) < sum(cost(day, deadline=None) for day in days)


@pytest.mark.parametrize("scarce", [{"max_gpus": 1}, {"teams": {"only": {"budget": 100}}}])
def test_later_work_cannot_take_the_last_resort_of_a_job_that_waits_for_spot(scarce):
    rehearsal = away_from_home(offer(spot_capacity=0), **scarce)
    rehearsal.submit("a", **JOB | {"deadline": "40h"})
    rehearsal.submit("later", duration="30h", takes=100 * HOUR)
    rehearsal.advance(40 * HOUR)
    assert in_time(rehearsal)


@pytest.mark.parametrize("scarce", [{"max_gpus": 1}, {"teams": {"only": {"gpu_quota": 1}}}])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"deadline": "25h"}, {"deadline": "25h"}),
        ({"deadline": "100h"}, {"duration": "1h", "deadline": "3h", "takes": HOUR}),
    ],
)
def test_waiting_for_spot_does_not_use_up_the_time_of_work_behind_it(scarce, first, second):
    rehearsal = away_from_home(offer(spot_capacity=0), **scarce)
    rehearsal.submit("a", run_now=False, **JOB | first)
    rehearsal.submit("b", **JOB | second)
    rehearsal.advance(100 * HOUR)
    assert in_time(rehearsal, "a") and in_time(rehearsal, "b")


def test_a_job_long_past_its_estimate_still_comes_home():
    rehearsal = Rehearsal()
    rehearsal.submit("filler", takes=3 * HOUR)
    rehearsal.submit("a", checkpoint="auto", market="on-demand", duration="1h", takes=100 * HOUR)
    rehearsal.advance(4 * HOUR)
    assert rehearsal.places("a") == [ON_DEMAND, ("home", "owned")]


def test_shards_that_have_to_take_turns_leave_time_for_each_other():
    rehearsal = away_from_home(offer(spot_capacity=0), max_gpus=2)
    rehearsal.submit("a", shards=6, duration="1h", deadline="5h", checkpoint="auto")
    rehearsal.advance(6 * HOUR)
    assert in_time(rehearsal)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"deadline": "9h"}, "can't meet its deadline: it needs 10h and has 9h"),
        ({"shards": 17}, "it needs 1d6h and has 20h"),
        ({"duration": None}, "Give a `duration`"),
        ({"market": "spot"}, "no on-demand offer"),
        ({"team": "poor"}, "break the team's budget"),
    ],
)
def test_says_so_at_submission(spec, words):
    rehearsal = away_from_home(teams={"rich": {"budget": 100}, "poor": {"budget": 20}})
    rehearsal.submit("a", **JOB | {"team": "rich"} | spec)
    assert any(words in warning for warning in rehearsal.warnings)


def test_a_deadline_never_breaks_a_budget_and_says_so_once_the_money_is_gone():
    rehearsal = away_from_home(offer(spot_capacity=0), teams={"only": {"budget": 40}})
    rehearsal.submit("other", duration="10h", takes=10 * HOUR)
    rehearsal.submit("a", **JOB)
    assert rehearsal.warnings == ()
    assert "budget does not cover" in rehearsal.workloads["a"].warnings[0]
    rehearsal.advance(30 * HOUR)
    assert rehearsal.places("a") == []


def test_a_deadline_never_breaks_a_tier_and_says_so_as_soon_as_home_is_plainly_late():
    rehearsal = Rehearsal()
    rehearsal.submit("filler", duration="15h", takes=15 * HOUR)
    rehearsal.submit("a", **JOB, tier="on-prem")
    assert "its tier keeps it there" in rehearsal.workloads["a"].warnings[0]
    assert "its tier keeps it there" in rehearsal.workloads["a"].decision.summary
    rehearsal.advance(30 * HOUR)
    assert rehearsal.places("a") == [("home", "owned")]


def test_a_measured_pace_replaces_the_estimate():
    rehearsal = Rehearsal()
    rehearsal.submit("a", **JOB | {"takes": 100 * HOUR})
    for step in (10, 20):
        rehearsal.advance(3 * HOUR)
        assert rehearsal.workloads["a"].warnings == ()
        rehearsal.happen(Checkpointed, "a.0.1", step, 100)
    rehearsal.advance(600)
    assert "more work is left than time" in rehearsal.workloads["a"].warnings[0]
