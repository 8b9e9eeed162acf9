"""These tests cover monthly statements, shared costs, closing a month and corrections."""

import random
from decimal import Decimal

import pytest

from burstlane.books import statements
from burstlane.books.allocation import apportion
from burstlane.books.costs import breakdown, cost_report
from burstlane.model.calendar import day_bounds, shares_by_day
from burstlane.model.errors import InputError
from tests.support.books import DAY, FEBRUARY, MARCH, Ledger
from tests.support.policy import HOUR, START, burst, home

OWNED = {"home": home(gpus="A100:4", gpu_hour_cost=1), "london": burst()}
QUOTAS = {"vision": {"gpu_quota": 1}, "speech": {"gpu_quota": 3}}
POUNDS = {"currency": "GBP", "usd_rate": 0.8, "clouds": {"london": "aws"}}


def charges(statement):
    amounts = statement["by_team"] | {"nobody": statement["unallocated"]}
    assert sum(map(Decimal, amounts.values())) == Decimal(statement["total"])
    assert sum(Decimal(line["amount"]) for line in statement["lines"]) == Decimal(
        statement["total"]
    )
    return {team: float(amount) for team, amount in amounts.items()}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        # Of 40 GPU-hours: vision 6, speech 4, others 10, and 20 idle.
        ("usage", {"vision": 12, "speech": 8, "nobody": 20}),
        ("quota", {"vision": 11, "speech": 19, "nobody": 10}),
        ("even", {"vision": 16, "speech": 14, "nobody": 10}),
        ("none", {"vision": 6, "speech": 4, "nobody": 30}),
    ],
)
def test_owned_cost_is_shared_by_the_stated_rule(tmp_path, rule, expected):
    ledger = Ledger(
        tmp_path / "db", pools=OWNED, teams=QUOTAS, books={"share_owned": rule}, others=1
    )
    ledger.book("vision", 6, hours=6, kind="owned")
    ledger.book("speech", 4, hours=2, gpus=2, kind="owned")
    ledger.now += 10 * HOUR
    assert charges(ledger.statement()) == expected
    assert ledger.statement()["total"] == "40.00"


def test_an_observed_teams_jobs_are_not_counted_again_as_others_work(tmp_path):
    ledger = Ledger(tmp_path / "db", pools=OWNED, books={"share_owned": "none"}, others=3)
    ledger.book("vision", "2.50", gpus=2, kind="owned", part="observed")  # 0.50 is for CPU jobs
    ledger.now += HOUR
    parts = {line["part"]: line["amount"] for line in ledger.statement()["lines"]}
    assert parts == {"observed": "2.50", "owned-others": "1.00", "owned-idle": "1.00"}


def test_owned_gpus_are_priced_as_they_were_at_the_time(tmp_path):
    ledger = Ledger(tmp_path / "db", pools=OWNED)
    ledger.now = FEBRUARY - HOUR
    ledger.configure(pools=OWNED | {"home": home(gpus="A100:2", gpu_hour_cost=5)})
    ledger.now = FEBRUARY + 3 * HOUR
    assert ledger.statement()["total"] == f"{4 * 743 + 10}.00"
    assert ledger.statement("2026-02")["total"] == "30.00"


def test_a_team_sees_its_own_lines_only(tmp_path):
    ledger = Ledger(tmp_path / "db", pools=OWNED)
    ledger.book("vision", 1, kind="owned")
    ledger.book("speech", 3, gpus=3, kind="owned")
    ledger.now += 2 * HOUR
    own = ledger.statement(teams=["vision"])
    assert charges(own) == {"vision": 2, "nobody": 0}
    with ledger.books(["vision"]) as books:
        assert "speech" not in f"{own} {cost_report(books, None)}"


def test_savings_count_idle_owned_gpus_and_recomputed_time_against_us(tmp_path):
    ledger = Ledger(tmp_path / "db", pools=OWNED)
    ledger.book("vision", 2, gpus=2, kind="owned")  # 6 on demand; 2 more GPU-hours are idle
    ledger.book("vision", 1, on_demand=3)
    ledger.book("vision", 1, on_demand=3, part="recomputed")
    ledger.book("vision", "0.50", hours=0, kind="transfer", part="dataset", size=25 * 10**9)
    ledger.now += HOUR
    with ledger.books() as books:
        savings = cost_report(books, "2026-01")["savings"]
        (moved,) = [
            cost_slice
            for cost_slice in breakdown(books, None, ["part"], 10)
            if cost_slice["transfer_gb"]
        ]
    assert [savings[key] for key in ("on_demand", "paid", "saved")] == ["9.50", "6.50", "3.00"]
    assert savings["saved_by_spot"] == "1.00"
    assert (moved["keys"], moved["transfer_gb"]) == ({"part": "transfer"}, 25)


def test_owned_gpus_that_no_cloud_offers_are_not_compared(tmp_path):
    ledger = Ledger(tmp_path / "db", pools=OWNED | {"home": home(gpus="T4:2", gpu_hour_cost=1)})
    ledger.book("vision", 1, kind="owned")
    ledger.now += HOUR
    with ledger.books() as books:
        savings = cost_report(books, None)["savings"]
    assert (savings["saved"], savings["not_compared"]) == ("0.00", "2.00")


def test_closing_freezes_the_month_and_late_charges_become_corrections(location):
    ledger = Ledger(location, **POUNDS)
    ledger.book("vision", 240)  # $300
    ledger.book("speech", 80)
    ledger.now = FEBRUARY + DAY
    ledger.close_month(usd_rate="0.75", discount=40, shared=8)
    january = ledger.statement()
    assert charges(january) == {"vision": 225 - 30 + 6, "speech": 75 - 10 + 2, "nobody": 0}
    assert january["closed"] and ledger.audit("close")[0]["actor"] == "finance"

    ledger.book("speech", 8, FEBRUARY - HOUR)
    ledger.book("vision", 1, FEBRUARY)
    assert ledger.statement() == january
    february = ledger.statement("2026-02")
    assert charges(february) == {"vision": 1, "speech": 7.5, "nobody": 0}
    assert {line["corrects"] for line in february["lines"] if line["team"] == "speech"} == {
        "2026-01"
    }

    ledger.now = MARCH
    ledger.close_month("2026-02")
    assert ledger.statement("2026-03")["lines"] == []
    ledger.book("speech", -4, FEBRUARY - HOUR, gpus=0)
    assert charges(ledger.statement("2026-03")) == {"speech": -3.75, "nobody": 0}


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"month": "2026-02"}, "not over yet"),
        ({"month": "2025-06"}, "Nothing is booked"),
        ({"discount": 11}, r"more than the \$10.00"),
        ({"usd_rate": "0.8"}, "nothing to exchange"),
    ],
)
def test_a_closing_that_makes_no_sense_changes_nothing(tmp_path, arguments, problem):
    ledger = Ledger(tmp_path / "db")
    ledger.book("vision", 10)
    ledger.now = FEBRUARY
    with pytest.raises(InputError, match=problem):
        ledger.close_month(**arguments)
    assert ledger.statement()["closed"] is None


def test_of_two_closings_at_once_the_second_is_refused(tmp_path):
    ledger = Ledger(tmp_path / "db")
    ledger.book("vision", 10)
    ledger.now = FEBRUARY
    with ledger.books() as books:
        slower = statements.prepare_closing(books, "2026-01", statements.Invoice())
    ledger.close_month(discount=1)
    with pytest.raises(InputError, match="closed already"), ledger.database.writing() as connection:
        statements.close(connection, slower, ledger.now, "other")
    assert ledger.statement()["total"] == "9.00"


@pytest.mark.parametrize("seed", range(3))
def test_statements_add_up_to_the_ledger_in_whatever_order_months_are_closed(tmp_path, seed):
    rng, months = random.Random(seed), ["2026-01", "2026-02", "2026-03"]
    ledger, booked = Ledger(tmp_path / "db", time_zone="Europe/London"), Decimal(0)
    ledger.now = START + 100 * DAY
    for month in (*rng.sample(months, 3), None):
        for day in (5, 40, 87):  # The last is across the start of summer time.
            amount = Decimal(rng.randrange(-(10**6), 10**8)) / 10**6
            ledger.book(rng.choice(["vision", "speech"]), amount, START + day * DAY, hours=30)
            booked += amount
        if month:
            ledger.close_month(month, shared="0.000001")
    totals = [Decimal(ledger.statement(month)["total"]) for month in (*months, "2026-04")]
    assert sum(totals) == booked + Decimal("0.000003")
    with ledger.books() as books:
        assert (
            sum(Decimal(cost_slice["cost"]) for cost_slice in breakdown(books, None, ["day"], 2))
            == booked
        )


def test_days_follow_daylight_saving():
    start, end = day_bounds("2026-03-29", "Europe/London")
    assert end - start == 23 * HOUR
    shares = list(shares_by_day(start - HOUR, 25 * HOUR, "Europe/London"))
    assert shares == [("2026-03-28", 0, 0.04), ("2026-03-29", 0.04, 0.96), ("2026-03-30", 0.96, 1)]


@pytest.mark.parametrize("amount", [100, -100, 1, 0, 10**18 + 1])
def test_sharing_loses_no_millionth(amount):
    shares = apportion(amount, {"a": 1, "b": 1, "c": 1, "nothing": 0})
    assert sum(shares.values()) == amount and "nothing" not in shares
    assert max(shares.values()) - min(shares.values()) <= 1
