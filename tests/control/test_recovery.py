"""These tests restore a backup on a fake clock, after the world has moved on."""

import json
import time

import pytest

from burstlane.db import queries
from burstlane.db.backup import restore_backup, write_backup
from burstlane.db.location import locate
from burstlane.model.events import CancelRequested, ResumeRequested
from burstlane.policy.state import topics
from burstlane.policy.transitions.recovery import is_paused
from burstlane.storage.locations import open_store
from burstlane.supervisor.attempt.results import result_key
from tests.support.policy import HOUR, burst, home
from tests.support.simulated import Simulation


class World(Simulation):
    """This simulation can be backed up, restored and resumed."""

    def back_up(self):
        write_backup(locate(self.home), self.home.path / "backup")

    def restore(self):
        restore_backup(locate(self.home), self.home.path / "backup", replace=True)
        self.restart()

    def resume(self, force=False):
        self.tell(ResumeRequested, f"request-{self.clock.now()}-{force}", force)
        self.run(2, tick=1)

    @property
    def paused(self):
        return is_paused(self.controller.state)

    def leave_result(self, attempt, rank=0, members=1, **end):
        """Store an attempt's result, as a supervisor does."""
        reports = [{"number": 1, "at": self.clock.now() - HOUR, "kind": "started"}]
        reports += [{"number": 2, "at": self.clock.now(), "kind": "exit", **end}] if end else []
        result = {"pool": "home", "market": "owned", "node": "home-0", "gpus": 1}
        result |= {"members": members, "reports": reports}
        open_store(self.home.store).put(result_key(attempt, rank), json.dumps(result).encode())

    def outcomes(self, name):
        return [(attempt.number, attempt.outcome) for attempt in self.attempts(name)]


@pytest.fixture
def make(tmp_path, location, monkeypatch):
    def make(**config):
        world = World(tmp_path, **config)
        clock = type("time", (), vars(time) | {"time": world.clock.now})
        monkeypatch.setattr("burstlane.db.backup.time", clock)
        return world

    return make


@pytest.fixture
def world(make):
    return make()


@pytest.fixture
def at_home(make):
    return make(pools={"home": home(nodes=2, gpu_hour_cost=2)})


def test_a_lease_that_lapsed_on_the_record_is_renewed_and_its_work_goes_on(world):
    world.submit("train", takes=6 * HOUR, checkpoint="auto")
    world.run(60, tick=30)
    world.back_up()
    world.run(2 * HOUR, tick=600)
    world.restore()
    world.run(2 * HOUR, tick=600)
    (node,) = world.controller.state.nodes.values()
    assert world.paused and node.lease_end > world.clock.now()

    world.resume()
    world.run(3 * HOUR, tick=600)
    assert world.outcomes("train") == [(1, "succeeded")] and len(world.cloud.vms) == 1
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=50)


def test_later_machines_are_booked_once_swept_only_on_resume_and_their_names_not_reused(world):
    world.back_up()
    world.submit("over", takes=600)
    world.submit("running", takes=9 * HOUR)
    world.run(HOUR, tick=600)
    names = set(world.cloud.vms)
    world.restore()
    world.submit("new", takes=60)
    world.run(600, tick=60)
    assert set(world.cloud.vms) == names and len(world.cloud.live()) == 1
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=50)
    assert "burstlane resume" in world.workload("new").decision.summary

    world.resume()
    world.run(900, tick=60)
    assert world.workload("new").state == "succeeded"
    assert len(world.cloud.vms) == 3 and not world.cloud.live()
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=50)


def test_spend_after_the_backup_counts_against_the_budget(make):
    pools = {"home": home(gpus=0), "london": burst()}
    world = make(pools=pools, teams={"default": {"budget": 5}})
    world.back_up()
    world.submit("first", takes=HOUR, duration="1h", market="on-demand")
    world.run(2 * HOUR, tick=600)
    world.restore()
    world.submit("second", takes=HOUR, duration="1h", market="on-demand")
    world.resume()
    assert not world.paused and world.why("second")["london", "on-demand"] == "budget"


def test_it_stays_paused_while_a_cloud_cannot_be_listed_unless_forced(world):
    world.back_up()
    world.cloud.failing = True
    world.restore()
    world.resume()
    world.restart()
    assert world.paused
    with world.database.reading() as connection:
        assert queries.facts_on(connection, topics.RECOVERY)["source/london"]["error"]
    world.resume(force=True)
    assert not world.paused and any(
        "without having reconciled london" in message for message in world.audit()
    )


def test_queued_work_that_was_cancelled_after_the_backup_stays_cancelled(make):
    world = make(pools={"home": home()})
    for name in ("first", "unwanted", "wanted"):
        world.submit(name, takes=600)
    world.run()
    world.back_up()
    world.tell(CancelRequested, "unwanted")
    world.run()
    world.restore()
    world.resume()
    world.run(HOUR, tick=300)
    assert (world.workload("unwanted").state, world.outcomes("unwanted")) == ("cancelled", [])
    assert world.workload("wanted").state == "succeeded"


def test_trials_that_were_dropped_after_the_backup_stay_dropped_and_the_others_run(make):
    world = make(pools={"home": home()})
    world.submit("search", takes=600, sweep={"RATE": [1, 2, 3, 4]})
    world.run()
    world.back_up()
    world.leave_result("search.0.1", code=0, stopped="cancelled")
    for running_or_queued in (0, 3):
        world.tell(CancelRequested, "search", None, running_or_queued)
    world.run()
    world.restore()
    world.resume()
    world.run(HOUR, tick=300)
    assert world.workload("search").state == "succeeded"
    assert world.workload("search").ended_tasks == {"cancelled": 2, "succeeded": 2}


def test_a_cancellation_is_carried_out_while_paused(at_home):
    at_home.submit("train")
    at_home.run()
    at_home.back_up()
    at_home.restore()
    at_home.tell(CancelRequested, "train")
    at_home.run()
    assert at_home.paused and not at_home.engine.running


@pytest.mark.parametrize(
    ("end", "state", "outcome"),
    [
        ({"code": 0}, "succeeded", "succeeded"),
        ({"code": 3}, "failed", "failed"),
        ({"code": 0, "stopped": "cancelled"}, "cancelled", "cancelled"),
        ({"code": 0, "stopped": "reclaimed"}, "queued", "reclaimed"),
    ],
)
def test_an_attempt_that_the_backup_never_knew_counts(at_home, end, state, outcome):
    at_home.submit("train")
    at_home.run()
    at_home.back_up()
    at_home.clock.elapsed += 2 * HOUR
    at_home.leave_result("train.0.2", **end)
    at_home.restore()
    at_home.run(60, tick=20)  # Several looks, which must not count it twice.
    assert at_home.workload("train").state == state
    assert at_home.outcomes("train") == [(1, "lost"), (2, outcome)]
    assert at_home.booked() == 4_000_000  # An hour each


def test_a_gang_with_a_member_unheard_of_runs_again_under_a_new_number(at_home):
    at_home.submit("train", nodes=2)
    at_home.back_up()
    at_home.clock.elapsed += 2 * HOUR
    at_home.leave_result("train.0.4", members=2, code=0)
    at_home.restore()
    at_home.resume()
    assert at_home.outcomes("train") == [(5, None)]


def test_a_result_that_a_job_has_spoilt_holds_up_nothing(at_home):
    at_home.submit("train")
    at_home.back_up()
    open_store(at_home.home.store).put(result_key("train.0.1", 0), b"[]")
    at_home.restore()
    at_home.resume()
    assert not at_home.paused and any("can't be read" in message for message in at_home.audit())
