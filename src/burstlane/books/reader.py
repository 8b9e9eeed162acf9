"""This module reads the books: what has been booked, plus what is running up and not booked yet."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from typing import Any

from sqlalchemy import Connection, select

from burstlane.db import queries, tables
from burstlane.db.books import totals
from burstlane.db.books.postings import Key, Postings, Sums, Totals
from burstlane.model.calendar import month_of
from burstlane.model.fleet import Fleet
from burstlane.policy.money.ledger_rows import unbooked
from burstlane.policy.state.journal import LedgerEntry
from burstlane.policy.state.records import Node

# These sort before and after every real period.
BEGINNING, END = "0", "9"


class Books:
    """These are the books at the moment `now`.

    With `teams`, nothing exists but theirs: no other team's costs, and nothing unallocated.
    """

    def __init__(
        self, connection: Connection, fleet: Fleet, now: float, teams: Collection[str] | None = None
    ) -> None:
        self.connection, self.fleet, self.now, self.teams = connection, fleet, now, teams
        self.config = fleet.config

    @property
    def this_month(self) -> str:
        return month_of(self.now, self.config.time_zone)[0]

    def sees(self, team: str | None) -> bool:
        return self.teams is None or team in self.teams

    def unrestricted(self) -> "Books":
        return self if self.teams is None else Books(self.connection, self.fleet, self.now)

    def has_costs(self) -> bool:
        return bool(self.totals(BEGINNING, END))

    def totals(self, first: str, last: str, *, daily: bool = False) -> Totals:
        """Return the sums by month or by day, from the period `first` to the period `last`."""
        booked = totals.read(self.connection, first, last, daily=daily, teams=self.teams)
        found = defaultdict(Sums, booked)
        for key, sums in self._running(first, last).items():
            period = key.period if daily else key.period[:7]
            found[key._replace(period=period, workload="")].add(sums)
        return found

    def totals_of(self, workloads: Collection[str], first: str, last: str) -> Totals:
        """Return these workloads' sums by day. Boot and idle time belong to no workload."""
        found = defaultdict[Key, Sums](Sums)
        for some in queries.in_batches(sorted(workloads)):
            found |= totals.read_workloads(self.connection, first, last, self.teams, some)
        for key, sums in self._running(first, last).items():
            if key.workload in workloads:
                found[key].add(sums)
        return found

    def rentals(self, first: str, last: str) -> list[dict[str, Any]]:
        """Return a row for each rented node in each month from `first` to `last`."""
        rows = tables.rentals.c
        query = select(tables.rentals).where(rows.month >= first, rows.month <= last)
        names, stored = rows.keys(), self.connection.execute(query).all()
        found = {values[:2]: dict(zip(names, values, strict=True)) for values in stored}
        for row in totals.rental_rows(self.config, self._unbooked, self._nodes):
            if (booked := found.get((row["month"], row["node"]))) is not None:
                booked |= {name: booked[name] + row[name] for name in totals.RENTAL_MEASURES}
            elif first <= row["month"] <= last:
                found[row["month"], row["node"]] = row
        return [row for row in found.values() if self.sees(row["team"])]

    @property
    def running_workloads(self) -> set[str]:
        return {
            entry.workload for entry in self._unbooked if entry.workload and self.sees(entry.team)
        }

    def _running(self, first: str, last: str) -> dict[Key, Sums]:
        return {
            key: sums
            for key, sums in self._postings.items()
            if first <= key.period <= f"{last}~" and self.sees(key.team)
        }

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        return {node.id: node for node in queries.live_nodes(self.connection)}

    @cached_property
    def _unbooked(self) -> list[LedgerEntry]:
        attempts = [attempt for _, attempt in queries.live_attempts(self.connection)]
        return unbooked(self.config, self._nodes.values(), attempts, self.now)

    @cached_property
    def _postings(self) -> Totals:
        # A node's latest time is booked only later, when a service that ran there may have ended.
        named = sorted({entry.workload for entry in self._unbooked if entry.workload})
        postings = Postings(self.fleet, queries.service_names(self.connection, named))
        postings.add_ledger(self._unbooked)
        for capacity in totals.capacities(self.connection):
            postings.add_capacity(capacity, self.now)
        return postings.by_day


def part_of(key: Key) -> str:
    """Return what an amount paid for, as reports name it."""
    if key.kind == "capacity":
        return f"owned-{key.part}"
    return key.kind if key.kind in ("storage", "transfer") else key.part


def is_cost(key: Key) -> bool:
    """Return whether a row holds money. The other rows only count work done."""
    return key.kind not in ("served", "runs")
