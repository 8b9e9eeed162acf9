"""How long each page takes with 100,000 finished jobs in the store, beside an empty store.

python -m benchmarks.dashboard
"""

import json
import os
import random
import statistics
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

from benchmarks import books
from burstlane.cli import embedded
from burstlane.client import Client
from burstlane.client._api import Api
from burstlane.db import tables
from burstlane.db.database import Database
from burstlane.db.rows import write_journal
from burstlane.model.app_folder import AppFolder
from burstlane.model.events import Configured
from burstlane.model.plan import Slot
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.state.records import Attempt
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply

TARGET_S, ROUNDS = 0.5, 7
# The most to add up: the longest chart shows nearly all of it, and findings need over a week.
SPAN_S = 7 * 86_400 + 3600
PAGES = (
    *("/", "/?span=7d", "/workloads", "/workloads?search=no-such-job", "/workloads?state=failed"),
    *("/workloads?before=100", "/workloads/job-0", "/services", "/nodes", "/costs", "/datasets"),
    *("/datasets/corpus", "/audit", "/audit?action=no-such-action"),
)
TEAM_PAGES = [page for page in PAGES if page not in ("/workloads/job-0", "/datasets/corpus")]


def fill(location, jobs, span_s):
    state, rng, start = State(books.fleet()), random.Random(0), time.time() - span_s
    specs = [WorkloadSpec(run="true", type=kind) for kind in books.TYPES]
    apply(state, Configured(start, state.fleet))
    with closing(Database(location)) as database:
        with database.writing() as connection:
            connection.execute(tables.installation.update(), {"currency": "USD"})
        for first in range(0, jobs, 1000):
            for number in range(first, min(first + 1000, jobs)):
                at, task = start + number * span_s / jobs, f"job-{number}.0"
                books.finish_job(state, number, rng.choice(specs), rng, at)
                place = ("home", "owned", (Slot("n0", (0,), 1000, 0, 0),), 0, at, True)
                times = {"started_at": at, "ended_at": at + 900, "outcome": "succeeded"}
                attempt = Attempt(f"{task}.1", task, task[:-2], 1, *place, phase="ended", **times)
                state.recorder.journal.attempts[attempt.id] = attempt
            with database.writing() as connection:
                write_journal(connection, state.take_journal(), state, start)


@contextmanager
def serving(jobs):
    with tempfile.TemporaryDirectory() as folder:
        home, file = AppFolder(folder), Path(folder, "burstlane.yaml")
        file.write_text(json.dumps(books.CONFIG | {"datasets": {"corpus": {"tier": "open"}}}))
        fill(home.path / "burstlane.db", jobs, SPAN_S)
        embedded.start(home, file)
        try:
            with Client(home=folder) as client:
                asked = {"name": "guest", "roles": {"t0": "viewer"}}
                guest = Api(client).post("/tokens", asked)["token"]
                yield client.server(), {"all teams": home.token.read_text(), "one team": guest}
        finally:
            embedded.stop(home, cancel=True)


def seconds(url, token):
    began = time.perf_counter()
    with urlopen(Request(url, headers={"Authorization": f"Bearer {token}"})) as reply:
        reply.read()
    return time.perf_counter() - began


def cpu_s(pid):
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def measure(server, page, token):
    """The median, the slowest, and the server's mean CPU time. The first request counts too."""
    before = cpu_s(server["pid"])
    times = [seconds(server["url"] + page, token) for _ in range(ROUNDS)]
    return statistics.median(times), max(times), (cpu_s(server["pid"]) - before) / ROUNDS


def main():
    os.environ.pop("BURSTLANE_DATABASE_URL", None)
    with serving(1) as (server, tokens):
        empty = {page: measure(server, page, tokens["all teams"])[0] for page in PAGES}
    with serving(books.JOBS) as (server, tokens):
        for who, pages in (("all teams", PAGES), ("one team", TEAM_PAGES)):
            heads = ("1 job", f"{books.JOBS:,}", "slowest", "CPU")
            print(
                f"{f'ms, as a viewer of {who}':<34}" + "".join(f"{heading:>9}" for heading in heads)
            )
            for page in pages:
                median, slowest, cpu = measure(server, page, tokens[who])
                cells = "".join(
                    f"{1000 * seconds:>9.0f}" for seconds in (empty[page], median, slowest, cpu)
                )
                print(f"{page:<34}{cells}{'  over the target' * (slowest > TARGET_S)}")


if __name__ == "__main__":
    main()
