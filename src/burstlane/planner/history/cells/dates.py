"""Reads dates and times in their many spellings, as Unix seconds."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from burstlane.planner.history.curve import Floats

DAY = 86400.0
_EPOCH = date(1970, 1, 1).toordinal()
_MONTHS = {
    name: number
    for number, names in enumerate(
        [
            "jan ene gen", "feb fev", "mar mrz", "apr avr abr", "may mai mag mei", "jun juin giu",
            "jul juil lug", "aug aou ago", "sep set", "oct okt ott out", "nov", "dec dez dic",
        ],
        1,
    )
    for name in names.split()
}  # fmt: skip
# CST and IST each name several zones, so they are left for the person to settle.
_ZONE_HOURS = {
    "Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2,
    "EEST": 3, "MSK": 3, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8,
    "PDT": -7, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11,
}  # fmt: skip
_OFFSET = re.compile(r"(?:UTC|GMT)? ?([-+])(\d\d?)(?::?([0-5]\d))?(?: [A-Z]+| ?\[.*\])?")
_CLOCK = re.compile(
    r"(?<![\d+])(\d\d?):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?(?!\d)(?: ?([ap])\.?m\b\.?)?", re.I
)
_WEEKDAY = re.compile(r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\b|\bat\b|(?<=\d)(?:st|nd|rd|th|t$)")
_COMPACT = re.compile(r"(\d{8})[T _-]?(\d\d)(\d\d)(\d\d(?:\.\d+)?)(?!\d)")
_STANDARD = re.compile(r"(?:\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?)?")


class UnclearError(Exception):
    """A value reads two ways. The message says which, and names the flag that settles it."""


class Stamp(NamedTuple):
    """A written time taken apart."""

    day: str  # It stays as written, since reading it may need the rest of the file.
    clock_s: float
    zone: str


def standard_seconds(cells: Sequence[str]) -> Floats | None:
    """Read all the cells at once if each is empty or like 2024-01-31 12:00:00.

    Otherwise return None. No zone is applied.
    """
    if all(map(_STANDARD.fullmatch, cells)):
        try:
            instants = np.array(cells, "datetime64[us]")
        except ValueError:
            return None
        return np.where(np.isnat(instants), np.nan, instants.astype(np.int64) / 1e6)
    return None


def take_apart(cell: str) -> Stamp:
    """Split a written time into its day, its time of day and its zone."""
    text = _COMPACT.sub(r"\1 \2:\3:\4", unicodedata.normalize("NFKC", cell[:100]))
    text = re.sub(r"(?<=/\d{4}):", " ", text)  # Web servers write 31/Jan/2024:12:00:00.
    clock = _CLOCK.search(text)
    if clock is None:
        return Stamp(text, 0.0, "")
    hour = int(clock[1])
    if hour > (12 if clock[4] else 24):
        raise ValueError(cell)
    if clock[4]:
        hour = hour % 12 + 12 * (clock[4].lower() == "p")
    seconds = hour * 3600 + int(clock[2]) * 60 + float((clock[3] or "0").replace(",", "."))
    day, zone = text[: clock.start()].strip(), text[clock.end() :].strip()
    if not day:
        return Stamp(zone, seconds, "")
    if not re.search(r"\d{4}", day) and (year := re.search(r"(?:^| )(\d{4})$", zone)):
        day, zone = f"{day} {year[1]}", zone[: year.start()].strip()  # `date` prints the year last.
    return Stamp(day, seconds, zone)


def orders_possible(days: Iterable[str]) -> set[str]:
    """Return those of the orders dmy and mdy that can read all these days."""
    possible = {"dmy", "mdy"}
    for day in days:
        readable = {order for order in ("dmy", "mdy") if _day_seconds(day, order) is not None}
        possible &= readable or possible
    return possible


def needs_order(day: str) -> bool:
    """Return whether a written day reads differently with the day or the month first."""
    return _day_seconds(day, "dmy") != _day_seconds(day, "mdy")


def day_seconds(day: str, order: str) -> float:
    seconds = _day_seconds(day, order)
    if seconds is None:
        raise ValueError(day)
    return seconds


@lru_cache(maxsize=16384)
def _day_seconds(text: str, order: str) -> float | None:
    """Return the Unix time of a written day's midnight, or None if it is no date in that order."""
    unaccented = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)).lower()
    words = re.findall(r"[0-9]+|[a-z]+", _WEEKDAY.sub(" ", unaccented))
    if len(words) == 1 and len(words[0]) == 8:
        words = [words[0][:4], words[0][4:6], words[0][6:]]
    numbers = [word for word in words if word.isdigit()]
    if len(words) != 3 or len(numbers) < 2:
        return None
    if len(numbers) == 2:
        name = next(word for word in words if word.isalpha())
        month = str(_MONTHS.get(name[:4]) or _MONTHS.get(name[:3], 0))
        year, day = numbers if len(numbers[0]) == 4 or order == "ymd" else numbers[::-1]
    else:
        order = "ymd" if len(numbers[0]) == 4 else order
        year, month, day = (numbers[order.index(part)] for part in "ymd")
    if len(year) not in (2, 4) or len(month) > 2 or len(day) > 2:
        return None
    century = 0 if len(year) == 4 else 2000 if int(year) < 70 else 1900
    try:
        return (date(century + int(year), int(month), int(day)).toordinal() - _EPOCH) * DAY
    except ValueError:
        return None


@lru_cache(maxsize=256)
def zone_named(name: str) -> tzinfo | None:
    """Return the zone for a name such as Europe/London, CEST or +05:30, if there is one."""
    if name.upper() in _ZONE_HOURS:
        return timezone(timedelta(hours=_ZONE_HOURS[name.upper()]))
    if (offset := _OFFSET.fullmatch(name)) and int(offset[2]) < 15:
        ahead = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(ahead if offset[1] == "+" else -ahead)
    try:
        return ZoneInfo(name) if "/" in name else None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None


def offset_s(zone: tzinfo, wall_s: float, *, fold: int = 0) -> float:
    """Return how far ahead of UTC the zone's clocks were when they showed `wall_s`."""
    wall = datetime.fromtimestamp(wall_s, UTC).replace(tzinfo=zone, fold=fold)
    return (wall.utcoffset() or timedelta()).total_seconds()


def from_wall_clock(wall: Floats, zone: tzinfo) -> tuple[Floats, int]:
    """Return local times as Unix seconds, and how many lie in an hour that clocks repeated."""
    known = ~np.isnan(wall)
    quarters, position = np.unique(wall[known] // 900 * 900, return_inverse=True)
    first, second = (
        np.array([offset_s(zone, quarter, fold=fold) for quarter in quarters])[position]
        for fold in (0, 1)
    )
    seconds = wall.copy()
    seconds[known] -= first
    return seconds, int((first > second).sum())
