"""This module writes a statement as FOCUS 1.2, the FinOps Foundation's format for cost and usage.

Usage is by day. Shared costs, adjustments and corrections are rows for the whole month.
`BilledCost` adds up to the statement, for each team and in all.
"""

import json
from datetime import UTC, datetime

from burstlane.books.reader import Books, part_of
from burstlane.books.statements import ADJUSTMENTS, DISCOUNT, StatementLine, days_of, statement_of
from burstlane.clouds.registry import provider_of
from burstlane.db.books.postings import Key, Sums, provider_and_region
from burstlane.formats.tabular.spreadsheets import FOCUS_COLUMNS
from burstlane.model.calendar import day_bounds, month_bounds
from burstlane.model.money import decimal_string
from burstlane.model.units import GB, HOUR

Row = dict[str, str | None]

_OURS = "burstlane"
# A service's name, category and subcategory.
_COMPUTE = ("Compute", "Compute", "Virtual Machines")
_SERVICES = {
    "storage": ("Disks", "Storage", "Block Storage"),
    "transfer": ("Data transfer", "Networking", "Network Connectivity"),
    **dict.fromkeys(ADJUSTMENTS, ("Adjustments", "Other", "Other (Other)")),
}
_PRICING = {"on-demand": "Standard", "spot": "Dynamic"}
_DESCRIPTIONS = {
    "work": "Work",
    "recomputed": "Work that was lost in an interruption",
    "boot": "Rented nodes, booting",
    "idle": "Rented nodes, idle",
    "unknown": "A rented machine that had no record",
    "observed": "Jobs that went straight to the cluster",
    "storage": "Rented nodes' disks",
    "transfer": "Data moved between pools",
    "owned-idle": "Owned GPUs, idle",
    "owned-others": "Owned GPUs, running others' work",
    "shared-idle": "Share of owned GPUs' idle time",
    "exchange": "Difference to the invoice's exchange rate",
    "discount": "Share of the invoices' discounts",
    "shared-cost": "Share of the invoices' other costs",
}


def focus_rows(books: Books, month: str, installation: str) -> list[Row]:
    """Return a month's rows: each day's usage, and then the adjustments and corrections."""
    statement = statement_of(books, month)
    zone, whole_month = statement.time_zone, month_bounds(month, statement.time_zone)
    common: Row = dict.fromkeys(FOCUS_COLUMNS) | {
        "BillingAccountId": installation,
        "BillingAccountName": _OURS,
        "BillingCurrency": books.config.currency,
        # To the teams it is the platform that sells and charges. A cloud is the publisher.
        "InvoiceIssuerName": _OURS,
        "ProviderName": _OURS,
        "InvoiceId": f"{installation}-{month}" if statement.closed_at else None,
        **_period("Billing", whole_month),
    }
    rows = [
        common | _usage(key, sums) | _period("Charge", day_bounds(key.period, zone))
        for key, sums in sorted(days_of(books, month).items(), key=lambda entry: entry[0])
        if sums.amount or sums.gpu_s > 0.01 or sums.cpu_s > 0.01
    ]
    for line in statement.lines:
        if line.corrects or line.part in ADJUSTMENTS:
            period = month_bounds(line.corrects, zone) if line.corrects else whole_month
            rows.append(common | _adjustment(books, line) | _period("Charge", period))
    return rows


def _usage(key: Key, sums: Sums) -> Row:
    """Return the columns for one day's usage, or for an adjustment if it is negative."""
    listed = sums.on_demand if key.kind == "rental" else sums.amount
    row = _charge(key, part_of(key), sums.amount, listed)
    quantity, unit = _quantity(key, sums)
    if quantity < 0 or sums.amount < 0:  # Late news has taken back more than the day holds.
        return row | {"ChargeCategory": "Adjustment", "ChargeFrequency": "One-Time"}
    amount = f"{quantity:.6f}"
    return row | {
        "ChargeCategory": "Usage",
        "ChargeFrequency": "Usage-Based",
        "PricingCategory": _PRICING.get(key.market, "Other"),
        "PricingQuantity": amount,
        "PricingUnit": unit,
        "ConsumedQuantity": amount,
        "ConsumedUnit": unit,
    }


def _adjustment(books: Books, line: StatementLine) -> Row:
    provider, region = provider_and_region(books.config, line.pool)
    key = Key("", line.team, line.pool, line.market, provider=provider, region=region)
    return _charge(key, line.part, line.amount, line.amount) | {
        "ChargeCategory": "Credit" if line.part == DISCOUNT else "Adjustment",
        "ChargeClass": "Correction" if line.corrects else None,
        "ChargeFrequency": "One-Time",
    }


def _charge(key: Key, part: str, amount: int, listed: int) -> Row:
    """Return the columns that every kind of row has. `listed` is the cost at list prices."""
    service, category, subcategory = _SERVICES.get(part, _COMPUTE)
    tags = {"team": key.team, "workload_type": key.type, "service": key.service}
    tags = {name: value for name, value in tags.items() if value}
    return {
        **dict.fromkeys(("BilledCost", "EffectiveCost", "ContractedCost"), decimal_string(amount)),
        "ListCost": decimal_string(listed),
        "ChargeDescription": _DESCRIPTIONS.get(part, part),
        "PublisherName": _publisher(key.provider),
        "RegionId": key.region or None,
        "RegionName": key.region or None,
        "ServiceName": service,
        "ServiceCategory": category,
        "ServiceSubcategory": subcategory,
        "SubAccountId": key.team or None,
        "SubAccountName": key.team or None,
        "Tags": json.dumps(tags) if tags else None,
        "x_Pool": key.pool or None,
        "x_Market": key.market or None,
        "x_Part": part,
    }


def _quantity(key: Key, sums: Sums) -> tuple[float, str]:
    if key.kind == "storage":
        return sums.byte_s / GB / HOUR, "GB-Hours"
    if key.kind == "transfer":
        return sums.bytes / GB, "GB"
    if sums.gpu_s or not sums.cpu_s:
        return sums.gpu_s / HOUR, "GPU-Hours"
    return sums.cpu_s / HOUR, "Core-Hours"


def _period(name: str, bounds: tuple[float, float]) -> Row:
    start, end = (
        datetime.fromtimestamp(bound, UTC).strftime("%Y-%m-%dT%H:%M:%SZ") for bound in bounds
    )
    return {f"{name}PeriodStart": start, f"{name}PeriodEnd": end}


def _publisher(cloud: str) -> str:
    """Return the name that a real cloud has in bills, or burstlane's own for anything else."""
    provider = provider_of(cloud)
    return (provider.is_real and (provider.bill_name or provider.name)) or _OURS
