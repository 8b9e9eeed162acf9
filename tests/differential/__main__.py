"""Runs ordinary scripts with reclaims and kills at random moments, beside their undisturbed runs.

    python -m tests.differential --seeds 0..299

One seed in 25 moves between a real Slurm and a rented node, which needs root and
scripts/install-slurm.sh. A seed fixes the script and its blows, but not the machine's timing.
"""

import argparse
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path

from tests.differential.plans import SCRIPTS, plan_of
from tests.differential.sites import Site, SlurmSite
from tests.support.live import Live
from tests.support.slurm import SlurmCluster, running_lab


def seeds(text):
    first, _, last = text.partition("..")
    return range(int(first), int(last or first) + 1)


def start(plans, at_once, stack):
    """Return each plan by its future outcome."""

    def folder():
        return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="differential-")))

    def run_on(site, some, threads):
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        return {pool.submit(site.check, plan): plan for plan in some}

    futures = {}
    if staying := [plan for plan in plans if not plan.move]:
        live = stack.enter_context(closing(Live(folder())))
        futures |= run_on(Site(live).up(), staying, at_once)
    if moving := [plan for plan in plans if plan.move]:
        cluster = SlurmCluster(stack.enter_context(running_lab()), folder())
        stack.enter_context(closing(cluster.live))
        futures |= run_on(SlurmSite(cluster).up(), moving, 1)
    return futures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=seeds, nargs="+", required=True, metavar="A..B")
    parser.add_argument("--at-once", type=int, default=6, help="seeds mostly wait (default: 6)")
    parser.add_argument("--only", nargs="+", choices=SCRIPTS, metavar="SCRIPT")
    parser.add_argument("--no-slurm", action="store_true", help="leave out the seeds that move")
    parser.add_argument("--show", action="store_true", help="print the log of a seed that fails")
    options = parser.parse_args()
    plans = [plan_of(seed) for some in options.seeds for seed in some]
    plans = [plan for plan in plans if plan.script in (options.only or SCRIPTS)]
    plans = [plan for plan in plans if not (plan.move and options.no_slurm)]
    totals = defaultdict(Counter)
    with ExitStack() as stack:
        futures = start(plans, options.at_once, stack)
        for future in as_completed(futures):
            plan = futures[future]
            totals[plan.script].update(_tally(plan, future, options.show))
    columns = ["seeds", "moved", "interruptions", "resumed", "failed"]
    totals["all"] = sum(totals.values(), Counter())
    print(f"{'':20}" + "".join(f"{column:>15}" for column in columns))
    for script in filter(totals.__contains__, [*SCRIPTS, "all"]):
        print(f"{script:20}" + "".join(f"{totals[script][column]:>15}" for column in columns))
    return int(totals["all"]["failed"] > 0)


def _tally(plan, future, show):
    if error := future.exception():
        print(f"seed {plan.seed} ({plan.script}): {error!r}"[: None if show else 300], flush=True)
        return {"seeds": 1, "failed": 1}
    outcome = future.result()
    if outcome.problems:
        print(f"seed {plan.seed} ({plan.script}): {'; '.join(outcome.problems[:5])}", flush=True)
        if show:
            print(plan, outcome.log, sep="\n", flush=True)
    return {
        "seeds": 1,
        "moved": len(set(outcome.pools)) - 1,
        "interruptions": len(outcome.pools) - 1,
        "resumed": outcome.resumed,
        "failed": bool(outcome.problems),
    }


if __name__ == "__main__":
    sys.exit(main())
