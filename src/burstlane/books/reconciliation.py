"""This module compares the ledger with a cloud's bill, by the finest tag that all charges have."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import NamedTuple

from typing_extensions import TypedDict

from burstlane.books.bills import Charge
from burstlane.model.api.books import RentalsView, RentalView
from burstlane.model.calendar import month_of
from burstlane.model.errors import InputError
from burstlane.model.money import decimal_string, to_micros

# Clouds round each charge, so a cent is no difference.
_LEAST_DIFFERENCE = 10_000
_NOT_OURS = "not ours"


class DifferenceView(TypedDict):
    """The ledger and the bill differ for this node, job or team."""

    tag: str
    team: str | None
    ledger: str
    billed: str
    difference: str
    problem: str


class ReconciliationView(TypedDict):
    """This gives the totals of the ledger and the bill, and where they differ."""

    month: str
    currency: str
    by: str  # node, job or team
    ledger: str
    billed: str
    difference: str
    matching: int
    differences: list[DifferenceView]
    # What the bill has besides, by why it is not compared.
    set_aside: dict[str, str]


class _Marks(NamedTuple):
    """These tags say whose a charge is."""

    installation: str
    node: str
    job: str
    team: str
    burst: bool
    resource: str


class _Item(NamedTuple):
    """Charges that agree in all of this are summed."""

    month: str
    currency: str
    cloud: str | None
    category: str
    marks: _Marks


def reconcile(
    charges: Iterable[Charge],
    rentals_of: Callable[[str | None], RentalsView],
    month: str | None = None,
    tolerance: float = 0.01,
) -> ReconciliationView:
    """Compare a bill with the ledger, for `month` or else the one that most of its rows lie in."""
    books = rentals_of(month)
    items, rows = _summed(charges, books["time_zone"])
    if not rows or (month and month not in rows):
        which = f" for {month}; it has {', '.join(sorted(rows))}" if rows else ""
        raise InputError(f"The bill has no charges{which}. Check its export.")
    month = month or rows.most_common(1)[0][0]
    books = books if books["month"] == month else rentals_of(month)
    currency = _currency({item.currency for item in items}, books["currency"])
    clouds = {item.cloud for item in items}
    rentals = [rental for rental in books["rentals"] if None in clouds or rental["cloud"] in clouds]

    ours, not_compared = _sorted_out(items, month, books["installation"], rentals)
    by = next(
        (name for name in ("node", "job") if all(getattr(marks, name) for marks in ours)), "team"
    )
    ledger, billed, teams = Counter[str](), Counter[str](), dict[str, str]()
    for marks, cost in ours.items():
        billed[tag := getattr(marks, by)] += to_micros(cost)
        teams[tag] = marks.team
    for rental in rentals:
        amount = rental["amount"] if currency == books["currency"] else rental["dollars"] or "0"
        ledger[tag := getattr(_marks_of(rental), by)] += to_micros(Decimal(amount))
        teams[tag] = rental["team"]
    differing = [
        tag
        for tag in teams
        if abs(billed[tag] - ledger[tag]) > max(_LEAST_DIFFERENCE, tolerance * abs(ledger[tag]))
    ]
    differing.sort(key=lambda tag: (-abs(billed[tag] - ledger[tag]), tag))
    return ReconciliationView(
        month=month,
        currency=currency,
        by=by,
        ledger=decimal_string(ledger.total()),
        billed=decimal_string(billed.total()),
        difference=decimal_string(billed.total() - ledger.total()),
        matching=len(teams) - len(differing),
        differences=[_difference(tag, teams[tag], ledger, billed) for tag in differing],
        set_aside={
            why: decimal_string(to_micros(amount)) for why, amount in sorted(not_compared.items())
        },
    )


def _summed(charges: Iterable[Charge], zone: str) -> tuple[dict[_Item, Decimal], Counter[str]]:
    """Return the cost of each item, and the number of rows in each month."""
    items, rows = defaultdict[_Item, Decimal](Decimal), Counter[str]()
    for charge in charges:
        month, tags = month_of(charge.start, zone)[0], charge.tags
        marks = _Marks(
            tags.get("burstlane-installation") or tags.get("installation", ""),
            tags.get("burstlane-node", ""),
            tags.get("burstlane-job-id") or tags.get("job-id", ""),
            tags.get("team", ""),
            tags.get("environment") == "burst",
            charge.resource,
        )
        items[_Item(month, charge.currency, charge.cloud, charge.category, marks)] += charge.cost
        rows[month] += 1
    return items, rows


def _sorted_out(
    items: dict[_Item, Decimal], month: str, installation: str, rentals: list[RentalView]
) -> tuple[dict[_Marks, Decimal], dict[str, Decimal]]:
    """Split the bill into the usage of our nodes and disks, and the rest by why it is left out.

    Our usage gets the marks that the ledger can fill in.
    """
    ours, not_compared = defaultdict[_Marks, Decimal](Decimal), defaultdict[str, Decimal](Decimal)
    known = {
        name.lower().rpartition("/")[2]: _marks_of(rental)
        for rental in rentals
        for name in filter(None, (rental["machine"], rental["node"]))
    }
    teams_of_jobs = {node.job: node.team for node in known.values() if node.job}
    for item, cost in items.items():
        marks = item.marks
        match = known.get(marks.node) or known.get(marks.resource)
        marked = bool(match or marks.node or marks.job in teams_of_jobs or marks.burst)
        if not (marks.installation == installation if marks.installation else marked):
            why = _NOT_OURS if item.category in ("usage", "networking") else item.category
            not_compared[why] += cost
        elif item.month != month:
            not_compared["other months"] += cost
        elif item.category != "usage":
            not_compared[item.category] += cost
        else:
            ours[match or marks._replace(team=teams_of_jobs.get(marks.job, marks.team))] += cost
    return ours, not_compared


def _marks_of(rental: RentalView) -> _Marks:
    return _Marks(
        "",
        rental["node"].lower(),
        (rental["job_id"] or "").lower(),
        rental["team"].lower(),
        True,
        "",
    )


def _currency(billed_in: set[str], books: str) -> str:
    """Return the bill's one currency, which has to be that of the books or USD."""
    if len(billed_in) > 1:
        raise InputError(f"The bill mixes {' and '.join(sorted(billed_in))}. Give one at a time.")
    if not billed_in <= {books, "USD"}:
        raise InputError(
            f"The bill is in {min(billed_in)}, and the books are in {books}. "
            f"Export it in {' or '.join(sorted({books, 'USD'}))}."
        )
    return min(billed_in)


def _difference(tag: str, team: str, ledger: Counter[str], billed: Counter[str]) -> DifferenceView:
    more = "billed more" if billed[tag] > ledger[tag] else "billed less"
    missing = "not in the ledger" if tag not in ledger else "not in the bill" * (tag not in billed)
    return DifferenceView(
        tag=tag or "(none)",
        team=team or None,
        ledger=decimal_string(ledger[tag]),
        billed=decimal_string(billed[tag]),
        difference=decimal_string(billed[tag] - ledger[tag]),
        problem=missing or more,
    )
