"""Reads spreadsheets: .xlsx, .xlsm, .xlsb, .xls and .ods."""

import io
import re
import zipfile
from datetime import date, datetime, timedelta
from typing import Any

from burstlane.formats.tabular.tables import NoHeaderError, Table, read_table, table_of_grid
from burstlane.model.errors import InputError, near_miss
from burstlane.planner.history.cells.names import is_known, meaning_of
from burstlane.planner.history.findings import listed
from burstlane.planner.history.formats.slurm import mend
from burstlane.planner.history.options import ReadOptions

MAX_CELLS = 30_000_000
MAX_UNPACKED_BYTES = 2**30
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_EXCEL_DAY_ZERO = datetime(1899, 12, 31)


def is_workbook(data: bytes) -> bool:
    return data.startswith((_ZIP, _OLD_OFFICE))


def table_of_workbook(data: bytes, name: str, options: ReadOptions) -> Table:
    """Return the sheet that `--sheet` names, or else the only one that looks like a history."""
    grids = _grids(data, name, options.sheet)
    tables, refusals = {}, []
    for title, grid in grids.items():
        try:
            tables[title] = _table(grid, f"{name}, sheet {title}", options)
        except InputError as refusal:
            refusals.append(refusal)
    likely = [title for title, table in tables.items() if _is_likely(table, options)]
    if len(likely) > 1 or (not likely and len(tables) > 1):
        raise InputError(
            f"{name} has several sheets that may be the history: "
            f"{listed(likely or list(tables))}. Choose one with --sheet NAME."
        )
    if not tables:
        headless = (refusal for refusal in refusals if isinstance(refusal, NoHeaderError))
        raise next(headless, InputError(f"{name} is empty. Check that its export finished."))
    title = (likely or list(tables))[0]
    if others := [other for other, grid in grids.items() if grid and other != title]:
        tables[title].notes.append(
            f"Read sheet {title}, not {listed(others)} (--sheet changes that)."
        )
    return tables[title]


def _table(grid: list[list[str]], name: str, options: ReadOptions) -> Table:
    if grid and all(len(row) == 1 for row in grid) and not is_known(grid[0][0]):
        # Text that was opened in a spreadsheet without being split into columns.
        text = "\n".join(row[0] for row in grid)
        return read_table(text, name, knows=is_known, columns=options.columns, mend=mend)
    return table_of_grid(grid, name, knows=is_known, columns=options.columns)


def _is_likely(table: Table, options: ReadOptions) -> bool:
    roles = {meaning.role for name in table.header if (meaning := meaning_of(name))}
    roles |= {role for role, name in options.roles.items() if name in table.header}
    return bool(table.rows and len(roles) > 1 and roles & {"time", "submit", "start", "end"})


def _grids(data: bytes, name: str, only: str | None) -> dict[str, list[list[str]]]:
    """Return the cells of each sheet as text, by title. With `only`, return just that sheet."""
    from python_calamine import CalamineError, CalamineWorkbook, PasswordError

    try:
        if data.startswith(_ZIP):
            _check_archive(data, name)
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        titles = [title for title in book.sheet_names if (only or title).lower() == title.lower()]
        if only and not titles:
            raise InputError(f"{name} has no sheet {only!r}. {near_miss(only, book.sheet_names)}")
        # Only the values are read, and a merged range has its value in its first cell.
        sheets = (book.get_sheet_by_name(title, load_merged_cells=False) for title in titles)
        return {
            sheet.name: [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
            for sheet in sheets
        }
    except PasswordError:
        raise InputError(f"{name} has a password. Save a copy without one.") from None
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{name} is not a whole workbook ({error}). Save it again.") from None


def _check_archive(data: bytes, name: str) -> None:
    """Refuse a zip file that is no workbook, or that would unpack to too much."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
        if not any(re.match(r"xl/|content\.xml$", member.filename) for member in members):
            raise InputError(
                f"{name} is a zip archive. Unpack it and give the folder or its files."
            )
        cells = 0
        for member in members:
            if member.filename.startswith("xl/worksheets/"):
                with archive.open(member) as sheet:
                    size = re.search(
                        rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,7})"', sheet.read(4096)
                    )
                if size:
                    letters = enumerate(reversed(size[1]))
                    cells += sum((letter - 64) * 26**at for at, letter in letters) * int(size[2])
    if cells > MAX_CELLS or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise InputError(f"{name} spans over {MAX_CELLS:,} cells or 1 GiB. Save the table as CSV.")


def _text(value: Any) -> str:
    """Return a cell's value as text that the readers of tables can't take in two ways."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):
        text = repr(value).removesuffix(".0")
        # A stored number is exact, but 1.234 as text could be taken for a thousand and more.
        return f"{text}0" if text[-4:-3] == "." else text
    if isinstance(value, date) and value.year == 1900:
        # A duration of a day or more in a cell formatted as a time of day.
        moment = (
            value if isinstance(value, datetime) else datetime.combine(value, datetime.min.time())
        )
        value = moment - _EXCEL_DAY_ZERO + timedelta(days=value.month > 2)
    return f"{value.total_seconds():.4f}s" if isinstance(value, timedelta) else str(value)
