"""Some outcomes end a task, and others only interrupt it."""

import pytest

from burstlane.model.events import MemberExited, NodeDraining
from burstlane.policy.transitions.apply import apply
from tests.support.policy import HOUR, Rehearsal, burst, home

SPOT, ON_DEMAND = ("london", "spot"), ("london", "on-demand")


def on_spot(**spec):
    rehearsal = Rehearsal(pools={"home": home(gpus=0), "london": burst()})
    rehearsal.submit("a", **{"checkpoint": "auto"} | spec)
    return rehearsal


def test_a_reclaim_uses_up_no_retry_and_keeps_the_saved_work():
    rehearsal = on_spot(duration="1h")
    for _ in range(5):
        rehearsal.advance(600)
        rehearsal.happen(NodeDraining, next(iter(rehearsal.state.nodes)), "reclaimed")
    rehearsal.advance(600)
    assert rehearsal.places("a") == [SPOT] * 6
    assert rehearsal.workloads["a"].state == "succeeded"


def test_two_reclaims_without_progress_warn_and_leave_spot():
    rehearsal = on_spot()
    for number in (1, 2):
        rehearsal.happen(MemberExited, f"a.0.{number}", 0, 0, "reclaimed")
    assert rehearsal.places("a") == [SPOT, SPOT, ON_DEMAND]
    assert "saved nothing" in rehearsal.workloads["a"].warnings[0]
    assert rehearsal.why("a")[SPOT] == ("refused", "not-spot-safe")


def test_failures_use_up_retries():
    rehearsal = on_spot(retries=1)
    for number in (1, 2):
        rehearsal.happen(MemberExited, f"a.0.{number}", 0, 7)
    assert (rehearsal.workloads["a"].state, rehearsal.workloads["a"].exit_code) == ("failed", 7)


def test_a_late_or_repeated_report_changes_nothing():
    rehearsal = on_spot()
    rehearsal.happen(MemberExited, "a.0.1", 0, None, "lost")
    rehearsal.happen(MemberExited, "a.0.1", 0, 0)
    assert rehearsal.workloads["a"].state == "running"


def test_a_task_that_keeps_killing_its_node_fails_in_the_end():
    rehearsal = on_spot()
    for number in range(1, 11):
        rehearsal.happen(MemberExited, f"a.0.{number}", 0, None, "lost")
    assert rehearsal.workloads["a"].state == "failed"
    assert "lost 10 times" in rehearsal.workloads["a"].message


@pytest.mark.parametrize(("other", "state"), [("lost", "running"), ("peer", "failed")])
def test_a_member_that_crashes_because_its_peer_was_lost_is_no_failure(other, state):
    rehearsal = on_spot(nodes=2)
    apply(rehearsal.state, MemberExited(rehearsal.world.now, "a.0.1", 0, 1))
    rehearsal.happen(MemberExited, "a.0.1", 1, None, other)
    assert rehearsal.workloads["a"].state == state


def test_one_reclaim_restarts_the_gang_and_finished_shards_stay_finished():
    rehearsal = on_spot(nodes=2, shards=2)
    rehearsal.happen(MemberExited, "a.0.1", 0, 0)
    rehearsal.happen(MemberExited, "a.0.1", 1, 0)
    rehearsal.happen(NodeDraining, rehearsal.attempts["a.1.1"].slots[1].node, "reclaimed")
    rehearsal.advance(2 * HOUR)
    assert list(rehearsal.attempts) == ["a.0.1", "a.1.1", "a.1.2"]
    assert rehearsal.workloads["a"].state == "succeeded"
