"""This module lays out the dashboard's drawings, in hundredths of their width and height."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from burstlane.model.api.use import UseView
from burstlane.model.keys import task_index
from burstlane.model.units import format_size
from burstlane.planner.report.ticks import round_ticks
from burstlane.policy.state.records import Attempt

MARKETS = ("owned", "spot", "on-demand")
# Each resource has a title, its key in a reading, and a way to put an amount into words.
_RESOURCES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("GPU", "gpu", "{:.0%}".format),
    ("GPU memory", "gpu_memory", format_size),
    ("CPUs", "cpus", lambda cores: f"{round(cores, 1):g}"),
    ("Memory", "memory", format_size),
)


@dataclass(frozen=True)
class Stack:
    """A stacked area chart has the value at its top, and one polygon for each market."""

    top: int
    layers: dict[str, str]  # each market's polygon


@dataclass(frozen=True)
class Bar:
    """A bar is one attempt on a workload's timeline."""

    attempt: Attempt
    task: int
    x: float
    width: float
    checkpoints: list[tuple[float, float, int | None]]  # x, when, and the step

    @property
    def cut_short(self) -> bool:
        return self.attempt.outcome not in (None, "succeeded", "cancelled", "retired")


@dataclass(frozen=True)
class UseChart:
    """This draws the use of one resource over time. Its amounts are in words."""

    title: str
    path: str
    top: str
    mean: str
    most: str


def use_charts(use: UseView) -> list[UseChart]:
    """Return a chart for each resource that was measured, with gaps where it was not."""
    history: list[Any] = use["history"]
    held: dict[str, Any] = {"gpu": 1, **use["members"][-1]["allocated"]} if history else {}
    found = []
    for title, key, in_words in _RESOURCES:
        values = [point[key] for point in history]
        if known := [value for value in values if value is not None]:
            top = max(held[key] or 0, *known) or 1
            amounts = map(in_words, (top, sum(known) / len(known), max(known)))
            found.append(UseChart(title, _area(values, top), *amounts))
    return found


def _area(values: Sequence[float | None], top: float) -> str:
    """Return the path of the area below the values, with one closed shape for each unbroken run."""
    path, width = "", 100 / len(values)
    for is_gap, run in groupby(enumerate(values), key=lambda entry: entry[1] is None):
        if not is_gap:
            steps = list(run)
            path += f"M{steps[0][0] * width:.2f} 100"
            for index, value in steps:
                path += f"V{100 - 100 * (value or 0) / top:.1f}H{(index + 1) * width:.2f}"
            path += "V100Z"
    return path


def stack(series: Mapping[str, Sequence[float]], steps: int) -> Stack:
    """Stack the markets' series. They are drawn as steps, since each value is a period's mean."""
    totals = [[0.0] * steps]
    for market in MARKETS:
        totals.append(
            [a + b for a, b in zip(totals[-1], series.get(market, totals[0]), strict=False)]
        )
    # The middle of the axis is labelled too, so it is the half that is rounded.
    top = 2 * int(round_ticks(max(totals[-1]) / 2, least_step=1)[-1])

    def edge(values: list[float]) -> list[str]:
        return [
            f"{100 * (index + side) / steps:.2f},{100 - 100 * value / top:.1f}"
            for index, value in enumerate(values)
            for side in (0, 1)
        ]

    layers = zip(MARKETS, totals, totals[1:], strict=False)
    return Stack(
        top, {market: " ".join(edge(above) + edge(below)[::-1]) for market, below, above in layers}
    )


def timeline(attempts: Sequence[Attempt], start: float, end: float) -> list[Bar]:
    """Return a bar for each attempt, placed between `start` and `end`."""

    def x(moment: float) -> float:
        return round(min(max(100 * (moment - start) / max(end - start, 1e-3), 0), 100), 2)

    bars = []
    for attempt in attempts:
        left, right = min(x(attempt.started_at or start), 99.5), x(attempt.ended_at or end)
        marks = [(x(at), at, step) for at, step in attempt.checkpoints]
        bars.append(
            Bar(attempt, task_index(attempt.task), left, round(max(right - left, 0.5), 2), marks)
        )
    return bars
