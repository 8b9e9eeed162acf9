"""The backlog counts tasks, and a wait is counted from when it began."""

from burstlane.model.events import MemberExited
from burstlane.policy.views.waiting import backlog
from tests.support.policy import HOUR, START, Rehearsal, home


def test_an_interrupted_job_has_waited_since_its_interruption():
    rehearsal = Rehearsal(pools={"home": home()})
    rehearsal.submit("old", takes=9 * HOUR, checkpoint="auto")
    rehearsal.advance(HOUR)
    rehearsal.submit("pushy", priority=9, latency="critical")
    rehearsal.happen(MemberExited, "old.0.1", 0, None, "preempted")
    (waiting,) = backlog(rehearsal.state, None, 10).oldest
    assert (waiting.name, waiting.ready_at) == ("old", START)
    assert waiting.since([rehearsal.attempts["old.0.1"]]) == START + HOUR


def test_trials_that_max_parallel_holds_back_wait_too():
    rehearsal = Rehearsal(pools={"home": home(gpus="A100:4")})
    rehearsal.submit("sweep", sweep={"SEED": list(range(10))}, max_parallel=2)
    found = backlog(rehearsal.state, None, 10)
    assert (found.tasks, found.workloads) == (8, 1)
    assert "max_parallel" in found.oldest[0].reason
    assert backlog(rehearsal.state, ["another"], 10).tasks == 0
