"""These tests run random work and faults on two clusters and a local pool, by repeatable seeds."""

import random

import pytest

from burstlane.model import events
from tests.support.clusters import ClusterSimulation, cluster, joining
from tests.support.policy import home

POOLS = {
    "home": cluster(max_queued=3),
    "other": cluster(),
    "desk": home(),
    "london": joining(boot_time=20, idle_timeout=20),
}


def stir(world, chance, step):
    engine = chance.choice(list(world.clusters.values()))
    takes, state = chance.choice([5, 40, 200]), world.controller.state
    match chance.choice(
        ["ours"] * 4 + ["theirs"] * 2 + ["held", "cancel", "lose", "outage", "stall", "crash"]
    ):
        case "ours":
            shape = chance.choice([{}, {"shards": 3}, {"nodes": 2}, {"gpus": 2}])
            saving = chance.choice([{}, {"checkpoint": "auto", "duration": takes}])
            world.submit(f"w{step}", takes, **shape | saving)
        case "theirs":
            engine.submit(f"t{step}", takes=takes, size=chance.choice([1, 2]))
        case "held":
            engine.submit(f"h{step}", 1, takes, keys={}, held=True)
        case "cancel" if state.workloads:
            oldest_first = sorted(state.workloads.values(), key=lambda workload: workload.sequence)
            world.tell(events.CancelRequested, chance.choice(oldest_first).job.id)
        case "lose":
            engine.lose(chance.choice([*engine.nodes, *engine.rented]))
        case "outage":
            engine.down = chance.random() < 0.5
        case "stall":
            engine.frozen = chance.random() < 0.5
        case "crash":
            world.restart()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_everything_ends_and_nothing_is_left_behind(tmp_path, seed):
    chance = random.Random(seed)
    lanes = [{"name": "all", "pools": list(POOLS), "max_wait": chance.choice([0, 30])}]
    teams = {"default": {"gpu_quota": chance.choice([6, None])}}
    world = ClusterSimulation(tmp_path, nodes=2, pools=POOLS, lanes=lanes, teams=teams)
    world.run()
    for step in range(60):
        stir(world, chance, step)
        world.run(chance.choice([0, 5, 15]))
        quota = teams["default"]["gpu_quota"]
        assert quota is None or world.controller.state.attempts.gpus_by_team["default"] <= quota

    for engine in world.clusters.values():
        engine.down = engine.frozen = False
    for _ in range(30):
        world.run(150, tick=10)
        state = world.controller.state
        if not (left := (state.workloads or state.tickets or state.nodes or world.cloud.live())):
            break
    world.run(30)
    assert not left
    for engine in world.clusters.values():
        assert not engine.rented
        assert not [job for job in engine.jobs if not job.ending and (job.order or job.held)]
    assert not [line for line in world.audit() if line.endswith(" failed")]
