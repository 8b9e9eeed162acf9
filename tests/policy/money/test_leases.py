"""Budgets, leases and the ledger."""

import pytest

from burstlane.model.events import MemberExited, NodeDraining
from tests.support.policy import HOUR, START, Rehearsal, burst, home, offer

SPOT, ON_DEMAND = ("london", "spot"), ("london", "on-demand")


def cloud_only(*offers, budget=None, start=START, **pool):
    pools = {"home": home(gpus=0), "london": burst(*offers, **{"idle_timeout": 0} | pool)}
    return Rehearsal(start, pools=pools, teams={"x": {"budget": budget}})


@pytest.mark.parametrize(("price", "duration"), [(10, "1h"), (60, "10m"), (2, "5h")])
@pytest.mark.parametrize("checkpoint", ["none", "auto"])
def test_m6_launches_in_progress_count_against_the_budget(price, duration, checkpoint):
    rehearsal = cloud_only(offer(on_demand=price, spot=None), budget=30)
    for name in "abcde":
        rehearsal.submit(name, duration=duration, checkpoint=checkpoint)
    assert [name for name in "abcde" if rehearsal.places(name)] == ["a", "b", "c"]
    assert rehearsal.why("d")[ON_DEMAND] == rehearsal.why("e")[ON_DEMAND] == ("refused", "budget")


def test_a_cheap_job_passes_one_that_the_budget_cannot_cover():
    rehearsal = cloud_only(budget=10)
    rehearsal.submit("expensive", duration="10h")
    rehearsal.submit("cheap", duration="1h")
    assert (rehearsal.places("expensive"), rehearsal.places("cheap")) == ([], [ON_DEMAND])


def test_work_that_overruns_is_stopped_inside_the_budget_and_resumes_next_month():
    rehearsal = cloud_only(offer(spot=None), budget=10)
    rehearsal.submit("a", duration="1h", checkpoint="auto", takes=5 * HOUR)
    rehearsal.advance(10 * HOUR)
    assert 9.5 < rehearsal.spent() <= 10
    assert rehearsal.attempts["a.0.1"].outcome == "lease"
    assert rehearsal.why("a")[ON_DEMAND] == ("refused", "budget")
    rehearsal.advance(31 * 24 * HOUR)
    assert rehearsal.workloads["a"].state == "succeeded"


@pytest.mark.parametrize(("spec", "hours"), [({"checkpoint": "auto"}, 1), ({}, 15)])
def test_lease_length_and_renewal_at_half_time(spec, hours):
    rehearsal = cloud_only(offer(spot=None))
    rehearsal.submit("a", duration="10h", takes=10 * HOUR, **spec)
    (node,) = rehearsal.nodes.values()
    assert node.lease_end == START + hours * HOUR
    rehearsal.advance(hours * HOUR / 2 - 1)
    assert node.lease_end == START + hours * HOUR
    rehearsal.advance(10 * HOUR)
    assert rehearsal.places("a") == [ON_DEMAND]
    assert rehearsal.spent() == pytest.approx(30, abs=1e-4)


def test_m1_each_market_is_charged_at_its_own_price():
    rehearsal = cloud_only(offer(spot=1, on_demand=4, spot_capacity=1), notice=0)
    rehearsal.submit("a", checkpoint="auto", duration="3h", takes=3 * HOUR)
    rehearsal.advance(2 * HOUR)
    rehearsal.world._running["london/spot/a100x1/a"] += 1  # somebody else takes the last one
    rehearsal.happen(NodeDraining, next(iter(rehearsal.nodes)), "reclaimed")
    rehearsal.advance(2 * HOUR)
    assert rehearsal.places("a") == [SPOT, ON_DEMAND]
    assert rehearsal.spent() == pytest.approx(6, abs=1e-4)


def test_m2_the_idle_part_of_a_node_is_on_the_bill():
    rehearsal = cloud_only(
        offer(gpus="A100:4", cpus=32, on_demand=8), idle_timeout="1h", lease="3h"
    )
    rehearsal.submit("a", takes=HOUR)
    rehearsal.advance(5 * HOUR)
    assert (rehearsal.spent(), rehearsal.workloads["a"].cost / 1e6) == (16, 2)


def test_m3_a_rental_is_split_at_the_end_of_the_month():
    rehearsal = cloud_only(offer(on_demand=2), start=START + (31 * 24 - 1) * HOUR)
    rehearsal.submit("a", duration="3h", takes=3 * HOUR)
    rehearsal.advance(4 * HOUR)
    assert (rehearsal.spent(month="2026-01"), rehearsal.spent(month="2026-02")) == pytest.approx(
        (2, 4)
    )


def test_every_allocation_and_release_has_a_ledger_row_and_an_audit_row_with_its_team():
    rehearsal = cloud_only()
    rehearsal.submit("a", takes=60)
    rehearsal.advance(HOUR)
    rows = [
        (row.kind, row.team, bool(row.node)) for row in rehearsal.ledger if row.kind != "rental"
    ]
    assert sorted(rows) == [(k, "x", n) for k in ("allocate", "release") for n in (False, True)]
    assert {"rent", "allocate", "release", "return"} <= {
        a.action for a in rehearsal.audit if a.team == "x"
    }
    assert next(iter(rehearsal.nodes.values())).tags.items() >= {
        ("environment", "burst"),
        ("workload_type", "training"),
        ("team", "x"),
        ("job", "a"),
        ("checkpoint", "checkpoints/a.0"),
    }


def test_work_that_cannot_checkpoint_is_not_drained_while_the_budget_lets_it_finish():
    rehearsal = cloud_only(offer(on_demand=3600, spot=None), budget=23, boot_time=1)
    rehearsal.submit("a", duration="20s", takes=20.5)
    rehearsal.advance(60)
    assert (rehearsal.workloads["a"].state, rehearsal.places("a")) == ("succeeded", [ON_DEMAND])


def test_a_lease_that_ran_out_in_vain_is_followed_by_a_longer_one():
    rehearsal = cloud_only(lease="1m")
    rehearsal.submit("a")
    for number in (1, 2):
        rehearsal.happen(MemberExited, f"a.0.{number}", 0, 143, "lease")
    assert [node.lease_end - node.rented_at for node in rehearsal.nodes.values()] == [60, 120, 240]
    assert "lease ran out" in rehearsal.workloads["a"].warnings[0]
