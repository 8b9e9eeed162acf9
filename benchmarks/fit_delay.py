"""Fits the constants in `policy/eligibility/delay_constants.py` to real job histories.

    python -m benchmarks.fit_delay [HISTORY.csv ...]

Each history is replayed once with every combination in a grid, and scored by what the policy sets
out to lower: the rent, plus the delay at the lane's `delay_cost`. From that one table, each history
is then left out in turn, and scored with the constants that the others choose.
"""

import argparse
import csv
import gc
import itertools
import math
import random
import sys
from datetime import UTC, datetime
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

from benchmarks.bursting import NODE_GPUS, bill_of, delay_s_of, replay
from burstlane.model.units import HOUR
from burstlane.policy.eligibility import delay_constants
from tests.support.parts import SHARED

HISTORIES = [SHARED / f"data/jobs/itp/cluster0{number}.csv" for number in (1, 2, 3, 5, 6)]
# The constants of each grid matter mostly in its regimes, so the grids are searched one by one.
GRIDS = (
    (("blind", "estimated"), {"HALF_SAVING_GPUS": (1, 4, 16), "BACKLOG_WEIGHT": (0.5, 1, 2)}),
    (
        ("checkpointed",),
        {"RESUMABLE_HALF_SAVING_GPUS": (32, 64, 128), "PAUSE_HORIZON_H": (0.25, 0.5, 1, 2)},
    ),
)
ESTIMATE_ERROR = 0.5  # This is the standard deviation of log(estimate / duration).
NEVER_WAITS = 10**9


def read_jobs(path):
    """Read a history with the columns of the ITP traces, or those of Philly's."""
    with path.open() as file:
        rows = sorted(map(_submit_duration_gpus, csv.DictReader(file)))
    noise = random.Random(0)
    return [
        {
            "submit": submit - rows[0][0],
            "duration": duration,
            "gpus": gpus if gpus <= NODE_GPUS else math.ceil(gpus / NODE_GPUS) * NODE_GPUS,
            "estimate": duration * noise.lognormvariate(0, ESTIMATE_ERROR),
        }
        for submit, duration, gpus in rows
        if duration > 0 and gpus > 0
    ]


def _submit_duration_gpus(row):
    if "timestamp" in row:
        submit = datetime.fromisoformat(row["timestamp"]).replace(tzinfo=UTC).timestamp()
        return submit, float(row["duration"]), int(float(row["num_gpus"]))
    return float(row["submission_time"]), float(row["duration"]), int(row["num_gpu"])


def case_of(jobs, regime, load):
    mean_gpus = sum(job["duration"] * job["gpus"] for job in jobs) / jobs[-1]["submit"]
    return {
        "owned_nodes": max(round(mean_gpus / load / NODE_GPUS), 1),
        "checkpoints": regime == "checkpointed",
        "jobs": [job | {"estimate": None} for job in jobs] if regime == "blind" else jobs,
    }


def total_cost(case, lane_price, true_price):
    """Return the rent and the delay at `true_price`, when the lane is told `lane_price`."""
    nodes, attempts = replay(case, {"delay_cost": lane_price})
    gc.collect()
    return bill_of(nodes) + delay_s_of(case, attempts) / HOUR * true_price


def score_grid(histories, regimes, grid, options):
    """Return, for each combination and history, the cost against that of bursting at once."""
    price, scores = options.delay_cost, {values: {} for values in itertools.product(*grid.values())}
    for name, jobs in histories.items():
        cases = [case_of(jobs, regime, options.load) for regime in regimes]
        at_once = total_cost(case_of(jobs, "blind", options.load), NEVER_WAITS, price)
        for values, by_history in scores.items():
            with mock.patch.multiple(delay_constants, **dict(zip(grid, values, strict=True))):
                costs = [total_cost(case, price, price) for case in cases]
            by_history[name] = geometric_mean(costs) / at_once
            print(f"{name} {values}: {by_history[name]:.3f}", file=sys.stderr)
    return scores


def best_on(scores, names):
    return min(scores, key=lambda values: geometric_mean(scores[values][name] for name in names))


def report(grid, scores, names):
    print(f"\n{', '.join(grid)}: the cost against bursting at once")
    print(f"{'':<14}{''.join(f'{name[-9:]:>10}' for name in names)}")
    for values, by_history in scores.items():
        each = "".join(f"{score:10.3f}" for score in by_history.values())
        print(f"{values!s:<14}{each}   mean {geometric_mean(by_history.values()):.3f}")
    for name in names if len(names) > 1 else ():
        chosen = best_on(scores, [other for other in names if other != name])
        own_best = scores[best_on(scores, [name])][name]
        print(
            f"{name} left out: the others choose {chosen}, with which it costs "
            f"{scores[chosen][name]:.3f}. Its own best is {own_best:.3f}."
        )
    print(f"Fitted on all: {dict(zip(grid, best_on(scores, names), strict=True))}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("histories", nargs="*", type=Path, default=HISTORIES)
    parser.add_argument("--delay-cost", type=float, default=1, help="in GPU-hours of rent")
    parser.add_argument("--load", type=float, default=0.7, help="mean demand over home's GPUs")
    parser.add_argument("--grid", type=int, choices=(1, 2), help="search only this one")
    options = parser.parse_args()
    gc.disable()
    histories = {path.stem: read_jobs(path) for path in options.histories}
    for regimes, grid in [GRIDS[options.grid - 1]] if options.grid else GRIDS:
        report(grid, score_grid(histories, regimes, grid, options), list(histories))


if __name__ == "__main__":
    main()
