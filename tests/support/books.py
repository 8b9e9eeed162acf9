"""This module has books that a test fills in row by row, and a simulation with teams whose books it
can read.
"""

from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from burstlane.books import statements
from burstlane.books.reader import Books
from burstlane.db.books import audit_log
from burstlane.db.database import Database
from burstlane.db.rows import write_journal
from burstlane.model import events
from burstlane.model.calendar import month_of
from burstlane.model.config.config import Config
from burstlane.model.fleet import Held
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.state import State
from burstlane.policy.transitions.apply import apply
from tests.support.policy import HOUR, START, burst, fleet_of, home
from tests.support.pools import passing_for
from tests.support.simulated import Simulation

DAY = 24 * HOUR
FEBRUARY = START + 31 * DAY
MARCH = FEBRUARY + 28 * DAY


@cache
def _empty_file():
    with TemporaryDirectory() as folder:
        Database(Path(folder, "db")).close()
        return Path(folder, "db").read_bytes()


def empty_database(location):
    """Copying a SQLite file is much quicker than migrating one."""
    if isinstance(location, Path):
        location.write_bytes(_empty_file())
    return Database(location)


class Ledger:
    """By default these books have two teams, four free GPUs at home, and a sandbox pool, london."""

    def __init__(self, location, **config):
        self.database, self.now = empty_database(location), START
        self.state = None
        self.configure(**config)

    def configure(self, others=0, clouds=(), **config):
        """`clouds` names the real cloud that each burst pool is to pass for."""
        config.setdefault("pools", {"home": home(gpus="A100:4"), "london": burst()})
        config.setdefault("teams", {"vision": {}, "speech": {}})
        fleet = fleet_of(Config.model_validate(config))
        for pool, cloud in dict(clouds).items():
            pools = fleet.config.pools
            pools[pool] = passing_for(pools[pool], cloud, region="eu-west-2")
        (first, *rest) = fleet.owned["home"]
        fleet.owned["home"] = (replace(first, others=Held(others)), *rest)
        self.state = self.state or State(fleet)
        apply(self.state, events.Configured(self.now, fleet))
        self.commit()

    def book(self, team, amount, start=START, hours=1, gpus=1, **row):
        seconds, month = hours * HOUR, month_of(start, self.state.fleet.config.time_zone)[0]
        row = {"kind": "rental", "part": "work", "pool": "london", "market": "spot"} | row
        if row["kind"] == "owned":
            row |= {"pool": "home", "market": "owned"}
        row["on_demand"] = micros(row.get("on_demand", amount if row["kind"] == "rental" else 0))
        span = {"start": start, "seconds": seconds, "gpus": gpus, "gpu_s": gpus * seconds}
        entry = LedgerEntry(start + seconds, month, team=team, amount=micros(amount), **span | row)
        self.state.recorder.journal.ledger.append(entry)

    def commit(self):
        with self.database.writing() as connection:
            write_journal(connection, self.state.take_journal(), self.state, self.now)

    @contextmanager
    def books(self, teams=None):
        self.commit()
        with self.database.reading() as connection:
            yield Books(connection, self.state.fleet, self.now, teams)

    def statement(self, month="2026-01", teams=None):
        with self.books(teams) as books:
            found = statements.statement_of(books, month)
            return statements.statement_view(found, books.config.currency)

    def close_month(self, month="2026-01", usd_rate=None, discount=0, shared=0):
        invoice = statements.Invoice(
            usd_rate and Decimal(usd_rate), *map(micros, (discount, shared))
        )
        with self.books() as books:
            closing = statements.prepare_closing(books, month, invoice)
        with self.database.writing() as connection:
            statements.close(connection, closing, self.now, "finance")

    def audit(self, action=None):
        with self.books() as books:
            return audit_log.page(books.connection, 0, 10_000, action=action)


class BookedSimulation(Simulation):
    """This simulation has teams, and lets a test read its books."""

    def submit(self, name, takes=HOUR, inherits=(), **spec):
        spec = WorkloadSpec.model_validate({"run": str(takes), "gpus": 1} | spec)
        job = events.Submission(
            name, name, spec.team or "default", spec, self.clock.now(), actor="alice"
        )
        self.tell(events.Submitted, replace(job, inherited_datasets=inherits))

    def reconfigure(self, **config):
        self.config = Config.model_validate(config)
        self.adapters = self.connect()
        self.controller.configure(self.adapters)

    def apply(self, change, *arguments, **keywords):
        """Call `change(state, ...)` as an event's handler would."""
        change(self.controller.state, *arguments, **keywords)
        self.controller.state.unsettle()
        self.run()

    def read(self, report, *arguments, teams=None, **keywords):
        with self.database.reading() as connection:
            books = Books(connection, self.controller.state.fleet, self.clock.now(), teams)
            return report(books, *arguments, **keywords)

    def rows(self, action=None):
        return self.read(lambda books: audit_log.page(books.connection, 0, 10_000, action=action))


def micros(amount):
    return int(Decimal(str(amount)) * 10**6)
