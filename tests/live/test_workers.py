"""Workers follow a real queue from zero to many to zero."""

import pytest

from burstlane.clouds.sandbox.account import SandboxAccount
from tests.support.live import until
from tests.support.policy import burst, home
from tests.support.queues import REDIS_PASSWORD

pytestmark = pytest.mark.queue

TASKS, WAVE = 5000, 250
WORKER = """
import os, time
from burstlane.queues import work

def handle(message):
    time.sleep(0.01)
    while not os.path.exists(os.environ["DONE"]):
        time.sleep(0.05)
    with open(os.environ["DONE"], "a") as done:
        done.write(f"{message.body.decode()} {os.environ['BURSTLANE_POOL']}\\n")

work(handle)
"""


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("producer", ["stream", "sqs"], indirect=True)
def test_5000_tasks_with_workers_reclaimed_and_none_lost(producer, live):
    done = live.folder / "done"
    live.env["BURSTLANE_SECRET_QUEUE_PASSWORD"] = REDIS_PASSWORD
    live.up(pools={"home": home(), "london": burst(max_gpus=3, idle_timeout="1s", notice="1s")})
    queue = producer.spec | {"poll": 0.5, "max_age": 1, "cooldown": 8, "visibility": 10}
    spec = {"kind": "worker", "gpus": 1, "market": "spot", "queue": queue, "replicas": {"max": 4}}
    live.submit("drain", "python worker.py", {"worker.py": WORKER}, env={"DONE": str(done)}, **spec)

    def finished():
        return [line.split() for line in done.read_text().splitlines()]

    def running():
        return [attempt for attempt in live.attempts("drain") if not attempt["ended"]]

    def rented():
        return [
            attempt
            for attempt in running()
            if attempt["market"] == "spot" and attempt["state"] == "running"
        ]

    until(lambda: "nothing waits" in live.command("why", "drain").stdout)
    assert live.attempts("drain") == []
    most = 0
    # In waves, because each of moto's replies takes time in proportion to the backlog.
    for sent in range(0, TASKS, WAVE):
        producer.send(*map(str, range(sent, sent + WAVE)))
        if not sent:
            # Nothing gets done until there are many, whatever the machine's speed.
            until(lambda: len(rented()) == 3, timeout=180)
            done.touch()
        if sent in (1500, 2500, 3500):
            SandboxAccount(live.home).reclaim(until(rented)[-1]["node"])
        until(lambda sent=sent: len(finished()) >= sent, timeout=120)
        most = max(most, len(running()))
    until(lambda: len({task[0] for task in finished()}) == TASKS, timeout=120)
    until(lambda: not running() and not live.client.nodes(), timeout=120)

    assert {int(task[0]) for task in finished()} == set(range(TASKS))
    assert most >= 3 and {task[1] for task in finished()} == {"home", "london"}
    assert sum(attempt["state"] == "reclaimed" for attempt in live.attempts("drain")) >= 2
    producer.send("again")
    until(lambda: finished()[-1][0] == "again")
