"""How long reports take with 100,000 finished jobs in one month, beside a scan of the ledger.

python benchmarks/books.py
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

from burstlane.books.costs import breakdown, cost_report
from burstlane.books.findings import findings
from burstlane.books.focus import focus_rows
from burstlane.books.reader import Books
from burstlane.books.statements import statement_of
from burstlane.books.units import unit_costs
from burstlane.db.books import audit_log
from burstlane.db.database import Database
from burstlane.db.rows import write_journal
from burstlane.model.audit_chain import verify
from burstlane.model.calendar import month_of
from burstlane.model.config.config import Config
from burstlane.model.events import Configured, Submission
from burstlane.model.fleet import Fleet, Offer, OwnedNode, Shape
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.records import Node, Workload
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply
from tests.support.rows import ledger_sums

START, MONTH, SPAN_S = 1_767_225_600, "2026-01", 30 * 86_400
JOBS, TEAMS, JOBS_PER_NODE = 100_000, 10, 5
TYPES = ("training", "evaluation", "batch-inference", "sweep")
SHAPE = Shape(8, "A100", 80 * 10**9, 96_000, 10**12, 10**12)
OFFER = Offer("cloud", "x8", "a", "spot", 8_000_000, SHAPE, 60)
NODE = {"type": "x8", "gpus": "A100:8", "cpus": 96, "spot": 8}
CONFIG = {
    "pools": {
        "home": {"engine": "local", "gpu_hour_cost": 1, "gpus": "A100:8", "nodes": 16},
        "cloud": {"cloud": "sandbox", "max_gpus": 800, "offers": [NODE]},
    },
    "teams": {f"t{n}": {} for n in range(TEAMS)},
}


def fleet():
    config = Config.model_validate(CONFIG)
    owned = tuple(OwnedNode(f"n{n}", SHAPE, tuple(range(8))) for n in range(16))
    return Fleet(config, {"home": owned}, {"cloud": (OFFER,)})


def finish_job(state, number, spec, rng, at):
    """As the policy journals it. Every other job ran on a rented node."""
    month, name, team = month_of(at)[0], f"job-{number}", f"t{rng.randrange(TEAMS)}"
    job = Submission(name, name, team, spec, at)
    state.recorder.journal.accepted.append(
        done := Workload(job, number, "succeeded", ended_at=at + 900)
    )
    state.recorder.journal.workloads[name], done.cost = done, 250_000
    node = f"node-{number // (2 * JOBS_PER_NODE)}" if number % 2 else None
    place = ("cloud", "spot") if node else ("home", "owned")
    span = {"start": at, "seconds": 900, "gpus": 1, "gpu_s": 900, "amount": 250_000, "node": node}
    own = {"workload": name, "attempt": f"{name}.0.1", "gpus": 1, "type": spec.type}
    rows = [("allocate", own), ("release", own)]
    rows += [("rental" if node else "owned", span | own | {"part": "work"})]
    rows += [("rental", span | {"part": "idle"})] * bool(node)
    state.recorder.journal.ledger += [
        LedgerEntry(at, month, kind, team, *place, **columns) for kind, columns in rows
    ]
    if node:
        state.recorder.journal.nodes[node] = Node(
            node, OFFER, team, (), {}, at, at, 0, at, at, at, "gone"
        )
    state.log.audit(at, "end", f"{name} succeeded", team=team, workload=name, pool=place[0])


def cpu_s(call, times=5):
    def once():
        began = time.process_time()
        call()
        return time.process_time() - began

    return statistics.median(once() for _ in range(times))


def main():
    with tempfile.TemporaryDirectory() as folder:
        database, state, rng = Database(Path(folder, "books.db")), State(fleet()), random.Random(0)
        specs = [WorkloadSpec(run="true", type=kind) for kind in TYPES]
        apply(state, Configured(START, state.fleet))
        for first in range(0, JOBS, 1000):
            for number in range(first, first + 1000):
                finish_job(state, number, rng.choice(specs), rng, START + number * SPAN_S / JOBS)
            with database.writing() as connection:
                write_journal(connection, state.take_journal(), state, START)
        with database.reading() as connection:

            def books():
                return Books(connection, state.fleet, START + SPAN_S)

            reports = {
                "summing the ledger (baseline)": lambda: ledger_sums(connection, MONTH),
                "cost": lambda: cost_report(books(), MONTH),
                "cost statement": lambda: statement_of(books(), MONTH),
                "cost --by day,team": lambda: breakdown(books(), MONTH, ["day", "team"], 1000),
                "cost --by workload": lambda: breakdown(books(), MONTH, ["workload"], 20),
                "cost units --per day": lambda: unit_costs(books(), MONTH, daily=True),
                "cost --format focus": lambda: focus_rows(books(), MONTH, "0"),
                "findings": lambda: findings(books()),
                "the newest audit rows": lambda: audit_log.page(connection, 0, 100, newest=True),
            }
            for name, report in reports.items():
                print(f"{name:<32}{1000 * cpu_s(report):>8.0f} ms of CPU")
            whole_log = cpu_s(lambda: verify(audit_log.every_row(connection), {}), 1)
            print(f"{'audit verify':<32}{JOBS / whole_log:>8,.0f} rows a second")


if __name__ == "__main__":
    main()
