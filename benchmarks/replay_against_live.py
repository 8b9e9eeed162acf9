"""A replay beside the real thing: a server, its supervisors, and the sandbox cloud's own bill.

python -m benchmarks.replay_against_live [DELAY_COST]
"""

import csv
import sys
import tempfile
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import numpy as np

from tests.support.live import Live, until
from tests.support.policy import burst, home, offer

JOBS = 200
ARRIVALS_S = 115
POOLS = {
    "home": home(gpus="A100:8"),
    "london": burst(
        offer(spot=None, on_demand=3600),
        offer(type="a100x2", gpus="A100:2", cpus=16, spot=None, on_demand=7200),
        max_gpus=128,
        boot_time="3s",
        idle_timeout="4s",
    ),
}
LANE = {"name": "default", "pools": ["home", "london"]}
TIME_LIMIT_S = 75


def measure(live, delay_cost=None):
    """A GPU costs 3600 an hour here, so a `delay_cost` of 3600 is that of one GPU."""
    random = np.random.default_rng(0)
    arrivals = np.sort(random.uniform(0, ARRIVALS_S, JOBS))
    lengths, sizes = random.uniform(15, 35, JOBS).round(1), random.choice([1, 1, 1, 2], JOBS)
    live.up(
        pools=POOLS,
        lanes=[LANE | ({"delay_cost": delay_cost} if delay_cost else {"max_wait": "2s"})],
    )

    began, rows = time.time(), []
    for number, (arrival, seconds, gpus) in enumerate(zip(arrivals, lengths, sizes, strict=True)):
        time.sleep(max(began + arrival - time.time(), 0))
        live.submit(f"job-{number}", f"sleep {seconds}", gpus=int(gpus), timeout=TIME_LIMIT_S)
        rows.append((time.time(), seconds, gpus))
    for number in range(JOBS):
        live.wait(f"job-{number}")
    until(lambda: not any(machine["running"] for machine in live.bill()["vms"]))

    # A history records how long a job held its GPUs, start-up included. On a busy machine that is
    # seconds more than its `sleep`, so the figure from the sleeps alone is shown but not held to.
    held = [live.attempts(f"job-{number}")[-1] for number in range(JOBS)]
    recorded = [
        (at, _seconds(attempt), gpus) for (at, _, gpus), attempt in zip(rows, held, strict=True)
    ]
    billed, predicted = float(live.bill()["total"]), _replayed(live, recorded)
    nominal = _replayed(live, rows)
    print(f"{predicted / billed - 1:+.1%} of the bill; by the sleeps, {nominal / billed - 1:+.1%}")
    print("Within the target of 5%." if abs(predicted / billed - 1) <= 0.05 else "5% is MISSED.")


def _seconds(attempt):
    started, ended = (datetime.fromisoformat(attempt[key]) for key in ("started", "ended"))
    return (ended - started).total_seconds()


def _replayed(live, rows):
    with (live.folder / "jobs.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("submit_time", "duration_s", "gpus", "time_limit_s"))
        writer.writerows((*row, TIME_LIMIT_S) for row in rows)
    plan = live.json("plan", "jobs.csv", "-c", "burstlane.yaml")
    months = plan["history"]["days"] * 24 / 730
    return float(plan["options"][-1]["burst_cost_per_month"]) * months


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, closing(Live(Path(folder))) as installation:
        measure(installation, *sys.argv[1:])
