"""Running work comes home, goes back to spot or changes zone, and does not ping-pong."""

from dataclasses import replace

import pytest

from burstlane.model.events import CancelRequested, Checkpointed, MemberExited
from burstlane.policy.scheduler.decide import decide
from tests.support.policy import HOUR, Rehearsal, burst, home, offer
from tests.support.state import reloaded

HOME, SPOT, ON_DEMAND = ("home", "owned"), ("london", "spot"), ("london", "on-demand")
JOB = {"checkpoint": "auto", "duration": "10h", "takes": 10 * HOUR}


def home_busy_for(seconds, *offers, **pool):
    rehearsal = Rehearsal(pools={"home": home(), "london": burst(*offers, **pool)})
    rehearsal.submit("filler", takes=seconds)
    return rehearsal


def restock_spot(rehearsal):
    market = rehearsal.world.markets["london"]
    offers = tuple(each.model_copy(update={"spot_capacity": None}) for each in market.pool.offers)
    pool = market.pool.model_copy(update={"offers": offers})
    rehearsal.world.markets["london"] = replace(market, pool=pool)


def back_to_spot_begun():
    """Return a rehearsal whose job runs on on-demand, with a spot node booting for it."""
    rehearsal = home_busy_for(100 * HOUR, offer(spot_capacity=0), boot_time="5m")
    rehearsal.submit("a", **JOB)
    rehearsal.advance(HOUR)
    restock_spot(rehearsal)
    while len(rehearsal.state.nodes) < 2:
        rehearsal.advance(60)
    return rehearsal


def test_comes_home_with_its_progress_and_returns_its_node():
    rehearsal = home_busy_for(2 * HOUR)
    rehearsal.submit("a", **JOB)
    rehearsal.advance(2 * HOUR)
    assert rehearsal.places("a") == [SPOT, HOME]
    assert rehearsal.state.nodes == {}
    assert rehearsal.workloads["a"].decision.summary.startswith("It moves to home")
    rehearsal.advance(8 * HOUR)
    assert rehearsal.workloads["a"].state == "succeeded"
    assert rehearsal.spent() == pytest.approx(2)


@pytest.mark.parametrize(
    ("busy_s", "spec"),
    [(2 * HOUR, {"checkpoint": "none"}), (9.9 * HOUR, {}), (5, {"duration": 15, "takes": 15})],
)
def test_stays_without_a_checkpoint_or_near_its_end(busy_s, spec):
    rehearsal = home_busy_for(busy_s)
    rehearsal.submit("a", **JOB | spec)
    rehearsal.advance(11 * HOUR)
    assert len(rehearsal.places("a")) == 1


@pytest.mark.parametrize(("size", "places"), [(10**9, [SPOT, HOME]), (100 * 10**9, [SPOT])])
def test_comes_home_only_if_that_repays_the_checkpoints_egress(size, places):
    rehearsal = home_busy_for(2 * HOUR, egress_per_gb=0.09)
    rehearsal.submit("a", **JOB)
    rehearsal.happen(Checkpointed, "a.0.1", None, None, None, size)
    rehearsal.advance(3 * HOUR)
    assert rehearsal.places("a") == places


def test_one_free_gpu_brings_home_one_job_the_most_expensive():
    rehearsal = home_busy_for(2 * HOUR)
    rehearsal.submit("cheap", **JOB)
    rehearsal.submit("costly", **JOB, market="on-demand")
    rehearsal.advance(3 * HOUR)
    assert (rehearsal.places("cheap"), rehearsal.places("costly")) == ([SPOT], [ON_DEMAND, HOME])


def test_work_that_shares_a_node_stays_as_moving_would_save_nothing():
    rehearsal = home_busy_for(2 * HOUR, offer(gpus="A100:2", cpus=16))
    rehearsal.submit("a", **JOB, shards=2)
    rehearsal.advance(3 * HOUR)
    assert rehearsal.places("a") == [SPOT, SPOT]


@pytest.mark.parametrize("deadline", [None, "12h40m"])
def test_goes_back_to_spot_but_is_not_stopped_for_launches_that_are_refused(deadline):
    rehearsal = home_busy_for(100 * HOUR, offer(spot_capacity=0), boot_time="5m", cool_off="5m")
    rehearsal.submit("a", **JOB, deadline=deadline)
    rehearsal.advance(3 * HOUR)
    assert rehearsal.places("a") == [ON_DEMAND]
    assert rehearsal.why("a")[ON_DEMAND][0] == "chosen"
    restock_spot(rehearsal)
    rehearsal.advance(10 * HOUR)
    assert rehearsal.places("a") == [ON_DEMAND, SPOT]
    assert rehearsal.workloads["a"].state == "succeeded"


def test_leaves_spot_and_stays_away_when_its_checkpoints_are_too_far_apart_for_its_deadline():
    rehearsal = home_busy_for(100 * HOUR)
    rehearsal.submit("a", **JOB | {"checkpoint": "10m"}, deadline="13h")
    rehearsal.advance(600)
    rehearsal.happen(Checkpointed, "a.0.1")
    rehearsal.advance(8 * HOUR)
    assert rehearsal.places("a") == [SPOT, ON_DEMAND]


def test_moves_to_a_cheaper_region_within_its_tier_only():
    pools = {
        "home": home(gpus=0),
        "london": burst(offer(spot=0.5, spot_capacity=0)),
        "cardiff": burst(),
        "ohio": burst(offer(spot=0.1), country="US"),
    }
    rehearsal = Rehearsal(pools=pools)
    rehearsal.submit("a", **JOB, tier="uk-only")
    rehearsal.advance(HOUR)
    restock_spot(rehearsal)
    rehearsal.advance(11 * HOUR)
    assert rehearsal.places("a") == [("cardiff", "spot"), SPOT]


def test_a_move_in_progress_survives_a_restart_of_the_server():
    rehearsal = back_to_spot_begun()
    later = rehearsal.world.now + HOUR / 4
    assert decide(reloaded(rehearsal.state), later) == decide(rehearsal.state, later)


@pytest.mark.parametrize(
    ("event", "ending"),
    [
        ((CancelRequested, "a"), "cancelled"),
        ((MemberExited, "a.0.1", 0, 0), "succeeded"),
        ((MemberExited, "a.0.1", 0, 1), "failed"),
    ],
)
def test_a_job_that_ends_during_a_move_leaves_nothing_behind(event, ending):
    rehearsal = back_to_spot_begun()
    rehearsal.happen(*event)
    rehearsal.advance(600)
    assert (rehearsal.workloads["a"].state, rehearsal.places("a"), rehearsal.state.nodes) == (
        ending,
        [ON_DEMAND],
        {},
    )
