"""Defines what a history holds, whichever format it came from. Times are in seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from burstlane.planner.history.curve import Curve, Floats, Texts


@dataclass(frozen=True, eq=False)
class Jobs:
    """Jobs that held GPUs, with an array for each of their properties. Unknown text is empty."""

    submit: Floats
    start: Floats  # Where no start is recorded, this is the submission.
    duration: Floats  # For a job that is still running, this is its time so far.
    gpus: Floats  # This counts all its nodes, and is a fraction for a shared GPU.
    nodes: NDArray[np.int64]
    running: NDArray[np.bool_]
    utilisation: Floats  # It runs from 0 to 1, and is NaN where it was not measured.
    team: Texts  # It may be an account, a namespace or a virtual cluster.
    workload_type: Texts
    gpu_model: Texts
    job_id: Texts
    name: Texts
    user: Texts
    time_limit: Floats  # It is NaN where there is none.

    def __len__(self) -> int:
        return len(self.submit)

    def take(self, which: NDArray[Any]) -> "Jobs":
        """Return the jobs that a mask or an array of positions picks."""
        return Jobs(*(getattr(self, column.name)[which] for column in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence["Jobs"]) -> "Jobs":
        names = [column.name for column in fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def demand(self, *, from_submit: bool = False) -> Curve:
        """Return the GPUs held over time. With `from_submit`, no job is taken to have waited."""
        begin = self.submit if from_submit else self.start
        curve = Curve.of_intervals(begin, begin + self.duration, self.gpus)
        return curve.between(min(curve.start, self.submit.min()), curve.end) if len(self) else curve


@dataclass(frozen=True, eq=False)
class Series:
    """Demand that was sampled, in GPUs. A curve is None where the file does not show it."""

    demand: Curve  # These are the GPUs to plan for: the allocated ones, or else the busy ones.
    used: Curve | None = None  # This is GPUs times their utilisation.
    capacity: Curve | None = None
    pending: Curve | None = None
    by_team: Mapping[str, Curve] = field(default_factory=dict)
    gpu_model: str = ""


@dataclass(frozen=True, eq=False)
class Traffic:
    """Requests to a service."""

    rate: Curve  # This is requests a second, by whole minutes or in the file's own steps.
    requests: float
    span_s: float
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class Source:
    """What was read from one file."""

    path: str
    format: str
    rows: int
    columns: Mapping[str, str]  # This maps each role to the file's own name for it.


@dataclass(frozen=True, eq=False)
class History:
    """Everything read from a set of files, on one clock. Any of the three parts may be None."""

    jobs: Jobs | None = None  # They are in order of submission.
    series: Series | None = None
    traffic: Traffic | None = None
    # One GPU serves this many a second. Without it, traffic adds no demand.
    requests_per_gpu: float | None = None
    dated: bool = True  # Times are Unix seconds, and not offsets from an unknown day.
    has_starts: bool = False  # The jobs' starts were recorded, so their waits are real.
    sources: tuple[Source, ...] = ()
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    # These are counts that only some formats have.
    figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def kind(self) -> Literal["jobs", "series", "requests"]:
        if self.jobs is None and self.series is not None:
            return "series"
        return "requests" if self.jobs is None and self.traffic is not None else "jobs"

    @cached_property
    def demand(self) -> Curve:
        """GPUs needed over the full window, with jobs at their recorded starts."""
        parts = []
        if self.jobs is not None:
            parts.append(self.jobs.demand())
        elif self.series is not None:
            # Beside jobs, samples describe the same GPUs again, so they are not added.
            parts.append(self.series.demand)
        if self.traffic is not None and self.requests_per_gpu:
            rate = self.traffic.rate
            needed = np.ceil(np.round(rate.levels / self.requests_per_gpu, 9))
            parts.append(Curve(rate.edges, needed))
        return Curve.total(parts) if parts else Curve(np.zeros(1), np.zeros(0))
