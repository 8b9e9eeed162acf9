"""This module reports who has run up what, and what that saved against renting on demand."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from burstlane.books.allocation import apportion, idle_weights
from burstlane.books.native_jobs import if_enforced, users_of
from burstlane.books.reader import BEGINNING, END, Books, is_cost, part_of
from burstlane.db import queries
from burstlane.db.books import totals, use
from burstlane.db.books.postings import UNALLOCATED, Key, Sums, Totals
from burstlane.model.api.books import CostView, SavingsView, SliceView
from burstlane.model.api.use import GpuHoursView
from burstlane.model.money import charge, decimal_string, to_micros
from burstlane.model.units import GB, HOUR
from burstlane.policy.state.records import Attempt

SAVINGS_METHOD = (
    "On-demand is the same rented node-hours at the on-demand prices in force then, without the "
    "time that was recomputed, plus the same disks and transfers, plus the GPU-hours of work at "
    "home at the lowest on-demand price of that GPU model in any burst pool. Paid includes owned "
    "GPUs' idle time, of which a team has the share that the statement charges it. Owned GPUs of a "
    "model that no burst pool offers are left out of both, as are the invoices' discounts."
)


def unbooked_cost(attempt: Attempt, now: float) -> int:
    """Return what a live attempt has run up so far, which is not yet in its workload's cost."""
    if attempt.started_at is None or attempt.ended_at is not None:
        return 0
    return charge(attempt.price, max((attempt.node_gone_at or now) - attempt.started_at, 0))


def cost_report(books: Books, month: str | None) -> CostView:
    """Return who spent what in one month, or in all time if `month` is None."""
    config = books.config
    found = {
        key: sums
        for key, sums in books.totals(month or BEGINNING, month or END).items()
        if is_cost(key)
    }
    teams = [name for name in config.team_names if books.sees(name)]
    by_team, burst_by_team = (Counter(dict.fromkeys(teams, 0)) for _ in range(2))
    by_pool, by_market, by_type, parts, burst = (Counter[str]() for _ in range(5))
    unused = 0
    for key, sums in found.items():
        if key.kind == "capacity":
            unused += sums.amount
            continue
        by_team[key.team] += sums.amount
        by_pool[key.pool] += sums.amount
        by_market[key.market] += sums.amount
        by_type[key.type or "none"] += sums.amount
        parts[part_of(key)] += sums.amount
        rented = sums.amount if key.kind != "owned" else 0
        burst_by_team[key.team] += rented
        burst[part_of(key)] += rented
    budgets = {name: config.teams[name].budget for name in teams if name in config.teams}
    return CostView(
        currency=config.currency,
        month=month or "all",
        total=decimal_string(by_team.total()),
        owned=decimal_string(by_team.total() - burst.total()),
        burst=decimal_string(burst.total()),
        used=decimal_string(burst["work"] + burst["recomputed"]),
        idle=decimal_string(burst["boot"] + burst["idle"] + burst["unknown"]),
        boot=decimal_string(burst["boot"]),
        storage=decimal_string(burst["storage"]),
        transfer=decimal_string(burst["transfer"]),
        parts=as_strings(parts),
        by_team=as_strings(by_team),
        burst_by_team=as_strings(burst_by_team),
        by_pool=as_strings(by_pool),
        by_market=as_strings(by_market),
        by_type=as_strings(by_type),
        budgets={
            team: decimal_string(to_micros(budget))
            for team, budget in budgets.items()
            if budget is not None
        },
        owned_unused=decimal_string(unused),
        savings=_savings(found | _idle_shares(books, month)),
        if_enforced=if_enforced(books, month),
        gpu_hours_by_team=_gpu_hours(books, found, month),
    )


def breakdown(books: Books, month: str | None, by: Sequence[str], limit: int) -> list[SliceView]:
    """Return the `limit` most expensive slices, and one for the rest, so that they add up."""
    first, last = month or BEGINNING, month or END
    whole = books.totals(first, last, daily="day" in by)
    # No team's showback has owned GPUs that it did not use.
    found = [(key, sums) for key, sums in whole.items() if is_cost(key) and key.team != UNALLOCATED]
    names: dict[str, str] = {}
    users: dict[str, str] = {}
    if {"workload", "user"} & {*by}:
        # A user's costs are those of all their workloads, however small.
        most_expensive = totals.most_expensive_workloads(
            books.connection, first, last, books.teams, sys.maxsize if "user" in by else limit
        )
        ids = {*most_expensive, *books.running_workloads}
        names = queries.workload_names(books.connection, ids)
        users = users_of(books.connection, ids) if "user" in by else {}
        own = [
            (key, sums) for key, sums in books.totals_of(ids, first, last).items() if is_cost(key)
        ]
        found += own + [(key._replace(workload=""), sums.negated()) for key, sums in own]
    slices: defaultdict[tuple[str, ...], Sums] = defaultdict(Sums)
    for key, sums in found:
        slices[tuple(_value(key, name, users) for name in by)].add(sums)
    filled = [
        entry
        for entry in slices.items()
        if entry[1].amount or entry[1].gpu_s > 1e-3 or entry[1].cpu_s > 1
    ]
    ranked = sorted(filled, key=lambda entry: (-entry[1].amount, entry[0]))
    shown = sorted(ranked[:limit]) if {"day", "month"} & {*by} else ranked[:limit]
    views = [_slice(dict(zip(by, values, strict=True)), sums, names) for values, sums in shown]
    if rest := [sums for _, sums in ranked[limit:]]:
        views.append(_slice(dict.fromkeys(by, "(the rest)"), total_of(rest), names))
    return views


def total_of(parts: Iterable[Sums]) -> Sums:
    whole = Sums()
    for sums in parts:
        whole.add(sums)
    return whole


def as_strings(amounts: Counter[str]) -> dict[str, str]:
    return {name: decimal_string(amount) for name, amount in sorted(amounts.items())}


def hours(seconds: float) -> float:
    return round(seconds / HOUR, 6) + 0.0  # Never -0.0.


def _gpu_hours(books: Books, found: Totals, month: str | None) -> dict[str, GpuHoursView]:
    """Return the GPU-hours that each team's work held, and those in which it kept them busy."""
    allocated, measured, busy = (defaultdict[str, float](float) for _ in range(3))
    for key, sums in found.items():
        if key.kind in ("owned", "rental") and key.part in ("work", "recomputed", "observed"):
            allocated[key.team] += sums.gpu_s
    for row in use.gpu_seconds(books.connection, month or BEGINNING, month or END, books.teams):
        measured[row.team] += row.measured
        busy[row.team] += row.busy
    # What was measured was held too, even where the ledger has yet to book it.
    held = {team: max(allocated[team], measured[team]) for team in sorted({*allocated, *measured})}
    return {
        team: GpuHoursView(
            allocated=hours(seconds), measured=hours(measured[team]), busy=hours(busy[team])
        )
        for team, seconds in held.items()
        if hours(seconds)
    }


def _idle_shares(books: Books, month: str | None) -> Totals:
    """Return the teams' shares of owned pools' idle time, for books that are limited to teams."""
    if books.teams is None:
        return {}
    idle: defaultdict[tuple[str, str], Sums] = defaultdict(Sums)
    used: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for key, sums in books.unrestricted().totals(month or BEGINNING, month or END).items():
        if part_of(key) == "owned-idle":
            idle[key.period, key.pool].add(sums)
        elif key.market == "owned" and is_cost(key):
            used[key.period, key.pool][key.team] += sums.gpu_s
    shares: Totals = {}
    for (period, pool), sums in idle.items():
        weights = idle_weights(books.config, used[period, pool])
        compared = apportion(sums.compared, weights)
        for team, amount in apportion(sums.amount, weights).items():
            if books.sees(team):
                key = Key(period, team, pool, "owned", "capacity", "idle")
                shares[key] = Sums(amount, compared=compared[team])
    return shares


def _savings(found: Totals) -> SavingsView:
    """Compare what was paid with the cost on demand, as `SAVINGS_METHOD` describes."""
    paid = on_demand = uncompared = on_burst = 0
    for key, sums in found.items():
        alternative = 0 if key.part == "recomputed" else sums.on_demand
        paid, on_demand = paid + sums.compared, on_demand + alternative
        uncompared += sums.amount - sums.compared if key.part != "others" else 0
        on_burst += alternative - sums.amount if key.kind == "rental" else 0
    return SavingsView(
        on_demand=decimal_string(on_demand),
        paid=decimal_string(paid),
        saved=decimal_string(on_demand - paid),
        saved_by_spot=decimal_string(on_burst),
        not_compared=decimal_string(uncompared),
        method=SAVINGS_METHOD,
    )


def _value(key: Key, name: str, users: dict[str, str]) -> str:
    if name == "user":
        return users.get(key.workload, "")
    if name in ("day", "month"):
        return key.period[: 10 if name == "day" else 7]
    return part_of(key) if name == "part" else str(getattr(key, name))


def _slice(keys: dict[str, str], sums: Sums, names: dict[str, str]) -> SliceView:
    if "workload" in keys:
        keys["name"] = names.get(keys["workload"], "")
    return SliceView(
        keys={name: value or None for name, value in keys.items()},
        cost=decimal_string(sums.amount),
        gpu_hours=hours(sums.gpu_s),
        cpu_hours=hours(sums.cpu_s),
        storage_gb_hours=hours(sums.byte_s / GB),
        transfer_gb=round(sums.bytes / GB, 6),
    )
