"""Holds what one file turned out to contain, before it is joined with the others."""

from dataclasses import dataclass, field
from typing import Literal

from burstlane.planner.history.curve import Floats, Texts
from burstlane.planner.history.records import Jobs

Measure = Literal["running", "pending", "capacity", "used", "requests"]


@dataclass(frozen=True, eq=False)
class Readings:
    """Samples of how busy single GPUs were."""

    device: Texts  # The same GPU has the same text in any file.
    time: Floats
    utilisation: Floats  # It runs from 0 to 1.
    # Each is the team that had the GPU, or empty. It is None if the file does not record that.
    holder: Texts | None = None
    gpu_model: str = ""


@dataclass(frozen=True, eq=False)
class Level:
    """Samples of a count of GPUs, or of requests a second, in order of time."""

    label: str  # This tells it from the file's other series.
    measure: Measure
    time: Floats
    value: Floats
    width: Floats  # This is how long each sample lasts.
    team: str = ""


@dataclass(frozen=True, eq=False)
class Arrivals:
    """The times at which single requests came, and their total tokens."""

    time: Floats
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclass
class Findings:
    """Everything that was read from one file, with the notes and warnings about it."""

    name: str
    format: str = ""
    rows: int = 0
    columns: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    dated: bool | None = None  # It is None until a time has been read.

    jobs: Jobs | None = None
    identities: list[object] | None = None  # Two records of one run have equal ones.
    has_starts: bool = False
    processor_jobs: Jobs | None = None  # These count processors in place of GPUs.
    readings: Readings | None = None
    levels: list[Level] = field(default_factory=list)
    arrivals: Arrivals | None = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)


def counted(number: float, noun: str) -> str:
    return f"{int(number):,} {noun}{'' if number == 1 else 's'}"


def listed(names: list[str], most: int = 12) -> str:
    shown = ", ".join(name[:60] for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
