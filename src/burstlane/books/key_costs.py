"""This module shares each service's cost among the keys that called it.

It goes by the time that their requests spent on replicas. Tokens would not do, since a stream
reports them only if its caller asks.
"""

from collections import Counter, defaultdict

from burstlane.books.reader import BEGINNING, END, Books, is_cost
from burstlane.db.books import key_use
from burstlane.db.books.key_use import KeyUse
from burstlane.model.api.books import KeyCostView
from burstlane.model.money import decimal_string


def key_costs(books: Books, month: str | None) -> list[KeyCostView]:
    """Return each key's use and cost, by month and service. A service's rows add up to its cost."""
    first, last = month or BEGINNING, month or END
    costs = Counter[tuple[str, str, str]]()
    for key, sums in books.totals(first, last).items():
        if key.service and is_cost(key):
            costs[key.period, key.team, key.service] += sums.amount
    by_service = defaultdict[tuple[str, str, str], list[KeyUse]](list)
    for row in key_use.read(books.connection, first, last, books.teams):
        by_service[row.month, row.team, row.service].append(row)
    names = key_use.all_services(books.connection)
    for service in costs.keys() - by_service.keys():
        if service[1:] in names and costs[service]:  # It was paid for, though nobody called it.
            by_service[service].append(KeyUse(*service))
    views = []
    for service, rows in sorted(by_service.items()):
        left, left_s = costs[service], sum(row.busy_s for row in rows)
        for row in rows:
            is_last = row is rows[-1] or left_s <= row.busy_s
            cost = left if is_last else round(left * row.busy_s / left_s)
            left, left_s = left - cost, left_s - row.busy_s
            views.append(
                KeyCostView(
                    period=row.month,
                    team=row.team,
                    service=row.service,
                    key=row.key or None,
                    requests=row.requests,
                    tokens=row.tokens,
                    busy_seconds=round(row.busy_s, 3),
                    cost=decimal_string(cost),
                )
            )
    return views
