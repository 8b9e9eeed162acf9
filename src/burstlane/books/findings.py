"""Findings are what the books say should change, each with its figure and what to do."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from typing import Any

from burstlane.books.reader import END, Books
from burstlane.db import queries
from burstlane.db.books.postings import Totals
from burstlane.economics.crossover import crossover_duty_cycle, floor_gpus
from burstlane.economics.interruptions import best_interval, overhead_factor
from burstlane.model.api.books import FindingView
from burstlane.model.calendar import day_of, month_of
from burstlane.model.money import MICROS, decimal_string, format_money, to_micros
from burstlane.model.units import HOUR, format_duration
from burstlane.policy.state import topics
from burstlane.policy.transitions.usage import Utilisation

_DAY_S = 24 * HOUR
_WINDOW_S = 30 * _DAY_S
# Flatness is about the recent past; a week is the least that has a weekend in it.
_FLAT_WINDOW_S, _LEAST_HISTORY_S = 14 * _DAY_S, 7 * _DAY_S
_RECENT_S = 7 * _DAY_S
# With no reserved price to go by, this usual rule of thumb applies.
_DUTY_CYCLE_WITHOUT_PRICES = 0.7
# The crossover prices spot for work that takes this long to checkpoint and to restart.
_CHECKPOINT_S, _RESTART_S = 90, 300
_EGRESS_SHARE = 0.5
_MAX_WORKLOADS = 50


def findings(books: Books) -> list[FindingView]:
    """Return all findings that `books` may show, with the most money at stake first."""
    first_day = day_of(books.now - _WINDOW_S, books.config.time_zone)[0]
    recent = books.totals(first_day, END, daily=True)
    found = [*_wasted_gpus(books), *_expensive_egress(books, recent)]
    if books.teams is None:
        found += [*_flat_bursts(books), *_underused_pools(books, recent)]
    return sorted(
        found,
        key=lambda finding: (
            -Decimal(finding["at_stake"] or 0),
            finding["kind"],
            finding["subject"],
        ),
    )


def _flat_bursts(books: Books) -> Iterator[FindingView]:
    """Yield the burst pools that rent so steadily that reserving would be cheaper.

    This goes by the moments at which nodes came and went, as a daily peak looks flat in daily
    means.
    """
    since, config = books.now - _FLAT_WINDOW_S, books.config
    by_pool = defaultdict(list)
    for row in books.rentals(month_of(since, config.time_zone)[0], END):
        if row["gpus"] and row["gpu_s"] > 0 and row["pool"] in config.pools and _end(row) > since:
            by_pool[row["pool"]].append(row)
    for pool, rows in by_pool.items():
        start = max(since, min(row["start"] for row in rows))
        if books.now - start < _LEAST_HISTORY_S:
            continue
        time_at = _time_at_gpus(rows, start, books.now)
        paid = sum(row["amount"] for row in rows) / sum(row["gpu_s"] for row in rows) * HOUR
        own_price = config.owned_pool(config.home_of(pool)).gpu_hour_cost
        reserved = to_micros(config.books.reserved_gpu_hour.get(pool, own_price))
        crossover = crossover_duty_cycle(reserved, paid, 1) or _DUTY_CYCLE_WITHOUT_PRICES
        if not (floor := floor_gpus(time_at, crossover)):
            continue
        span_s = books.now - start
        mean_gpus = sum(min(level, floor) * time for level, time in time_at.items()) / span_s
        duty = sum(time for level, time in time_at.items() if level >= floor) / span_s
        saving = (mean_gpus * paid - floor * reserved) * _WINDOW_S / HOUR
        gain = f" That saves about {_money(books, saving)} in 30 days." if reserved else ""
        yield FindingView(
            kind="flat-burst",
            subject=pool,
            team=None,
            figure=floor,
            unit="GPUs",
            at_stake=decimal_string(saving) if reserved else None,
            message=f"Pool {pool} has rented {floor} GPUs or more for {duty:.0%} of the last "
            f"{span_s / _DAY_S:.0f} days, at {_money(books, paid)} a GPU-hour. Reserving pays "
            f"above {crossover:.0%}.",
            action=f"Reserve or buy {floor} GPUs as baseline.{gain} `burstlane plan` checks it.",
        )


def _end(rental: dict[str, Any]) -> float:
    return float(rental["start"] + rental["gpu_s"] / rental["gpus"])


def _time_at_gpus(rows: list[dict[str, Any]], start: float, end: float) -> dict[int, float]:
    """Return the seconds for which each number of GPUs was rented."""
    changes = defaultdict(int, {start: 0, end: 0})
    for row in rows:
        for moment, sign in ((row["start"], 1), (_end(row), -1)):
            changes[min(max(moment, start), end)] += sign * row["gpus"]
    time_at, level = defaultdict[int, float](float), 0
    for moment, following in pairwise(sorted(changes)):
        level += changes[moment]
        time_at[level] += following - moment
    return time_at


def _underused_pools(books: Books, recent: Totals) -> Iterator[FindingView]:
    """Yield the owned pools that are idle so often that renting would be cheaper."""
    whole, idle = defaultdict[str, float](float), defaultdict[str, float](float)
    for key, sums in recent.items():
        if key.kind in ("owned", "capacity"):
            whole[key.pool] += sums.gpu_s
            idle[key.pool] += sums.gpu_s * (key.kind == "capacity" and key.part == "idle")
    for pool, nodes in books.fleet.owned.items():
        gpus, settings = sum(node.shape.gpus for node in nodes), books.config.owned_pool(pool)
        models = {node.shape.gpu_model for node in nodes if node.shape.gpus}
        price, rented = to_micros(settings.gpu_hour_cost), _useful_hour_price(books, models)
        if not price or not rented or whole[pool] < gpus * _LEAST_HISTORY_S:
            continue
        duty, crossover = 1 - idle[pool] / whole[pool], crossover_duty_cycle(price, rented, 1)
        if duty >= crossover:
            continue
        saving = (price - duty * rented) * gpus * _WINDOW_S / HOUR
        shrink = "Don't replace all of them" if settings.on_prem else "Renew fewer of them"
        yield FindingView(
            kind="low-duty-cycle",
            subject=pool,
            team=None,
            figure=round(100 * duty, 1),
            unit="% duty cycle",
            at_stake=decimal_string(saving),
            message=f"Pool {pool}'s {gpus} GPUs were in use {duty:.0%} of the time. They cost "
            f"{_money(books, price)} an hour and a useful rented hour {_money(books, rented)}, "
            f"so the crossover is {crossover:.0%}.",
            action=f"{shrink}, or send more work there. Renting the same work would save about "
            f"{_money(books, saving)} in 30 days, where its tiers allow. See `burstlane plan`.",
        )


def _useful_hour_price(books: Books, models: set[str | None]) -> float:
    """Return the lowest price of an hour on such a GPU, counting what interruptions waste."""
    prices = []
    for pool, offers in books.fleet.offers.items():
        rate = books.config.burst_pool(pool).interruption_rate
        interval_s = best_interval(rate, _CHECKPOINT_S)
        overhead = overhead_factor(rate, interval_s, _CHECKPOINT_S, _RESTART_S)
        prices += [
            offer.price / offer.shape.gpus * (overhead if offer.market == "spot" else 1)
            for offer in offers
            if offer.shape.gpus and offer.shape.gpu_model in models and not offer.prepaid
        ]
    return min(prices, default=0)


def _wasted_gpus(books: Books) -> Iterator[FindingView]:
    """Yield the workloads whose GPUs were lately idle, or starved of CPU."""
    by_workload = defaultdict[str, list[Utilisation]](list)
    for use in queries.facts_on(books.connection, topics.UTILISATION).values():
        if use["at"] > books.now - _RECENT_S and books.sees(use["team"]):
            by_workload[use["workload"]].append(use)
    for measure, describe in (("idle_s", _idle), ("starved_s", _starved)):
        found = [describe(books, seen) for seen in _mostly(books, by_workload, measure)]
        yield from sorted(found, key=lambda finding: -Decimal(finding["at_stake"] or 0))[
            :_MAX_WORKLOADS
        ]


def _mostly(books: Books, by_workload: dict[str, list[Any]], measure: str) -> Iterator[list[Any]]:
    """Yield each workload's attempts that were long idle or starved, and not only at start-up."""
    least_s = books.config.books.idle_gpus_after
    for seen in by_workload.values():
        if bad := [
            use
            for use in seen
            if use[measure] >= least_s
            and (use[measure] >= use["measured_s"] / 4 or _idle_now_s(use) >= least_s)
        ]:
            yield bad


def _idle_now_s(use: Utilisation) -> float:
    return float(max(streak_s for _, streak_s in use["ranks"].values()))


def _idle(books: Books, seen: list[Utilisation]) -> FindingView:
    """Return the finding for a workload whose GPUs did nothing."""
    name, gpu_hours = seen[0]["name"], sum(use["idle_s"] * use["gpus"] for use in seen) / HOUR
    cost = sum(use["idle_s"] * use["price"] for use in seen) / HOUR
    longest = format_duration(max(use["idle_s"] for use in seen))
    return FindingView(
        kind="idle-gpus",
        subject=name,
        team=seen[0]["team"],
        figure=round(gpu_hours, 3),
        unit="idle GPU-hours",
        at_stake=decimal_string(cost),
        message=f"{name} held GPUs that did nothing for {longest}, costing {_money(books, cost)}.",
        action=f"If it hangs, `burstlane cancel {seen[0]['workload']}`. Move steps that need no "
        "GPU to a stage without any. `books.stop_idle_gpus_after` stops such jobs.",
    )


def _starved(books: Books, seen: list[Utilisation]) -> FindingView:
    """Return the finding for a workload whose GPUs waited for its CPUs."""
    name, cpus = seen[0]["name"], seen[0]["millicpus"] / 1000 / seen[0]["gpus"]
    busy = sum(use["starved_busy_s"] for use in seen) / sum(use["starved_s"] for use in seen)
    cost = sum((use["starved_s"] - use["starved_busy_s"]) * use["price"] for use in seen) / HOUR
    return FindingView(
        kind="cpu-starved",
        subject=name,
        team=seen[0]["team"],
        figure=round(100 * busy, 1),
        unit="% GPU utilisation",
        at_stake=decimal_string(cost),
        message=f"{name}'s GPUs were {busy:.0%} busy while its {cpus:g} CPUs per GPU were full. "
        f"The waiting cost {_money(books, cost)}.",
        action=f"Raise `cpus` to about {cpus / busy:.0f} per GPU, or prepare the data in an "
        "earlier stage.",
    )


def _expensive_egress(books: Books, recent: Totals) -> Iterator[FindingView]:
    """Yield the teams whose data transfers ate up half or more of what spot saved them."""
    moved, saved = Counter[str](), Counter[str]()
    for key, sums in recent.items():
        if key.kind == "transfer":
            moved[key.team] += sums.amount
        elif key.kind == "rental":
            saved[key.team] += (key.part != "recomputed") * sums.on_demand - sums.amount
    for team, cost in moved.items():
        if cost >= MICROS and 0 < saved[team] * _EGRESS_SHARE <= cost:
            yield FindingView(
                kind="egress",
                subject=team,
                team=team,
                figure=round(100 * cost / saved[team], 1),
                unit="% of the saving",
                at_stake=decimal_string(cost),
                message=f"Team {team} paid {_money(books, cost)} to move data in the last 30 days, "
                f"against {_money(books, saved[team])} saved by spot.",
                action="Keep a copy of its datasets in the burst pool (`copies`), send a smaller "
                "`view`, or set `max_transfer` on its lane.",
            )


def _money(books: Books, micros: float) -> str:
    return format_money(decimal_string(micros), books.config.currency)
