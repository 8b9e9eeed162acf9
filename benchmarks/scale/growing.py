"""Ten times the tasks and nodes, through the real controller and database."""

import gc
import random
import tracemalloc

from benchmarks.scale.measuring import (
    NODES,
    WAITING,
    median,
    row,
    submissions,
    timed,
    verdict,
    world_of,
)

EVENTS = 20


def measure(tasks, nodes):
    """Taking the tasks in, a restart, the turns after one task has ended, and the state's MB."""
    with world_of(nodes) as world:
        draw = random.Random(0)
        world.inbox.append([*submissions(draw, 0, tasks)])

        def take_in():
            world.settle()
            world.clock.elapsed += 600  # The rented nodes boot.
            world.settle()

        def restart():
            world.restart()
            world.settle()

        intake = timed(take_in)
        state = world.controller.state
        assert len(state.tasks) == tasks and len(state.nodes) == nodes // 2
        del state
        restarting, turns = timed(restart), []
        for member in draw.sample(sorted(world.engine.running), EVENTS):
            world.clock.elapsed += 1
            world.engine.end(member, code=0)
            turns.append(timed(world.settle))
        return intake, restarting, median(turns), _state_mb(world)


def _state_mb(world):
    gc.collect()
    tracemalloc.start()
    world.restart()
    gc.collect()
    size = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return size / 1e6


def compare(*sizes):
    row("s of CPU (wall)", "take in, place", "restart", "one ends, ms", "state, MB")
    found = []
    for tasks, nodes in sizes:
        found.append(figures := measure(tasks, nodes))
        row(
            f"{tasks:,} tasks, {nodes:,} nodes",
            figures[0].s(),
            figures[1].s(),
            figures[2].ms(),
            f"{figures[3]:.1f}",
        )
    return found


def tenfold():
    measure(200, 40)  # What is done once in a process would flatter the ratios.
    small, large = compare((WAITING // 10, NODES // 10), (WAITING, NODES))
    for index, name in enumerate(("take in, place", "restart", "one ends")):
        verdict(name, large[index].cpu_s / small[index].cpu_s, 12, "x")
    verdict("memory", large[3] / small[3], 12, "x")


def beyond():
    compare((WAITING, NODES), (5 * WAITING, NODES), (WAITING, 2 * NODES))
