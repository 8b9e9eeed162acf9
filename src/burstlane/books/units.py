"""Unit costs: of a run, 1,000 inferences, a million tokens and a task; at home and burst apart."""

from collections import Counter, defaultdict
from typing import NamedTuple

from burstlane.books.reading import BEGINNING, END, Books
from burstlane.db import queries
from burstlane.db.books.postings import Key, Sums, Totals
from burstlane.model.api.books import UnitCostView
from burstlane.model.money import decimal_string

MAX_RUNS = 10_000
# Each unit's name, what is counted, and how many of those make one.
_UNITS = (
    ("run", "runs", 1),
    ("task", "tasks", 1),
    ("1,000 inferences", "requests", 1000),
    ("million tokens", "tokens", 10**6),
)


class _Subject(NamedTuple):
    period: str
    team: str
    type: str
    name: str
    place: str


def unit_costs(
    books: Books, month: str | None, *, daily: bool = False, workload: str | None = None
) -> list[UnitCostView]:
    """`workload` is a name: all the runs that had it count, up to the newest MAX_RUNS."""
    first, last = month or BEGINNING, month or END
    found, name = books.totals(first, last, daily=daily), ""
    markups = _markups(found)
    if workload is not None:
        job = queries.find_workload(books.connection, workload, among=books.teams).job
        ids = queries.workloads_named(books.connection, workload, MAX_RUNS) | {job.id}
        found, name = books.totals_of(ids, first, last), job.name
    subjects: defaultdict[_Subject, Sums] = defaultdict(Sums)
    for key, sums in found.items():
        if key.type:
            period = key.period if daily else key.period[:7]
            subjects[_Subject(period, key.team, key.type, name or key.service, _place(key))].add(
                sums
            )
    views = []
    for it, sums in sorted(subjects.items()):
        markup = markups.get((it.period, it.team), 1) if it.place == "burst" else 1
        for unit, counted, size in _UNITS:
            if count := getattr(sums, counted) / size:
                cost = sums.run_cost if counted == "runs" else sums.amount
                views.append(
                    UnitCostView(
                        period=it.period,
                        team=it.team,
                        type=it.type,
                        name=it.name or None,
                        place=it.place,
                        unit=unit,
                        count=count,
                        cost=decimal_string(cost),
                        unit_cost=decimal_string(cost / count),
                        with_overhead=decimal_string(cost * markup / count),
                    )
                )
    return views


def _markups(found: Totals) -> dict[tuple[str, str], float]:
    """By period and team: all of its burst spend, over the part that is some workload's own."""
    whole, direct = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for key, sums in found.items():
        if _place(key) == "burst":
            whole[key.period, key.team] += sums.amount
            direct[key.period, key.team] += sums.amount if key.type else 0
    return {which: whole[which] / amount for which, amount in direct.items() if amount > 0}


def _place(key: Key) -> str:
    return "home" if key.market == "owned" else "burst"
