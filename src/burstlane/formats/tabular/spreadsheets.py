"""Writes CSV that is safe to open in a spreadsheet, and lists the columns of our FOCUS files."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

FOCUS_COLUMNS = (
    *("BillingAccountId", "BillingAccountName", "BillingCurrency", "InvoiceId"),
    *("BillingPeriodStart", "BillingPeriodEnd", "ChargePeriodStart", "ChargePeriodEnd"),
    *("SubAccountId", "SubAccountName"),
    *("ChargeCategory", "ChargeClass", "ChargeFrequency", "ChargeDescription"),
    *("BilledCost", "EffectiveCost", "ContractedCost", "ListCost"),
    *("PricingCategory", "PricingQuantity", "PricingUnit", "ConsumedQuantity", "ConsumedUnit"),
    *("InvoiceIssuerName", "ProviderName", "PublisherName", "RegionId", "RegionName"),
    *("ServiceName", "ServiceCategory", "ServiceSubcategory"),
    # Always null. The rules for ConsumedQuantity refer to it, so the validator needs it.
    "CommitmentDiscountStatus",
    *("Tags", "x_Pool", "x_Market", "x_Part"),
)

STATEMENT_COLUMNS = ("month", "team", "pool", "market", "part", "corrects", "gpu_hours")
QUANTITIES = ("gpu_hours", "cpu_hours", "storage_gb_hours", "transfer_gb")

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
# Where lists are separated by semicolons or tabs, a cell begins after one, quoted or not.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[ \"]*[-=+@])")


def as_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([_cell(value) for value in row] for row in (header, *rows))
    return text.getvalue()


def money_csv(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], currency: str) -> str:
    return as_csv(
        [*columns, "currency"], ([*(row[column] for column in columns), currency] for row in rows)
    )


def focus_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    return as_csv(FOCUS_COLUMNS, ([row[name] for name in FOCUS_COLUMNS] for row in rows))


def statement_rows(statement: Mapping[str, Any]) -> list[dict[str, Any]]:
    month = {"month": statement["month"]}
    return [line | month | {"team": line["team"] or "(unallocated)"} for line in statement["lines"]]


def _cell(value: object) -> str:
    """Format one cell. Text that a spreadsheet would run as a formula gets an apostrophe."""
    if isinstance(value, float):
        return f"{value:.6f}".rstrip("0").rstrip(".")
    text = "" if value is None else str(value).replace("\r", " ")
    if _NUMBER.fullmatch(text):
        return text
    return "'" * bool(_FORMULA.match(text)) + _INNER_FORMULA.sub("'", text)
