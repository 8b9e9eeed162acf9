"""What the parts share: the fleet, its jobs, a controller on a virtual clock, and a stopwatch."""

import gc
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from typing import NamedTuple

from burstlane.model import events
from burstlane.model.workload.spec import WorkloadSpec
from tests.support.policy import START
from tests.support.simulated import Simulation

NODES, WAITING, GPUS_EACH, TEAMS = 1_000, 10_000, 8, 10
BUDGET = {"budget": 10**8}


class Took(NamedTuple):
    cpu_s: float
    wall_s: float

    def ms(self):
        return f"{self.cpu_s * 1000:.1f} ({self.wall_s * 1000:.1f})"

    def s(self):
        return f"{self.cpu_s:.2f} ({self.wall_s:.2f})"


def timed(action, cpu_s=time.process_time):
    cpu_before, began = cpu_s(), time.perf_counter()
    action()
    return Took(cpu_s() - cpu_before, time.perf_counter() - began)


def median(times):
    return Took(*map(statistics.median, zip(*times, strict=True)))


def slowest_twentieth(times):
    return Took(*(statistics.quantiles(column, n=20)[-1] for column in zip(*times, strict=True)))


def row(name, *cells):
    print(f"{name:<36}" + "".join(f"{cell:>18}" for cell in cells), flush=True)


def verdict(what, value, most, unit):
    word = "met" if value <= most else "MISSED"
    print(f"  {what}: {value:.3g}{unit}, at most {most:g}{unit}: {word}", flush=True)


def config_of(nodes, top, team):
    """Half of the nodes are owned, and half can be rented."""
    shape = {"gpus": f"A100:{GPUS_EACH}", "cpus": 96}
    offer = shape | {"type": "x8", "on_demand": 24}
    pools = {
        "home": shape | {"engine": "local", "nodes": nodes // 2},
        "cloud": {"cloud": "sandbox", "max_gpus": nodes // 2 * GPUS_EACH, "offers": [offer]},
    }
    return {"pools": pools, "teams": {f"t{number}": team for number in range(TEAMS)}} | top


def submissions(draw, first, count, at=START, seconds=(3600, 4 * 3600, 12 * 3600), **keys):
    """Each task is a job of its own, which costs the most. `run` is for the pretend engine."""
    for number in range(first, first + count):
        takes = draw.choice(seconds)
        spec = {"run": str(takes), "duration": takes, "gpus": draw.choice([4, 8])}
        spec = WorkloadSpec.model_validate(spec | {"checkpoint": "auto"} | keys)
        team = f"t{draw.randrange(TEAMS)}"
        yield events.Submitted(at, events.Submission(f"j{number}", f"j{number}", team, spec, at))


class World(Simulation):
    """The real controller and SQLite, with a pretend engine and cloud."""

    def settle(self):
        """As `run`, without its checks."""
        for cloud in self.clouds.values():
            cloud.boot()
        while self.controller.step() == 0 or self.inbox.oldest():
            pass


@contextmanager
def world_of(nodes):
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, **config_of(nodes, BUDGET, BUDGET))
        with closing(world.database):
            yield world
