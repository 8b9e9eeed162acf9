"""Reads lengths of time that carry their own unit: 1-02:03:04, 2 days 03:04:05, PT2H, 1h30m."""

import re

from burstlane.formats.tabular.numerals import plain_number
from burstlane.planner.history.cells.dates import DAY, UnclearError
from burstlane.planner.history.cells.names import SECONDS_IN

_CLOCK = re.compile(
    r"(?:(\d+) ?(?:-|\.|:(?=.*:.*:)|d |days?,? ))?(\d+):([0-5]?\d)(?::([0-5]?\d))?([.,]\d+)?"
)
_STANDARD = re.compile(r"p(?:([\d.]+)d)?(?:t(?:([\d.]+)h)?(?:([\d.]+)m)?(?:([\d.]+)s)?)?")
_PART = re.compile(r"([\d.,]+) ?([^\W\d]+)[ ,]*")


def written_seconds(cell: str, *, first_of_two_s: float | None, mark: str | None) -> float:
    """Return a written duration in seconds.

    `first_of_two_s` is the unit of the 1 in 1:30, and `mark` is the decimal mark.
    """
    text = cell[:100].lower()
    if clock := _CLOCK.fullmatch(text):
        days, first, second = int(clock[1] or 0), int(clock[2]), int(clock[3])
        fraction = float("0." + (clock[5] or ".0")[1:])
        if clock[4]:
            return days * DAY + first * 3600 + second * 60 + int(clock[4]) + fraction
        unit = 3600 if clock[1] else 60 if clock[5] else first_of_two_s
        if unit not in (60, 3600):
            raise UnclearError(
                "may be hours and minutes or minutes and seconds. "
                "Give the first one's unit with --duration-unit h or min"
            )
        return days * DAY + (first + (second + fraction) / 60) * unit
    if (standard := _STANDARD.fullmatch(text)) and any(standard.groups()):
        amounts = zip(standard.groups(), (DAY, 3600, 60, 1), strict=True)
        return sum(float(amount or 0) * unit for amount, unit in amounts)
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in SECONDS_IN for _, unit in parts):
        raise ValueError(cell)
    return sum(float(plain_number(amount, mark)) * SECONDS_IN[unit] for amount, unit in parts)
