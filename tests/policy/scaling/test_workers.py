"""The worker scaler is run against a fluid model of a queue."""

from dataclasses import dataclass, field

import pytest

from burstlane.model.workload.queue_address import QueueReading
from burstlane.model.workload.queues import QueueSpec
from burstlane.policy.scaling.workers import WorkerMemory, WorkerSignals, scale_workers

STEP_S = 5


@dataclass
class Fleet:
    """A fluid model of a queue, and of the workers that the scaler asks for."""

    task_s: float = 10
    startup_s: float = 30
    reports: bool = True
    cooldown: float = 300
    waiting: float = 0
    done: float = 0
    now: float = 0
    ready_at: list = field(default_factory=list)
    counts: list = field(default_factory=list)
    memory: WorkerMemory = field(default_factory=WorkerMemory)

    @property
    def ready(self):
        return sum(at <= self.now for at in self.ready_at)

    def run(self, seconds, arrivals_per_s=0):
        for _ in range(seconds // STEP_S):
            self.waiting += arrivals_per_s * STEP_S
            finished = min(self.waiting, self.ready * STEP_S / self.task_s)
            self.waiting, self.done = self.waiting - finished, self.done + finished
            in_flight = round(finished * self.task_s / STEP_S)
            self.see(QueueReading(round(self.waiting), in_flight, None))

    def see(self, reading, **use):
        queue = QueueSpec(url="redis://cache", list="tasks", cooldown=self.cooldown)
        tasks = int(self.done) * self.reports
        signals = WorkerSignals(
            reading,
            len(self.ready_at),
            self.ready,
            self.startup_s,
            tasks,
            tasks * self.task_s,
            **use,
        )
        count, self.reason, self.memory = scale_workers(
            queue, self.memory, signals, 0, 100, self.now
        )
        self.ready_at = (self.ready_at + [self.now + self.startup_s] * count)[:count]
        self.counts.append(count)
        self.now += STEP_S
        return count


def test_the_first_message_wakes_one_worker():
    fleet = Fleet()
    assert [fleet.see(QueueReading(waiting, 0, None)) for waiting in (0, 1, 1)] == [0, 1, 1]


@pytest.mark.parametrize("reports", [True, False])
def test_a_backlog_goes_from_zero_to_many_to_zero(reports):
    fleet = Fleet(waiting=2000, reports=reports)
    fleet.run(900)
    assert fleet.waiting == 0 and max(fleet.counts) >= 30
    fleet.run(700)
    assert fleet.counts[-1] == 0


def test_a_backlog_of_quick_tasks_starts_nobody_else():
    fleet = Fleet(waiting=5000, task_s=0.002)
    fleet.run(300)
    assert (fleet.waiting, max(fleet.counts)) == (0, 1)


def test_steady_arrivals_settle_at_rate_times_task_time():
    fleet = Fleet()
    fleet.run(3600, arrivals_per_s=2)
    assert set(fleet.counts[-200:]) <= {20, 21} and fleet.waiting < 20


def test_old_messages_call_for_more_workers():
    def count(oldest_s):
        return Fleet(done=10, startup_s=0).see(QueueReading(60, 0, oldest_s))

    assert (count(0), count(45)) == (10, 40)


def test_s3_the_last_message_in_flight_keeps_its_worker():
    fleet = Fleet(cooldown=30, ready_at=[0])
    assert {fleet.see(QueueReading(0, 1, None)) for _ in range(120 // STEP_S)} == {1}
    assert [fleet.see(QueueReading(0, 0, None)) for _ in range(7)] == [1] * 6 + [0]


def test_s4_an_unreadable_queue_changes_nothing():
    fleet = Fleet(cooldown=30, ready_at=[0] * 4)
    fleet.see(QueueReading(0, 0, None))
    assert {fleet.see(None) for _ in range(360 // STEP_S)} == {4}
    assert "can't be read" in fleet.reason
    assert [fleet.see(QueueReading(0, 0, None)) for _ in range(7)] == [4] * 6 + [0]


def test_busy_cpus_stand_for_messages_in_flight_where_the_queue_does_not_tell():
    fleet = Fleet(cooldown=0, ready_at=[0] * 2)
    assert [fleet.see(QueueReading(0, None, None), cpu=cpu) for cpu in (0.9, 0.05)] == [2, 0]


@pytest.mark.parametrize(("memory", "count"), [(0.95, 4), (0.2, 1)])
def test_workers_short_of_memory_get_help_when_the_queue_grows(memory, count):
    fleet = Fleet(cooldown=0, ready_at=[0] * 3, done=100, task_s=0.1, now=1000)
    assert fleet.see(QueueReading(9, 1, None), memory=memory) == count


def test_a_backlog_behind_a_task_that_is_far_slower_than_the_last_gets_workers():
    queue = QueueSpec.model_validate({"url": "redis://cache", "stream": "tasks"})
    memory, counts = WorkerMemory(tasks=100, task_seconds=10, task_s=0.1), []
    for now in range(0, 120, 5):
        signals = WorkerSignals(QueueReading(5, 1, now), 1, 1, 30, tasks=100, task_seconds=10)
        count, _, memory = scale_workers(queue, memory, signals, 0, 20, now)
        counts.append(count)
    assert set(counts[:12]) == {1} and counts[-1] == 6
