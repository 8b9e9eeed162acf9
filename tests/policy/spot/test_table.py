"""The table of savings agrees with cases that can be worked out by hand."""

import pytest

from burstlane.policy.spot import fitted
from burstlane.policy.spot.moves import MOVES, SIGNALS
from burstlane.policy.spot.table import (
    BACK_TO_SPOT,
    SPELL_STATES,
    START_ON_DEMAND,
    STOP_ON_DEMAND,
    saving,
    solve,
    spell_state,
    table_for,
)


def test_in_a_market_that_never_changes_the_saving_is_plain_arithmetic():
    table = solve(0.2, 0.5, [{state: 1} for state in range(2 * SPELL_STATES)])
    # Spot never comes, so stopping only adds a changeover, at 1.5 times the premium.
    assert saving(table, STOP_ON_DEMAND, 0, 10, 3) == pytest.approx(-0.2 * 1.5, abs=0.01)


def test_a_zone_that_has_been_up_for_long_is_worth_more():
    table = table_for(0.2, 1, 3)
    young, old = (saving(table, BACK_TO_SPOT, spell_state(age, 0.7, 0.2), 30, 4) for age in (0, 9))
    assert young < old


def test_on_demand_pays_only_when_spare_time_is_short():
    table, state = table_for(0.2, 1, 3), spell_state(2, 0.5, 0.2)
    assert saving(table, START_ON_DEMAND, state, 40, 1) > 0
    assert saving(table, START_ON_DEMAND, state, 10, 30) < 0


def test_like_jobs_share_a_table():
    assert table_for(0.2, 1, 3) is table_for(0.21, 10, 32)


def test_the_fitted_numbers_match_the_code():
    assert tuple(fitted._ONE_ZONE) == tuple(fitted._SEVERAL_ZONES) == SIGNALS
    assert len(fitted.ONE_ZONE) == len(fitted.SEVERAL_ZONES) == len(MOVES)
    assert len(fitted.TRANSITIONS) == 2 * SPELL_STATES
