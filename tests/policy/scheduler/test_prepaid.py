"""Reservations count in placement, leases and the books, and pools without prices say so."""

from dataclasses import replace

import pytest

from burstlane.model.config.config import Config
from burstlane.model.events import OffersChanged, Submission
from burstlane.model.fleet import Fleet, Offer, Prepaid, Shape
from burstlane.model.gpus import Gpus
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.scheduler.admission import NeverRunsError, admit
from tests.support.policy import HOUR, START, Rehearsal, burst, home, offer
from tests.support.pools import passing_for

RESERVED = "on-demand"
SAVES = {"checkpoint": "auto", "duration": "4h"}


def with_reservation(nodes=1, ends_at=None, sold=None, **config):
    rehearsal = Rehearsal(pools={"home": home(gpus=0), "london": burst(sold or offer())}, **config)
    reserve(rehearsal, nodes, ends_at)
    return rehearsal


def reserve(rehearsal, nodes, ends_at):
    market = [listed for listed in rehearsal.state.fleet.offers["london"] if not listed.prepaid]
    prepaid = replace(market[0], market=RESERVED, price=0, ceiling=0)
    prepaid = replace(prepaid, prepaid=Prepaid("cr-1", nodes, ends_at))
    rehearsal.happen(OffersChanged, "london", (*market, prepaid))


def ran_on(rehearsal, name):
    attempts = (attempt for attempt in rehearsal.attempts.values() if attempt.workload == name)
    offers = (rehearsal.nodes[attempt.slots[0].node].offer for attempt in attempts)
    return ["prepaid" if listed.prepaid else listed.market for listed in offers]


@pytest.mark.parametrize("spec", [{}, {"market": "spot"}, {"deadline": "100h"}])
def test_a_reservation_goes_before_spot_up_to_its_size_and_costs_nothing(spec):
    rehearsal = with_reservation(nodes=2)
    for name in "abc":
        rehearsal.submit(name, run_now=False, **SAVES, **spec)
    rehearsal.advance(0)
    assert [ran_on(rehearsal, name) for name in "abc"] == [["prepaid"], ["prepaid"], ["spot"]]
    assert "cr-1 is paid for" in rehearsal.option("a", "london", RESERVED).detail
    rehearsal.advance(2 * HOUR)
    assert rehearsal.spent(market=RESERVED) == 0 < rehearsal.spent(market="spot")


def test_a_reservation_goes_before_an_idle_node_that_costs_money():
    rehearsal = with_reservation()
    for name in "ab":
        rehearsal.submit(name, takes=60, **SAVES)
    rehearsal.advance(61)
    rehearsal.submit("c", **SAVES)
    assert [ran_on(rehearsal, name) for name in "bc"] == [["spot"], ["prepaid"]]


def test_a_reservation_needs_no_budget():
    rehearsal = with_reservation(teams={"vision": {"budget": 0}})
    rehearsal.submit("a", takes=3 * HOUR, **SAVES)
    rehearsal.advance(4 * HOUR)
    assert (ran_on(rehearsal, "a"), rehearsal.workloads["a"].state) == (["prepaid"], "succeeded")


def test_a_gang_falls_back_to_spot_when_the_reservation_is_too_small():
    rehearsal = with_reservation()
    rehearsal.submit("gang", nodes=2, **SAVES)
    assert ran_on(rehearsal, "gang") == ["spot"]


@pytest.mark.parametrize(
    ("extended_to_h", "places"), [(2.5, ["prepaid", "spot"]), (9, ["prepaid"])]
)
def test_a_node_drains_before_its_reservation_ends(extended_to_h, places):
    rehearsal, end = with_reservation(ends_at=START + 2.5 * HOUR), START + extended_to_h * HOUR
    rehearsal.submit("a", takes=4 * HOUR, **SAVES)
    rehearsal.advance(HOUR)
    reserve(rehearsal, 1, end)
    rehearsal.advance(5 * HOUR)
    assert (ran_on(rehearsal, "a"), rehearsal.workloads["a"].state) == (places, "succeeded")
    (node,) = (node for node in rehearsal.nodes.values() if node.offer.prepaid)
    assert node.ended_at <= node.lease_end <= end


def test_work_that_cannot_be_stopped_does_not_start_on_a_reservation_that_ends_first():
    rehearsal = with_reservation(nodes=2, ends_at=START + 2 * HOUR)
    rehearsal.submit("long", duration="3h")
    rehearsal.submit("short", duration="1h")
    assert ran_on(rehearsal, "long") + ran_on(rehearsal, "short") == ["on-demand", "prepaid"]


def test_renting_beside_a_reservation_that_was_refused_raises_an_alert():
    rehearsal = with_reservation(sold=offer(capacity=0, spot_capacity=1))
    rehearsal.submit("a", **SAVES)
    assert ran_on(rehearsal, "a")[-1] == "spot"
    (alert,) = (entry for entry in rehearsal.audit if entry.action == "alert")
    assert "Reservation cr-1 can't be used" in alert.message


@pytest.mark.parametrize(
    ("types", "markets", "words"),
    [
        (
            [],
            [],
            "no spot price is known for GPU types, CPU types in the pool's zones of us-west-1",
        ),
        ([], ["spot"], "no on-demand price is known for GPU types"),
        (["g5.*", "p5.*"], ["spot"], r"no on-demand price is known for g5\.\*, p5\.\* in"),
    ],
)
def test_work_that_is_refused_for_want_of_a_price_is_told_so(types, markets, words):
    pool = {"cloud": "aws", "region": "us-west-1", "max_gpus": 8, "types": types}
    config = Config.model_validate({"pools": {"home": home(gpus=0), "west": pool}})
    shape = Shape.of(Gpus(1, "A10G"), None, 8, 10**10, 10**11)
    offers = tuple(Offer("west", "g5.2xlarge", "a", market, 1, shape, 0) for market in markets)
    spec = WorkloadSpec.model_validate({"run": "true", "gpus": 1, "name": "a"})
    job = Submission("a", "a", next(iter(config.team_names)), spec, START)
    with pytest.raises(NeverRunsError, match=f"{words}.*offers --refresh"):
        admit(Fleet(config, {"home": ()}, {"west": offers}), job)


def test_why_names_a_missing_price_beside_what_is_sold_out():
    rehearsal = Rehearsal(pools={"home": home(gpus=0), "london": burst(offer(capacity=0))})
    fleet = rehearsal.state.fleet
    real = {"region": "eu-west-2", "types": [offer()["type"], "g6.xlarge"]}
    fleet.config.pools["london"] = passing_for(fleet.config.pools["london"], "aws", **real)
    rehearsal.submit("a", market="on-demand")
    rehearsal.advance(5)
    detail = rehearsal.option("a", "london", "on-demand").detail
    assert "no on-demand price is known for g6.xlarge" in detail
