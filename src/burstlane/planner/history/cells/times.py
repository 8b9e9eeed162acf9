"""Reads whole columns of times and durations. What one cell leaves open, others may settle."""

import re
from contextlib import suppress
from datetime import UTC, tzinfo

import numpy as np

from burstlane.formats.tabular.numerals import BLANKS, AmbiguousNumberError, plain_number
from burstlane.model.errors import InputError
from burstlane.planner.history.cells import dates
from burstlane.planner.history.cells.dates import DAY, UnclearError
from burstlane.planner.history.cells.durations import written_seconds
from burstlane.planner.history.cells.names import SECONDS_IN
from burstlane.planner.history.cells.sheet import Sheet
from burstlane.planner.history.curve import Floats
from burstlane.planner.history.findings import counted
from burstlane.planner.history.options import ReadOptions

MAX_DURATION_S = 20 * 365 * DAY
# A bare number between 1990 and 2100 is Unix time: no log runs for twenty years.
_EARLIEST, LATEST = 631_152_000, 4_102_444_800
_EXCEL_1970, _EXCEL_2000, _EXCEL_2050 = 25569, 36526, 54789
_TIME_ROLES = ("submit", "start", "end", "time")
_UNIT_NAMES = {1e-9: "nanoseconds", 1e-6: "microseconds", 1e-3: "milliseconds", 1.0: "seconds"}
_CLOCK_ALONE = re.compile(r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])?")
_COMPACT_DATE = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:\d{6})?")


def read_times(sheet: Sheet, role: str, *, usual_unit: str | None = None) -> Floats:
    """Return a column as Unix seconds, or as seconds from an unknown day. NaN marks no time."""
    cells, column = _time_cells(sheet, role)
    sheet.findings.columns[role] = column
    filled = [cell for cell in cells[:500] + cells[-500:] if cell.lower() not in BLANKS]
    filled = filled or [cell for cell in cells if cell.lower() not in BLANKS]
    if not filled:
        return np.full(len(cells), np.nan)
    if all(map(_CLOCK_ALONE.fullmatch, filled)) and role == "time":
        seconds, dated = _times_of_day(sheet, cells, column), False
    elif all(map(_is_offset_with_unit, filled)):
        seconds, dated = read_durations(sheet, role)[0], False
    elif 2 * sum(map(_is_number, filled)) > len(filled) and not _are_compact_dates(filled):
        seconds, dated = _numbered_times(sheet, role, cells, usual_unit)
    else:
        seconds, dated = _written_times(sheet, role, cells, column), True
    if np.isnan(seconds).all():
        return seconds
    if sheet.findings.dated not in (None, dated):
        raise InputError(
            f"{sheet.table.name} mixes dates with offsets: see `{column}`. "
            "Give the unit with --time-unit, or name the right column with --columns."
        )
    sheet.findings.dated = dated
    return sheet.within(seconds, cells, column, LATEST)


def read_durations(sheet: Sheet, role: str, *, is_slurm: bool = False) -> tuple[Floats, bool]:
    """Return a column in seconds, and whether its unit was only assumed to be seconds."""
    cells, column = sheet.cells(role), sheet.name(role)
    written = sheet.unit(role).lower()
    unit = SECONDS_IN.get(written) or SECONDS_IN.get(sheet.options.duration_unit or "")
    if unit is None and re.fullmatch(r"h+:mm|mm:ss", written):
        unit = 3600.0 if written.startswith("h") else 60.0
    values = None if is_slurm and unit is None else sheet.plain_floats(cells)
    has_bare_numbers = values is not None
    if values is None:
        mark = sheet.decimal_mark(cells)

        def read(cell: str) -> float:
            nonlocal has_bare_numbers
            if cell == "INVALID":  # sacct writes this when a node's clock was wrong.
                return np.nan
            if not _is_number(cell):
                return written_seconds(cell, first_of_two_s=60 if is_slurm else unit, mark=mark)
            number = float(plain_number(cell, mark))
            if is_slurm and unit is None and not number.is_integer():
                sheet.findings.note(f"Fractions in `{column}` are read as a spreadsheet's days.")
                return round(number * DAY)
            has_bare_numbers |= number != 0
            return number * (unit or 1)

        values = sheet.convert(cells, column, "a duration", read)
    else:
        values = values * (unit or 1)
    is_assumed = has_bare_numbers and unit is None
    if is_assumed and re.search(r"\w", written):
        raise InputError(
            f"{sheet.table.name}: the unit of `{column}` is not known. "
            "Give it with --duration-unit ms, s, min, h or d."
        )
    values[values == -1] = np.nan  # This is the usual mark for an unknown value.
    # Numbers in an unknown unit may be far larger, and get a message of their own.
    most = MAX_DURATION_S * (1e9 if is_assumed else 1)
    return sheet.within(values, cells, column, most), is_assumed


def chosen_zone(options: ReadOptions) -> tzinfo | None:
    if options.timezone is None:
        return None
    if (zone := dates.zone_named(options.timezone)) is None:
        raise InputError(
            f"--timezone {options.timezone!r} is not known. Write it like Europe/London or +05:30."
        )
    return zone


def export_time(options: ReadOptions) -> float | None:
    """Return the time that `--until` gives, if any."""
    if options.until is None:
        return None
    with suppress(ValueError):
        if _is_number(options.until) and 0 <= float(options.until) <= LATEST:
            return float(options.until)
        stamp = dates.take_apart(options.until)
        zone = dates.zone_named(stamp.zone) if stamp.zone else chosen_zone(options) or UTC
        if zone and (options.date_order or not dates.needs_order(stamp.day)):
            wall = dates.day_seconds(stamp.day, options.date_order or "dmy") + stamp.clock_s
            if 0 <= wall <= LATEST:
                return wall - dates.offset_s(zone, wall)
    raise InputError(f"--until {options.until!r} is not a time. Write it like 2025-01-31T18:00.")


def _time_cells(sheet: Sheet, role: str) -> tuple[list[str], str]:
    """Return a time column's cells and name. A separate day and time of day are joined."""
    columns = [(sheet.table.column(at), sheet.table.header[at]) for at in sheet.positions(role)[:2]]
    if len(columns) == 2:
        if columns[1][1].lower() == "hour" and not any(":" in cell for cell in columns[0][0]):
            hours = [f"{cell}:00" if cell.isdigit() else cell for cell in columns[1][0]]
            columns[1] = (hours, columns[1][1])
        clocks = [any(":" in cell for cell in cells[:200]) for cells, _ in columns]
        (days, day_name), (times, time_name) = columns[::-1] if clocks[0] else columns
        if clocks[0] != clocks[1]:
            if any(re.search(r"\d[-/.]\w+[-/.]\d", cell) for cell in times[:200]):
                return times, time_name
            joined = [
                "" if time.lower() in BLANKS else f"{day} {time}"
                for day, time in zip(days, times, strict=True)
            ]
            return joined, f"{day_name} + {time_name}"
    return columns[0]


def _is_number(cell: str) -> bool:
    try:
        plain_number(cell)
    except ValueError as error:
        return isinstance(error, AmbiguousNumberError)
    return True


def _is_offset_with_unit(cell: str) -> bool:
    found = re.fullmatch(r"[\d.,]+ ?([a-z]+)", cell)
    return found is not None and found[1] in SECONDS_IN


def _are_compact_dates(cells: list[str]) -> bool:
    return all(map(_COMPACT_DATE.fullmatch, cells))


def _times_of_day(sheet: Sheet, cells: list[str], column: str) -> Floats:
    """Read times with no date. A jump back of over half a day is taken to pass midnight."""
    seconds = sheet.convert(cells, column, "a time", lambda cell: dates.take_apart(cell).clock_s)
    known = ~np.isnan(seconds)
    midnights = np.diff(seconds[known], prepend=0) < -DAY / 2
    seconds[known] += DAY * np.cumsum(midnights)
    sheet.findings.note(f"`{column}` has no dates, so its rows are taken to be in order.")
    return seconds


def _numbered_times(
    sheet: Sheet, role: str, cells: list[str], usual_unit: str | None
) -> tuple[Floats, bool]:
    """Return bare numbers as seconds, and whether they are dates and not offsets.

    Their size tells Unix times in several units from a spreadsheet's day numbers.
    """
    column, note = sheet.name(role), sheet.findings.note
    values = sheet.amounts(["" if cell == "-1" else cell for cell in cells], column, most=1e19)
    positive = values[values > 0]
    low, typical, high = np.percentile(positive, [0, 50, 100]) if len(positive) else (0, 0, 0)
    written = sheet.unit(role).lower()
    unit_name = written if written in SECONDS_IN else sheet.options.time_unit
    may_be_days = _EXCEL_2000 <= low <= high < _EXCEL_2050 and (
        sheet.findings.dated or (sheet.findings.dated is None and not (values == 0).any())
    )
    if unit_name is None and may_be_days and not sheet.findings.dated and not (positive % 1).any():
        row = int(np.nanargmax(values))
        doubt = "may be a spreadsheet's day number or seconds. Pass --time-unit excel or s"
        raise sheet.unclear(row, column, cells[row], doubt)
    if unit_name == "excel" or (unit_name is None and may_be_days):
        if unit_name is None:
            note("Its times are read as a spreadsheet's day numbers (--time-unit changes that).")
        wall = np.round((np.where(values > 0, values, np.nan) - _EXCEL_1970) * DAY, 3)
        # Day numbers are saved with too few digits to hit the second exactly.
        wall = np.where(abs(wall - np.round(wall)) < 0.05, np.round(wall), wall)
        return _in_utc(sheet, role, sheet.within(wall, cells, column, LATEST)), True
    for unit in [SECONDS_IN[unit_name]] if unit_name else _UNIT_NAMES:
        # Offsets in milliseconds reach such sizes too, but they start near zero.
        if typical * unit < LATEST and low * unit > _EARLIEST:
            return np.where(values > 0, values * unit, np.nan), True
    if unit_name is None:
        if not len(positive) and role != "time" and sheet.findings.dated:
            return np.full(len(values), np.nan), True
        if high * SECONDS_IN[usual_unit or "s"] > _EARLIEST:
            doubt = "is in no known unit. Give it with --time-unit ns, us, ms or s"
            row = int(np.nanargmax(values))
            raise sheet.unclear(row, column, cells[row], doubt)
        unit_name = usual_unit or "s"
        words = _UNIT_NAMES[SECONDS_IN[unit_name]]
        note(f"Its times are read as {words} from an unknown start (--time-unit changes that).")
    return values * SECONDS_IN[unit_name], False


def _written_times(sheet: Sheet, role: str, cells: list[str], column: str) -> Floats:
    """Return written dates and times as Unix seconds."""
    blank = {cell for cell in set(cells) if cell.lower() in BLANKS or cell in ("0", "-1")}
    cells = ["" if cell in blank or cell.startswith("000") else cell for cell in cells]
    all_utc = all(cell.endswith("Z") for cell in cells if cell)
    wall = dates.standard_seconds(
        [cell.replace("/", "-").removesuffix("Z" * all_utc) for cell in cells]
    )
    offsets = np.full(len(cells), 0.0 if all_utc else np.nan)
    if wall is None:
        wall, offsets = _spelled_times(sheet, cells, column)
    if np.nanmax(wall, initial=0) > _EARLIEST:
        wall[abs(wall) < DAY] = np.nan  # A missing time is often written as 1970-01-01.
    wall = sheet.within(wall, cells, column, LATEST)
    return np.where(
        np.isnan(offsets),
        _in_utc(sheet, role, np.where(np.isnan(offsets), wall, np.nan)),
        wall - offsets,
    )


def _spelled_times(sheet: Sheet, cells: list[str], column: str) -> tuple[Floats, Floats]:
    """Return what the local clock showed, and its offset from UTC where the cell gives one."""
    stamps = _stamps(cells)
    order = _date_order(sheet, cells, column, stamps)
    offsets: dict[str, float] = {}

    def read(cell: str) -> float:
        stamp = stamps.get(cell) or dates.take_apart(cell)
        wall = dates.day_seconds(stamp.day, order) + stamp.clock_s
        if stamp.zone:
            zone = dates.zone_named(stamp.zone)
            if zone is None and not re.fullmatch(r"[A-Z]{3,5}", stamp.zone):
                raise ValueError(cell)
            if (zone := zone or chosen_zone(sheet.options)) is None:
                raise UnclearError("names no single zone. Give it like --timezone Asia/Kolkata")
            offsets[cell] = dates.offset_s(zone, wall)
        return wall

    wall = sheet.convert(cells, column, "a date and time, like 2025-01-31 18:00:00", read)
    return wall, np.array([offsets.get(cell, np.nan) for cell in cells])


def _stamps(cells: list[str]) -> dict[str, dates.Stamp]:
    stamps = {}
    for cell in dict.fromkeys(cells):
        with suppress(ValueError):
            stamps[cell] = dates.take_apart(cell)
    return stamps


def _date_order(sheet: Sheet, cells: list[str], column: str, stamps: dict[str, dates.Stamp]) -> str:
    """Return whether the day or the month comes first, as the flag says or the file proves."""
    if sheet.options.date_order:
        return sheet.options.date_order
    days = {stamp.day for stamp in stamps.values()}
    doubtful = set(filter(dates.needs_order, days))
    if not doubtful:
        return "dmy"
    possible = dates.orders_possible(days)
    for role in filter(sheet.has, _TIME_ROLES):
        if len(possible) == 2:
            others = _stamps(_time_cells(sheet, role)[0])
            possible = dates.orders_possible({stamp.day for stamp in others.values()})
    if len(possible) == 2 and all("." in day for day in doubtful):
        possible = {"dmy"}  # Nobody who writes dates with points puts the month first.
    if len(possible) != 1:
        cell = next(cell for cell, stamp in stamps.items() if stamp.day in doubtful)
        doubt = (
            "may have the day or the month first" if possible else "is among dates of both orders"
        )
        raise sheet.unclear(
            cells.index(cell), column, cell, f"{doubt}. Pass --date-order dmy or mdy"
        )
    order = possible.pop()
    first = "day" if order == "dmy" else "month"
    sheet.findings.note(f"Its dates are read with the {first} first (--date-order changes that).")
    return order


def _in_utc(sheet: Sheet, role: str, wall: Floats) -> Floats:
    """Convert local times by the zone in the column's name, or else the one in `--timezone`."""
    if np.isnan(wall).all():
        return wall
    named = "UTC" if "utc" in sheet.name(role).lower()[-3:] else sheet.unit(role)
    zone = dates.zone_named(named) or chosen_zone(sheet.options)
    if zone is None:
        sheet.findings.note("Times with no zone are read as UTC (--timezone changes that).")
        return wall
    seconds, repeated = dates.from_wall_clock(wall, zone)
    if repeated:
        sheet.findings.note(
            f"`{sheet.name(role)}` has {counted(repeated, 'time')} in an hour that the clocks "
            "repeated, read as the first of the two."
        )
    return seconds
