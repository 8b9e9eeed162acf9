"""These tests restore a backup while a service is live."""

import time

import pytest

from burstlane.db.backup import restore_backup, write_backup
from burstlane.db.location import locate
from burstlane.model.events import CancelRequested, ResumeRequested
from burstlane.policy.transitions.recovery import is_paused

pytestmark = pytest.mark.slow
SMALL = {"replicas": {"min": 1, "max": 3}, "concurrency": 4, "scaling": {"cooldown": 30}}


@pytest.fixture
def world(serving, monkeypatch):
    world = serving()
    clock = type("time", (), vars(time) | {"time": world.clock.now})
    monkeypatch.setattr("burstlane.db.backup.time", clock)
    world.hand_in("chat", **SMALL)
    return world


def back_up(world):
    write_backup(locate(world.home), world.home.path / "backup")


def restore(world):
    restore_backup(locate(world.home), world.home.path / "backup", replace=True)
    world.restart()


def resume(world):
    world.tell(ResumeRequested, "request", False)
    world.run(2, tick=1)
    assert not is_paused(world.controller.state)


def test_the_baseline_serves_on_and_overflow_that_the_backup_never_knew_is_replaced(world):
    back_up(world)
    world.demand = 40
    world.run(60, tick=10)
    forgotten, machines = set(world.listed()) - {"chat.0.1"}, set(world.cloud.vms)
    assert len(forgotten) == 2
    restore(world)
    world.run(60, tick=10)
    assert world.listed() == ["chat.0.1"] and set(world.cloud.vms) == machines

    resume(world)
    world.run(120, tick=20)
    assert len(world.listed()) == len(world.cloud.live()) + 1 == 3
    assert not forgotten & set(world.listed())
    world.demand = 0
    world.run(120, tick=20)
    assert world.listed() == ["chat.0.1"] and not world.cloud.live()
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=50)


def test_overflow_that_has_gone_since_the_backup_is_dropped(world):
    world.demand = 40
    world.run(60, tick=10)
    back_up(world)
    world.demand = 0
    world.run(120, tick=20)
    assert not world.cloud.live()
    restore(world)
    resume(world)
    world.run(120, tick=20)
    assert world.listed() == ["chat.0.1"] and not world.cloud.live()
    assert world.booked() == pytest.approx(world.cloud.bill(), abs=50)


def test_a_service_can_be_cancelled_before_resuming(world):
    back_up(world)
    restore(world)
    world.tell(CancelRequested, "chat")
    world.run(20)
    assert is_paused(world.controller.state) and not world.engine.running
    assert [attempt.stop_reason for attempt in world.attempts("chat")] == ["cancelled"]
