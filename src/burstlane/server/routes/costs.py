"""These routes give costs, statements and findings. A caller sees only those of their teams."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from burstlane.books import statements
from burstlane.books.costs import breakdown, cost_report
from burstlane.books.findings import findings
from burstlane.books.focus import focus_rows
from burstlane.books.key_costs import key_costs
from burstlane.books.reader import Books
from burstlane.books.units import unit_costs
from burstlane.model.api import books as views
from burstlane.model.errors import InputError, near_miss
from burstlane.model.limits import MAX_PAGE
from burstlane.model.money import decimal_string, parse_money, to_micros
from burstlane.model.roles import Caller
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import Admin, Auditor, Viewer

router = APIRouter()

_MONTH = r"(19[7-9]|2[0-9][0-9])[0-9]-(0[1-9]|1[0-2])"
Month = Annotated[str | None, Query(pattern=f"^{_MONTH}$", description="By default, this one.")]
Months = Annotated[str | None, Query(pattern=f"^(all|{_MONTH})$", description="One, or `all`.")]
Name = Annotated[str | None, Query(max_length=200)]
_DIMENSION = f"({'|'.join(views.DIMENSIONS)})"


class CloseRequest(BaseModel):
    """This asks to close a month. Amounts are in the books' currency."""

    model_config = ConfigDict(extra="forbid")

    month: str = Field(pattern=f"^{_MONTH}$")
    usd_rate: Decimal | None = Field(default=None, gt=0, le=10**6, decimal_places=12)
    discount: str = Field(default="0", max_length=100)
    shared: str = Field(default="0", max_length=100)
    dry_run: bool = False


@router.get("/cost")
def cost(
    installation: CurrentInstallation, caller: Viewer, month: Months = None, team: Name = None
) -> views.CostView:
    """Return who spent what in a month, or in all time."""
    with _books(installation, caller, team) as books:
        return cost_report(books, _chosen(books, month))


@router.get("/cost/breakdown")
def cost_breakdown(
    installation: CurrentInstallation,
    caller: Viewer,
    by: Annotated[str, Query(pattern=f"^{_DIMENSION}(,{_DIMENSION}){{0,7}}$")] = "team",
    month: Months = None,
    team: Name = None,
    limit: Annotated[int, Query(ge=1, le=100 * MAX_PAGE)] = MAX_PAGE,
) -> list[views.SliceView]:
    """Return the costs, broken down by the dimensions in `by`."""
    with _books(installation, caller, team) as books:
        return breakdown(books, _chosen(books, month), list(dict.fromkeys(by.split(","))), limit)


@router.get("/cost/statement")
def statement(
    installation: CurrentInstallation, caller: Viewer, month: Month = None, team: Name = None
) -> views.StatementView:
    """Return a month's statement, which charges all of its cost to teams."""
    with _books(installation, caller, team) as books:
        found = statements.statement_of(books, month or books.this_month)
        return statements.statement_view(found, books.config.currency)


@router.get("/cost/focus")
def focus(
    installation: CurrentInstallation, caller: Viewer, month: Month = None, team: Name = None
) -> list[dict[str, str | None]]:
    """Return the month's statement as rows of FOCUS 1.2."""
    with _books(installation, caller, team) as books:
        return focus_rows(books, month or books.this_month, installation.database.installation)


@router.get("/cost/units")
def units(
    installation: CurrentInstallation,
    caller: Viewer,
    month: Months = None,
    team: Name = None,
    workload: Name = None,
    per: Literal["day", "month"] = "month",
) -> list[views.UnitCostView]:
    """Return the cost of a run, a task, 1,000 inferences and a million tokens."""
    with _books(installation, caller, team) as books:
        return unit_costs(books, _chosen(books, month), daily=per == "day", workload=workload)


@router.get("/cost/keys")
def keys(
    installation: CurrentInstallation, caller: Viewer, month: Months = None, team: Name = None
) -> list[views.KeyCostView]:
    """Return each calling key's requests and tokens, and its share of each service's cost."""
    with _books(installation, caller, team) as books:
        return key_costs(books, _chosen(books, month))


@router.get("/cost/rentals")
def rentals(
    installation: CurrentInstallation, caller: Auditor, month: Month = None
) -> views.RentalsView:
    """Return each rented node's cost, to compare with a cloud's bill."""
    with _books(installation, caller) as books:
        month = month or books.this_month
        return views.RentalsView(
            installation=installation.database.installation,
            currency=books.config.currency,
            time_zone=books.config.time_zone,
            month=month,
            rentals=[_rental_view(row) for row in books.rentals(month, month)],
        )


@router.post("/cost/close")
def close(
    installation: CurrentInstallation, caller: Admin, request: CloseRequest
) -> views.StatementView:
    """Freeze the month's statement for good."""
    currency = installation.fleet.config.currency
    amounts = (
        to_micros(parse_money(text, currency)) for text in (request.discount, request.shared)
    )
    invoice = statements.Invoice(request.usd_rate, *amounts)
    with _books(installation, caller) as books:
        closing = statements.prepare_closing(books, request.month, invoice)
    if request.dry_run:
        return statements.statement_view(closing.statement, currency)
    with installation.database.writing() as connection:
        statements.close(connection, closing, time.time(), caller.actor)
    return statement(installation, caller, request.month)


@router.get("/findings")
def list_findings(
    installation: CurrentInstallation, caller: Viewer, team: Name = None
) -> list[views.FindingView]:
    """Return the findings, the most expensive first. Only viewers of all teams get pools' ones."""
    with _books(installation, caller, team) as books:
        return findings(books)


@contextmanager
def _books(installation: Installation, caller: Caller, team: str | None = None) -> Iterator[Books]:
    """Yield the books as the caller may see them, narrowed to `team` if it is given."""
    if team is not None:
        caller.require(team, "viewer")
    with installation.reading() as connection:
        books = Books(
            connection, installation.fleet, time.time(), caller.teams if team is None else [team]
        )
        # A team that has left the config keeps its past.
        if team is not None and team not in books.config.team_names and not books.has_costs():
            known = [name for name in books.config.team_names if caller.may(name)]
            raise InputError(f"There is no team {team[:80]!r}. {near_miss(team, known)}")
        yield books


def _chosen(books: Books, month: str | None) -> str | None:
    return None if month == "all" else month or books.this_month


def _rental_view(row: dict[str, Any]) -> views.RentalView:
    return views.RentalView(
        node=row["node"],
        machine=row["machine"],
        team=row["team"],
        job_id=row["job_id"],
        pool=row["pool"],
        cloud=row["cloud"],
        amount=decimal_string(row["amount"]),
        dollars=decimal_string(row["dollars"]) if row["dollars"] else None,
    )
