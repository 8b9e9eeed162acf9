"""These tests check which findings the books give, and their figures."""

from types import SimpleNamespace

import pytest

from burstlane.books.findings import findings
from tests.support.books import DAY, Ledger
from tests.support.policy import HOUR, START, burst, home, offer


def found(ledger, kind, teams=None):
    with ledger.books(teams) as books:
        return [finding for finding in findings(books) if finding["kind"] == kind]


def rent(ledger, name, gpus, start, hours):
    shape = SimpleNamespace(gpus=gpus)
    node = SimpleNamespace(machine=name, tags={}, offer=SimpleNamespace(shape=shape))
    ledger.state.nodes[name] = node
    ledger.book("vision", 2 * gpus * hours, start, hours, gpus, node=name)


@pytest.mark.parametrize(
    ("days", "steady_gpus", "reserved", "expected"),
    [
        (10, 4, 1, [(4, "2880.00")]),
        (10, 4, 0, [(4, None)]),
        (10, 4, "2.50", []),  # Renting is cheaper even around the clock.
        (10, 0, 1, []),  # The daily peak is flat only in daily means.
        (5, 4, 1, []),
    ],
)
def test_burst_spend_that_has_gone_flat(tmp_path, days, steady_gpus, reserved, expected):
    ledger = Ledger(tmp_path / "db", books={"reserved_gpu_hour": {"london": reserved}})
    for day in range(days):
        rent(ledger, f"steady-{day}", steady_gpus, START + day * DAY, 24)
        rent(ledger, f"peak-{day}", 8, START + day * DAY + HOUR, 6)
    ledger.now += days * DAY
    assert [
        (finding["figure"], finding["at_stake"]) for finding in found(ledger, "flat-burst")
    ] == expected
    assert found(ledger, "flat-burst", ["vision"]) == []


@pytest.mark.parametrize(
    ("days", "busy_gpus", "expected"), [(10, 1, [(25, "1440.00")]), (10, 3, []), (3, 1, [])]
)
def test_a_reserved_pool_below_the_crossover(tmp_path, days, busy_gpus, expected):
    reserved = home(gpus="A100:4", gpu_hour_cost=1, on_prem=False)
    ledger = Ledger(
        tmp_path / "db", pools={"home": reserved, "london": burst(offer(on_demand=2, spot=None))}
    )
    ledger.book("vision", 24 * days * busy_gpus, hours=24 * days, gpus=busy_gpus, kind="owned")
    ledger.now += days * DAY
    low = found(ledger, "low-duty-cycle")
    assert [(finding["figure"], finding["at_stake"]) for finding in low] == expected
    assert all("crossover is 50%" in finding["message"] for finding in low)


def test_egress_that_eats_the_saving(tmp_path):
    ledger = Ledger(tmp_path / "db")
    for team, moved in (("vision", 15), ("speech", 5)):
        ledger.book(team, 10, on_demand=30)
        ledger.book(team, moved, hours=0, kind="transfer", part="dataset")
    ledger.now += DAY
    assert [(finding["team"], finding["figure"]) for finding in found(ledger, "egress")] == [
        ("vision", 75)
    ]
    ledger.now += 31 * DAY
    assert found(ledger, "egress") == []
