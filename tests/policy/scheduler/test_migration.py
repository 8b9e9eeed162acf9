"""Running work comes home, goes back to spot or changes zone, and does not ping-pong."""

from dataclasses import replace

import pytest

from burstlane.model.events import CancelRequested, Checkpointed, MemberExited
from burstlane.policy.scheduler.decide import decide
from tests.policy.test_promises import reloaded
from tests.support.policy import HOUR, Rehearsal, burst, home, offer

HOME, SPOT, ON_DEMAND = ("home", "owned"), ("london", "spot"), ("london", "on-demand")
JOB = {"checkpoint": "auto", "duration": "10h", "takes": 10 * HOUR}


def home_busy_for(seconds, *offers, **pool):
    it = Rehearsal(pools={"home": home(), "london": burst(*offers, **pool)})
    it.submit("filler", takes=seconds)
    return it


def restock_spot(it):
    market = it.world.markets["london"]
    offers = tuple(each.model_copy(update={"spot_capacity": None}) for each in market.pool.offers)
    pool = market.pool.model_copy(update={"offers": offers})
    it.world.markets["london"] = replace(market, pool=pool)


def back_to_spot_begun():
    """On on-demand, with a spot node booting for it."""
    it = home_busy_for(100 * HOUR, offer(spot_capacity=0), boot_time="5m")
    it.submit("a", **JOB)
    it.advance(HOUR)
    restock_spot(it)
    while len(it.state.nodes) < 2:
        it.advance(60)
    return it


def test_comes_home_with_its_progress_and_returns_its_node():
    it = home_busy_for(2 * HOUR)
    it.submit("a", **JOB)
    it.advance(2 * HOUR)
    assert it.places("a") == [SPOT, HOME]
    assert it.state.nodes == {}
    assert it.workloads["a"].decision.summary.startswith("It moves to home")
    it.advance(8 * HOUR)
    assert it.workloads["a"].state == "succeeded"
    assert it.spent() == pytest.approx(2)


@pytest.mark.parametrize(
    ("busy_s", "spec"),
    [(2 * HOUR, {"checkpoint": "none"}), (9.9 * HOUR, {}), (5, {"duration": 15, "takes": 15})],
)
def test_stays_without_a_checkpoint_or_near_its_end(busy_s, spec):
    it = home_busy_for(busy_s)
    it.submit("a", **JOB | spec)
    it.advance(11 * HOUR)
    assert len(it.places("a")) == 1


@pytest.mark.parametrize(("size", "places"), [(10**9, [SPOT, HOME]), (100 * 10**9, [SPOT])])
def test_comes_home_only_if_that_repays_the_checkpoints_egress(size, places):
    it = home_busy_for(2 * HOUR, egress_per_gb=0.09)
    it.submit("a", **JOB)
    it.happen(Checkpointed, "a.0.1", None, None, None, size)
    it.advance(3 * HOUR)
    assert it.places("a") == places


def test_one_free_gpu_brings_home_one_job_the_dearest():
    it = home_busy_for(2 * HOUR)
    it.submit("cheap", **JOB)
    it.submit("dear", **JOB, market="on-demand")
    it.advance(3 * HOUR)
    assert (it.places("cheap"), it.places("dear")) == ([SPOT], [ON_DEMAND, HOME])


def test_work_that_shares_a_node_stays_as_moving_would_save_nothing():
    it = home_busy_for(2 * HOUR, offer(gpus="A100:2", cpus=16))
    it.submit("a", **JOB, shards=2)
    it.advance(3 * HOUR)
    assert it.places("a") == [SPOT, SPOT]


@pytest.mark.parametrize("deadline", [None, "12h40m"])
def test_goes_back_to_spot_but_is_not_stopped_for_launches_that_are_refused(deadline):
    it = home_busy_for(100 * HOUR, offer(spot_capacity=0), boot_time="5m", cool_off="5m")
    it.submit("a", **JOB, deadline=deadline)
    it.advance(3 * HOUR)
    assert it.places("a") == [ON_DEMAND]
    assert it.why("a")[ON_DEMAND][0] == "chosen"
    restock_spot(it)
    it.advance(10 * HOUR)
    assert it.places("a") == [ON_DEMAND, SPOT]
    assert it.workloads["a"].state == "succeeded"


def test_leaves_spot_and_stays_away_when_its_checkpoints_are_too_far_apart_for_its_deadline():
    it = home_busy_for(100 * HOUR)
    it.submit("a", **JOB | {"checkpoint": "10m"}, deadline="13h")
    it.advance(600)
    it.happen(Checkpointed, "a.0.1")
    it.advance(8 * HOUR)
    assert it.places("a") == [SPOT, ON_DEMAND]


def test_moves_to_a_cheaper_region_within_its_tier_only():
    pools = {
        "home": home(gpus=0),
        "london": burst(offer(spot=0.5, spot_capacity=0)),
        "cardiff": burst(),
        "ohio": burst(offer(spot=0.1), country="US"),
    }
    it = Rehearsal(pools=pools)
    it.submit("a", **JOB, tier="uk-only")
    it.advance(HOUR)
    restock_spot(it)
    it.advance(11 * HOUR)
    assert it.places("a") == [("cardiff", "spot"), SPOT]


def test_a_move_in_progress_survives_a_restart_of_the_server():
    it = back_to_spot_begun()
    later = it.world.now + HOUR / 4
    assert decide(reloaded(it.state), later) == decide(it.state, later)


@pytest.mark.parametrize(
    ("event", "ending"),
    [
        ((CancelRequested, "a"), "cancelled"),
        ((MemberExited, "a.0.1", 0, 0), "succeeded"),
        ((MemberExited, "a.0.1", 0, 1), "failed"),
    ],
)
def test_a_job_that_ends_during_a_move_leaves_nothing_behind(event, ending):
    it = back_to_spot_begun()
    it.happen(*event)
    it.advance(600)
    assert (it.workloads["a"].state, it.places("a"), it.state.nodes) == (ending, [ON_DEMAND], {})
