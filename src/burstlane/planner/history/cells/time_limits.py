"""Reads jobs' time limits. They only help a replay, so no row is refused for its limit."""

from contextlib import suppress

import numpy as np

from burstlane.formats.tabular.numerals import plain_number
from burstlane.planner.history.cells.dates import UnclearError
from burstlane.planner.history.cells.durations import written_seconds
from burstlane.planner.history.cells.names import SECONDS_IN
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.cells.times import MAX_DURATION_S
from burstlane.planner.history.curve import Floats

# A scheduler lets a job run a little past its limit before it ends it.
_OVERRUN_S = 600
_MOST_OVERRUNS = 0.1  # This is a share of the jobs that have a limit.


def read_time_limits(sheet: Sheet, duration: Floats, *, is_slurm: bool) -> Floats:
    """Return each job's limit in seconds. It is NaN for a word such as UNLIMITED."""
    if not sheet.has("time_limit"):
        return np.full(len(sheet), np.nan)
    cells, written = sheet.cells("time_limit"), sheet.unit("time_limit").lower()
    # Slurm counts limits in minutes, even in TimelimitRaw.
    in_minutes = written == "raw" or (is_slurm and not written)
    unit = 60 if in_minutes else SECONDS_IN.get(written or sheet.options.duration_unit or "")
    mark = sheet.decimal_mark(cells)

    def read(cell: str) -> float:
        with suppress(ValueError, ArithmeticError):
            return float(plain_number(cell, mark)) * (unit or 1)
        with suppress(ValueError, ArithmeticError, UnclearError):
            return written_seconds(cell, first_of_two_s=unit, mark=mark)
        return np.nan

    seconds = {cell: read(cell) for cell in set(cells)}
    return believable_limits(sheet, np.array([seconds[cell] for cell in cells], float), duration)


def believable_limits(sheet: Sheet, limits: Floats, duration: Floats) -> Floats:
    """Return the limits that are in range, or none if jobs often ran far past them."""
    limits = np.where((limits > 0) & (limits <= MAX_DURATION_S), limits, np.nan)
    overruns = (duration > limits + _OVERRUN_S).sum()
    if overruns > _MOST_OVERRUNS * (limits > 0).sum():
        sheet.findings.note(
            "Many jobs ran far past their time limits, so the limits are not used. "
            "If their unit was misread, put it in the column's name, as in `time_limit_min`."
        )
        return np.full(len(limits), np.nan)
    return limits
