"""What ends a task, and what only interrupts it."""

import pytest

from burstlane.model.events import MemberExited, NodeDraining
from burstlane.policy.transitions.apply import apply
from tests.support.policy import HOUR, Rehearsal, burst, home

SPOT, ON_DEMAND = ("london", "spot"), ("london", "on-demand")


def on_spot(**spec):
    it = Rehearsal(pools={"home": home(gpus=0), "london": burst()})
    it.submit("a", **{"checkpoint": "auto"} | spec)
    return it


def test_a_reclaim_uses_up_no_retry_and_keeps_the_saved_work():
    it = on_spot(duration="1h")
    for _ in range(5):
        it.advance(600)
        it.happen(NodeDraining, next(iter(it.state.nodes)), "reclaimed")
    it.advance(600)
    assert it.places("a") == [SPOT] * 6
    assert it.workloads["a"].state == "succeeded"


def test_two_reclaims_without_progress_warn_and_leave_spot():
    it = on_spot()
    for number in (1, 2):
        it.happen(MemberExited, f"a.0.{number}", 0, 0, "reclaimed")
    assert it.places("a") == [SPOT, SPOT, ON_DEMAND]
    assert "saved nothing" in it.workloads["a"].warnings[0]
    assert it.why("a")[SPOT] == ("refused", "not-spot-safe")


def test_failures_use_up_retries():
    it = on_spot(retries=1)
    for number in (1, 2):
        it.happen(MemberExited, f"a.0.{number}", 0, 7)
    assert (it.workloads["a"].state, it.workloads["a"].exit_code) == ("failed", 7)


def test_a_late_or_repeated_report_changes_nothing():
    it = on_spot()
    it.happen(MemberExited, "a.0.1", 0, None, "lost")
    it.happen(MemberExited, "a.0.1", 0, 0)
    assert it.workloads["a"].state == "running"


def test_a_task_that_keeps_killing_its_node_fails_in_the_end():
    it = on_spot()
    for number in range(1, 11):
        it.happen(MemberExited, f"a.0.{number}", 0, None, "lost")
    assert it.workloads["a"].state == "failed"
    assert "lost 10 times" in it.workloads["a"].message


@pytest.mark.parametrize(("other", "state"), [("lost", "running"), ("peer", "failed")])
def test_a_member_that_crashes_because_its_peer_was_lost_is_no_failure(other, state):
    it = on_spot(nodes=2)
    apply(it.state, MemberExited(it.world.now, "a.0.1", 0, 1))
    it.happen(MemberExited, "a.0.1", 1, None, other)
    assert it.workloads["a"].state == state


def test_one_reclaim_restarts_the_gang_and_finished_shards_stay_finished():
    it = on_spot(nodes=2, shards=2)
    it.happen(MemberExited, "a.0.1", 0, 0)
    it.happen(MemberExited, "a.0.1", 1, 0)
    it.happen(NodeDraining, it.attempts["a.1.1"].slots[1].node, "reclaimed")
    it.advance(2 * HOUR)
    assert list(it.attempts) == ["a.0.1", "a.1.1", "a.1.2"]
    assert it.workloads["a"].state == "succeeded"
