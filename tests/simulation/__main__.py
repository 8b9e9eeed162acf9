"""`python -m tests.simulation FIRST [LAST]` runs these seeds, and prints those that fail."""

import argparse
import gc
import logging
import os
import sys
import traceback
from collections import Counter
from contextlib import closing
from functools import partial
from multiprocessing import Pool

from burstlane.db.books import audit_log
from tests.simulation.faults import CHANCES
from tests.simulation.world import Bench, scratch

_BATCH = 50


def run(seeds, only, show):
    failures, totals = 0, Counter()
    with scratch() as folder, closing(Bench(folder)) as bench:
        for seed in seeds:
            try:
                world = bench.run(seed, only=only, **({"show": print} if show else {}))
                totals += world.faults.struck + world.tally()
            except Exception as error:
                failures += 1
                print(f"seed {seed}: {error!r}"[:300], flush=True)
                if show:
                    traceback.print_exc()
            if show:
                _print_audit_log(bench)
    return failures, totals


def _print_audit_log(bench):
    with bench.database.reading() as connection:
        for row in audit_log.every_row(connection):
            print(row["at"], row["action"], row["message"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    parser.add_argument("--show", action="store_true", help="what happened, and the audit log")
    parser.add_argument("--only", nargs="*", choices=CHANCES, metavar="FAULT")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    options = parser.parse_args()
    logging.disable()
    gc.freeze()
    gc.set_threshold(50_000)
    seeds = range(options.first, (options.last or options.first) + 1)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    run_batch = partial(run, only=options.only, show=options.show)
    if len(batches) == 1:
        results = [run_batch(seeds)]
    else:
        with Pool(options.processes) as pool:
            results = pool.map(run_batch, batches, 1)
    failures = sum(count for count, _ in results)
    for what, count in sorted(sum((totals for _, totals in results), Counter()).items()):
        print(f"{count:>10,} {what}")
    print(f"{failures:,} of {len(seeds):,} seeds failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
