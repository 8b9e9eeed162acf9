"""Gives a plan's tables as text, for the terminal and the page alike."""

from collections.abc import Sequence
from typing import NamedTuple

from burstlane.planner import wording
from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.options import OptionResult

WHAT_IF = "if jobs can checkpoint"


class ReportTable(NamedTuple):
    """A header and rows whose cells are ready to show."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def options(plan: CapacityPlan, gap: str = " ") -> ReportTable:
    """Return a row for each of `plan.results`. `gap` goes between a number and its unit.

    Lost work is in GPU-hours, and the last three columns are monthly.
    """
    currency = plan.search.given.currency
    header = ["Option", "GPUs owned", "Cost a month", "Per GPU-hour", "Wait p50", "Wait p95"]
    header += ["Interruptions", "Lost work", "Egress"]
    rows = [
        [
            result.option.label,
            f"{result.option.owned:,}",
            wording.money(result.cost, currency),
            wording.price(result.unit_cost, currency),
            wording.wait(result.outcome.wait_p50_s, gap),
            wording.wait(result.outcome.wait_p95_s, gap),
            f"{result.outcome.interruptions / result.months:,.0f}",
            f"{result.outcome.lost_gpu_hours / result.months:,.0f}{gap}h",
            wording.money(result.outcome.egress / result.months, currency),
        ]
        for result in plan.results
    ]
    if (per_million := gpu_hours_per_million_requests(plan)) is not None:
        header.insert(4, "Per 1M requests")
        for row, result in zip(rows, plan.results, strict=True):
            row.insert(4, wording.price(result.unit_cost * per_million, currency))
    for row, result in zip(rows, plan.results, strict=True):
        if result.outcome.unfinished_jobs:
            row[3:] = ["n/a"] * len(row[3:])
    return ReportTable(header, rows)


def gpu_hours_per_million_requests(plan: CapacityPlan) -> float | None:
    """Return the GPU-hours for a million requests, or None unless requests are all the work."""
    traffic = plan.history.traffic
    if plan.history.kind != "requests" or traffic is None:
        return None
    return plan.search.work.demand.hours / traffic.requests * 1e6


def priced_waits(plan: CapacityPlan) -> list[OptionResult]:
    """Return the floor's results with a price on delay, from the least patient to the most."""
    if not plan.prices_delay:
        return []
    results = [plan.bursting, *plan.other_prices]
    return sorted(results, key=lambda result: -(result.option.delay_cost or 0))


def price_label(plan: CapacityPlan, result: OptionResult) -> str:
    price, currency = result.option.delay_cost or plan.delay_cost, plan.search.given.currency
    return f"delay_cost {wording.price(price, currency) if price else 'as stated'}"


def ways_to_wait(plan: CapacityPlan, gap: str = " ") -> ReportTable:
    """Return a row for each fixed wait and each price of delay, all on one floor."""
    currency = plan.search.given.currency
    rules = [(result.option.label, result) for result in plan.fixed_waits]
    for result in priced_waits(plan):
        mark = " (the plan)" if result is plan.recommended else ""
        rules.append((price_label(plan, result) + mark, result))
    rows = [
        [
            label,
            wording.money(result.cost, currency),
            wording.money(result.burst_cost, currency),
            wording.wait(result.outcome.wait_mean_s, gap),
            wording.wait(result.outcome.wait_p95_s, gap),
            f"{result.outcome.delay:.1%}",
        ]
        for label, result in rules
    ]
    header = ["Rule", "Cost a month", "Of it, rent", "Mean wait", "Wait p95", "Delay"]
    return ReportTable(header, rows)


def waits_by_size(plan: CapacityPlan, gap: str = " ") -> ReportTable:
    """Return a row for each size of job, under the recommended option."""
    rows = [
        [
            wording.gpu_range(size.least_gpus, size.most_gpus),
            f"{size.jobs:,}",
            wording.share(size.share_of_work),
            wording.share(size.share_of_waiting),
            *(
                wording.wait(wait_s, gap)
                for wait_s in (size.wait_mean_s, size.wait_p95_s, size.wait_max_s)
            ),
        ]
        for size in plan.recommended.outcome.waits_by_size
    ]
    header = ["Size", "Jobs", "Of the work", "Of the waiting", "Mean wait", "Wait p95", "Longest"]
    return ReportTable(header, rows)


def sensitivities(plan: CapacityPlan) -> ReportTable:
    """Return a row for each changed assumption, with how the planned floor does under it."""
    header = ["What if", "Floor", "Cost a month", "Bursting saves", "Best floor", "Over the best"]
    rows = [
        [
            case.scenario,
            f"{case.score.floor:,}",
            wording.money(case.score.cost, plan.search.given.currency),
            f"{round(case.score.saving * 100)}%",
            f"{case.score.best_floor:,}",
            f"{case.score.regret:.1%}",
        ]
        for case in plan.sensitivities
    ]
    return ReportTable(header, rows)


def assumptions(plan: CapacityPlan) -> ReportTable:
    rows = [
        [entry["label"], entry["text"], entry["source"], entry["flag"]]
        for entry in plan.search.given.listing()
    ]
    return ReportTable(["Assumption", "Value", "Source", "Change it with"], rows)
