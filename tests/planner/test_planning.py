"""Whole plans give the right verdict and costs."""

import numpy as np
import pytest

from burstlane.model.errors import InputError
from burstlane.planner.report import answer
from tests.support.plans import FRICTIONLESS, jobs, peaky, planned, series


@pytest.mark.parametrize(
    "history",
    [
        jobs([(day * 24, 24, 8) for day in range(20) for _ in range(3)]),
        jobs([(day * 24, 24.01, 8) for day in range(20)]),
        series([32] * 400),
        series(100 + np.random.default_rng(0).integers(-2, 3, 100)),
    ],
    ids=["jobs", "jobs that overlap for a moment", "series", "noisy series"],
)
@pytest.mark.parametrize("flags", [{}, {"checkpoint": "yes", "spot_price": 0.3}])
def test_flat_demand_is_told_not_to_burst_however_cheap_spot_is(history, flags):
    plan = planned(history, **flags)
    assert not plan.should_burst
    assert plan.recommended.option.market is None
    assert answer.headline(plan).startswith("Don't burst")
    assert "steady" in next(answer.reasons(plan))


def test_peaks_burst_at_the_cost_worked_out_by_hand():
    plan = planned(jobs(peaky()), **FRICTIONLESS, fleet=16)
    costs = {result.option.name: result.cost / 730 for result in plan.results}
    assert costs == pytest.approx(
        {
            "today": 16,
            "own-peak": 32,
            "all-on-demand": (8 + 24 / 6) * 3,
            "floor-on-demand": 8 + 24 / 6 * 3,
            "floor-spot": 8 + 24 / 6 * 1.5,
        }
    )
    assert (plan.should_burst, plan.recommended.option.name) == (True, "floor-on-demand")
    assert plan.recommended.unit_cost == pytest.approx(20 / 12)
    # Today's fleet is cheaper, but only because jobs wait hours.
    assert plan.result("today").outcome.wait_p95_s == 8 * 3600
    assert (plan.at_home.option.name, plan.saving) == ("own-peak", pytest.approx(1 - 20 / 32))


def test_a_fleet_whose_waits_are_tolerable_is_the_one_to_beat():
    plan = planned(jobs(peaky()), fleet=16, max_wait="9h", max_delay="300%")
    assert answer.headline(plan) == "Don't burst. Keep today's 16 GPUs."


def test_spot_is_recommended_only_once_jobs_are_known_to_checkpoint():
    unknown = planned(jobs(peaky()))
    assert unknown.recommended.option.name == "floor-on-demand"
    assert "If jobs can checkpoint" in " ".join(answer.reasons(unknown))
    assert planned(jobs(peaky()), checkpoint="yes").recommended.option.name == "floor-spot"
    unable = planned(jobs(peaky()), checkpoint="no")
    assert not unable.on_spot
    assert unable.result("floor-spot").outcome.interruptions == 0


def test_a_saving_that_is_too_small_is_not_worth_bursting_for():
    plan = planned(jobs(peaky()), min_saving="50%")
    assert not plan.should_burst
    assert "short of the 50%" in next(answer.reasons(plan))
    assert answer.group_verdict(plan, plan.search.assessments[0])[0] is False


@pytest.mark.parametrize("flags", [{"tier": "on-prem"}, {"latency": "critical"}])
def test_work_that_may_not_leave_rents_nothing_in_any_option(flags):
    plan = planned(jobs(peaky()), **flags)
    assert not plan.should_burst
    assert [result.outcome.rent for result in plan.results] == [0] * len(plan.results)


def test_each_team_has_its_own_verdict():
    rows = peaky("research", base=0, peak=64) + peaky("clinic", base=0, peak=8)
    plan = planned(jobs([*rows, (0, 360, 8, "serving")]), "teams: {clinic: {tier: on-prem}}")
    verdicts = {
        assessment.name: answer.group_verdict(plan, assessment)[0]
        for assessment in plan.search.assessments
    }
    assert verdicts == {"research": True, "clinic": False, "serving": False}
    assert plan.recommended.option.owned == 16
    assert list(plan.recommended.outcome.busiest_month) == ["research"]


def test_verdicts_by_type():
    rows = [(0, 360, 8), *peaky(base=0)]
    history = jobs(rows, workload_type=["inference"] + ["training"] * (len(rows) - 1))
    plan = planned(history, "types: {inference: {latency: critical}}")
    assert {assessment.name: assessment.confined for assessment in plan.search.assessments} == {
        "inference": True,
        "training": False,
    }
    assert plan.should_burst


def test_waiting_longer_costs_less():
    plan = planned(series(([8] * 10 + [32] * 4 + [0] * 10) * 15))
    results = plan.fixed_waits
    assert [result.option.max_wait_s for result in results] == [0, 600, 3600, 8 * 3600]
    assert results[-1].cost < results[0].cost
    assert results[-1].outcome.wait_p95_s > results[0].outcome.wait_p95_s


def test_sensitivities_start_from_the_replay_and_move_the_right_way():
    plan = planned(jobs(peaky()), checkpoint="yes")
    costs = {case.scenario: case.score.cost for case in plan.sensitivities}
    assert costs["As assumed"] == pytest.approx(plan.recommended.cost)
    for cheaper, dearer in [
        ("Demand falls by 20%", "Demand grows by 25%"),
        ("The spot discount is 65%", "The spot discount is 35%"),
        ("Interruptions at 0.015 a node-hour", "Interruptions at 0.24 a node-hour"),
        ("Owning costs 25% less", "Owning costs 25% more"),
    ]:
        assert costs[cheaper] < costs["As assumed"] < costs[dearer]


def test_what_is_not_known_is_asked_for():
    history = jobs(peaky("a") + peaky("b"))
    plan = planned(history, "teams: {a: {tier: open}}", checkpoint="no", owned_price=None)
    asked = {flag: question for question, flag in answer.questions(plan)}
    assert {"--fleet", "--owned-price", "--latency"} <= asked.keys()
    assert "--checkpoint" not in asked
    assert "the data of b " in asked["--tier"]


def test_caveats():
    said = " ".join(answer.caveats(planned(jobs([(0, 1, 0.5), (2, 1, 4)]), fleet=2)))
    assert "covers only 3 h" in said
    assert "adds 11% to the work" in said
    assert "Today's fleet: 1 job could never run" in said


def test_the_duty_cycle_allocated_and_really_used():
    history = jobs([(0, 10, 2), (0, 5, 4)], utilisation=[0.25, 0.75])
    duty = answer.duty_cycle(planned(history, fleet=8))
    assert (duty.gpus, duty.allocated, duty.used) == (8, 0.5, 0.25)
    assert answer.duty_cycle(planned(jobs([(0, 10, 2)]))).used is None


@pytest.mark.parametrize("spike", [[(99, 0.25, 160, "base")], [(99, 0.25, 8, "base")] * 20])
def test_one_spike_in_steady_work_does_not_raise_the_floor_to_it(spike):
    plan = planned(jobs([(0, 360, 32, "base"), *spike, *peaky("vision", base=0, peak=96)]))
    assert plan.should_burst and 32 <= plan.recommended.option.owned <= 40


def test_a_tier_says_where_home_is_or_the_country_is_asked_for():
    plan = planned(jobs(peaky("vision")), "teams: {vision: {tier: uk-only}}")
    assert (plan.search.given.country, plan.recommended.outcome.unfinished_jobs) == ("GB", 0)
    for flags in ({"tier": "uk-or-eu"}, {"tier": "uk-only", "country": "US"}):
        with pytest.raises(InputError, match="--country"):
            planned(jobs(peaky()), **flags)


@pytest.mark.parametrize(
    ("flags", "why"),
    [({"data_size": "500TB"}, "copying the data"), ({"max_gpus": 0}, "the cap on")],
)
def test_a_floor_that_rents_nothing_claims_no_saving(flags, why):
    plan = planned(jobs(peaky()), **flags)
    said = " ".join(answer.reasons(plan))
    assert not plan.should_burst
    assert why in said
    assert "saves" not in said and "If jobs can checkpoint" not in said


def test_renting_everything_is_mentioned_where_it_is_cheaper():
    plan = planned(jobs([(0, 360, 8, "base"), *peaky("vision", base=0)]), owned_price=10)
    assert "Renting even the steady work" in " ".join(answer.reasons(plan))


def test_a_stray_row_is_pointed_out():
    assert "stray row" in " ".join(answer.caveats(planned(jobs([*peaky(), (9600, 0.1, 1)]))))
