"""These tests read clouds' bills and compare them with the ledger."""

import gzip
import json
from decimal import Decimal

import pytest

from burstlane.books import bills
from burstlane.books.bills import read_bill
from burstlane.books.reconciliation import reconcile
from burstlane.formats.tabular.spreadsheets import as_csv
from burstlane.model.errors import InputError

HEADER = (
    *("ProviderName", "ChargeCategory", "ServiceCategory", "ChargePeriodStart"),
    *("BilledCost", "BillingCurrency", "ResourceId", "Tags"),
)


def rental(node, job, amount, cloud="aws"):
    about = {"machine": f"i-{node}", "team": "Vision", "pool": "london", "cloud": cloud}
    return about | {
        "node": node,
        "job_id": job,
        "amount": amount,
        "dollars": str(2 * float(amount)),
    }


def rentals(month):
    rows = [rental("a", "j1", "10"), rental("b", "j1", "5"), rental("c", "j2", "2")]
    about = {"installation": "ours", "currency": "GBP", "time_zone": "UTC"}
    rows.append(rental("elsewhere", "j3", "99", "gcp"))
    return about | {"month": month or "2026-02", "rentals": rows if month == "2026-01" else []}


def row(cost, tags, resource="", category="Usage", service="Compute", day="01-15", currency="GBP"):
    start = f"2026-{day}T00:00:00Z"
    return ("AWS", category, service, start, cost, currency, resource, tags and json.dumps(tags))


def of(node):
    return {"user:burstlane-installation": "ours", "user:burstlane-node": node, "team": "Vision"}


def compare(tmp_path, *rows, **options):
    (tmp_path / "bill.csv").write_text(as_csv(HEADER, rows))
    return reconcile(read_bill(tmp_path / "bill.csv"), rentals, **options)


def test_what_differs_is_listed_and_the_rest_is_accounted_for(tmp_path):
    found = compare(
        tmp_path,
        row("9", of("a")),
        row("1.05", of("a"), service="Storage"),
        row("7", None, "arn:aws:ec2:eu-west-2:1:instance/i-b"),  # before its tags were active
        row("3", of("stray")),
        row("4", of("a"), service="Networking"),
        row("6", of("a"), day="02-01"),
        row("20", of("a") | {"user:burstlane-installation": "theirs"}),
        row("30", {"team": "Vision"}),
        row("8", None, category="Tax"),
    )
    assert (found["month"], found["by"], found["matching"]) == ("2026-01", "node", 1)
    assert [
        (difference["tag"], difference["difference"], difference["problem"])
        for difference in found["differences"]
    ] == [
        ("stray", "3.00", "not in the ledger"),
        ("b", "2.00", "billed more"),
        ("c", "-2.00", "not in the bill"),
    ]
    aside = {"networking": "4.00", "other months": "6.00", "not ours": "50.00", "tax": "8.00"}
    assert found["set_aside"] == aside
    assert (found["ledger"], found["billed"]) == ("17.00", "20.05")


@pytest.mark.parametrize(
    ("rows", "by"),
    [
        ([row("15", {"burstlane-job-id": "j1"}), row("2", of("c"))], "job"),
        (
            [
                row(
                    "17",
                    [{"key": "environment", "value": "burst"}, {"key": "team", "value": "vision"}],
                )
            ],
            "team",
        ),
        (
            [
                row(cost, of(node), currency="USD")
                for node, cost in zip("abc", (20, 10, 4), strict=True)
            ],
            "node",
        ),
    ],
)
def test_it_goes_by_the_finest_tag_that_every_row_has_and_by_the_bills_currency(tmp_path, rows, by):
    found = compare(tmp_path, *rows, tolerance=0)
    assert (found["by"], found["differences"]) == (by, [])


def test_a_large_gzipped_bill_reads_like_a_small_one(tmp_path, monkeypatch):
    text = as_csv(HEADER, [row("1.5E-3", of(f"n{number}")) for number in range(50)])
    (tmp_path / "bill.csv.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    small = list(read_bill(tmp_path / "bill.csv.gz"))
    monkeypatch.setattr(bills, "MAX_TIDIED_BYTES", 500)
    assert list(read_bill(tmp_path / "bill.csv.gz")) == small
    assert sum(charge.cost for charge in small) == Decimal("0.075")


def test_a_bill_that_a_spreadsheet_saved(tmp_path):
    (tmp_path / "bill.csv").write_text(
        "January\r\nTags;billed cost;Billing Currency;ChargePeriodStart\r\n"
        '"""team"": ""vision""";-1.234,50;eur;2026-01-15 00:00:00 UTC\r\n'
        "NULL;0,5;EUR;2026-01-15\r\n",
        encoding="utf-16",
    )
    found = [(charge.cost, charge.tags) for charge in read_bill(tmp_path / "bill.csv")]
    assert found == [(Decimal("-1234.5"), {"team": "vision"}), (Decimal("0.5"), {})]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        ([], "no charges"),
        ([row("lots", None)], "line 2: `BilledCost` is 'lots'"),
        ([row("NaN", None)], "`BilledCost`"),
        ([row("1e400", None)], "`BilledCost`"),
        ([row("1", None, day="13-01")], "`ChargePeriodStart`"),
        ([row("1", [1])], "`Tags`"),
        ([row("1", None, currency="EUR")], "Export it in GBP or USD"),
        ([row("1", None), row("1", None, currency="USD")], "mixes GBP and USD"),
    ],
)
def test_bad_rows(tmp_path, rows, problem):
    with pytest.raises(InputError, match=problem):
        compare(tmp_path, *rows)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"PAR1", "as CSV"),
        (gzip.compress(b"Tags\n" * 99, mtime=0)[:-9], "cut short"),
        (b"Cost,Tags\n1,{}\n", "no `BilledCost` column"),
    ],
)
def test_files_that_are_no_bill(tmp_path, content, problem):
    (tmp_path / "bill").write_bytes(content)
    with pytest.raises(InputError, match=problem):
        list(read_bill(tmp_path / "bill"))
