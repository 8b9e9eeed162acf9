"""A member's use over time is a series of bounded length, which gets coarser as it grows."""

import math
from collections.abc import Iterable
from typing import NamedTuple

MAX_POINTS = 200
_MIN_STEP_S = 5


class Period(NamedTuple):
    """This is one point of a series. It is stored as a list, so new fields go at its end.

    `gpu` and `cpus` are means. The two kinds of memory are peaks, in megabytes.
    """

    start: float
    end: float
    gpu: float | None
    cpus: float | None
    gpu_memory_mb: int | None
    memory_mb: int | None

    @property
    def seconds(self) -> float:
        return self.end - self.start


_FIGURES = range(2, len(Period._fields))


def extend(series: list[Period], step_s: float, newest: Period) -> float:
    """Add a period to the series, and return the length that its periods should have from now."""
    if series and newest.end - series[-1].start <= step_s:
        series[-1] = _joined(series[-1], newest)
        return step_s
    series.append(newest)
    if len(series) <= MAX_POINTS:
        return step_s
    step_s = 2 * (newest.end - series[0].start) / MAX_POINTS
    # Any two neighbours that are left span more than a step, so fewer points are left.
    coarser = series[:1]
    for period in series[1:]:
        if period.end - coarser[-1].start <= step_s:
            coarser[-1] = _joined(coarser[-1], period)
        else:
            coarser.append(period)
    series[:] = coarser
    return step_s


def combine(
    periods: Iterable[Period], first: float, last: float, most: int
) -> tuple[float, list[Period]]:
    """Return a step, and up to `most` periods from `first` to `last` with the means of those given.

    It holds one of them at a time, since a sweep has hundreds of thousands.
    """
    count = min(max(math.floor((last - first) / _MIN_STEP_S), 1), most)
    step_s = max(last - first, 1) / count
    sums = [[0.0] * len(Period._fields) for _ in range(count)]
    weights = [[0.0] * len(Period._fields) for _ in range(count)]
    for period in periods:
        start, end = (period.start - first) / step_s, (period.end - first) / step_s
        for index in range(max(int(start), 0), min(math.ceil(end), count)):
            overlap = min(end, index + 1) - max(start, index)
            for figure in _FIGURES:
                if (value := period[figure]) is not None:
                    sums[index][figure] += value * overlap
                    weights[index][figure] += overlap

    def mean(index: int, figure: int) -> float | None:
        weight = weights[index][figure]
        return sums[index][figure] / weight if weight else None

    return step_s, [
        Period._make(
            [first + index * step_s, first + (index + 1) * step_s]
            + [mean(index, figure) for figure in _FIGURES]
        )
        for index in range(count)
    ]


def _joined(earlier: Period, later: Period) -> Period:
    def mean(before: float | None, after: float | None) -> float | None:
        seconds = earlier.seconds + later.seconds
        if before is None or after is None or not seconds:
            return after if before is None else before
        return round((before * earlier.seconds + after * later.seconds) / seconds, 4)

    def peak(*sizes: int | None) -> int | None:
        return max((size for size in sizes if size is not None), default=None)

    return Period(
        earlier.start,
        later.end,
        mean(earlier.gpu, later.gpu),
        mean(earlier.cpus, later.cpus),
        peak(earlier.gpu_memory_mb, later.gpu_memory_mb),
        peak(earlier.memory_mb, later.memory_mb),
    )
