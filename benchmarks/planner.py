"""The planner's speed and memory, its floor against brute force, and its results on real clusters.

    python benchmarks/planner.py [speed] [scaling] [floors] [results] [--data DIR] [--only NAME ...]

DIR holds philly.csv and itp/cluster01.csv to cluster07.csv: docs/reference/benchmarks.md says
where they are published. Commands run as a user would run them. Memory is the most that all of a
command's processes held at once. On a busy machine, the CPU time of the busiest process shows about
how long the command would take with a core for each.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from burstlane.cli.output import print_table
from burstlane.planner import wording
from burstlane.planner.assumptions import assume
from burstlane.planner.closed_form import monthly_cost
from burstlane.planner.history import read_history
from burstlane.planner.options import FleetOption
from burstlane.planner.replay.parallel import Replayer
from burstlane.planner.search import Search
from burstlane.planner.work import work_of

DATA = Path(__file__).resolve().parents[2] / "shared/data/jobs"
CLUSTERS = [f"itp/cluster0{number}.csv" for number in range(1, 8)]


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    busiest_process_s: float
    megabytes: float

    def cells(self):
        return [*(f"{figure:.1f}" for figure in self[:3]), f"{self.megabytes:.0f}"]


class Run(NamedTuple):
    plan: dict
    whole: Usage
    first_answer: Usage | None


USAGE = ["seconds", "CPU seconds", "of the busiest process", "MB"]


@cache
def command(*words):
    """Run `burstlane plan`, and return its JSON and what it used."""
    with tempfile.TemporaryFile() as output, tempfile.NamedTemporaryFile() as progress:
        began, cpu, most, cpu_of, first = time.perf_counter(), sum(os.times()[2:4]), 0, {0: 0}, None
        words = [sys.executable, "-m", "burstlane", "plan", *map(str, words), "--json"]
        process = psutil.Popen(words, stdout=output, stderr=progress)

        def usage(cpu_seconds):
            return Usage(time.perf_counter() - began, cpu_seconds, max(cpu_of.values()), most / 1e6)

        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                family = [process, *process.children(recursive=True)]
                most = max(most, sum(member.memory_info().rss for member in family))
                cpu_of |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
                if not first and "First answer" in Path(progress.name).read_text():
                    first = usage(sum(cpu_of.values()))
                process.wait(0.5)
        whole = usage(sum(os.times()[2:4]) - cpu)
        if process.returncode:
            sys.exit(Path(progress.name).read_text() or "The plan failed.")
        output.seek(0)
        return Run(json.load(output), whole, first)


def search_of(path):
    history = read_history([str(path)])
    given = assume(history)
    return Search(work_of(history, given), given)


def speed(args):
    philly = args.data / "philly.csv"
    began, cpu = time.perf_counter(), time.process_time()
    with philly.open() as file:
        sum(float(row["gpu_time"]) for row in csv.DictReader(file))
    baseline = f"{time.perf_counter() - began:.1f}", f"{time.process_time() - cpu:.1f}"
    rows = [
        ["csv.DictReader, adding up one column", *baseline, "", "", ""],
        ["summary", *command(philly, "--summary").whole.cells(), "2 s"],
        ["the first answer", *command(philly).first_answer.cells(), "60 s"],
        ["the whole plan", *command(philly).whole.cells(), "300 s, 500 MB"],
    ]
    print_table(["Philly", *USAGE, "target"], rows)


def scaling(args):
    """Every tenth job makes a cluster a tenth of the size, over the same months."""
    header, *lines = (args.data / "philly.csv").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        tenth = Path(folder, "tenth.csv")
        tenth.write_text("\n".join([header, *lines[::10]]))
        small, large = command(tenth), command(args.data / "philly.csv")
    rows = [[f"{run.plan['history']['gpu_jobs']:,}", *run.whole.cells()] for run in (small, large)]
    ratios = (many / few for few, many in zip(small.whole, large.whole, strict=True))
    rows.append(["ratio (target 12)", *(f"{ratio:.1f}" for ratio in ratios)])
    print_table(["jobs", *USAGE], rows)


def floors(args):
    """With a fixed wait of 10 minutes: the demand curve's floor, against others in replay."""
    rows = []
    for name in args.only or CLUSTERS:
        search = search_of(args.data / name)
        floor, rates = search.floor(spot=False), search.rates(spot=False)
        costs = [monthly_cost(search.curve, gpus, rates) for gpus in range(search.curve.peak + 1)]
        tried = sorted({round(floor * factor) for factor in (1, 1.08, 1.16, 1.3)})
        options = [FleetOption("", "", gpus, "on-demand", max_wait_s=600) for gpus in tried]
        with Replayer(search) as replayer:
            replayed = {result.option.owned: result.cost for result in replayer.results(options)}
        best = min(replayed, key=replayed.get)
        on_curve = [costs.index(min(costs)), f"{costs[floor] / min(costs) - 1:.2%}"]
        in_replay = [best, f"{replayed[floor] / replayed[best] - 1:.1%}"]
        rows.append([name, floor, *on_curve, *in_replay, f"{replayed[floor] / costs[floor]:.2f}"])
    header = ["history", "floor", "best on the curve", "over it", "best replayed", "over it"]
    print_table([*header, "replay / curve"], rows)


def results(args):
    def cost(option):
        return wording.short_money(float(option["cost_per_month"]), "USD")

    def fleet(option):
        return f"{option['owned_gpus']}: {cost(option)}" if option else None

    rows = []
    for name in args.only or ["philly.csv", *CLUSTERS]:
        plan = command(args.data / name).plan
        options = {option["name"]: option for option in plan["options"]}
        floor, waits = options["floor-on-demand"], plan["waits"]
        fixed = min(waits[1:], key=lambda wait: abs(wait["delay"] - floor["delay"]), default=None)
        rows.append(
            [
                name,
                fleet(floor),
                floor["delay_cost"],
                f"{floor['delay']:.1%}",
                wording.wait(floor["wait_p95_s"]),
                cost(waits[0]) if waits else None,
                fixed and f"{cost(fixed)} at {fixed['delay']:.1%}",
                fleet(options[plan["compared_with"]]),
                f"{plan['saving']:.0%}",
                fleet(plan["compared_by_mean_wait"]),
                fleet(options["floor-spot"]),
                f"{plan['hold_out']['regret']:.0%}",
                plan["verdict"],
            ]
        )
    header = ["history", "floor + on-demand", "delay_cost", "delay", "p95", "at once", "fixed wait"]
    header += ["no bursting", "saving", "by mean wait", "floor + spot", "hold-out regret"]
    print_table([*header, "verdict"], rows)


def main():
    parts = {part.__name__: part for part in (speed, scaling, floors, results)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=["speed", "scaling"])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="like itp/cluster06.csv")
    args = parser.parse_args()
    for name in args.parts:
        if name not in parts:
            parser.error(f"there is no part {name!r}")
    for name in args.parts:
        print(f"\n{name} (load average {os.getloadavg()[0]:.1f} at the start)")
        parts[name](args)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
