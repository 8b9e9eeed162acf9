"""Memory under steady churn, beside that of a server or a controller that has no work."""

import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.scale.measuring import row, submissions, world_of
from burstlane.client import Client
from burstlane.policy.state import topics

OFFER = {"type": "a100x1", "gpus": "A100:1", "cpus": 4, "on_demand": 3, "spot": 1}
CLOUD = {"cloud": "sandbox", "joins": "home", "max_gpus": 2, "offers": [OFFER]}
CONFIG = {
    "pools": {
        "home": {"engine": "local", "gpus": "A100:1", "gpu_hour_cost": 1},
        "cloud": CLOUD | {"boot_time": "1s", "idle_timeout": "1s"},
    },
    "lanes": [{"name": "default", "pools": ["home", "cloud"], "max_wait": "1s"}],
    "teams": {"red": {"budget": 10_000}, "blue": {"budget": 10_000}},
}
ROUND_S = 10
SAMPLE_S = 60


@contextmanager
def server(folder):
    folder.mkdir()
    (folder / "burstlane.yaml").write_text(json.dumps(CONFIG))
    env = {key: value for key, value in os.environ.items() if key != "BURSTLANE_URL"}
    env["BURSTLANE_HOME"] = str(folder / "home")

    def burstlane(*words):
        command = [sys.executable, "-m", "burstlane", *words]
        subprocess.run(command, check=True, cwd=folder, env=env, capture_output=True)

    burstlane("up")
    try:
        with Client(home=folder / "home") as client:
            yield client, psutil.Process(client.server()["pid"])
    finally:
        burstlane("down", "--cancel")


def one_round(client, code, number):
    """One job fills home, one bursts and writes an output, one fails, and one is cancelled."""
    (code / "round.txt").write_text(str(number))

    def submit(name, run, **keys):
        job = {"name": f"{name}-{number}", "team": "red", "gpus": 1, "run": run} | keys
        return client.submit(job, folder=code)["id"]

    jobs = [submit("home", "seq 1000; sleep 4")]
    jobs += [submit("burst", "cp round.txt $BURSTLANE_OUTPUT_DIR", team="blue", duration="2s")]
    jobs += [submit("fails", "exit 1", after=[jobs[0]], retries=0)]
    jobs += [submit("cancelled", "true", after=[jobs[0]])]
    client.cancel(jobs[-1])
    client.workloads()
    client.why(jobs[1])
    ended = [client.wait(job, timeout=600) for job in jobs]
    assert list(client.logs(jobs[0]))
    client.cost()
    return ended


def mb_per_hour(samples):
    hours, megabytes = zip(*samples, strict=True)
    return statistics.linear_regression(hours, megabytes).slope


def really(length_s=3600):
    """A real server, with real jobs and sandbox nodes."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        client, busy = stack.enter_context(server(folder / "busy"))
        _, idle = stack.enter_context(server(folder / "idle"))
        (code := folder / "code").mkdir()
        samples, states, rented, number = {busy: [], idle: []}, Counter(), set(), 0
        print("minute   jobs  nodes  busy MB  threads  files  idle MB")
        began = time.monotonic()
        while (elapsed := time.monotonic() - began) < length_s:
            for job in one_round(client, code, number := number + 1):
                states[job["state"]] += 1
                rented |= {
                    attempt["node"] for attempt in job["attempts"] if attempt["pool"] == "cloud"
                }
            time.sleep(max(began + elapsed + ROUND_S - time.monotonic(), 0))
            if (elapsed := time.monotonic() - began) >= (len(samples[busy]) + 1) * SAMPLE_S:
                for process, its in samples.items():
                    its.append((elapsed / 3600, process.memory_info().rss / 1e6))
                print(
                    f"{elapsed / 60:>6.0f}{states.total():>7}{len(rented):>7}"
                    f"{samples[busy][-1][1]:>9.1f}{busy.num_threads():>9}{busy.num_fds():>7}"
                    f"{samples[idle][-1][1]:>9.1f}",
                    flush=True,
                )
        print(dict(states), f"load {os.getloadavg()[0]:.1f}")
        for name, process in ("busy", busy), ("idle (baseline)", idle):
            its = samples[process]
            growth = mb_per_hour(its[len(its) // 2 :])
            cpu_s = sum(process.cpu_times()[:2])
            print(f"{name}: {growth:+.1f} MB an hour in the second half, {cpu_s:.0f} s of CPU")


def virtually(hours):
    """The real controller and database on a virtual clock, with 12 jobs every five minutes.

    Every job has a name of its own, and the lengths of the last 10,000 names are remembered.
    """
    row("virtual hours", "jobs", "nodes rented", "Python's blocks", "resident MB", "s of CPU")
    turns = hours * 12
    for jobs, samples, name in (0, 2, "idle (baseline), "), (12, 6, ""):
        with world_of(14) as world:
            draw, began = random.Random(0), time.process_time()
            for turn in range(1, turns + 1):
                batch = submissions(draw, turn * jobs, jobs, world.clock.now(), (100, 200, 280))
                world.inbox.append([*batch])
                world.settle()
                world.clock.elapsed += 300
                _forget_the_past(world)
                if turn % (turns // samples) == 0:
                    gc.collect()
                    rented = world.controller.state.facts[topics.COUNTERS].get("nodes") or 0
                    row(
                        f"{name}{turn / 12:g}",
                        *(
                            f"{count:,}"
                            for count in (turn * jobs, rented, sys.getallocatedblocks())
                        ),
                        f"{psutil.Process().memory_info().rss / 1e6:.1f}",
                        f"{time.process_time() - began:.1f}",
                    )
            assert len(world.controller.state.workloads) <= 3 * jobs, "it did not keep up"


def _forget_the_past(world):
    """The pretend engine and cloud keep a history for tests, which is not the controller's."""
    engine, state = world.engine, world.controller.state
    engine.started = [run for run in engine.started if run.attempt in state.attempts]
    engine.exits = {run: why for run, why in engine.exits.items() if run.attempt in state.attempts}
    for cloud in world.clouds.values():
        cloud.tried.clear()
        for name in [
            machine.id
            for machine in cloud.vms.values()
            if machine.ended_at and machine.id not in state.nodes
        ]:
            del cloud.vms[name], cloud.offers_of[name]
