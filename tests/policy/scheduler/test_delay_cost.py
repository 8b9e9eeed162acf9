"""A lane's `delay_cost` decides who waits for home, who bursts, and who gets freed GPUs."""

import pytest

from burstlane.model.config.config import Config
from burstlane.model.events import Submission
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.scheduler.admission import dry_run
from burstlane.policy.scheduler.quotes import quote
from burstlane.policy.state import topics
from burstlane.policy.state.durations import RunKind, learn_duration, learnt_duration
from burstlane.policy.views.queue_forecast import forecast_start
from tests.support.policy import HOUR, START, Rehearsal, burst, home, offer

HOME, RENTED = ("home", "owned"), ("london", "on-demand")


def priced(delay_cost=3, nodes=1, max_gpus=64, lane=None, idle_timeout=0, **config):
    """Return a rehearsal with nodes of 8 GPUs, in which a rented GPU costs 3 an hour."""
    offers = [
        offer(type=f"x{gpus}", gpus=f"A100:{gpus}", cpus=8 * gpus, on_demand=3 * gpus, spot=None)
        for gpus in (1, 2, 4, 8)
    ]
    pools = {
        "home": home(gpus="A100:8", cpus=64, nodes=nodes),
        "london": burst(*offers, max_gpus=max_gpus, idle_timeout=idle_timeout),
    }
    lanes = [{"name": "all", "pools": list(pools), "delay_cost": delay_cost} | (lane or {})]
    return Rehearsal(pools=pools, lanes=lanes, **config)


def started(run, name):
    """Return the hours after which each of the workload's attempts started."""
    attempts = (attempt for attempt in run.attempts.values() if attempt.workload == name)
    return [pytest.approx((attempt.started_at - START) / HOUR, abs=0.01) for attempt in attempts]


def test_a_large_job_waits_longer_than_a_small_one():
    run = priced()
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("small", gpus=1, duration="1h")
    run.advance(HOUR)
    run.submit("large", gpus=8, duration="1h")
    run.advance(10 * HOUR)
    # They should save half of 3 and eight ninths of 24, and an hour's delay costs 3.
    assert (run.places("small"), started(run, "small")) == ([RENTED], [0.5])
    assert (run.places("large"), started(run, "large")) == ([RENTED], [1 + 64 / 9])


@pytest.mark.parametrize(("lane", "hours"), [({}, 24), ({"max_wait": "2h"}, 2)])
def test_no_job_waits_past_max_wait(lane, hours):
    run = priced(delay_cost=0, lane=lane)
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("job", gpus=8, duration="50h")
    run.advance(30 * HOUR)
    assert started(run, "job") == [hours]


def test_a_lane_without_a_price_does_not_wait_by_default():
    pools = {"home": home()}
    config = Config.model_validate({"pools": pools, "lanes": [{"name": "a", "pools": ["home"]}]})
    assert config.lanes[0].max_wait == 0


def test_why_gives_both_sides_in_money_and_the_latest_burst():
    run = priced()
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("job", gpus=8, duration="3h")
    assert run.workloads["job"].decision.summary == (
        "It waits for home. Running at home should save $64.00, against $0.00 for the expected "
        "delay. It bursts at 2026-01-01 21:20 UTC at the latest."
    )
    assert forecast_start(run.state, "job", START).start_at <= START + 22 * HOUR
    run.advance(22 * HOUR)
    assert "save $64.00, against $64.00" in run.workloads["job"].decision.summary


def test_a_dry_run_weighs_the_wait_as_a_submission_would():
    run = priced()
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    spec = WorkloadSpec.model_validate({"run": "true", "gpus": 8, "duration": "3h"})
    tried = dry_run(run.state, Submission("tried", "tried", "default", spec, START), START)
    run.submit("job", gpus=8, duration="3h")
    assert tried.summary == run.workloads["job"].decision.summary


def test_a_quote_rents_for_a_job_that_will_not_wait_for_home():
    run = priced()
    run.submit("blocker", gpus=8, duration="8h", takes=8 * HOUR)
    spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1, "duration": "10h"})
    quoted = quote(run.state, Submission("tried", "tried", "default", spec, START), START)
    run.submit("job", duration="10h", takes=10 * HOUR)
    run.advance(30 * HOUR)
    assert (quoted.rented_tasks, run.places("job")) == (1, [RENTED])


def test_a_short_job_bursts_from_behind_a_long_one_that_waits():
    run = priced()
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("long", gpus=8, duration="10h")
    run.submit("short", gpus=8, duration="10m")
    assert (run.places("long"), run.places("short")) == ([], [RENTED])


def test_an_idle_node_gives_way_to_a_job_behind_one_that_is_content_to_wait():
    run = priced(max_gpus=8, idle_timeout="1h")
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("small", gpus=1, duration="1m", takes=60)
    run.advance(600)
    assert len(run.state.nodes.idle) == 1
    run.submit("long", gpus=8, duration="10h")
    run.submit("short", gpus=8, duration="10m")
    assert (run.places("long"), run.places("short")) == ([], [RENTED])


def test_the_end_of_a_long_sweep_bursts_at_once_and_its_start_waits():
    run = priced(max_gpus=800)
    run.submit("blocker", gpus=8, takes=HOUR)
    run.submit("sweep", gpus=8, duration="1h", shards=30)
    assert 20 < len(run.places("sweep")) < 30
    run.advance(10 * HOUR)
    assert HOME in run.places("sweep")


def test_a_job_bursts_at_once_if_home_will_not_open_in_time():
    run = priced()
    run.submit("blocker", gpus=8, duration="20h", takes=20 * HOUR)
    run.submit("hopeless", gpus=8, duration="1h")
    run.submit("hopeful", gpus=8, duration="10h")
    assert (run.places("hopeless"), run.places("hopeful")) == ([RENTED], [])


def test_freed_gpus_go_to_the_largest_job_unless_a_priority_says_otherwise():
    for priority, first in ((0, "large"), (1, "small")):
        run = priced(delay_cost=0.1)
        run.submit("blocker", gpus=8, takes=HOUR)
        run.submit("small", gpus=2, duration="5h", priority=priority)
        run.submit("large", gpus=8, duration="5h")
        run.advance(1.5 * HOUR)
        assert [name for name in ("small", "large") if run.places(name)] == [first]


def test_a_small_job_that_cannot_burst_is_not_starved_by_large_ones():
    run = priced(delay_cost=0.3, max_gpus=0)
    run.submit("large", gpus=8, duration="1h", takes=HOUR)
    run.submit("small", gpus=1, duration="1h")
    for number in range(10):
        run.submit(f"large-{number}", gpus=8, duration="1h", takes=HOUR)
        run.advance(HOUR)
    assert run.places("small") == [HOME]
    assert run.attempts["small.0.1"].started_at <= START + 3 * HOUR


def test_a_deadline_cuts_a_wait_short():
    run = priced(delay_cost=0.01)
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("job", gpus=8, duration="1h", deadline="3h")
    run.advance(3 * HOUR)
    assert run.workloads["job"].state == "succeeded"
    assert run.attempts["job.0.1"].started_at > START + HOUR


def test_a_series_of_long_runs_makes_the_next_one_wait_longer():
    run = priced()
    for number in range(3):
        run.submit(f"train-{number}", gpus=8, takes=4 * HOUR)
        run.advance(5 * HOUR)
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("train-3", gpus=8)
    run.advance(16 * HOUR)  # With the hour that is assumed of unknown work, it would wait 7h.
    assert run.places("train-3") == []


def test_the_estimate_of_a_running_job_follows_like_jobs_that_end():
    run = priced()
    run.submit("train-1", gpus=4, takes=9 * HOUR)
    run.submit("train-2", gpus=4, takes=100 * HOUR)
    run.advance(HOUR)
    assert run.state.likely_duration(run.state.workloads["train-2"]) == HOUR
    run.advance(9 * HOUR)
    assert run.state.likely_duration(run.state.workloads["train-2"]) > 6 * HOUR


def test_a_time_limit_stands_in_for_an_estimate():
    run = priced()
    run.submit("blocker", gpus=8, takes=100 * HOUR)
    run.submit("brief", gpus=8, timeout="9m")
    run.advance(HOUR)
    assert started(run, "brief") == [3 / 60 * 64 / 9]


def test_a_worker_does_not_wait_in_a_lane_with_a_price():
    run = priced()
    run.submit("job")
    job_class = run.state.workloads.scheduling_classes["job"]
    lane = run.state.rules.eligibility(job_class._replace(kind="worker")).lane
    assert (lane.max_wait, lane.delay_cost) == (0, None)


def test_a_name_outweighs_its_user_and_a_user_their_team():
    facts = priced().state.facts
    for kind, hours, runs in (
        (RunKind("vision", "ana", "pretrain-1", 8), 20, 40),
        (RunKind("vision", "bo", "tune-1", 8), 4, 10),
        (RunKind("vision", "bo", "eval-1", 8), 0.5, 4),
    ):
        for _ in range(runs):
            learn_duration(facts, kind, hours * HOUR)

    def hours(*kind):
        return learnt_duration(facts[topics.RUN_LENGTHS], RunKind(*kind)) / HOUR

    assert hours("vision", "bo", "eval-7", 8) < 1.5
    assert 3 < hours("vision", "bo", "new", 8) < 5
    assert hours("vision", "cy", "new", 8) > 14
    assert hours("speech", "bo", "eval-7", 8) == 1


@pytest.mark.parametrize(("reclaims_an_hour", "market"), [(0.5, "spot"), (6, "on-demand")])
def test_a_job_that_has_often_moved_goes_back_to_spot_if_that_lasts(reclaims_an_hour, market):
    london = burst(offer(spot=0.3), boot_time=300, interruption_rate=reclaims_an_hour)
    lane = {"name": "all", "pools": ["home", "london"], "delay_cost": 1, "max_wait": 0}
    run = Rehearsal(pools={"home": home(), "london": london}, lanes=[lane])
    run.submit("blocker", takes=1000 * HOUR)
    sold_out = (START + HOUR, "no-capacity", "sold out")
    run.state.facts[topics.UNAVAILABLE_OFFERS].set("london/spot", sold_out)
    run.submit("long", checkpoint="auto", duration="500h", takes=500 * HOUR)
    run.state.tasks.edit(run.state.tasks["long.0"]).moves = 8
    run.advance(2 * HOUR)
    assert (run.places("long")[0], run.places("long")[-1]) == (RENTED, ("london", market))


@pytest.mark.parametrize(("neighbour", "market"), [("auto", "spot"), ("none", "on-demand")])
def test_jobs_that_share_a_node_go_back_to_spot_if_all_of_them_can(neighbour, market):
    london = burst(offer(gpus="A100:2", cpus=16, on_demand=6, spot=1), idle_timeout=0)
    lane = {"name": "all", "pools": ["home", "london"], "delay_cost": 1, "max_wait": 0}
    run = Rehearsal(pools={"home": home(), "london": london}, lanes=[lane])
    run.submit("blocker", takes=1000 * HOUR)
    sold_out = (START + HOUR, "no-capacity", "sold out")
    run.state.facts[topics.UNAVAILABLE_OFFERS].set("london/spot", sold_out)
    for name, checkpoint in (("first", "auto"), ("second", neighbour)):
        run.submit(name, checkpoint=checkpoint, duration="500h", takes=500 * HOUR)
    run.advance(3 * HOUR)
    assert run.places("first")[0] == run.places("second")[0] == RENTED
    assert [node.offer.market for node in run.state.nodes.values()] == [market]
