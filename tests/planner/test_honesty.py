"""A plan claims no more than its replays show, and gives one figure for each thing."""

import json

import pytest

from burstlane.model.config.config import parse_config
from burstlane.planner import stated_assumptions
from burstlane.planner.assumptions import assume
from burstlane.planner.fleet_search import _bisect, smallest_fleet
from burstlane.planner.floor_search import price_at, rung_of
from burstlane.planner.history import read_history
from burstlane.planner.options import FleetOption, own_and_queue
from burstlane.planner.planning import make_plan
from burstlane.planner.progress import Watcher
from burstlane.planner.replay.parallel import Replayer
from burstlane.planner.report import answer, charts
from burstlane.planner.report.data import as_json
from burstlane.planner.report.page import as_page
from burstlane.planner.report.starter import as_config
from burstlane.planner.search import Search
from burstlane.planner.work import JobColumns, work_of
from tests.support.parts import shared
from tests.support.plans import (
    HOUR,
    START,
    assumed,
    jobs,
    peaky,
    planned,
    random_rows,
    replayed,
    series,
)

# Quiet weeks with a rush in each, in jobs of mixed sizes.
ROWS = random_rows(3, 60) + [
    (rush + at / 20, hours, gpus) for rush in (40, 140) for at, hours, gpus in random_rows(rush, 30)
]


class Counting(Watcher):
    replays = 0

    def replayed(self, replays):
        self.replays = replays


@pytest.fixture(scope="module")
def plan():
    return planned(jobs(ROWS))


@pytest.mark.slow
def test_a_real_cluster_saves_32_percent_and_not_40():
    """With a fixed wait of 10 minutes, a rule of thumb asks for 321 GPUs, but 284 will do."""
    history = read_history([str(shared("data/jobs/itp/cluster06.csv"))])
    given = assume(history)
    with Replayer(Search(work_of(history, given), given)) as replayer:
        floor = replayer.result(FleetOption("", "", 88, "on-demand", max_wait_s=600))
        replayer.when_idle([own_and_queue(321)])
        rival = smallest_fleet(
            replayer, lambda home: home.wait_p95_s <= floor.outcome.wait_p95_s, lambda _: 0
        )
    assert 270 <= rival.option.owned <= 284
    assert 0.28 < 1 - floor.cost / rival.cost < 0.325


def test_no_smaller_fleet_than_the_rival_waits_as_little(plan):
    rival, p95_s = plan.at_home, plan.bursting.outcome.wait_p95_s + 1
    assert plan.should_burst and rival.outcome.wait_p95_s <= p95_s
    assert rival.option.owned < plan.result("own-peak").option.owned
    for gpus in range(rival.option.owned - 8, rival.option.owned):
        assert replayed(plan.search, own_and_queue(gpus)).wait_p95_s > p95_s
    assert plan.saving == pytest.approx(1 - plan.bursting.cost / (rival.option.owned * 730))


def test_naming_the_rival_as_today_s_fleet_leaves_the_saving_as_it_is(plan):
    again = planned(jobs(ROWS), fleet=plan.at_home.option.owned)
    assert (again.at_home.option.name, again.saving) == ("today", pytest.approx(plan.saving))


def test_one_patient_team_does_not_make_a_slow_fleet_the_rival():
    history = jobs([*peaky("vision", peak=40), (5, 1, 1, "patient")])
    plan = planned(history, "teams: {patient: {max_wait: 7h}}", max_wait="10m", fleet=32)
    assert plan.result("today").outcome.wait_p95_s == 4 * HOUR
    assert plan.at_home.outcome.wait_p95_s <= plan.bursting.outcome.wait_p95_s <= 15 * 60
    assert plan.at_home.option.owned == 48


def test_waiting_that_the_p95_hides_gets_a_second_rival():
    """Fewer than 1 job in 20 is confined and waits for hours, so the p95 does not see it."""
    rushes = [(day * 24 + 10, 0.5, 8, "open") for day in range(15) for _ in range(6)]
    confined = [(day * 24 + 20.1, 0.1, 8, "clinic") for day in range(2)]
    long_ones = [(day * 24 + 20, 13, 8, "open") for day in range(2)]
    history = jobs([*rushes, *confined, *long_ones])
    plan = planned(history, "teams: {clinic: {tier: on-prem}}", max_wait=0)
    by_mean, floor = plan.at_home_by_mean, plan.bursting.outcome
    assert (plan.at_home.option.owned, by_mean.option.owned) == (48, 24)
    assert by_mean.outcome.wait_mean_s <= floor.wait_mean_s
    assert "Judged by the mean wait, 24 GPUs would do" in " ".join(answer.reasons(plan))


def test_the_plan_keeps_to_the_delay_allowed_and_more_patience_costs_less(plan):
    patient = planned(jobs(ROWS), max_delay="100%")
    assert plan.bursting.outcome.delay <= 0.1 < patient.bursting.outcome.delay <= 1
    assert patient.bursting.cost < plan.bursting.cost
    for other in plan.other_prices:
        assert other.outcome.delay > 0.1 or other.cost >= plan.bursting.cost / 1.005


def test_a_long_history_gets_about_the_same_answer_from_fewer_replays(plan, monkeypatch):
    def count_replays():
        watcher = Counting()
        return make_plan(jobs(ROWS), plan.search.given, watcher=watcher), watcher.replays

    _, thorough = count_replays()
    monkeypatch.setattr(JobColumns, "is_long", True)
    quick, fewer = count_replays()
    assert fewer < thorough
    assert quick.bursting.outcome.delay <= 0.1
    assert quick.bursting.cost == pytest.approx(plan.bursting.cost, rel=0.03)
    assert quick.other_prices and quick.matching_fixed_wait
    assert quick.at_home.outcome.wait_p95_s <= quick.bursting.outcome.wait_p95_s + 1


@pytest.mark.parametrize("least_enough", [705, 760, 831, 899])
@pytest.mark.parametrize(("is_smooth", "most_tries"), [(True, 2), (False, 3 + 4)])
def test_a_rough_search_aims_at_the_smallest_fleet(least_enough, is_smooth, most_tries):
    """Waits that fall in one step mislead three guesses, and then four halvings are enough."""
    tried = []

    def share_at(gpus):
        return 1.02 ** (least_enough - gpus) if is_smooth else 9 if gpus < least_enough else 0.99

    def passes(gpus):
        tried.append(gpus)
        return share_at(gpus) <= 1

    assert least_enough <= _bisect(passes, 900, [700, 900], 500, share_at) <= least_enough * 1.021
    assert len(tried) <= most_tries


def test_bursting_at_once_and_a_fixed_wait_are_shown_beside_the_plan(plan):
    at_once, fixed = plan.fixed_waits[0], plan.matching_fixed_wait
    assert (at_once.option.max_wait_s, at_once.outcome.wait_p95_s) == (0, 300)
    assert {result.option.owned for result in plan.fixed_waits} == {plan.bursting.option.owned}
    assert fixed.outcome.delay > at_once.outcome.delay
    said = " ".join(answer.reasons(plan))
    assert "Set delay_cost to $" in said and "bursting at once costs" in said
    assert f"{fixed.option.label} costs" in said
    document = json.loads(json.dumps(as_json(plan)))
    assert float(document["delay_cost"]) == plan.bursting.option.delay_cost
    assert len(document["delay_costs"]) >= 3 and document["waits"][0]["max_wait_s"] == 0
    sizes = document["delay_costs"][0]["waits_by_size"]
    assert sum(size["jobs"] for size in sizes) == len(ROWS)


def test_the_best_floor_is_one_figure_everywhere(plan):
    for spot in (False, True):
        floor = plan.floor(spot=spot).option.owned
        unchanged = next(case.score for case in plan.sensitivities if case.spot == spot)
        assert (unchanged.floor, unchanged.best_floor, unchanged.regret) == (floor, floor, 0)
        assert as_json(plan)["floors"]["spot" if spot else "on_demand"] == floor
        label = f"{'Spot' if spot else 'On-demand'}: {floor}<"
        assert label in charts.cost_against_floor(plan, narrow=False)
    assert f"The cheapest floor found is {plan.bursting.option.owned}" in answer.floors(plan)


def test_a_floor_that_is_rounded_to_nodes_is_still_the_best_one():
    """The curve's own best is 42, and 40 costs next to nothing more."""
    plan = planned(series([40] * 13 + [42] + [60] * 6), boot_time=0, idle_timeout=0, max_wait=0)
    assert plan.bursting.option.owned == plan.sensitivities[0].score.best_floor == 40


def test_the_starter_config_has_the_plan_s_price_and_each_team_s_own():
    history = jobs([(*row, ("a", "b", "c", "d")[at % 4]) for at, row in enumerate(ROWS)])
    stated = "teams: {b: {delay_cost: 40, max_wait: 2h}, c: {latency: sensitive}}"
    plan = planned(history, stated, country="US", cloud_country="US")
    config = parse_config(as_config(plan), "burstlane.yaml")
    lanes = {lane.name: (float(lane.delay_cost), lane.max_wait) for lane in config.lanes}
    price = plan.delay_cost
    assert lanes == {
        "burst-b": (40, 2 * HOUR),
        "burst-c": (price, 600),
        "burst": (price, 24 * HOUR),
    }


def test_a_stated_price_is_used_as_it_is():
    plan = planned(jobs(peaky()), delay_cost="$12.50")
    assert (plan.delay_cost, plan.other_prices) == (12.5, ())
    assert parse_config(as_config(plan), "burstlane.yaml").lanes[-1].delay_cost == 12.5
    assert "--delay-cost" not in dict(map(reversed, answer.questions(plan)))


def test_each_price_on_the_ladder_is_round_and_finds_its_rung():
    assert [price_at(rung) for rung in range(-1, 8)] == [0.7, 1, 1.5, 2, 3, 5, 7, 10, 15]
    assert all(rung_of(price_at(rung)) == rung for rung in range(-24, 48))


def test_what_was_assumed_for_one_team_is_listed():
    history = jobs(peaky("vision", days=2) + peaky("clinic", days=2))
    plan = planned(history, "teams: {clinic: {tier: on-prem, max_wait: 7h}}")
    own = [entry for entry in plan.search.given.listing() if entry["group"] == "clinic"]
    assert [(entry["key"], entry["text"], entry["source"]) for entry in own] == [
        ("max_wait", "7 h", "assume.yaml"),
        ("tier", "on-prem", "assume.yaml"),
    ]
    assert "Where the data may be, for clinic" in as_page(plan).partition("What was assumed")[2]


CLUSTER = """
mode: observe
pools:
  home: {engine: ENGINE, country: GB, gpu_hour_cost: 0.90}
  london: {cloud: aws, region: eu-west-2, max_gpus: 64}
lanes: [{name: all, pools: [home, london], max_wait: 10m}]
"""


@pytest.mark.parametrize("engine", ["slurm", "kubernetes", "local"])
def test_a_pool_that_states_no_gpus_gets_those_that_the_history_held(engine):
    config = parse_config(CLUSTER.replace("ENGINE", engine), "burstlane.yaml")
    # Three jobs are submitted together, and the cluster runs two at a time.
    history = jobs([(0, 4, 7)] * 3, start=[START, START, START + 4 * HOUR])
    given = assume(history, [stated_assumptions.from_config(config, "burstlane.yaml")])
    assert (given.fleet, given.owned_price, given.country) == (16, 0.9, "GB")
    assert "the history" in given.known["fleet"].source
    tried = make_plan(history, given, config).result("config")
    assert (tried.option.owned, tried.outcome.unfinished_jobs) == (16, 0)
    assert tried.outcome.share_rented == pytest.approx(1 / 3)
    larger = make_plan(history, assumed(history, fleet=24), config).result("config")
    assert (larger.option.owned, larger.outcome.rent) == (24, 0)
