"""Gives a plan's tables as text, for the terminal and the page alike."""

from collections.abc import Sequence
from typing import NamedTuple

from burstlane.planner import wording
from burstlane.planner.capacity_plan import CapacityPlan, OptionResult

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


def wait_trade(plan: CapacityPlan) -> list[tuple[float, OptionResult]]:
    """Return one floor's result under each wait before bursting, the shortest first."""
    usual = plan.result(plan.other_waits[0].option.name) if plan.other_waits else None
    if usual is None:
        return []
    others = [(result.option.max_wait_s or 0.0, result) for result in plan.other_waits]
    return sorted([(plan.search.given.profile.max_wait, usual), *others], key=lambda pair: pair[0])


def waits(plan: CapacityPlan) -> ReportTable:
    currency = plan.search.given.currency
    rows = [
        [
            wording.time(wait_s),
            wording.money(result.cost, currency),
            wording.wait(result.outcome.wait_p50_s),
            wording.wait(result.outcome.wait_p95_s),
        ]
        for wait_s, result in wait_trade(plan)
    ]
    return ReportTable(["Burst after", "Cost a month", "Wait p50", "Wait p95"], rows)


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
