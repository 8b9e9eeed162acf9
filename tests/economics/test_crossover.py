"""The crossover and the floor say when, and how much, to reserve."""

import pytest

from burstlane.economics.crossover import crossover_duty_cycle, floor_gpus


def test_spot_wins_below_65_percent_at_the_usual_prices():
    assert crossover_duty_cycle(0.41, 0.6, 1.05683) == pytest.approx(0.65, abs=0.005)


@pytest.mark.parametrize(
    ("duty_cycle", "floor"), [(0.1, 16), (0.2, 8), (0.65, 4), (0.95, 0), (2, 0)]
)
def test_the_floor_is_what_is_busy_more_than_the_crossover(duty_cycle, floor):
    assert floor_gpus({0: 10, 4: 40, 8: 30, 16: 20}, duty_cycle) == floor
