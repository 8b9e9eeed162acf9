"""This module explains why a month's statement differs from what the teams' work ran up."""

from collections import defaultdict
from decimal import Decimal

from burstlane.model.api.books import CostView, StatementView

_LABELS = {
    "owned-idle": "Idle owned GPUs",
    "shared-idle": "Idle owned GPUs",
    "owned-others": "Others' work on owned GPUs",
    "discount": "The invoices' discounts",
    "shared-cost": "The invoices' other costs",
    "exchange": "The invoices' exchange rate",
}
_BOOKED_LATE = "Booked since it was closed, and charged in a later month"


def steps_to_statement(report: CostView, statement: StatementView) -> dict[str, str]:
    """Return the labelled amounts that lead from the report's total to the statement's."""
    steps: defaultdict[str, Decimal] = defaultdict(Decimal)
    for line in statement["lines"]:
        corrected = line["corrects"]
        if label := f"Corrections to {corrected}" if corrected else _LABELS.get(line["part"]):
            steps[label] += Decimal(line["amount"])
    if statement["closed"]:
        explained = Decimal(report["total"]) + sum(steps.values())
        steps[_BOOKED_LATE] = Decimal(statement["total"]) - explained
    return {label: f"{amount:f}" for label, amount in steps.items() if amount}
