"""These tests put the controller through the ways in which autoscalers have failed in the field."""

import pytest

from burstlane.model.errors import BurstlaneError
from burstlane.model.events import MemberMeasured
from burstlane.model.workload.queue_address import QueueReading
from tests.support.policy import burst, home
from tests.support.serving import QUEUE


def changes(world):
    return [message for message in world.audit() if " goes from " in message]


@pytest.mark.slow
def test_s1_a_load_on_a_boundary_does_not_flap(serving):
    world = serving()
    world.hand_in("chat", replicas={"min": 1, "max": 8}, concurrency=10)
    for turn in range(120):
        if turn == 60:  # The first ten minutes are the warm-up.
            before = len(changes(world))
        world.demand = 29 + 2 * (turn % 2)
        world.run(10, tick=10)
    assert len(changes(world)) - before <= 1 and 3 <= len(world.listed()) <= 5


def test_s2_a_replica_is_removed_only_when_its_long_reply_is_over(serving):
    world = serving()
    event = {"at": "2026-01-01T00:00Z", "duration": "20s", "replicas": 2}
    keys = {"drain": 60, "scaling": {"cooldown": 5}, "schedule": [event]}
    world.hand_in("chat", replicas={"min": 1, "max": 2}, **keys)
    world.streams = {"chat.0.1": 1, "chat.1.1": 1}
    world.run(20)
    assert (world.listed(), world.listed("draining")) == (["chat.0.1"], ["chat.1.1"])
    world.run(45)
    assert len(world.engine.running) == 2
    world.streams.clear()
    world.run(5)
    assert [running.attempt for running in world.engine.running] == ["chat.0.1"]


@pytest.mark.slow
def test_a_reply_that_never_ends_holds_a_replica_only_to_the_drain_limit(serving):
    world = serving()
    event = {"at": "2026-01-01T00:00Z", "duration": "20s", "replicas": 2}
    keys = {"drain": 20, "scaling": {"cooldown": 5}, "schedule": [event]}
    world.hand_in("chat", replicas={"min": 1, "max": 2}, **keys)
    world.streams = {"chat.1.1": 1}
    world.run(35)
    assert world.listed("draining") == ["chat.1.1"] and len(world.engine.running) == 2
    world.run(10)
    assert [attempt.outcome for attempt in world.attempts("chat")] == [None, "retired"]


@pytest.mark.slow
def test_s3_the_last_message_keeps_its_worker(serving, queue):
    world = serving()
    world.hand_in("agents", kind="worker", queue=QUEUE | {"cooldown": 30}, replicas={"max": 4})
    assert (world.workload("agents").state, world.live("agents")) == ("running", [])
    queue.reading = QueueReading(1, 0, 0)
    world.run(5)
    queue.reading = QueueReading(0, 1, None)
    world.run(120, tick=10)
    assert [attempt.phase for attempt in world.attempts("agents")] == ["running"]
    queue.reading = QueueReading(0, 0, None)
    world.run(45)
    assert [attempt.outcome for attempt in world.attempts("agents")] == ["retired"]
    assert world.workload("agents").state == "running"


@pytest.mark.slow
def test_s4_a_missing_signal_is_not_zero_load(serving):
    world = serving()
    keys = {"concurrency": 4, "scaling": {"cooldown": 30}}
    world.hand_in("chat", replicas={"min": 1, "max": 4}, **keys)
    world.demand = 16
    world.run(30)
    assert len(world.listed()) == 4
    world.gateway_up = False
    world.run(360, tick=30)
    assert len(world.listed()) == 4 and "gateway" in world.shown("chat")["warnings"][0]
    world.gateway_up, world.demand = True, 0
    world.run(60)
    assert len(world.listed()) == 1 and not world.shown("chat")["warnings"]


@pytest.mark.slow
def test_s4_a_queue_that_cannot_be_read_is_not_empty(serving, queue):
    world = serving()
    keys = {"queue": QUEUE | {"cooldown": 30, "task_time": 60}, "replicas": {"max": 4}}
    queue.reading = QueueReading(100, 4, 5)
    world.hand_in("agents", kind="worker", **keys)
    for fault in ("the query gave no series", "the query gave NaN", "HTTP 500"):
        queue.reading = BurstlaneError(fault)
        world.run(120, tick=30)
        assert len(world.live("agents")) == 4 and fault in world.shown("agents")["warnings"][0]
    queue.reading = QueueReading(0, 0, None)
    world.run(45)
    assert not world.live("agents") and not world.shown("agents")["warnings"]


@pytest.mark.slow
def test_s5_requests_held_in_a_cold_start_launch_no_needless_replicas(serving):
    world = serving(pools={"home": home(gpus=0), "london": burst()})
    world.hand_in("chat", replicas={"min": 0, "max": 8}, concurrency=10)
    world.load_s, world.arrival_rps = 60, 1
    while not world.listed():
        world.demand += 5
        world.run(5)
    assert world.demand >= 60
    while world.demand > 1:
        world.demand = max(world.demand - 9 * 5, 1)
        world.run(5)
    world.run(90, tick=10)
    assert len(world.attempts("chat")) <= 2
    assert world.workload("chat").scaling.loads_s[0] == 60


@pytest.mark.slow
def test_workers_wait_for_home_once_and_their_tasks_are_counted_once(serving, queue):
    world = serving(lanes=[{"name": "all", "pools": ["home", "london"], "max_wait": 60}])
    keys = {"queue": QUEUE | {"task_time": 60}, "replicas": {"max": 2}}
    world.hand_in("agents", kind="worker", **keys)
    world.run(120, tick=60)
    queue.reading = QueueReading(100, 0, 0)
    world.run(50, tick=10)
    assert world.markets("agents") == ["owned"]
    world.run(30, tick=10)
    assert world.markets("agents") == ["owned", "spot"]
    for tasks in (5, 5, 3, 7):  # Twice, and late.
        reading = MemberMeasured(world.clock.now(), "agents.0.1", tasks=tasks, task_seconds=tasks)
        world.inbox.append([reading])
    world.run()
    assert world.workload("agents").scaling.tasks_done == 7


@pytest.mark.slow
def test_an_idle_worker_goes_before_one_with_a_task_in_hand(serving, queue):
    world = serving()
    queue.reading = QueueReading(2, 0, 0)
    keys = {"queue": QUEUE | {"task_time": 600, "cooldown": 10}, "replicas": {"max": 2}}
    world.hand_in("agents", kind="worker", **keys)
    world.run(5)
    assert world.markets("agents") == ["owned", "spot"]
    world.inbox.append([MemberMeasured(world.clock.now(), "agents.1.1", busy=True)])
    queue.reading = QueueReading(0, 1, None)
    world.run(60, tick=10)
    assert world.markets("agents") == ["spot"]
