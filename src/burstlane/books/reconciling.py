"""Comparing the ledger with a cloud's bill, by the finest tag that the bill has throughout."""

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
    tag: str
    team: str | None
    ledger: str
    billed: str
    difference: str
    problem: str


class ReconciliationView(TypedDict):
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
    """What says whose a charge is."""

    installation: str
    node: str
    job: str
    team: str
    burst: bool
    resource: str


class _Item(NamedTuple):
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
    """For `month`, or the one that most of the bill's rows lie in."""
    books = rentals_of(month)
    items, rows = _summed(charges, books["time_zone"])
    if not rows or (month and month not in rows):
        which = f" for {month}; it has {', '.join(sorted(rows))}" if rows else ""
        raise InputError(f"The bill has no charges{which}. Check its export.")
    month = month or rows.most_common(1)[0][0]
    books = books if books["month"] == month else rentals_of(month)
    currency = _currency({it.currency for it in items}, books["currency"])
    clouds = {it.cloud for it in items}
    rentals = [it for it in books["rentals"] if None in clouds or it["cloud"] in clouds]

    ours, set_aside = _sorted_out(items, month, books["installation"], rentals)
    by = next((it for it in ("node", "job") if all(getattr(m, it) for m in ours)), "team")
    ledger, billed, teams = Counter[str](), Counter[str](), dict[str, str]()
    for marks, cost in ours.items():
        billed[tag := getattr(marks, by)] += to_micros(cost)
        teams[tag] = marks.team
    for it in rentals:
        amount = it["amount"] if currency == books["currency"] else it["dollars"] or "0"
        ledger[tag := getattr(_marks_of(it), by)] += to_micros(Decimal(amount))
        teams[tag] = it["team"]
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
        set_aside={why: decimal_string(to_micros(it)) for why, it in sorted(set_aside.items())},
    )


def _summed(charges: Iterable[Charge], zone: str) -> tuple[dict[_Item, Decimal], Counter[str]]:
    """And the number of rows in each month."""
    items, rows = defaultdict[_Item, Decimal](Decimal), Counter[str]()
    for it in charges:
        month, tags = month_of(it.start, zone)[0], it.tags
        marks = _Marks(
            tags.get("burstlane-installation") or tags.get("installation", ""),
            tags.get("burstlane-node", ""),
            tags.get("burstlane-job-id") or tags.get("job-id", ""),
            tags.get("team", ""),
            tags.get("environment") == "burst",
            it.resource,
        )
        items[_Item(month, it.currency, it.cloud, it.category, marks)] += it.cost
        rows[month] += 1
    return items, rows


def _sorted_out(
    items: dict[_Item, Decimal], month: str, installation: str, rentals: list[RentalView]
) -> tuple[dict[_Marks, Decimal], dict[str, Decimal]]:
    """Our nodes' and disks' usage, with the marks that the ledger can fill in; and the rest."""
    ours, set_aside = defaultdict[_Marks, Decimal](Decimal), defaultdict[str, Decimal](Decimal)
    known = {
        name.lower().rpartition("/")[2]: _marks_of(it)
        for it in rentals
        for name in filter(None, (it["machine"], it["node"]))
    }
    teams_of_jobs = {it.job: it.team for it in known.values() if it.job}
    for item, cost in items.items():
        marks = item.marks
        match = known.get(marks.node) or known.get(marks.resource)
        marked = bool(match or marks.node or marks.job in teams_of_jobs or marks.burst)
        if not (marks.installation == installation if marks.installation else marked):
            set_aside[_NOT_OURS if item.category in ("usage", "networking") else item.category] += (
                cost
            )
        elif item.month != month:
            set_aside["other months"] += cost
        elif item.category != "usage":
            set_aside[item.category] += cost
        else:
            ours[match or marks._replace(team=teams_of_jobs.get(marks.job, marks.team))] += cost
    return ours, set_aside


def _marks_of(it: RentalView) -> _Marks:
    return _Marks(
        "", it["node"].lower(), (it["job_id"] or "").lower(), it["team"].lower(), True, ""
    )


def _currency(billed_in: set[str], books: str) -> str:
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
