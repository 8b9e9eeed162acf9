"""A native job whose request keeps changing is not rented for again and again."""

from burstlane.control.observe.native_jobs import NativeJobTracker
from burstlane.control.observe.native_records import KnownJobs, KnownTask
from burstlane.control.observe.native_submissions import request_of
from burstlane.model.native import BurstTerms, NativeJobLeft, NativeTasksSeen
from burstlane.model.survey import NativeJob


def queued(memory):
    return NativeJob("7", "train", "queued", 0, memory=memory, terms=BurstTerms(held=False))


def look(tracker, *, adopted_with, asks, placed="It bursts."):
    """Return the events of one look at a job that was adopted with one memory and asks another."""
    request = request_of(queued(adopted_with))
    task = KnownTask("w.0", "w", request, None, None, False, False, False, placed)
    known = KnownJobs({"7": True}, set(), {"7": task}, {}, {}, None, set())
    return list(tracker._follow_tasks(None, {"7": queued(asks)}, known, 0))


def change(tracker, memory, **keys):
    """Change the job, and return the events once it has been adopted again."""
    for _ in range(2):  # The controller may take more than one look to end the old task.
        [left] = look(tracker, adopted_with=memory, asks=memory + 1, **keys)
        assert isinstance(left, NativeJobLeft)
    return look(tracker, adopted_with=memory + 1, asks=memory + 1, placed=None)


def test_the_third_burst_that_a_change_calls_off_is_the_last():
    tracker = NativeJobTracker("home", None)
    assert change(tracker, 1) == change(tracker, 2) == []
    [seen] = change(tracker, 3)
    assert isinstance(seen, NativeTasksSeen)
    assert seen.standings[0].stays_home == "its request changed 3 times after it had been placed"


def test_a_job_that_is_only_waiting_may_be_changed_at_will():
    tracker = NativeJobTracker("home", None)
    assert not any(change(tracker, memory, placed=None) for memory in range(10))
