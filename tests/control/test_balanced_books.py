"""The books balance through price changes, a month's end, a change of the clocks and outages.

The real controller and database run on a fake clock. The cloud is the sandbox's market, and the
bill is the sandbox's own account, which knows nothing of the ledger.
"""

import os
import random
import time
from dataclasses import replace
from datetime import datetime
from decimal import Decimal

import pytest

from burstlane.books.costs import cost_report
from burstlane.books.reader import Books
from burstlane.books.statements import statement_of, statement_view
from burstlane.clouds.sandbox.account import SandboxAccount, prices_until
from burstlane.model import events
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.policy.money.budget_report import budget_report
from burstlane.system.json_files import write_json
from tests.support.policy import HOUR, START, burst, home, offer
from tests.support.simulated import FakeCloud, Simulation

SEEDS = range(int(os.environ.get("SEEDS", "3")))
# The zone, the two months, and when the second begins. In the last two the clocks change then.
MONTH_ENDS = [
    ("Europe/London", ("2026-03", "2026-04"), "2026-03-31T23:00Z"),
    ("America/New_York", ("2026-10", "2026-11"), "2026-11-01T04:00Z"),
    ("America/Asuncion", ("2023-09", "2023-10"), "2023-10-01T04:00Z"),
]
TICK_S = 431


class BillingCloud(FakeCloud):
    """Its machines follow the market's prices, and end themselves with their leases."""

    def __init__(self, world, name, pool):
        super().__init__(world, name, pool)
        self.market = replace(self.market, epoch=world.clock.now())
        self.records, self.drains = {}, {}

    def offers(self):
        return self.market.offers(self.world.clock.now())

    def launch(self, launch):
        machines, sold = super().launch(launch), launch.offer
        for machine, boot in zip(machines, launch.boots, strict=True):
            self.drains[machine.id] = boot["lease_end"] - boot["drain_s"]
            self.records[machine.id] = {
                "id": machine.id,
                "pool": sold.pool,
                "type": sold.type,
                "market": sold.market,
                "tags": machine.tags,
                "currency": "USD",
                "started_at": machine.started_at,
                "price": sold.price,
                "disk_price": sold.disk_price,
                "prices": self.market.prices(sold, machine.started_at),
            }
        return machines

    def machines(self):
        now = self.world.clock.now()
        return [
            replace(
                machine,
                prices=tuple(prices_until(self.records[machine.id], machine.ended_at or now)),
            )
            for machine in super().machines()
        ]

    def hear_of_renewals(self):
        self.drains |= {
            name: node.drain_at for name, node in self.world.controller.state.nodes.items()
        }

    def enforce_leases(self):
        for machine in self.live():
            if self.drains[machine.id] <= self.world.clock.now():
                self.terminate(machine.id, "lease")
                self.vms[machine.id] = replace(
                    self.vms[machine.id], ended_at=self.drains[machine.id]
                )

    def own_bill(self, folder, until=float("inf")):
        account = SandboxAccount(folder)
        for machine in self.vms.values():
            if machine.started_at < until:
                path = account.machine(machine.id).path
                path.mkdir(parents=True)
                write_json(path / "record.json", self.records[machine.id])
                write_json(path / "end", [min(machine.ended_at, until), machine.end_reason])
        return account.bill()


def simulation(folder, start, pool, **config):
    pools = {"home": config.pop("home", home(gpus=0)), "london": pool}
    world = Simulation(folder, pools=pools, **config)
    world.clock.jump = start - START
    world.cloud = world.clouds["london"] = BillingCloud(
        world, "london", world.config.pools["london"]
    )
    world.adapters = world.connect()
    return world


def submit(world, name, team, takes, **spec):
    spec = WorkloadSpec.model_validate({"run": str(takes), "gpus": 1} | spec)
    world.tell(events.Submitted, events.Submission(name, name, team, spec, world.clock.now()))


def live_through(world, seconds, *, server_up=True):
    for _ in range(round(seconds / TICK_S)):
        world.clock.elapsed += TICK_S
        world.cloud.enforce_leases()
        if server_up:
            world.run()
            world.cloud.hear_of_renewals()


def random_pool(draw):
    def price():
        return round(draw.uniform(0.3, 2.9), 6)

    offers = [
        offer(
            type=f"x{gpus}",
            gpus=f"A100:{gpus}",
            cpus=8 * gpus,
            on_demand=round(3.123457 * gpus, 6),
            spot=price(),
            spot_prices=[[at, price()] for at in sorted(draw.sample(range(1, 12 * HOUR), 12))],
            disk_price=draw.choice([0, 0.013699]),
        )
        for gpus in (1, 3)
    ]
    return burst(*offers, boot_time=200, max_gpus=9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_statements_add_up_exactly_and_the_ledger_matches_the_sandboxs_bill(tmp_path, seed):
    draw = random.Random(seed)
    zone, months, begins = MONTH_ENDS[seed % len(MONTH_ENDS)]
    midnight = datetime.fromisoformat(begins).timestamp()
    teams = {name: {"budget": draw.choice([9, 25, 1000])} for name in "xyz"}
    owned = home(gpus="A100:2", gpu_hour_cost=0.777777)
    config = {"time_zone": zone, "teams": teams, "home": owned}
    world = simulation(tmp_path, midnight - 4 * HOUR, random_pool(draw), **config)
    world.restart()
    for number in range(14):
        spec = {"gpus": draw.choice([1, 1, 2]), "checkpoint": draw.choice(["none", "auto", "auto"])}
        submit(world, f"j{number}", draw.choice("xyz"), draw.uniform(60, 3 * HOUR), **spec)
        live_through(world, draw.uniform(0.2, 0.8) * HOUR)
        if (running := world.cloud.live()) and draw.random() < 0.3:
            world.cloud.terminate(draw.choice(running).id, "reclaimed")
        if draw.random() < 0.15:
            live_through(world, draw.uniform(0.2, 1.5) * HOUR, server_up=False)
            world.restart()
    for name in list(world.controller.state.workloads):
        world.tell(events.CancelRequested, name)
    live_through(world, HOUR)
    assert not world.cloud.live() and not world.controller.state.nodes

    with world.database.reading() as connection:
        books = Books(connection, world.adapters.fleet, world.clock.now())
        reports = {month: cost_report(books, month) for month in (*months, None)}
        statements = {month: statement_view(statement_of(books, month), "USD") for month in months}
    for month, statement in statements.items():
        report = reports[month]
        allocated = sum(map(Decimal, statement["by_team"].values()))
        whole = Decimal(report["total"]) + Decimal(report["owned_unused"])
        assert allocated + Decimal(statement["unallocated"]) == Decimal(statement["total"]) == whole
        assert sum(map(Decimal, report["parts"].values())) == Decimal(report["total"])
        for name, team in teams.items():
            assert Decimal(report["burst_by_team"][name]) <= team["budget"]
    for month, until in ((None, float("inf")), (months[0], midnight)):
        bill = world.cloud.own_bill(tmp_path / f"bill-{month}", until)
        assert Decimal(reports[month]["burst"]) == Decimal(bill["total"]) > 0
        for name, amount in reports[month]["burst_by_team"].items():
            own = sum(Decimal(vm["cost"]) for vm in bill["vms"] if vm["tags"]["team"] == name)
            assert Decimal(amount) == own
    assert any(len(machine.prices) > 1 for machine in world.cloud.machines()), (
        "a price has to change"
    )


@pytest.fixture(params=["CET-1", "EST+5"])
def server_time_zone(request, monkeypatch):
    monkeypatch.setenv("TZ", request.param)
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


@pytest.mark.usefixtures("server_time_zone")
def test_m3_months_are_utc_in_report_and_budget_wherever_the_server_is(tmp_path):
    pool = burst(offer(on_demand=2, spot=None), idle_timeout=0)
    world = simulation(tmp_path, START + (31 * 24 - 1) * HOUR, pool, teams={"x": {"budget": 5}})
    world.restart()
    submit(world, "a", "x", 3 * HOUR, duration="3h")
    world.run()  # The node is launched, and joins at once.
    world.run(4 * HOUR, tick=1800)
    with world.database.reading() as connection:
        books = Books(connection, world.adapters.fleet, world.clock.now())
        spent = [cost_report(books, month)["burst"] for month in ("2026-01", "2026-02")]
    assert spent == ["2.00", "4.00"]
    (team,) = budget_report(world.controller.state, world.clock.now())["teams"]
    assert (team["spent"], team["left"]) == ("4.00", "1.00")
