"""A level that changes in steps, such as GPUs held over time. Exact: there are no buckets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from burstlane.model.units import HOUR

Floats = NDArray[np.float64]
Texts = NDArray[np.object_]

# Sums of fractions (shared GPUs, seconds since 1970) are rounded to shed floating-point dust,
# so that a job which ends as another starts never overlaps it.
_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Curve:
    """A level that changes in steps over time.

    `levels[i]` holds from `edges[i]` (included) to `edges[i + 1]` (excluded), in seconds.
    """

    edges: Floats
    levels: Floats

    @classmethod
    def of_intervals(cls, starts: Floats, ends: Floats, amounts: Floats) -> "Curve":
        """Return the sum of every `amounts[i]`, each held from `starts[i]` to `ends[i]`."""
        if not len(starts):
            return cls(np.zeros(1), np.zeros(0))
        instants = np.round(np.concatenate([starts, ends]), _DECIMALS)
        edges, position = np.unique(instants, return_inverse=True)
        changes = np.bincount(position, np.concatenate([amounts, -amounts]), len(edges))
        levels = np.cumsum(changes, dtype=np.float64)[:-1]
        return cls(edges, np.round(levels, _DECIMALS) + 0.0)  # Adding zero turns -0.0 into 0.0.

    @classmethod
    def total(cls, curves: Sequence["Curve"]) -> "Curve":
        """Add the curves up. Each counts as zero outside its own span."""
        if len(curves) == 1:
            return curves[0]
        return cls.of_intervals(
            np.concatenate([curve.edges[:-1] for curve in curves]),
            np.concatenate([curve.edges[1:] for curve in curves]),
            np.concatenate([curve.levels for curve in curves]),
        )

    @property
    def start(self) -> float:
        return float(self.edges[0])

    @property
    def end(self) -> float:
        return float(self.edges[-1])

    @property
    def span_s(self) -> float:
        return self.end - self.start

    @property
    def widths(self) -> Floats:
        return np.diff(self.edges)

    @property
    def hours(self) -> float:
        """Return the area under the curve: GPU-hours, where the level is GPUs."""
        return float((self.widths * self.levels).sum()) / HOUR

    @property
    def peak(self) -> float:
        return float(self.levels.max(initial=0))

    @property
    def mean(self) -> float:
        return self.hours * HOUR / self.span_s if self.span_s else 0.0

    def level_held(self, share: float) -> float:
        """Return the highest level that is reached or passed for at least `share` of the time."""
        if not self.span_s:
            return 0.0
        order = np.argsort(-self.levels)
        covered = np.cumsum(self.widths[order])
        first = np.searchsorted(covered, share * covered[-1] * (1 - 1e-12))
        return float(self.levels[order[min(int(first), len(order) - 1)]])

    def between(self, start: float, end: float) -> "Curve":
        """Return the curve over another window. It is zero where that reaches beyond this one."""
        if end <= start:
            return Curve(np.array([start]), np.zeros(0))
        inside = self.edges[(self.edges > start) & (self.edges < end)]
        edges = np.concatenate([[start], inside, [end]])
        return Curve(edges, self.at(edges[:-1]))

    def at(self, instants: Floats) -> Floats:
        padded = np.concatenate([[0.0], self.levels, [0.0]])
        return padded[np.searchsorted(self.edges, instants, side="right")]

    def scaled(self, factor: float) -> "Curve":
        return Curve(self.edges, self.levels * factor)
