"""`ps` and a restart, with the real command and a real server on SQLite."""

import json
import os
import random
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from benchmarks.scale.measuring import (
    BUDGET,
    TEAMS,
    WAITING,
    World,
    config_of,
    median,
    row,
    submissions,
    timed,
    verdict,
)
from burstlane.model.limits import MAX_WORKLOADS_PER_FILE
from tests.support.live import Live, until

JOBS, REPEATS = 1_000, 7
SLEEPER = {"run": "sleep 3600", "gpus": 1, "cpus": 1}
CONFIG = {
    "pools": {
        "home": {"engine": "local", "gpus": "A100:1", "cpus": 4},
        "spare": {"engine": "local", "gpus": 0, "cpus": 1},  # for the job that shows it is back
    },
    "teams": {f"t{number}": BUDGET for number in range(TEAMS)},
}


@contextmanager
def installation():
    with tempfile.TemporaryDirectory() as folder, closing(Live(Path(folder))) as live:
        for name in [
            key for key in live.env if key.startswith("BURSTLANE_") and key[10:] != "HOME"
        ]:
            del live.env[name]
        yield live


def cpu_s(live):
    """Of the server, and of the commands that have ended."""
    return sum(psutil.Process(live.pid).cpu_times()[:2]) + sum(os.times()[2:4])


def ps(live, lines, *flags):
    def once():
        assert len(live.command("ps", *flags).stdout.splitlines()) == lines + 1

    return median(timed(once, lambda: cpu_s(live)) for _ in range(REPEATS if lines <= JOBS else 1))


def queue_up(live, first, last):
    file = live.folder / "jobs/many.yaml"
    file.parent.mkdir(exist_ok=True)
    for start in range(first, last, MAX_WORKLOADS_PER_FILE):
        numbers = range(start, min(start + MAX_WORKLOADS_PER_FILE, last))
        jobs = ({"name": f"j{number}", "team": f"t{number % TEAMS}"} for number in numbers)
        file.write_text("\n---\n".join(json.dumps(job | SLEEPER) for job in jobs))
        live.client.submit(file)
    until(lambda: live.client.workload(f"j{last - 1}")["message"] or last == 1)


def restart(live):
    """From SIGKILL until a job that is submitted then has run. Also the server's MB."""
    server = psutil.Process(live.pid)
    live.kill_server()
    until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)

    def come_back():
        live.up()
        live.wait(live.client.submit({"team": "t0", "run": "true", "cpus": 0.1})["id"])

    took = timed(come_back, lambda: sum(os.times()[2:4]))
    server = psutil.Process(live.pid)
    used_s = took.cpu_s + sum(server.cpu_times()[:2])
    return took._replace(cpu_s=used_s), server.memory_info().rss / 1e6


def finish_jobs(live):
    """On a virtual clock, in the same home, since a thousand real ones would take minutes."""
    world = World(live.home, **config_of(200, BUDGET, BUDGET))
    with closing(world.database):
        world.inbox.append([*submissions(random.Random(0), 0, JOBS, seconds=[60])])
        world.settle()
        while world.controller.state.workloads or world.controller.state.nodes:
            world.clock.elapsed += 120
            world.settle()


def main():
    row("s of CPU (wall)", "ps", "restart", "server, MB")
    found = {}
    with installation() as live:
        live.up(**CONFIG)
        for before, count in (0, 1), (1, JOBS), (JOBS, WAITING):
            queue_up(live, before, count)
            listing, (back, megabytes) = found[count] = ps(live, count), restart(live)
            name = f"{count:,} live jobs" if before else "1 live job (baseline)"
            row(name, listing.s(), back.s(), f"{megabytes:.0f}")
    with installation() as live:
        live.home.mkdir()
        finish_jobs(live)
        ended = ps(live.up(**CONFIG), JOBS, "--all")
        row(f"{JOBS:,} ended jobs, ps --all", ended.s())
    verdict("ps, wall", max(found[JOBS][0].wall_s, ended.wall_s), 0.5, " s")
    verdict("restart, wall", found[WAITING][1][0].wall_s, 10, " s")
