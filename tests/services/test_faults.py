"""This test mixes random load, updates, crashes, reclaims and restarts. `SEEDS=200` runs more."""

import os
import random

import pytest

from burstlane.model import events
from burstlane.model.workload.queue_address import QueueReading
from burstlane.policy.state.replicas import families, in_force, staying
from tests.support.policy import burst, home
from tests.support.serving import QUEUE
from tests.support.state import check_every_journal

pytestmark = pytest.mark.slow
MAX_GPUS = 4


def hand_in_service(world, dice):
    replicas = {"min": dice.randint(0, 2), "max": dice.randint(2, 5)}
    keys = {"market": dice.choice(["auto", "spot"]), "scaling": {"cooldown": 20}, "concurrency": 4}
    job = world.hand_in("chat", replicas=replicas, **keys)
    if dice.random() < 0.3:
        world.crashing.add(job.id)


def disturb(world, queue, dice):
    state, pick = world.controller.state, dice.random()
    if pick < 0.25:
        world.demand, world.load_s = dice.choice([0, 1, 10, 50]), dice.choice([0, 20])
        queue.reading = QueueReading(dice.choice([0, 0, 50]), 0, 0)
    elif pick < 0.37:
        hand_in_service(world, dice)
    elif pick < 0.42:
        keys = {"queue": QUEUE | {"task_time": 9, "cooldown": 20}, "replicas": {"max": 3}}
        world.hand_in("agents", kind="worker", **keys)
    elif pick < 0.52:
        name = f"job{dice.getrandbits(32)}"
        world.submit(name, takes=60, checkpoint=dice.choice(["auto", "none"]))
    elif pick < 0.62 and world.engine.running:
        world.engine.end(dice.choice(list(world.engine.running)), code=dice.choice([0, 1]))
    elif pick < 0.72 and state.nodes:
        world.tell(events.NodeDraining, dice.choice(sorted(state.nodes)), "reclaimed")
    elif pick < 0.76 and state.workloads.long_running:
        world.tell(events.CancelRequested, dice.choice(sorted(state.workloads.long_running)))
    elif pick < 0.9:
        world.restart()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
def test_it_always_settles_on_its_baseline_and_leaves_nothing(serving, queue, seed, monkeypatch):
    check_every_journal(monkeypatch.setattr)
    dice, london = random.Random(seed), burst(max_gpus=MAX_GPUS, idle_timeout=10, boot_time=10)
    world = serving(pools={"home": home(gpus="A100:2"), "london": london})
    hand_in_service(world, dice)
    for _ in range(40):
        disturb(world, queue, dice)
        world.run(dice.choice([1, 5, 20]), tick=10)
        assert len(world.cloud.live()) <= MAX_GPUS

    world.crashing.clear()
    world.demand, world.load_s, queue.reading = 0, 0, QueueReading(0, 0, None)
    world.run(900, tick=20)
    state = world.controller.state
    for family in families(state).values():
        assert len(family) == len(in_force(family)) == 1
        replicas = staying(state, *family)
        assert [(replica.ready, replica.market) for replica in replicas] == [
            (True, "owned")
        ] * family[0].job.spec.least_replicas
    assert not world.cloud.live()
    for name in list(state.workloads):
        world.tell(events.CancelRequested, name)
    world.run(30)
    assert not (state.workloads or state.tasks or world.engine.running or world.routes())
