"""The planner's speed and memory, its floor against brute force, and its results on real clusters.

    python benchmarks/planner.py [speed] [scaling] [floors] [results] [--data DIR]

DIR holds philly.csv and itp/cluster01.csv to cluster07.csv: docs/reference/benchmarks.md says
where they are published. Commands run as a user would run them. Memory is the most that all of a
command's processes held at once.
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

import psutil

from burstlane.cli.output import print_table
from burstlane.planner import wording
from burstlane.planner.assumptions import assume
from burstlane.planner.capacity_plan import OptionResult
from burstlane.planner.closed_form import monthly_cost
from burstlane.planner.history import read_history
from burstlane.planner.options import FleetOption
from burstlane.planner.replay.parallel import replay_all
from burstlane.planner.search import Search
from burstlane.planner.work import work_of

DATA = Path(__file__).resolve().parents[2] / "shared/data/jobs"
CLUSTERS = [f"itp/cluster0{number}.csv" for number in range(1, 8)]


@cache
def command(*words):
    """Returns its JSON, and its seconds, CPU seconds and megabytes."""
    with tempfile.TemporaryFile() as output:
        began, cpu, most = time.perf_counter(), sum(os.times()[2:4]), 0
        words = [sys.executable, "-m", "burstlane", "plan", *map(str, words), "--json"]
        process = psutil.Popen(words, stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error, subprocess.TimeoutExpired):
                family = [process, *process.children(recursive=True)]
                most = max(most, sum(member.memory_info().rss for member in family))
                process.wait(0.2)
        seconds, cpu = time.perf_counter() - began, sum(os.times()[2:4]) - cpu
        output.seek(0)
        result = json.load(output)
    if "error" in result:
        sys.exit(result["error"])
    return result, seconds, cpu, most / 1e6


def search_of(path):
    history = read_history([str(path)])
    given = assume(history)
    return Search(work_of(history, given), given)


def speed(data):
    philly = data / "philly.csv"
    began, cpu = time.perf_counter(), time.process_time()
    with philly.open() as file:
        sum(float(row["gpu_time"]) for row in csv.DictReader(file))
    rows = [["csv.DictReader, adding up one column", *since(began, cpu), "", ""]]
    rows.append(["summary", *figures(command(philly, "--summary")), "2 s"])
    search = search_of(philly)
    began, cpu = time.perf_counter(), time.process_time()
    replay_all(
        search.work, search.given, [FleetOption("", "", search.floor(spot=False), "on-demand")]
    )
    rows.append(["one replay: floor + on-demand", *since(began, cpu), "", "20 s"])
    rows.append(["the whole plan", *figures(command(philly)), "60 s, 500 MB"])
    print_table(["Philly", "seconds", "CPU seconds", "MB", "target"], rows)


def since(began, cpu):
    return f"{time.perf_counter() - began:.1f}", f"{time.process_time() - cpu:.1f}"


def figures(measured):
    return f"{measured[1]:.1f}", f"{measured[2]:.1f}", f"{measured[3]:.0f}"


def scaling(data):
    """Every tenth job makes a cluster a tenth of the size, over the same months."""
    header, *lines = (data / "philly.csv").read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:
        tenth = Path(folder, "tenth.csv")
        tenth.write_text("\n".join([header, *lines[::10]]))
        small, large = command(tenth), command(data / "philly.csv")
    rows = [
        [f"{measured[0]['history']['gpu_jobs']:,}", *figures(measured)]
        for measured in (small, large)
    ]
    rows.append(["ratio (target 12)", *(f"{large[at] / small[at]:.1f}" for at in (1, 2, 3))])
    print_table(["jobs", "seconds", "CPU seconds", "MB"], rows)


def floors(data):
    """On the demand curve, against every floor; in replay, against floors up to 30% higher."""
    rows = []
    for name in CLUSTERS:
        search = search_of(data / name)
        floor, rates = search.floor(spot=False), search.rates(spot=False)
        costs = [monthly_cost(search.curve, gpus, rates) for gpus in range(search.curve.peak + 1)]
        tried = {round(floor * factor) for factor in (1, 1.08, 1.16, 1.3)}
        options = [FleetOption("", "", gpus, "on-demand") for gpus in sorted(tried)]
        replayed = {
            option.owned: OptionResult.of(option, outcome, search).cost
            for option, outcome in replay_all(search.work, search.given, options).items()
        }
        best = min(replayed, key=replayed.get)
        on_curve = [costs.index(min(costs)), f"{costs[floor] / min(costs) - 1:.2%}"]
        in_replay = [best, f"{replayed[floor] / replayed[best] - 1:.1%}"]
        rows.append([name, floor, *on_curve, *in_replay, f"{replayed[floor] / costs[floor]:.2f}"])
    header = ["history", "floor", "best on the curve", "over it", "best replayed", "over it"]
    print_table([*header, "replay / curve"], rows)


def results(data):
    rows = []
    for name in ["philly.csv", *CLUSTERS]:
        plan = command(data / name)[0]
        options = {option["name"]: option for option in plan["options"]}
        shown = [options[key] for key in (plan["compared_with"], "floor-on-demand", "floor-spot")]
        costs = [wording.short_money(float(option["cost_per_month"]), "USD") for option in shown]
        rows.append(
            [
                name,
                plan["history"]["peak_gpus"],
                plan["floors"]["rule_70"],
                *(
                    f"{option['owned_gpus']}: {cost}"
                    for option, cost in zip(shown, costs, strict=True)
                ),
                f"{plan['saving']:.0%}",
                f"{plan['hold_out']['regret']:.0%}",
                plan["verdict"],
            ]
        )
    header = ["history", "peak", "70% rule", "no bursting", "floor + on-demand", "floor + spot"]
    print_table([*header, "saving", "hold-out regret", "verdict"], rows)


def main():
    parts = {part.__name__: part for part in (speed, scaling, floors, results)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=["speed", "scaling"])
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    for name in args.parts:
        if name not in parts:
            parser.error(f"there is no part {name!r}")
    for name in args.parts:
        print(f"\n{name} (load average {os.getloadavg()[0]:.1f} at the start)")
        parts[name](args.data)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
