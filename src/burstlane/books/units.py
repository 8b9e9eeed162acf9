"""This module works out the cost of a run, a task, 1,000 inferences and a million tokens."""

from collections import Counter, defaultdict
from typing import NamedTuple

from burstlane.books.reader import BEGINNING, END, Books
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
    """Unit costs are given separately for each of these. `place` is `home` or `burst`."""

    period: str
    team: str
    type: str
    name: str
    place: str


def unit_costs(
    books: Books, month: str | None, *, daily: bool = False, workload: str | None = None
) -> list[UnitCostView]:
    """Return the unit costs by period, team, type of work and place.

    With `workload`, only the runs that had that name count, up to the newest `MAX_RUNS`.
    """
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
    for subject, sums in sorted(subjects.items()):
        markup = markups.get((subject.period, subject.team), 1) if subject.place == "burst" else 1
        for unit, counted, size in _UNITS:
            if count := getattr(sums, counted) / size:
                cost = sums.run_cost if counted == "runs" else sums.amount
                views.append(
                    UnitCostView(
                        period=subject.period,
                        team=subject.team,
                        type=subject.type,
                        name=subject.name or None,
                        place=subject.place,
                        unit=unit,
                        count=count,
                        cost=decimal_string(cost),
                        unit_cost=decimal_string(cost / count),
                        with_overhead=decimal_string(cost * markup / count),
                    )
                )
    return views


def _markups(found: Totals) -> dict[tuple[str, str], float]:
    """Return, by period and team, all burst spend divided by the part that workloads used."""
    whole, direct = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for key, sums in found.items():
        if _place(key) == "burst":
            whole[key.period, key.team] += sums.amount
            direct[key.period, key.team] += sums.amount if key.type else 0
    return {which: whole[which] / amount for which, amount in direct.items() if amount > 0}


def _place(key: Key) -> str:
    return "home" if key.market == "owned" else "burst"
