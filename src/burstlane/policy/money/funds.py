"""Works out what each limit has left in a month, after leases, earmarks and transfers."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from burstlane.model.calendar import month_bounds, month_of, months_between
from burstlane.model.money import charge
from burstlane.model.units import HOUR
from burstlane.policy.eligibility.payers import EVER, EVERYONE, BudgetScope, Limit, Payer, payer_of
from burstlane.policy.money.checkpoint_egress import expected_reserves
from burstlane.policy.state import topics
from burstlane.policy.state.nodes import payer_of_node
from burstlane.policy.state.records import Node
from burstlane.policy.state.view import StateView

# Running totals are rounded down, so two differences of them may come to this much more.
_ROUNDING = 2


class TimedRate(NamedTuple):
    """A price per hour that is paid from `start` to `end`."""

    price: int
    start: float
    end: float


class Shortfall(NamedTuple):
    """What some spending needs of one limit in one month, and what that limit has left."""

    limit: Limit
    month: str
    needs: int
    left: int


def covered_until(state: StateView, node: Node) -> float:
    """Return the time up to which the node is paid for by its lease, or earmarked for its work."""
    until = node.lease_end
    if not node.leaving:
        for attempt in state.nodes.attempts_on[node.id].values():
            if attempt.expected_end > until:
                until = attempt.expected_end
    return until


def nodes_in(state: StateView, scope: BudgetScope) -> Iterable[Node]:
    """Return the rented nodes whose cost counts against the scope."""
    nodes = (state.nodes if scope.team == EVERYONE else state.nodes.by_team[scope.team]).values()
    if scope.workload or scope.jobs_only:
        return [node for node in nodes if scope.includes(payer_of_node(node))]
    return nodes


def booked(state: StateView, scope: BudgetScope, month: str) -> int:
    """Return the burst spend that the ledger holds for the scope in this month."""
    facts = (
        state.facts[topics.SPENT]
        if scope.name == scope.team != EVERYONE
        else state.facts[topics.SPENT_BY_SCOPE]
    )
    return facts.get(f"{scope.name}/{month}") or 0


def held(
    state: StateView,
    scope: BudgetScope,
    month: str,
    transfers: Iterable[tuple[Payer, int]] | None = None,
) -> int:
    """Return the most that could still be booked to the month if nothing more were decided."""
    zone = state.fleet.config.time_zone
    first, last = (-math.inf, math.inf) if month == EVER else month_bounds(month, zone)
    total = 0
    for node in nodes_in(state, scope):
        offer, meter, until = node.offer, node.meter, covered_until(state, node)
        # `min` and `max` are too slow here, as most decisions come through for every rented node.
        booked_until = node.booked_until if node.booked_until < last else last
        seconds = until if until < last else last
        seconds -= booked_until if booked_until > first else first
        if seconds > 0:
            total += charge(offer.most_per_hour, seconds)
        if offer.ceiling and meter and (since := max(meter.priced_until, first)) < booked_until:
            # It was booked at the last price heard of, which may have risen since.
            at_most = charge(offer.ceiling, booked_until - since)
            total += max(at_most - meter.cost(since, booked_until), 0)
    transfers = _transfers(state) if transfers is None else transfers
    return total + sum(amount for payer, amount in transfers if scope.includes(payer))


def _transfers(state: StateView) -> Iterable[tuple[Payer, int]]:
    """Yield the payer and the amount of each transfer that is reserved and not yet booked.

    A transfer may fall in any month, so it counts in each.
    """
    for attempt in state.attempts.with_transfers.values():
        job = state.workloads[attempt.workload].job
        yield payer_of(job), attempt.ingress_cost + attempt.egress_cost
    for name, reserve in state.facts[topics.CHECKPOINT_EGRESS_RESERVES].values.items():
        if task := state.tasks.get(name):
            yield payer_of(state.workloads[task.workload].job), reserve
    yield from expected_reserves(state)
    for name, ticket in state.tickets.items():
        request, task = ticket.request, state.tasks.get(name)
        cost = request.egress_cost + sum(staging.cost for staging in request.stagings)
        if cost and task and ticket.attempt not in state.attempts:
            yield payer_of(state.workloads[task.workload].job), cost


class Funds:
    """The money that each limit has left while a plan is made. Each is counted on first use."""

    def __init__(
        self, state: StateView, now: float, kept: Callable[[BudgetScope], int] = lambda _: 0
    ) -> None:
        """`kept` returns how much of a budget is kept for paused jobs."""
        self._kept = kept
        self._state, self._now, self._zone = state, now, state.fleet.config.time_zone
        self._uncommitted: dict[tuple[BudgetScope, str], int] = {}
        self._reserved: dict[tuple[BudgetScope, str], int] = {}
        self._fixed_costs: dict[BudgetScope, int] = {}

    @cached_property
    def _transfers(self) -> list[tuple[Payer, int]]:
        return list(_transfers(self._state))

    def left(self, limit: Limit, month: str) -> int:
        state, scope = self._state, limit.scope
        if (left := self._uncommitted.get((scope, month))) is None:
            reserved = held(state, scope, month, self._transfers)
            left = limit.amount - booked(state, scope, month) - reserved
            self._uncommitted[scope, month] = left
        left -= self._kept(scope)
        return left - self._reserved.get((scope, month), 0) - self._fixed_costs.get(scope, 0)

    def tightest(
        self, payer: Payer, rates: Sequence[TimedRate], fixed_cost: int = 0
    ) -> Shortfall | None:
        """Return the first limit that this would overdraw, or else the one with the least left.

        Return None if the payer has no limits.
        """
        found = None
        for limit in self._state.rules.limits(payer):
            for month, amount in self._by_month(limit, rates).items():
                balance = Shortfall(limit, month, amount + fixed_cost, self.left(limit, month))
                if balance.needs > max(balance.left, 0):
                    return balance
                if found is None or balance.left - balance.needs < found.left - found.needs:
                    found = balance
        return found

    def shortfall(
        self, payer: Payer, rates: Sequence[TimedRate], fixed_cost: int = 0
    ) -> Shortfall | None:
        """Return the first limit that this spending would overdraw, if there is one."""
        balance = self.tightest(payer, rates, fixed_cost)
        return balance if balance and balance.needs > max(balance.left, 0) else None

    def reserve(self, payer: Payer, rates: Sequence[TimedRate], fixed_cost: int = 0) -> None:
        """Count this spending against the payer's limits for the rest of the plan."""
        for limit in self._state.rules.limits(payer):
            scope = limit.scope
            self._fixed_costs[scope] = self._fixed_costs.get(scope, 0) + fixed_cost
            for month, amount in self._by_month(limit, rates).items():
                self._reserved[scope, month] = self._reserved.get((scope, month), 0) + amount

    def longest(
        self,
        payer: Payer,
        wanted: TimedRate,
        earmarked_until: float = 0,
        sharers: Callable[[BudgetScope], int] = lambda _: 1,
    ) -> tuple[float, Limit | None]:
        """Return until when the wanted time can be paid for, and the limit that cuts it short.

        The time up to `earmarked_until` is paid for already. `sharers` says among how many nodes a
        limit's remainder is split.
        """
        until, binding = wanted.end, None
        for limit in self._state.rules.limits(payer) if wanted.price else ():
            for month, start, end in self._months(limit, wanted.start, until):
                left = self.left(limit, month)
                share = left / sharers(limit.scope) if left > 0 else left
                paid_until = min(max(earmarked_until, start), end)
                if share >= 0 and paid_until == end:
                    continue
                reach = paid_until + (share - _ROUNDING) / wanted.price * HOUR
                if reach < end:
                    until, binding = max(reach, start), limit
                    break
        return until, binding

    def _months(self, limit: Limit, start: float, end: float) -> Iterable[tuple[str, float, float]]:
        """Cut the time at the ends of months. A workload's cap has one period, which never ends."""
        if limit.scope.workload:
            return [(EVER, start, end)] if start < end else []
        return months_between(start, end, self._zone)

    def _by_month(self, limit: Limit, rates: Sequence[TimedRate]) -> dict[str, int]:
        """Return the cost of the rates in each of the limit's periods, and in the present one."""
        amounts = {EVER if limit.scope.workload else month_of(self._now, self._zone)[0]: 0}
        for price, since, until in rates:
            for month, start, end in self._months(limit, since, until):
                amounts[month] = amounts.get(month, 0) + charge(price, end - start)
        return amounts
