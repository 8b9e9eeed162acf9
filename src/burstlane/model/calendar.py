"""These functions find days and months in the books' time zone. A day may have 23 or 25 hours."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, available_timezones

from burstlane.model.errors import InputError
from burstlane.model.units import HOUR

# Every zone's midnight falls on a quarter of an hour.
_QUARTER_HOUR_S = 900
_DAY_S = 24 * HOUR


def day_of(moment: float, zone: str) -> tuple[str, float]:
    """Return the day of `moment`, such as `2026-01-31`, and the moment when that day ends."""
    return _day_of_quarter_hour(moment // _QUARTER_HOUR_S, zone)


def day_bounds(day: str, zone: str) -> tuple[float, float]:
    """Return the moments when the day begins and ends."""
    first = date.fromisoformat(day)
    start, end = (
        datetime.combine(bound, time(), _zone(zone)).timestamp()
        for bound in (first, first + timedelta(days=1))
    )
    return start, end


def shares_by_day(start: float, seconds: float, zone: str) -> Iterator[tuple[str, float, float]]:
    """Yield each day that a period touches, with the period's share that is over at each end."""
    done = 0.0
    day, day_end = day_of(start, zone)
    while day_end < start + seconds:
        yield day, done, (done := (day_end - start) / seconds)
        day, day_end = day_of(day_end, zone)
    yield day, done, 1.0


def format_moment(moment: float, zone: str) -> str:
    """Return a time as people read it, such as `2026-01-05 14:30 UTC`."""
    return f"{datetime.fromtimestamp(moment, _zone(zone)):%Y-%m-%d %H:%M %Z}"


def known_time_zone(name: str) -> str:
    """Return `name` if it is a time zone, and otherwise raise an error that suggests one."""
    try:
        _zone(name)
    except (KeyError, ValueError, OSError):
        from difflib import get_close_matches

        close = get_close_matches(name[:60].title(), available_timezones(), n=1, cutoff=0.8)
        hint = f"Did you mean `{close[0]}`?" if close else "Name one like UTC or Europe/London."
        raise InputError(f"{name[:60]!r} is not a time zone. {hint}") from None
    return name


def month_of(moment: float, zone: str = "UTC") -> tuple[str, float]:
    """Return the month of `moment`, such as `2026-01`, and the moment when that month ends."""
    return _month_of_step(moment // _QUARTER_HOUR_S, zone)


def month_bounds(month: str, zone: str = "UTC") -> tuple[float, float]:
    """Return the moments when the month begins and ends."""
    year, number = map(int, month.split("-"))
    first = datetime(year, number, 1, tzinfo=_zone(zone))
    following = first.replace(year=year + number // 12, month=number % 12 + 1)
    return first.timestamp(), following.timestamp()


def months_between(start: float, end: float, zone: str) -> Iterator[tuple[str, float, float]]:
    """Yield each month from `start` to `end`, with the bounds of its part of that time."""
    while start < end:
        month, month_end = month_of(start, zone)
        yield month, start, min(end, month_end)
        start = month_end


def split_by_month(start: float, end: float, zone: str = "UTC") -> Iterator[tuple[str, float]]:
    """Yield each month with its seconds of the period. They are negative if `end` comes first."""
    sign = 1 if start <= end else -1
    for month, since, until in months_between(min(start, end), max(start, end), zone):
        yield month, sign * (until - since)


@lru_cache(maxsize=4096)
def _day_of_quarter_hour(number: float, zone: str) -> tuple[str, float]:
    """Return the day of this quarter-hour since 1970, and when that day ends."""
    moment = number * _QUARTER_HOUR_S
    day = datetime.fromtimestamp(moment, _zone(zone)).date().isoformat()
    end = day_bounds(day, zone)[1]
    # Where clocks go back across midnight, the day that has begun stays.
    return (day, end) if moment < end else _day_of_quarter_hour(number + 1, zone)


@lru_cache(maxsize=4096)
def _month_of_step(steps: float, zone: str) -> tuple[str, float]:
    moment = steps * _QUARTER_HOUR_S
    day = datetime.fromtimestamp(moment, _zone(zone))
    month = f"{day.year:04d}-{day.month:02d}"
    end = month_bounds(month, zone)[1]
    # Where clocks go back across midnight, the month that has begun stays.
    return (month, end) if moment < end else _month_of_step(steps + _DAY_S // _QUARTER_HOUR_S, zone)


def _zone(name: str) -> tzinfo:
    return UTC if name == "UTC" else ZoneInfo(name)
