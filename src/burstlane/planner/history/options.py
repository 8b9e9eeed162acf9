"""Holds what a person can say about a history that its files leave open."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ReadOptions:
    """The answers to a history's open questions. Each field has a flag of `burstlane plan`."""

    columns: tuple[str, ...] = ()  # These name every column of a file with no header.
    roles: Mapping[str, str] = field(default_factory=dict)  # This maps a role to a column's name.
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    timezone: str | None = None  # It is for times that name no zone, which are otherwise UTC.
    time_unit: str | None = None  # It is for times that are bare numbers.
    duration_unit: str | None = None
    utilisation_unit: Literal["percent", "fraction"] | None = None
    sample_interval_s: float | None = None  # It is for samples with no times.
    sheet: str | None = None
    # This chooses among a Prometheus reply's metrics, or says what an unnamed one is.
    metric: str | None = None
    processors_per_gpu: float | None = None
    demand: Literal["running", "running+pending"] = "running"
    requests_per_gpu: float | None = None  # One GPU serves this many a second.
    until: str | None = None  # This is when the export was made, for jobs that were still running.
    skip_bad_rows: bool = False

    def for_fixed_format(self) -> "ReadOptions":
        """Return a copy without the options on columns and units, which are for other files."""
        return ReadOptions(
            timezone=self.timezone, until=self.until, skip_bad_rows=self.skip_bad_rows
        )
