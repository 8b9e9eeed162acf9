"""Deadlines in the production `decide`, on a virtual clock."""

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


def in_time(it, name="a"):
    workload = it.workloads[name]
    deadline = workload.job.submitted_at + workload.job.spec.deadline
    return workload.state == "succeeded" and workload.ended_at <= deadline


def test_a_loose_deadline_uses_spot_and_a_tight_one_on_demand():
    it = away_from_home(boot_time="5m")
    it.submit("loose", **JOB)
    it.submit("tight", **JOB | {"deadline": "11h20m"})
    assert it.why("loose")[SPOT] == ("chosen", "cheapest")
    assert "to spare" in it.workloads["loose"].decision.summary
    assert it.why("tight")[SPOT] == ("refused", "deadline")
    assert it.why("tight")[ON_DEMAND] == ("chosen", "deadline")
    assert it.workloads["tight"].warnings == ()


@pytest.mark.parametrize("hours", [0.01, 10, 100])
def test_waits_for_spot_and_still_ends_in_time_though_the_estimate_was_short(hours):
    it = away_from_home(offer(spot_capacity=0), cool_off=hours * 600)
    work_s = hours * HOUR
    it.submit("a", checkpoint="auto", duration=work_s, deadline=4 * work_s, takes=1.09 * work_s)
    assert it.places("a") == []
    assert it.why("a")[ON_DEMAND] == ("possible", "deadline")
    it.advance(5 * work_s)
    assert set(it.places("a")) == {ON_DEMAND}
    assert in_time(it)


@pytest.mark.parametrize("more", [{"deadline": None}, {"duration": None}])
def test_with_no_deadline_or_no_estimate_it_does_not_wait_for_spot(more):
    it = away_from_home(offer(spot_capacity=0))
    it.submit("a", **JOB | more)
    assert it.places("a") == [ON_DEMAND]


@pytest.mark.parametrize("seed", range(8))
def test_meets_the_deadline_however_often_spot_is_reclaimed(seed):
    draw = random.Random(seed)
    it = away_from_home(reclaim_rate=draw.choice([0.3, 2, 10]), seed=seed, boot_time="10m")
    it.submit("a", **JOB | {"deadline": draw.uniform(12, 16) * HOUR})
    it.advance(20 * HOUR)
    assert in_time(it)


def test_on_a_real_trace_it_is_in_time_and_cheaper_than_with_no_deadline_to_plan_by():
    trace = read_trace(shared("data/spot/aws-2023-08-v100x16"))

    def cost(day, **more):
        it = away_from_home(boot_time="10m", zones=["us-west-2a"])
        markets = it.world.markets
        markets["london"] = replace(markets["london"], trace=trace, epoch=START - day * 24 * HOUR)
        it.submit("a", **JOB | more)
        it.advance(30 * HOUR)
        assert more or in_time(it)
        return it.spent()

    days = range(0, 14, 2)
    assert sum(map(cost, days)) < sum(cost(day, deadline=None) for day in days)


@pytest.mark.parametrize("scarce", [{"max_gpus": 1}, {"teams": {"only": {"budget": 100}}}])
def test_later_work_cannot_take_the_last_resort_of_a_job_that_waits_for_spot(scarce):
    it = away_from_home(offer(spot_capacity=0), **scarce)
    it.submit("a", **JOB | {"deadline": "40h"})
    it.submit("later", duration="30h", takes=100 * HOUR)
    it.advance(40 * HOUR)
    assert in_time(it)


@pytest.mark.parametrize("scarce", [{"max_gpus": 1}, {"teams": {"only": {"gpu_quota": 1}}}])
@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"deadline": "25h"}, {"deadline": "25h"}),
        ({"deadline": "100h"}, {"duration": "1h", "deadline": "3h", "takes": HOUR}),
    ],
)
def test_waiting_for_spot_does_not_use_up_the_time_of_work_behind_it(scarce, first, second):
    it = away_from_home(offer(spot_capacity=0), **scarce)
    it.submit("a", run_now=False, **JOB | first)
    it.submit("b", **JOB | second)
    it.advance(100 * HOUR)
    assert in_time(it, "a") and in_time(it, "b")


def test_a_job_long_past_its_estimate_still_comes_home():
    it = Rehearsal()
    it.submit("filler", takes=3 * HOUR)
    it.submit("a", checkpoint="auto", market="on-demand", duration="1h", takes=100 * HOUR)
    it.advance(4 * HOUR)
    assert it.places("a") == [ON_DEMAND, ("home", "owned")]


def test_shards_that_have_to_take_turns_leave_time_for_each_other():
    it = away_from_home(offer(spot_capacity=0), max_gpus=2)
    it.submit("a", shards=6, duration="1h", deadline="5h", checkpoint="auto")
    it.advance(6 * HOUR)
    assert in_time(it)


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
    it = away_from_home(teams={"rich": {"budget": 100}, "poor": {"budget": 20}})
    it.submit("a", **JOB | {"team": "rich"} | spec)
    assert any(words in warning for warning in it.warnings)


def test_a_deadline_never_breaks_a_budget_and_says_so_once_the_money_is_gone():
    it = away_from_home(offer(spot_capacity=0), teams={"only": {"budget": 40}})
    it.submit("other", duration="10h", takes=10 * HOUR)
    it.submit("a", **JOB)
    assert it.warnings == ()
    assert "budget does not cover" in it.workloads["a"].warnings[0]
    it.advance(30 * HOUR)
    assert it.places("a") == []


def test_a_deadline_never_breaks_a_tier_and_says_so_as_soon_as_home_is_plainly_late():
    it = Rehearsal()
    it.submit("filler", duration="15h", takes=15 * HOUR)
    it.submit("a", **JOB, tier="on-prem")
    assert "its tier keeps it there" in it.workloads["a"].warnings[0]
    assert "its tier keeps it there" in it.workloads["a"].decision.summary
    it.advance(30 * HOUR)
    assert it.places("a") == [("home", "owned")]


def test_a_measured_pace_replaces_the_estimate():
    it = Rehearsal()
    it.submit("a", **JOB | {"takes": 100 * HOUR})
    for step in (10, 20):
        it.advance(3 * HOUR)
        assert it.workloads["a"].warnings == ()
        it.happen(Checkpointed, "a.0.1", step, 100)
    it.advance(600)
    assert "more work is left than time" in it.workloads["a"].warnings[0]
