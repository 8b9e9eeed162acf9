"""The worker helper, in a process of its own as users run it."""

import json
import os
import signal
import subprocess
import sys

import pytest

from burstlane.model.workload.queues import QueueSpec
from burstlane.queues.adapters import open_queue
from tests.support.live import until

pytestmark = pytest.mark.queue

WORKER = """
import os, pathlib, time
from burstlane.queues import work

def handle(message):
    with open("tries", "ab") as tries:
        tries.write(message.body + b"\\n")
    if message.body == b"raises":
        raise ValueError("bad task")
    if message.body == b"kills":
        os._exit(9)
    while message.body == b"long" and not pathlib.Path("finish").exists():
        time.sleep(0.02)

work(handle)
"""
ASYNC_WORKER = """
import asyncio, multiprocessing, time
from burstlane.queues import work

async def handle(message):
    await asyncio.sleep(0)
    forking = multiprocessing.get_context("fork")
    began = forking.Event()
    child = forking.Process(target=lambda: (began.set(), time.sleep(20)))
    child.start()
    began.wait()
    child.terminate()
    child.join()
    with open("tries", "a") as tries:
        print(child.exitcode, file=tries)

work(handle)
"""
UNUSUAL_FAILURES = """
import asyncio, sys
from burstlane.queues import work

async def leave():
    sys.exit(3)

async def handle(message):
    kind = message.body.decode()
    if message.deliveries == 1 and kind != "good":
        if kind == "cancelled":
            task = asyncio.create_task(asyncio.sleep(9))
            task.cancel()
            await task
        if kind == "cancels-itself":
            asyncio.current_task().cancel()
        if kind == "exits":
            sys.exit(0)
        if kind == "task-exits":
            asyncio.create_task(leave())
        if kind == "group":
            raise BaseExceptionGroup("tasks", [asyncio.CancelledError()])
        await asyncio.sleep(0.2)
    with open("tries", "a") as tries:
        print(f"{kind}:{message.deliveries}", file=tries)

work(handle)
"""


class Workers:
    """Runs worker processes against one queue."""

    def __init__(self, producer, folder):
        spec = producer.spec | {"visibility": 2, "max_deliveries": 2}
        self.address, self.folder = QueueSpec.model_validate(spec).address(), folder
        self.queue, self.started = open_queue(self.address, producer.secret), []

    def start(self, worker=WORKER):
        env = {"BURSTLANE_QUEUE": self.address.as_json(), "BURSTLANE_TASKS_FILE": "tally"}
        command = [sys.executable, "-c", worker]
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=os.environ | env))
        return self.started[-1]

    def tries(self):
        file = self.folder / "tries"
        return file.read_text().split() if file.exists() else []

    def outstanding(self):
        reading = self.queue.read()
        return reading.waiting + reading.in_flight


@pytest.fixture
def workers(producer, tmp_path):
    workers = Workers(producer, tmp_path)
    yield workers
    for process in workers.started:
        process.kill()
        process.wait()


def test_a_long_task_stays_hidden_and_is_finished_on_sigterm(producer, workers, tmp_path):
    producer.send("long", "probe", "next")
    worker = workers.start()
    until(workers.tries)
    worker.send_signal(signal.SIGTERM)
    # The probe was taken later, so by its second delivery an unextended task would be back too.
    seen = []
    while seen.count(b"probe") < 2:
        seen.append(until(workers.queue.take).body)
    assert b"long" not in seen
    (tmp_path / "finish").touch()
    assert worker.wait(60) == 0
    assert (workers.tries(), workers.outstanding()) == (["long"], 2)
    assert json.loads((tmp_path / "tally").read_text())["tasks"] == 1


def test_poison_is_set_aside_whether_it_raises_or_kills(producer, workers):
    producer.send("raises", "good", "kills")
    workers.start()

    def drained():
        if workers.started[-1].poll() is not None:
            workers.start()
        return workers.outstanding() == 0

    until(drained)
    assert sorted(workers.tries()) == ["good", "kills", "kills", "raises", "raises"]
    assert sorted(producer.dead_letters()) == [b"kills", b"raises"]


@pytest.mark.parametrize("producer", ["list"], indirect=True)
def test_an_async_handler_is_awaited_and_can_end_a_process_that_it_forked(producer, workers):
    producer.send("first", "second")
    workers.start(ASYNC_WORKER)
    until(lambda: workers.outstanding() == 0)
    assert workers.tries() == [str(-signal.SIGTERM.value)] * 2


@pytest.mark.parametrize("producer", ["list"], indirect=True)
def test_a_cancellation_or_an_exit_fails_the_message_and_not_the_worker(producer, workers):
    failing = ["cancelled", "cancels-itself", "exits", "task-exits", "group"]
    producer.send(*failing, "good")
    worker = workers.start(UNUSUAL_FAILURES)
    until(lambda: workers.outstanding() == 0 or worker.poll() is not None)
    assert worker.poll() is None
    assert sorted(workers.tries()) == sorted(["good:1", *(f"{kind}:2" for kind in failing)])
    worker.terminate()
    assert worker.wait(60) == 0
