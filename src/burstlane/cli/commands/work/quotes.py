"""A dry run says what each job should cost in all, and what the whole file should."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from burstlane.model.money import format_money
from burstlane.model.units import format_duration

if TYPE_CHECKING:
    from burstlane.model.api.runs import QuoteView
    from burstlane.model.api.workloads import DecisionView


def total_cost(decisions: Sequence[DecisionView]) -> str:
    """Return the expected cost of all the file's jobs. Services and workers have no end."""
    quotes = (decision.get("quote") for decision in decisions)
    return f"{sum((Decimal(quote['cost']) for quote in quotes if quote), Decimal(0)):f}"


def quote_sentences(quote: QuoteView, currency: str) -> str:
    """Say what a job should cost, where that comes from, and what it rests on."""
    tasks, rented = quote["tasks"], quote["rented_tasks"]
    each = format_duration(quote["task_seconds"])
    what = f"{tasks:,} tasks of {each}" if tasks > 1 else each
    words = f"\nIn all it should cost {format_money(quote['cost'], currency)}, for {what}"
    if 0 < rented < tasks:
        words += f": {tasks - rented:,} at home and {rented:,} rented."
    else:
        words += " on rented nodes." if rented else " at home."
    if Decimal(quote["billed"]) not in (0, Decimal(quote["cost"])):
        words += f" {format_money(quote['billed'], currency)} of that goes on a cloud's bill."
    if rented < tasks and quote["if_all_rented"]:
        words += f" All rented, it would cost {format_money(quote['if_all_rented'], currency)}."
    if not quote["is_duration_known"]:
        words += f" {each} is a guess, so give a `duration`."
    return words
