"""These tests check that a statement's FOCUS rows are valid and add up."""

import csv
import io
import re
import subprocess
from collections import Counter
from decimal import Decimal

import pytest

from burstlane.books.focus import focus_rows
from burstlane.formats.tabular.spreadsheets import FOCUS_COLUMNS, as_csv
from tests.support.books import DAY, FEBRUARY, MARCH, Ledger
from tests.support.parts import REPOSITORY, missing
from tests.support.policy import HOUR, START, burst, home

VALIDATOR = REPOSITORY / ".tools/focus-validator"
# Each switches on the validator's rules for the optional columns that we write.
FEATURES = (
    "ACCOUNT_NAMING_SUPPORTED,MULTIPLE_PRICING_CATEGORIES_SUPPORTED,REGION_SUPPORTED,"
    "SUB_ACCOUNT_SUPPORTED,TAGGING_SUPPORTED,USAGE_MEASUREMENT_SUPPORTED"
)


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    """February has every kind of row, and is closed."""
    pools = {"home": home(gpus="A100:4", gpu_hour_cost="0.9"), "london": burst()}
    money = {"currency": "GBP", "usd_rate": 0.8, "clouds": {"london": "aws"}}
    ledger = Ledger(tmp_path_factory.mktemp("focus") / "db", pools=pools, others=1, **money)
    ledger.book("vision", 5)
    ledger.now = FEBRUARY
    ledger.close_month(usd_rate="0.81")
    ledger.book("vision", 2, START + HOUR)
    for part in ("work", "recomputed", "boot", "idle"):
        ledger.book(
            "vision", "3.333333", FEBRUARY, hours=30, on_demand=10, part=part, type="training"
        )
    ledger.book("speech", 3, FEBRUARY, market="on-demand", gpus=0, cpu_s=8 * HOUR)
    ledger.book("speech", "0.9", FEBRUARY, kind="owned")
    ledger.book("speech", "0.1", FEBRUARY, gpus=0, kind="storage", part="disk", size=10**11)
    ledger.book("speech", 1, FEBRUARY, hours=0, kind="transfer", part="dataset", size=10**10)
    ledger.book("speech", -1, FEBRUARY + 5 * DAY, gpus=-1)
    ledger.now = MARCH
    ledger.close_month("2026-02", usd_rate="0.78", discount=2, shared=1)
    ledger.book("vision", 50, FEBRUARY)  # Too late for it.
    return ledger


def rows_of(ledger, month="2026-02"):
    with ledger.books() as books:
        return focus_rows(books, month, "a1b2c3")


@pytest.mark.parametrize("month", ["2026-01", "2026-02", "2026-03"])
def test_the_rows_add_up_to_each_teams_statement(ledger, month):
    billed, statement = Counter(), ledger.statement(month)
    for row in rows_of(ledger, month):
        assert list(row) == list(FOCUS_COLUMNS) and "" not in row.values()
        billed[row["SubAccountId"]] += Decimal(row["BilledCost"])
    assert billed.pop(None, 0) == Decimal(statement["unallocated"])
    assert billed == {team: Decimal(amount) for team, amount in statement["by_team"].items()}


def test_a_correction_is_billed_now_for_the_month_that_it_concerns(ledger):
    corrections = [row for row in rows_of(ledger) if row["ChargeClass"] == "Correction"]
    assert sum(Decimal(row["BilledCost"]) for row in corrections) == Decimal("2.025")
    assert {(row["BillingPeriodStart"], row["ChargePeriodStart"]) for row in corrections} == {
        ("2026-02-01T00:00:00Z", "2026-01-01T00:00:00Z")
    }


@pytest.mark.parametrize(
    ("cell", "written"),
    [
        ("=1+1", "'=1+1"),
        (" @SUM(A1)", "' @SUM(A1)"),
        ("-2+3", "'-2+3"),
        ("\t=1", "'\t'=1"),
        ("a;=1", "a;'=1"),
        ("-2.50", "-2.50"),
        (1e-6, "0.000001"),
        ('a,"b"\nc', 'a,"b"\nc'),
    ],
)
def test_a_spreadsheet_runs_nothing(cell, written):
    assert list(csv.reader(io.StringIO(as_csv(["x"], [[cell]])))) == [["x"], [written]]


@pytest.mark.slow
def test_the_finops_foundations_validator(ledger, tmp_path):
    if not (VALIDATOR / "installed").exists():
        missing("The FOCUS validator (scripts/install-focus-validator.sh)")
    file = tmp_path / "focus.csv"
    file.write_text(as_csv(FOCUS_COLUMNS, (row.values() for row in rows_of(ledger))))
    options = ("--data-file", file, "--validate-version", "1.2", "--block-download")
    done = subprocess.run(
        [VALIDATOR / "bin/focus-validator", *options, "--applicability-criteria", FEATURES],
        # It finds its list of currencies only from here.
        cwd=VALIDATOR / "lib/python3.12/site-packages",
        capture_output=True,
        text=True,
    )
    # It exits with 0 whatever it finds, so only its report tells.
    summary = re.search(r"Pass: (\d+) \| Fail: (\d+)", done.stdout)
    assert summary and int(summary[1]) > 170, done.stdout + done.stderr
    # It lists both halves of "InvoiceId is null, or is not": 004 and 005. Every file with that
    # column fails one, and the rule that joins them, 003, passes.
    assert re.findall(r"(\S+): FAIL", done.stdout) == ["InvoiceId-C-004-C"]
    assert "InvoiceId-C-003-C: PASS" in done.stdout
