"""A history replayed through the production policy gives the figures worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest

from burstlane.clouds.sandbox.trace import read_trace
from burstlane.economics.interruptions import best_interval, overhead_factor
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.planner.closed_form import monthly_cost
from burstlane.planner.options import FleetOption, OptionResult, given_options
from burstlane.planner.progress import Watcher
from burstlane.planner.replay import parallel, run, scenario
from burstlane.planner.replay.world import Pace
from burstlane.planner.search import Search
from burstlane.policy.scheduler import migration
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply
from tests.support.plans import FRICTIONLESS, HOUR, jobs, random_rows, replayed, searched, series
from tests.support.policy import burst, home


def floor(owned, market="on-demand"):
    return FleetOption("", "", owned, market)


def own_config(**config):
    return FleetOption("", "", 1, config=Config.model_validate(config))


def closed_form_and_replay(search, option):
    closed = monthly_cost(search.curve, option.owned, search.rates(spot=option.market == "spot"))
    return closed, OptionResult.of(option, replayed(search, option), search).cost


@pytest.mark.parametrize("market", ["on-demand", "spot"])
@pytest.mark.parametrize("owned", [0, 5, 16, 40])
def test_without_friction_a_series_replays_at_the_closed_form_cost(owned, market):
    search = searched(
        series(np.random.default_rng(owned).integers(0, 30, 30)), **FRICTIONLESS, gpus_per_node=1
    )
    closed, replay = closed_form_and_replay(search, floor(owned, market))
    assert replay == pytest.approx(closed, rel=1e-6)


@pytest.mark.parametrize("owned", [0, 100])
def test_without_friction_jobs_all_rented_or_all_at_home_cost_the_closed_form(owned):
    search = searched(jobs(random_rows(0)), **FRICTIONLESS)
    closed, replay = closed_form_and_replay(search, floor(owned))
    assert replay == pytest.approx(closed, rel=1e-6)


@pytest.mark.parametrize("market", ["on-demand", "spot"])
@pytest.mark.parametrize("owned", [2, 4, 7])
def test_without_friction_jobs_that_come_home_cost_the_closed_form(owned, market):
    free_moves = {"checkpoint": "yes", "checkpoint_time": 0, "restart_time": 0, "gpus_per_node": 1}
    search = searched(jobs(random_rows(owned, 300, sizes=[1])), **FRICTIONLESS, **free_moves)
    closed, replay = closed_form_and_replay(search, floor(owned, market))
    assert replay == pytest.approx(closed, rel=1e-6)


@pytest.mark.parametrize("owned", [2, 5, 9])
def test_without_friction_a_job_that_cannot_move_is_rented_for_if_home_is_full_as_it_comes(owned):
    rows = sorted(random_rows(owned, count=400, sizes=[1]))
    ends, rented_hours = [], 0
    for submit, hours, _ in rows:
        ends = [end for end in ends if end > submit]
        if len(ends) < owned:
            ends.append(submit + hours)
        else:
            rented_hours += hours
    search = searched(jobs(rows), **FRICTIONLESS)
    outcome = replayed(search, floor(owned))
    assert (outcome.rent, outcome.wait_p95_s) == (pytest.approx(3 * rented_hours), 0)
    assert rented_hours > search.curve.above(owned) * search.work.demand.span_s / HOUR


def test_boot_and_idle_time_are_paid_for_and_the_wait_is_measured():
    search = searched(
        jobs([(0, 5, 1), (1, 1, 1)]), max_wait="30m", boot_time="6m", idle_timeout="12m"
    )
    outcome = replayed(search, floor(1))
    assert outcome.rent == pytest.approx(3 * 1.3)
    assert outcome.wait_p95_s == pytest.approx(0.95 * 36 * 60)
    assert (outcome.rented_gpu_hours, outcome.peak_rented_gpus) == (pytest.approx(1.3), 1)


def test_the_cap_holds_and_work_waits_for_it():
    outcome = replayed(searched(jobs([(0, 1, 1)] * 6), **FRICTIONLESS, max_gpus=2), floor(0))
    assert (outcome.peak_rented_gpus, outcome.wait_p50_s) == (2, HOUR)


def test_data_is_copied_once_and_outputs_leave_with_each_job():
    flags = {"data_size": "450GB", "output_size": "45GB", "egress_price": 0.1, "tier": "open"}
    history = jobs([(0, 1, 1), (10, 1, 1)])
    outcome = replayed(searched(history, **FRICTIONLESS, **flags), floor(0))
    assert (outcome.rent, outcome.egress) == pytest.approx((3 * (1 + 2 * 1.1), 9))
    copied = replayed(searched(history, **FRICTIONLESS, **flags, cloud_copy="yes"), floor(0))
    assert copied.rent == pytest.approx(3 * 2 * 1.1)


def test_spot_takes_as_long_as_the_arithmetic_says():
    flags = FRICTIONLESS | {"interruption_rate": 0.1, "spot_price": 0.5}
    search = searched(jobs([(0, 50, 1)] * 100), **flags, gpus_per_node=1)
    outcome = replayed(search, floor(0, "spot"))
    factor = overhead_factor(0.1, best_interval(0.1, 90), 90, 300)
    assert outcome.rented_gpu_hours / 5000 == pytest.approx(factor, rel=0.01)
    assert outcome.interruptions == pytest.approx(0.1 * 5000 * factor, rel=0.15)
    assert 0 < outcome.lost_gpu_hours < outcome.rented_gpu_hours - 5000


def test_a_checkpoint_that_fits_in_the_notice_loses_nothing():
    search = searched(jobs([(0, 100, 1)]), interruption_rate=0.2, checkpoint_time="5s")
    outcome = replayed(search, floor(0, "spot"))
    assert outcome.interruptions > 5
    assert outcome.lost_gpu_hours == 0


def test_a_trace_takes_spot_away_and_work_falls_back_to_on_demand(tmp_path):
    rows = f"zone,start_s,end_s,available\na,0,{4 * HOUR},1\na,{4 * HOUR},{99 * HOUR},0\n"
    (tmp_path / "availability.csv").write_text(rows)
    search = searched(jobs([(0, 10, 1)]), **FRICTIONLESS, checkpoint_time=0, restart_time=0)
    given = replace(search.given, trace=read_trace(tmp_path), trace_zones=("a",))
    outcome = replayed(Search(search.work, given), floor(0, "spot"))
    assert (outcome.interruptions, outcome.rent) == (1, pytest.approx(4 * 1.5 + 6 * 3))


def test_a_pace():
    pace = Pace(before_s=5, interval_s=10, stall_s=2, after_s=3)
    assert [pace.time_for(work_s) for work_s in (10, 11, 30)] == [18, 21, 42]
    assert [pace.progress(elapsed_s) for elapsed_s in (4, 16, 17, 20)] == [
        (0, 0),
        (10, 0),
        (10, 10),
        (13, 10),
    ]


def test_a_config_s_budget_holds_work_back_until_home_is_free():
    history = jobs([(0, 10, 1, "a")] + [(hour, 1, 1, "a") for hour in (1, 3, 5, 7)])
    pools = {"home": home(), "london": burst(idle_timeout=0)}
    free = replayed(searched(history), own_config(pools=pools))
    held = replayed(searched(history), own_config(pools=pools, teams={"a": {"budget": 8}}))
    assert (free.rent, free.wait_p95_s) == (pytest.approx(12), 0)
    assert held.rent == pytest.approx(6)
    assert (held.wait_p95_s > HOUR, held.unfinished_jobs) == (True, 0)


def test_work_that_no_budget_ever_covers_is_counted_and_the_replay_ends():
    option = own_config(pools={"home": home(gpus=0), "london": burst()}, teams={"a": {"budget": 1}})
    assert replayed(searched(jobs([(0, 1, 1, "a")])), option).unfinished_jobs == 1


def test_under_a_config_work_with_no_stated_tier_gets_the_strictest():
    pools = {"home": home(), "london": burst()}
    option = own_config(pools=pools, datasets={"claims": {"tier": "on-prem"}})
    history = jobs([(0, 1, 1)] * 2)
    assert replayed(searched(history), option).rent == 0
    assert replayed(searched(history, tier="open"), option).rent > 0


def test_a_config_that_cannot_be_replayed_says_why():
    search = searched(jobs([(0, 1, 1, "c")]))
    with pytest.raises(InputError, match="Give --fleet"):
        replayed(search, own_config())
    with pytest.raises(InputError, match="'c', which is not a team"):
        replayed(search, own_config(pools={"home": home()}, teams={"a": {}, "b": {}}))


@pytest.mark.parametrize("seed", range(3))
def test_the_short_cuts_of_a_replay_change_nothing(seed, monkeypatch):
    """Production explains and books every decision, and renews each lease by the hour."""
    search = searched(jobs(random_rows(seed, 80, (1, 2, 4, 8, 16))), checkpoint="yes", max_gpus=24)
    options = [FleetOption("", "", 24), floor(12), floor(16, "spot")]
    quick = [replayed(search, option) for option in options]
    monkeypatch.setattr(run, "State", lambda fleet, audited: State(fleet))
    monkeypatch.setattr(scenario, "MAX_DURATION_S", HOUR)
    for option, outcome in zip(options, quick, strict=True):
        full = replayed(search, option)
        assert (full.wait_p95_s, full.interruptions) == (outcome.wait_p95_s, outcome.interruptions)
        assert full.rent == pytest.approx(outcome.rent, rel=1e-6)


@pytest.mark.parametrize("checkpoint", ["yes", "no"])
@pytest.mark.parametrize("seed", [2, 6])
def test_the_short_cuts_for_priced_waits_change_nothing(seed, checkpoint, monkeypatch):
    rows = random_rows(seed, 80, (1, 2, 4, 8, 16))
    search = searched(jobs(rows), checkpoint=checkpoint, max_gpus=24)
    option = replace(floor(12), delay_cost=1)
    quick = replayed(search, option)
    monkeypatch.setattr(run, "State", lambda fleet, audited: State(fleet))
    monkeypatch.setattr(migration, "plainly_taken", lambda *_: False)
    full = replayed(search, option)
    assert (full.waits_by_size, full.interruptions) == (quick.waits_by_size, quick.interruptions)
    assert full.rent == pytest.approx(quick.rent, rel=1e-9)


def test_processes_give_what_one_would(monkeypatch):
    search, watcher, counts = searched(jobs(random_rows(0, 40))), Watcher(), []
    options = [*given_options(search), floor(8), floor(8, "spot")]
    with parallel.Replayer(search) as replayer:
        alone = replayer.results(options)
    monkeypatch.setattr(parallel, "_FEW_JOBS", 0)
    monkeypatch.setattr(parallel, "_cores", lambda: 2)
    watcher.replayed = counts.append
    with parallel.Replayer(search, watcher) as replayer:
        assert replayer.results([*options, *options]) == alone * 2
    assert counts == sorted(counts) and counts[-1] == len(options)


def test_an_errand_goes_on_while_other_results_are_waited_for():
    search, seen = searched(jobs(random_rows(0, 40))), []

    def errand():
        for owned in (8, 16, 24):
            seen.append((yield floor(owned)).option.owned)

    with parallel.Replayer(search) as replayer:
        replayer.meanwhile(errand())
        replayer.results([floor(16), floor(8)])
        assert seen == [8, 16]
        replayer.finish_errands()
    assert seen == [8, 16, 24]


def test_a_wait_is_all_the_time_in_which_a_job_does_not_run(tmp_path):
    rows = f"zone,start_s,end_s,available\na,0,{4 * HOUR},1\na,{4 * HOUR},{99 * HOUR},0\n"
    (tmp_path / "availability.csv").write_text(rows)
    search = searched(jobs([(0, 10, 1)]), boot_time="6m", checkpoint_time=0, restart_time=0)
    given = replace(search.given, trace=read_trace(tmp_path), trace_zones=("a",))
    outcome = replayed(Search(search.work, given), floor(0, "spot"))
    assert (outcome.wait_mean_s, outcome.delay) == pytest.approx((2 * 360, 0.02))


def test_waits_are_given_for_each_size_of_job():
    history = jobs([(0, 2, 8), (1, 1, 8), (10, 3, 1), (10, 1, 2), (20, 1, 4)])
    sizes = replayed(searched(history), FleetOption("", "", 8)).waits_by_size
    assert [(size.least_gpus, size.most_gpus, size.jobs) for size in sizes] == [
        (1, 1, 1),
        (2, 4, 2),
        (8, 8, 2),
    ]
    assert [size.share_of_waiting for size in sizes] == [0, 0, 1]
    assert (sizes[2].wait_mean_s, sizes[2].wait_max_s) == (HOUR / 2, HOUR)
    assert sizes[2].share_of_work == pytest.approx(24 / 33)


def test_the_policy_is_told_names_users_and_limits_but_no_length(monkeypatch):
    submitted = []

    def spy(state, event):
        submitted.append(event.job)
        return apply(state, event)

    monkeypatch.setattr(run, "apply", spy)
    columns = {"name": ["train", ""], "user": ["ada", ""], "time_limit": [4 * HOUR, np.nan]}
    replayed(searched(jobs([(0, 1, 1), (2, 1, 1)], **columns)), floor(1))
    assert [(job.name, job.user, job.spec.timeout, job.spec.duration) for job in submitted] == [
        ("train", "ada", 4 * HOUR, None),
        ("1", None, None, None),
    ]


def test_names_teach_the_policy_which_jobs_are_worth_holding_back():
    """While home is busy, a job known to be short bursts at once, and a long one waits."""
    earlier = [(50 * run, 20, 8) for run in range(4)] + [
        (50 * run + 30, 0.1, 8) for run in range(4)
    ]
    rows = sorted([*earlier, (300, 2, 8), (300.5, 0.1, 8), (400, 2, 8), (400.5, 20, 8)])
    names = [{20: "pretrain", 0.1: "smoke-test", 2: "other"}[hours] for _, hours, _ in rows]
    option = replace(floor(8), delay_cost=30)
    outcome = replayed(searched(jobs(rows, name=names), boot_time=0, idle_timeout=0), option)
    assert outcome.rented_gpu_hours == pytest.approx(0.8)
