"""Draws the report's charts. With `narrow`, each is laid out for a phone."""

import math
from datetime import UTC, datetime

import numpy as np

from burstlane.model.units import HOUR
from burstlane.planner import wording
from burstlane.planner.capacity_plan import CapacityPlan
from burstlane.planner.closed_form import monthly_cost
from burstlane.planner.history.curve import Curve, Floats
from burstlane.planner.options import OptionResult
from burstlane.planner.report import tables
from burstlane.planner.report.svg import ABOVE, BELOW, Plot, Point, Tick, labelled_ticks

_WIDE, _HALF, _NARROW = (920, 300), (450, 310), (358, 290)
_MARGIN = 92  # The names of the fleets go in this margin.
_COLUMNS = 270
_DAY = 24 * HOUR
_TIME_STEPS_S = (1, 10, 60, 300, 900, HOUR, 3 * HOUR, 12 * HOUR, _DAY, 2 * _DAY, 7 * _DAY)
_WAIT_TICKS_S = (0, 60, 600, HOUR, 6 * HOUR, _DAY, 7 * _DAY, 30 * _DAY, 365 * _DAY)


def demand_over_time(plan: CapacityPlan, narrow: bool) -> str:
    demand, floor = plan.search.work.demand, plan.recommended.option.owned
    columns = np.linspace(demand.start, demand.end, _COLUMNS + 1)
    ticks = _time_ticks(demand, plan.history.dated)
    plot = Plot(
        _NARROW if narrow else _WIDE, (demand.start, demand.end), ticks, _gpu_ticks(plan), _MARGIN
    )
    at_home = Curve(demand.edges, np.minimum(demand.levels, floor))
    plot.area(_steps(columns, _highest(demand, columns)), "spikes")
    plot.area(_steps(columns, _means(demand, columns)), _above_floor(plan))
    plot.area(_steps(columns, _means(at_home, columns)), "owned")
    _draw_fleets(plot, plan)
    return plot.render("GPUs needed over time, with the number to own")


def duration_curve(plan: CapacityPlan, narrow: bool) -> str:
    curve, floor = plan.search.curve, plan.recommended.option.owned
    ticks = [(share / 100, f"{share}%") for share in range(0, 101, 20)]
    plot = Plot(_NARROW if narrow else _WIDE, (0, 1), ticks, _gpu_ticks(plan), _MARGIN)
    points = [(share, curve.level_held(min(share, 1 - 1e-9))) for share in np.linspace(0, 1, 401)]
    plot.area(points, _above_floor(plan))
    plot.area([(share, min(level, floor)) for share, level in points], "owned")
    _draw_fleets(plot, plan)
    rule = (0.7, curve.level_held(0.7))
    plot.flag(rule, 0.2, f"70% rule: {rule[1]:,.0f}")
    plot.dot(rule, "plain", "What is needed 70% of the time or more")
    return plot.render("GPUs needed against the share of time", "Share of the time")


def cost_against_floor(plan: CapacityPlan, narrow: bool) -> str:
    """Draw the monthly cost of each floor, on spot and on demand, and mark the replayed ones."""
    search = plan.search
    most = max(search.curve.peak, search.least_floor)
    x_ticks = labelled_ticks(most, lambda gpus: f"{gpus:,.0f}", least_step=1)
    floors = np.linspace(search.least_floor, search.curve.peak, 121).tolist()
    lines = {}
    for style, spot in (("spot", True), ("on-demand", False)):
        rates, replayed = search.rates(spot=spot), plan.floor(spot=spot)
        points = [(floor, monthly_cost(search.curve, floor, rates)) for floor in floors]
        lines[style] = points, (replayed.option.owned, replayed.cost)
    top = max(cost for points, chosen in lines.values() for _, cost in (*points, chosen))
    plot = Plot(_NARROW if narrow else _HALF, (0, x_ticks[-1][0]), x_ticks, _money_ticks(plan, top))
    for style, (points, chosen) in lines.items():
        plot.line(points, f"curve {style}")
        plot.dot(chosen, style, f"{wording.money(chosen[1], search.given.currency)} a month")
    for style, (_, chosen) in lines.items():
        plot.label(
            chosen,
            f"{style.capitalize()}: {chosen[0]:,}",
            style,
            BELOW if style == "spot" else ABOVE,
        )
    return plot.render("Monthly cost against the number of GPUs owned", "GPUs owned")


def cost_against_wait(plan: CapacityPlan, narrow: bool) -> str:
    """Draw each option's monthly cost against the wait that 95% of its jobs keep within."""

    def place(result: OptionResult) -> Point:
        return _wait_position(result.outcome.wait_p95_s), result.cost

    results = plan.results
    longest_s = max(result.outcome.wait_p95_s for result in results)
    shown = 1 + sum(tick_s < max(longest_s, HOUR) for tick_s in _WAIT_TICKS_S)
    ticks = [(_wait_position(tick_s), wording.wait(tick_s)) for tick_s in _WAIT_TICKS_S[:shown]]
    right = max(ticks[-1][0], _wait_position(longest_s))
    y_ticks = _money_ticks(plan, max(result.cost for result in results) * 1.05)
    plot = Plot(_NARROW if narrow else _HALF, (-0.04 * right, 1.03 * right), ticks, y_ticks)
    for result in results:
        cost = wording.money(result.cost, plan.search.given.currency)
        plot.dot(place(result), _style(result), f"{result.option.label}: {cost} a month")
    for result in plan.results:
        plot.label(
            place(result), result.option.label.removesuffix(" with fallback"), _style(result)
        )
    return plot.render("Monthly cost against waiting time", "95% of jobs wait at most")


def cost_against_delay(plan: CapacityPlan, narrow: bool) -> str:
    """Draw one floor's rent against the delay, with fixed waits and with a price on delay."""

    def place(result: OptionResult) -> Point:
        return result.outcome.delay * 100, result.burst_cost

    priced, style = tables.priced_waits(plan), _style(plan.bursting)
    places = [place(result) for result in (*plan.fixed_waits, *priced)]
    x_ticks = labelled_ticks(max(delay for delay, _ in places), lambda delay: f"{delay:g}%")
    y_ticks = _money_ticks(plan, max(rent for _, rent in places) * 1.15)
    plot = Plot(_NARROW if narrow else _WIDE, (0, x_ticks[-1][0] * 1.02), x_ticks, y_ticks)
    plot.line(map(place, plan.fixed_waits), "trade plain")
    if priced:
        plot.line(map(place, priced), f"curve {style}")
    for result in plan.fixed_waits:
        plot.dot(place(result), "plain", result.option.label)
    for result in priced:
        plot.dot(place(result), style, tables.price_label(plan, result))
    if priced:
        plot.label(place(plan.bursting), tables.price_label(plan, plan.bursting), style, BELOW)
    for result in plan.fixed_waits:
        wait_s = result.option.max_wait_s
        plot.label(place(result), wording.time(wait_s) if wait_s else "At once", "plain")
    return plot.render("Monthly rent against delay", "Waiting, as a share of jobs' running time")


def _style(result: OptionResult) -> str:
    return result.option.market or "home"


def _above_floor(plan: CapacityPlan) -> str:
    return "rented" if plan.should_burst else "queued"


def _draw_fleets(plot: Plot, plan: CapacityPlan) -> None:
    floor, today = plan.recommended.option.owned, plan.search.given.fleet
    plot.level(floor, f"Own {floor:,}", "floor")
    if today and today != floor:
        plot.level(today, f"Today {today:,}", "today")


def _gpu_ticks(plan: CapacityPlan) -> list[Tick]:
    top = max(plan.search.curve.peak, plan.search.given.fleet or 0)
    return labelled_ticks(top, lambda gpus: f"{gpus:,.0f}", least_step=1)


def _money_ticks(plan: CapacityPlan, top: float) -> list[Tick]:
    return labelled_ticks(
        top, lambda amount: wording.short_money(amount, plan.search.given.currency)
    )


def _time_ticks(demand: Curve, dated: bool) -> list[Tick]:
    """Return about nine ticks: dates if the history has them, or else times from its start."""
    rough = demand.span_s / 9
    weeks = math.ceil(rough / (7 * _DAY)) * 7 * _DAY
    step = next((step for step in _TIME_STEPS_S if step >= rough), weeks)
    if not dated:
        offsets = np.arange(0, demand.span_s, step).tolist()
        return [
            (demand.start + offset, wording.time(offset) if offset else "start")
            for offset in offsets
        ]
    if step >= _DAY:
        form = "%d %b" if demand.span_s < 300 * _DAY else "%b %Y"
    else:
        form = "%a %H:%M" if step >= 60 else "%H:%M:%S"
    first = math.ceil(demand.start / min(step, _DAY)) * min(step, _DAY)
    moments = np.arange(first, demand.end, step).tolist()
    return [(moment, datetime.fromtimestamp(moment, UTC).strftime(form)) for moment in moments]


def _wait_position(seconds: float) -> float:
    """Return where a wait lies on a logarithmic scale that has a place for zero."""
    return math.log1p(seconds / 15)


def _means(curve: Curve, columns: Floats) -> Floats:
    """Return the curve's mean in each column, given the columns' edges."""
    area = np.concatenate([[0], np.cumsum(curve.widths * curve.levels)])
    means: Floats = np.diff(np.interp(columns, curve.edges, area)) / np.diff(columns)
    return means


def _highest(curve: Curve, columns: Floats) -> Floats:
    """Return the curve's peak in each column, given the columns' edges."""
    highest = curve.at(columns[:-1])
    column = np.searchsorted(columns, curve.edges[:-1], side="right") - 1
    np.maximum.at(highest, column.clip(max=len(highest) - 1), curve.levels)
    return highest


def _steps(columns: Floats, levels: Floats) -> list[Point]:
    return list(
        zip(np.repeat(columns, 2)[1:-1].tolist(), np.repeat(levels, 2).tolist(), strict=True)
    )
