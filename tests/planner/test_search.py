"""The search finds the cheapest floor."""

from collections import Counter

import numpy as np
import pytest

from burstlane.economics.interruptions import best_interval, overhead_factor
from burstlane.planner.closed_form import GpuHourRates, cheapest_floor, monthly_cost
from burstlane.planner.confidence import hold_out
from burstlane.planner.duration import DurationCurve
from burstlane.planner.history import read_history
from tests.support.parts import shared
from tests.support.plans import hourly, jobs, peaky, random_rows, searched, series


def brute_force(demand, rates):
    """The monthly cost of every floor, each added up afresh."""
    time_at = Counter()
    for level, seconds in zip(demand.levels.tolist(), demand.widths.tolist(), strict=True):
        time_at[level] += seconds
    levels, shares = np.array(list(time_at)), np.array(list(time_at.values())) / demand.span_s
    return [
        730 * (floor * rates.owned + shares @ (levels - floor).clip(min=0) * rates.burst)
        for floor in range(int(demand.peak) + 2)
    ]


def test_the_duration_curve():
    curve = DurationCurve.of(hourly([2, 10, 4, 2, 0]))
    assert (curve.peak, curve.mean) == (10, pytest.approx(3.6))
    assert [curve.above(floor) for floor in (0, 3, 10)] == pytest.approx([3.6, 1.6, 0])
    assert [curve.level_held(share) for share in (0.1, 0.4, 0.7, 0.9)] == [10, 4, 2, 0]
    assert curve.time_above(2) == pytest.approx(0.4)
    assert curve.duty_cycle(4) == pytest.approx(0.6)
    assert [curve.fleet_for(share) for share in (0.4, 0.65, 1)] == [2, 4, 10]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("owned", [0.05, 0.35, 0.7, 0.99, 1.5])
def test_the_cheapest_floor_is_the_one_that_brute_force_finds(seed, owned):
    demand = hourly(np.random.default_rng(seed).gamma(2, 10, 100).round(seed % 2))
    curve, rates = DurationCurve.of(demand), GpuHourRates(owned, 1)
    costs, floor = brute_force(demand, rates), cheapest_floor(curve, rates)
    assert monthly_cost(curve, floor, rates) == pytest.approx(costs[floor])
    assert costs[floor] == pytest.approx(min(costs))


@pytest.mark.parametrize("name", ["philly.csv", *(f"itp/cluster0{n}.csv" for n in range(1, 8))])
def test_the_recommended_floor_of_a_real_cluster_is_within_1_percent_of_the_best(name):
    search = searched(read_history([str(shared(f"data/jobs/{name}"))]))
    for spot in (False, True):
        costs = brute_force(search.work.demand, search.rates(spot=spot))
        assert costs[search.floor(spot=spot)] <= 1.01 * min(costs)


def test_a_floor_is_rounded_to_nodes_only_where_that_costs_next_to_nothing():
    assert searched(series(range(1000))).floor(spot=False) == 672
    assert searched(series([3, 3, 3, 20])).floor(spot=False) == 3


def test_the_floor_has_room_for_what_cannot_burst():
    history = jobs(peaky("open") + peaky("clinic", base=0, peak=16))
    assert searched(history).floor(spot=False) == 8
    assert searched(history, "teams: {clinic: {tier: on-prem}}").floor(spot=False) == 16
    assert searched(history, max_gpus=10).floor(spot=False) == 38


def test_spot_is_priced_with_its_overhead_and_only_for_work_that_checkpoints():
    history = jobs([(0, 10, 1, "saves"), (90, 10, 1, "does-not")])
    on_spot = 1.5 * overhead_factor(0.06, best_interval(0.06, 90), 90, 300)
    assert searched(history).rates(spot=True).burst == pytest.approx(on_spot)
    half = searched(history, "teams: {saves: {checkpoint: yes}}")
    assert half.rates(spot=True).burst == pytest.approx((on_spot + 3) / 2)
    assert searched(history, interruption_rate=20).rates(spot=True).burst == pytest.approx(3)


def test_outputs_add_their_egress_and_the_time_to_send_them():
    history = jobs([(0, 10, 2), (50, 10, 2)])
    search = searched(history, output_size="450GB", egress_price=0.1, bandwidth="1Gbit/s")
    assert search.rates(spot=False).burst == pytest.approx((11 * 2 * 3 + 45) / 20)


def test_the_hold_out_floor_does_not_see_the_last_third():
    score = hold_out(searched(series([10, 10, 10, 30] * 2 + [20, 20, 20, 30])), spot=False)
    assert (score.floor, score.best_floor) == (10, 20)
    assert (score.cost, score.best_cost) == pytest.approx((730 * 47.5, 730 * 27.5))
    assert score.regret == pytest.approx(20 / 27.5)


def test_demand_that_does_not_change_leaves_little_to_regret():
    assert hold_out(searched(jobs(random_rows(1, count=3000))), spot=False).regret < 0.03
