"""This module reports on a cluster's own jobs: whose they were, and what enforcing would do."""

import json
from collections.abc import Collection

from sqlalchemy import Connection, select

from burstlane.books.reader import Books
from burstlane.db import queries, tables
from burstlane.model.api.books import IfEnforcedView
from burstlane.model.money import decimal_string
from burstlane.model.native import USER_PREFIX, ObservedSum
from burstlane.model.units import HOUR
from burstlane.policy.state import topics


def users_of(connection: Connection, workloads: Collection[str]) -> dict[str, str]:
    """Return who submitted each workload: a Unix user if one is known, or else the caller."""
    users = {name: name.removeprefix(USER_PREFIX) for name in workloads if name[0] == USER_PREFIX}
    rows = tables.workloads.c
    for some in queries.in_batches([name for name in workloads if name not in users]):
        for name, stored in connection.execute(select(rows.id, rows.job).where(rows.id.in_(some))):
            job = json.loads(stored)
            users[name] = job.get("user") or job.get("actor") or ""
    return users


def if_enforced(books: Books, month: str | None) -> dict[str, IfEnforcedView]:
    """Return what enforcing would have done for each team, in one month or in all time."""
    by_team: dict[str, ObservedSum] = {}
    for key, sums in queries.facts_on(books.connection, topics.OBSERVED_SUMS).items():
        team, _, its_month = key.rpartition("/")
        if books.sees(team) and month in (None, its_month):
            pairs = zip(by_team.get(team, ObservedSum()), sums, strict=True)
            by_team[team] = ObservedSum._make(before + more for before, more in pairs)
    return {
        team: IfEnforcedView(
            jobs=sums.jobs,
            cost=decimal_string(sums.cost),
            wait_saved_hours=round(sums.wait_saved_s / HOUR, 6),
            over_budget=sums.over_budget,
        )
        for team, sums in sorted(by_team.items())
    }
