"""With a `delay_cost`, jobs that checkpoint are paused where that costs less than rent."""

import pytest

from burstlane.model import events
from burstlane.planner.replay.world import Pace, World
from burstlane.policy.money.restarts import restart_time
from tests.policy.scheduler.test_delay_cost import HOME, RENTED, priced
from tests.support.policy import HOUR, START, Rehearsal, burst, home, offer

LONG = {"gpus": 8, "checkpoint": "auto", "duration": "100h", "takes": 100 * HOUR}
SHORT = {"gpus": 8, "duration": "5m", "takes": 300}


def with_a_long_job(spec=None, **config):
    run = priced(**config)
    run.submit("long", **LONG | (spec or {}))
    run.advance(HOUR)
    return run


def outcomes(run, name):
    return [attempt.outcome for attempt in run.attempts.values() if attempt.workload == name]


def test_a_long_job_is_paused_in_place_of_renting_and_loses_no_work():
    run = with_a_long_job()
    run.submit("short", **SHORT | {"duration": "30m", "takes": 1800})
    run.advance(110 * HOUR)
    assert (run.places("short"), run.places("long")) == ([HOME], [HOME, HOME])
    assert outcomes(run, "long") == ["displaced", "succeeded"]
    assert run.spent() == 0
    assert run.workloads["long"].ended_at == START + 100.5 * HOUR


@pytest.mark.parametrize(
    ("spec", "config"),
    [
        ({"pausable": False}, {}),
        ({"priority": 1}, {}),
        ({"checkpoint": "none"}, {}),
        ({"latency": "critical"}, {}),  # It could not be rented for, if home stayed full.
        ({"max_cost": 1}, {}),
        ({"deadline": "110h5m"}, {}),
        (
            {"io": {"nfs": "1GB/s"}},
            {"links": {"nfs": {"bandwidth": "10GB/s", "pools": ["london"]}}},
        ),
        ({}, {"lane": {"max_wait": "8m"}}),
        ({}, {"delay_cost": 100}),
    ],
)
def test_these_jobs_are_not_paused(spec, config):
    run = with_a_long_job(spec, **config)
    run.submit("short", **SHORT | {"duration": "30m", "takes": 1800})
    run.advance(10 * HOUR)
    assert (run.places("short"), outcomes(run, "long")) == ([RENTED], [None])


def test_a_pause_does_not_cost_a_job_its_deadline_when_later_work_fills_the_cap():
    run = with_a_long_job({"deadline": "130h"}, max_gpus=8)
    run.submit("underestimated", gpus=8, duration="30m", takes=60 * HOUR)
    run.advance(HOUR)
    run.submit("later", gpus=8, duration="5m", takes=60 * HOUR)
    run.advance(300 * HOUR)
    assert run.workloads["long"].ended_at == START + 100 * HOUR


@pytest.mark.parametrize(("budget", "paused"), [(2000, 0), (20000, 8)])
def test_jobs_are_paused_only_if_the_budget_could_rent_for_them_all(budget, paused):
    run = priced(lane={"max_wait": "3h"}, teams={"default": {"budget": budget}})
    names = [f"small-{number}" for number in range(8)]
    for name in names:
        run.submit(name, checkpoint="auto", duration="400h", takes=400 * HOUR)
    run.advance(HOUR)
    run.submit("large", gpus=8, duration="50h", takes=50 * HOUR)
    run.advance(600 * HOUR)
    assert sum("displaced" in outcomes(run, name) for name in names) == paused
    assert max(run.workloads[name].ended_at for name in names) <= START + 403 * HOUR


@pytest.mark.parametrize(("max_gpus", "paused"), [(8, 1), (16, 2)])
def test_jobs_that_are_paused_already_count_against_the_cap(max_gpus, paused):
    run = priced(nodes=2, max_gpus=max_gpus)
    for name in ("long-1", "long-2"):
        run.submit(name, **LONG)
    for name in ("short-1", "short-2"):
        run.advance(HOUR)
        run.submit(name, gpus=8, duration="30m", takes=60 * HOUR)
    run.advance(5 * HOUR)
    assert sum("displaced" in outcomes(run, name) for name in ("long-1", "long-2")) == paused


LIMITS = {
    "cap": {"max_gpus": 8},
    "budget": {"teams": {"default": {"budget": 3000}}},
    "budget of all": {"budget": 3000},
    "quota": {"teams": {"default": {"gpu_quota": 16}}},
}


def with_a_paused_job(**config):
    """Return a rehearsal in which `long` was paused after an hour, and home then stays full."""
    run = with_a_long_job(lane={"max_wait": "3h"}, **config)
    run.submit("underestimated", gpus=8, duration="30m", takes=500 * HOUR)
    run.advance(600)
    assert outcomes(run, "long") == ["displaced"]
    return run


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("limit", LIMITS)
def test_later_work_leaves_a_paused_job_its_room(limit, restarts):
    run = with_a_paused_job(**LIMITS[limit])
    if restarts:
        run.state.reindex()
    # Its lease would be renewed until the budget was spent.
    run.submit("later", gpus=8, duration="5m", takes=500 * HOUR)
    run.advance(120 * HOUR)
    assert run.workloads["long"].ended_at <= START + 103 * HOUR
    assert run.places("later")[0] == RENTED
    assert not run.state.pauses.rooms


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("cap", "0 of at most 8 GPUs are rented, and paused jobs have 8 kept for them"),
        ("budget", "is uncommitted, and paused jobs have $2,616.00 kept for them"),
        ("quota", "counting 8 kept for its paused jobs"),
    ],
)
def test_why_says_what_is_kept_for_paused_jobs(limit, words):
    run = with_a_paused_job(**LIMITS[limit])
    run.submit("later", gpus=8, duration="20h", priority=1)
    assert words in run.option("later", *RENTED).detail


@pytest.mark.parametrize("limit", LIMITS)
def test_a_paused_job_does_not_wait_behind_like_work_that_is_refused(limit):
    run = priced(lane={"max_wait": "3h"}, **LIMITS[limit])
    run.submit("long", **LONG)
    run.advance(HOUR)
    run.submit("underestimated", gpus=8, duration="30m", takes=500 * HOUR)
    run.advance(600)
    run.submit("ahead", **LONG)
    # It is older, as if it had been waiting for its quota or had lost its node.
    ahead = run.state.workloads["ahead"]
    run.state.workloads.edit(ahead).ready_at = START - HOUR
    run.state.reindex()
    run.advance(102 * HOUR)
    assert outcomes(run, "long") == ["displaced", "succeeded"]


def test_paused_jobs_do_not_keep_each_other_out_of_a_lowered_cap():
    run = priced(nodes=2, max_gpus=16, lane={"max_wait": "3h"})
    for name in ("long-1", "long-2"):
        run.submit(name, **LONG)
    run.advance(HOUR)
    run.submit("gang", gpus=8, nodes=2, duration="30m", takes=500 * HOUR)
    run.advance(600)
    assert len(run.state.pauses.rooms) == 2
    run.happen(events.Configured, priced(nodes=2, max_gpus=8, lane={"max_wait": "3h"}).state.fleet)
    run.advance(3 * HOUR)
    assert (run.places("long-1"), run.places("long-2")) == ([HOME, RENTED], [HOME])


def test_a_paused_job_that_loses_its_rented_node_still_has_its_room():
    run = with_a_paused_job(max_gpus=8)
    run.submit("later", gpus=8, duration="5m", takes=500 * HOUR, priority=1)
    run.advance(10 * HOUR)
    run.happen(events.NodeFailed, *run.state.nodes)
    assert (run.places("long"), run.places("later")) == ([HOME, RENTED, RENTED], [])


def with_eight_gpu_offers(**pools):
    """Return a rehearsal with a burst pool of one node for each of these sets of prices."""
    eight = {"gpus": "A100:8", "cpus": 64}
    pools = {name: burst(offer(**eight, **prices)) for name, prices in pools.items()}
    pools["home"] = home(**eight)
    lane = {"name": "all", "pools": list(pools), "delay_cost": 1, "max_wait": "3h"}
    run = Rehearsal(pools=pools, lanes=[lane])
    run.submit("long", **LONG)
    run.advance(HOUR)
    run.submit("underestimated", gpus=8, duration="30m", takes=500 * HOUR, market="spot")
    run.advance(600)
    return run


def test_a_job_that_could_only_go_to_spot_is_not_paused():
    run = with_eight_gpu_offers(london={"on_demand": None, "spot": 20})
    assert outcomes(run, "long") == [None]


def test_a_paused_job_on_spot_elsewhere_keeps_its_room_on_demand():
    run = with_eight_gpu_offers(
        london={"on_demand": 24, "spot": None}, paris={"on_demand": None, "spot": 20}
    )
    run.advance(3 * HOUR)
    run.submit("later", gpus=8, duration="5m", takes=500 * HOUR, market="on-demand")
    run.advance(3 * HOUR)
    assert (run.places("long"), run.places("later")) == ([HOME, ("paris", "spot")], [])


def test_the_room_is_given_up_when_the_job_is_home_again_or_cancelled():
    run = with_a_long_job(max_gpus=8)
    run.submit("short", **SHORT | {"duration": "30m", "takes": 1800})
    run.advance(HOUR)
    assert outcomes(run, "long") == ["displaced", None]
    assert not run.state.pauses.rooms

    run = with_a_paused_job(max_gpus=8)
    run.submit("later", **SHORT)
    run.happen(events.CancelRequested, "long")
    run.advance(HOUR)
    assert run.places("later") == [RENTED]


def test_under_a_budget_a_job_of_unknown_length_is_not_paused():
    for config, place in (({}, HOME), ({"budget": 10**6}, RENTED)):
        run = with_a_long_job({"duration": None}, **config)
        run.advance(50 * HOUR)
        run.submit("short", **SHORT | {"duration": "30m", "takes": 1800})
        run.advance(10 * HOUR)
        assert run.places("short") == [place]


def test_a_team_that_has_used_more_pauses_nobody_in_one_that_has_used_less():
    for first, second, place in (("a", "b", HOME), ("b", "a", RENTED)):
        run = priced(teams={"a": {}, "b": {}})
        run.submit("past", team="a", gpus=8, takes=50 * HOUR)
        run.advance(50 * HOUR)
        run.submit("long", team=first, **LONG)
        run.advance(HOUR)
        run.submit("short", team=second, **SHORT | {"duration": "30m"})
        run.advance(5 * HOUR)
        assert run.places("short") == [place]


def test_a_job_that_may_pause_nobody_does_not_use_up_the_search_of_one_that_may():
    run = with_a_long_job()
    run.submit("lowly", **SHORT | {"duration": "30m", "priority": -1})
    run.submit("short", **SHORT | {"duration": "30m"})
    run.advance(HOUR)
    assert (run.places("lowly"), run.places("short")) == ([RENTED], [HOME])


def test_a_job_is_stopped_only_after_a_save_that_it_commits_for_the_pause():
    run = priced()
    run.world._pace = lambda _: Pace(stall_s=20)
    run.submit("long", **LONG)
    run.advance(HOUR)
    run.submit("short", **SHORT | {"duration": "30m"})
    while not run.state.pauses.clearings:
        run.advance(5)
    long = run.attempts["long.0.1"]
    asked_at = long.save_asked_at
    assert long.phase == "running"
    assert "checkpoints to free capacity" in run.workloads["short"].decision.summary
    run.advance(60)
    assert (long.outcome, long.checkpointed_at) == ("displaced", asked_at + 20)


def test_a_job_that_does_not_save_runs_on_and_is_not_asked_again(monkeypatch):
    monkeypatch.setattr(World, "_save", lambda *_: None)
    run = with_a_long_job()
    for name in ("first", "second"):
        run.submit(name, **SHORT | {"duration": "30m"})
        run.advance(5 * HOUR)
        assert run.places(name) == [RENTED]
    assert outcomes(run, "long") == [None]
    assert sum(row.action == "pause" for row in run.audit) == 1


def test_small_jobs_are_cleared_off_a_node_for_a_gang():
    run = priced(nodes=3)
    for number in range(17):  # All but the first on each node end soon.
        takes = 100 * HOUR if number % 8 == 0 else 60
        run.submit(f"small-{number}", checkpoint="auto", duration=takes, takes=takes)
    run.advance(HOUR)
    run.submit("gang", gpus=8, nodes=2, duration="2h", takes=2 * HOUR)
    run.advance(HOUR)
    assert run.places("gang") == [HOME]
    assert sum(attempt.phase == "running" for attempt in run.attempts.values()) == 4
    assert run.spent() == 0


def test_endless_short_jobs_do_not_keep_a_long_one_paused_past_its_limit():
    run = with_a_long_job({"duration": "20h", "takes": 20 * HOUR}, lane={"max_wait": "3h"})
    for number in range(60):
        run.submit(f"short-{number}", **SHORT | {"duration": "30m", "takes": 1800})
        run.advance(1800)
    assert "displaced" in outcomes(run, "long")
    assert run.workloads["long"].ended_at <= START + 23 * HOUR


def test_rented_work_comes_home_ahead_of_work_that_chooses_to_wait():
    run = priced(lane={"max_wait": "2h"})
    run.submit("blocker", gpus=8, takes=3 * HOUR)
    run.submit("rented", **LONG)
    run.advance(2.5 * HOUR)
    run.submit("waiting", gpus=8, duration="10h")
    run.advance(0.6 * HOUR)
    assert (run.places("rented"), run.places("waiting")) == ([RENTED, HOME], [])


def test_rented_work_does_not_come_home_ahead_of_a_team_that_has_used_less():
    run = priced(lane={"max_wait": "2h"}, teams={"a": {}, "b": {}})
    run.submit("blocker", team="a", gpus=8, takes=3 * HOUR)
    run.submit("rented", team="a", **LONG)
    run.advance(2.5 * HOUR)
    run.submit("waiting", team="b", gpus=8, duration="10h")
    run.advance(0.6 * HOUR)
    assert (run.places("rented"), run.places("waiting")) == ([RENTED], [HOME])


def test_a_restart_is_measured_from_the_steps_and_prices_the_next_pause():
    run = with_a_long_job()
    for step in (100, 200):  # A step takes 10 s.
        run.happen(events.Checkpointed, "long.0.1", step, 3600, 2.0)
        run.advance(1000)
    run.happen(events.MemberExited, "long.0.1", 0, 0, "preempted")
    run.advance(4000)
    run.happen(events.Checkpointed, "long.0.2", 300, 3600, 2.0)
    state = run.state
    assert restart_time(state, state.workloads["long"], state.tasks["long.0"], 1) == 3002

    run.advance(3 * HOUR)
    run.submit("short", **SHORT | {"duration": "30m"})
    run.advance(5 * HOUR)
    assert run.places("short") == [RENTED]
