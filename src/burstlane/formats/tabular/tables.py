"""Finds the header and the rows in a file as people really save it.

Every table that burstlane reads comes through here. What is left out is listed in `notes`, and rows
that don't fit the header in `misfits`, so nothing goes missing unseen.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from burstlane.formats.tabular.exported_text import decode
from burstlane.formats.tabular.numerals import decimal_mark
from burstlane.formats.tabular.splitters import RULER, Splitter, aligned_splitter, splitters_for
from burstlane.model.errors import InputError

MAX_COLUMNS = 5000
_HEADER_SEARCH_LINES = 50
_MAX_HEADER_LENGTH = 500_000

Records = Iterable[tuple[int, list[str]]]  # Each record comes with its line number.
# A mender repairs records, given the header, the records and the delimiter.
Mender = Callable[[Sequence[str], Records, str], Records]

_VALUE = re.compile(r"[-+$]?\d[\d.,:_ ]*(?:%|[a-zA-Z]{1,3})?")
_DATE = re.compile(r"^\d\d?[-/.]\d\d?[-/.]\d{2,4}(?![.\d])|\d{4}[-/]\d\d[-/]\d\d|\d:\d\d:\d\d")
_STRAY_MARK = re.compile(r"^\W|[^\w)\]%]$")
_TOTAL = re.compile(r"(?:grand |sub)?(?:totals?|sum|summe|gesamt|average|mean)\W*", re.I)
_UNIT = re.compile(
    r"[(\[].*[)\]]|\W*(?:[mun]?s|sec(?:ond)?s?|min(?:ute)?s?|h|hrs?|hours?|days?|utc|count|gpus?"
    r"|[kmg]i?b|w|c|mhz|idx|usd|text|date|time|units?|y+\W?m+\W?d+.*|h+:mm.*)?\W*",
    re.I,
)


class NoHeaderError(InputError):
    """No row names the columns. `first_row` is how the data begins."""

    def __init__(self, name: str, first_row: Sequence[str]) -> None:
        super().__init__(f"{name} has no header. Add a first row that names its columns.")
        self.first_row = first_row


@dataclass
class Table:
    """A header and its rows. Every row is as wide as the header, and every cell is trimmed."""

    name: str
    header: list[str]
    rows: list[tuple[str, ...]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)  # These say where each row is in the file.
    line_word: str = "line"
    delimiter: str = ""
    is_sheet: bool = False
    notes: list[str] = field(default_factory=list)
    # Each is a line's number and its width.
    misfits: list[tuple[int, int]] = field(default_factory=list)

    def column(self, position: int) -> list[str]:
        return [row[position] for row in self.rows]

    def where(self, line: int) -> str:
        return f"{self.name}, {self.line_word} {line}"

    def describe_misfit(self) -> str:
        line, width = self.misfits[0]
        return f"{self.where(line)} has {width} fields, but there are {len(self.header)} columns."

    @property
    def may_be_localised(self) -> bool:
        """Return whether a spreadsheet may have written it, so that 1.234 could mean 1,234."""
        return self.is_sheet or self.delimiter in (";", "\t")

    def decimal_mark(self, cells: Collection[str]) -> str | None:
        """Return a column's decimal mark, as its own cells show it or else as the table does."""
        if shown := decimal_mark(cells):
            return shown
        if not self.may_be_localised and not any("," in cell for cell in cells):
            return "."
        # A sheet's stored numbers say nothing of those that were typed as text.
        return None if self.is_sheet else self._decimal_mark_shown

    @cached_property
    def _decimal_mark_shown(self) -> str | None:
        return decimal_mark({cell for row in self.rows[:2000] for cell in row})


def squash(name: str) -> str:
    """Return a column's name without case, spaces or punctuation, to compare it with others."""
    return re.sub(r"[\W_]+", "", name.casefold())


def read_table(
    content: bytes | str,
    name: str,
    *,
    knows: Callable[[str], bool] = lambda cell: False,
    columns: Sequence[str] = (),
    delimiter: str | None = None,
    mend: Mender | None = None,
) -> Table:
    """Find the delimiter and the header, and split the rows.

    `knows` says whether a cell is a column name that the caller understands, which tells the
    header from a title. `columns` names the columns of a file that does not.
    """
    lines = (decode(content, name) if isinstance(content, bytes) else content).split("\n")
    filled = (at for at, line in enumerate(lines) if line.strip())
    opening = list(islice(filled, _HEADER_SEARCH_LINES))
    if opening and (hint := re.fullmatch(r'"?sep=(.)"?', lines[opening[0]].strip(" "))):
        delimiter, opening = delimiter or hint[1], opening[1:]
    ways: dict[Splitter, None] = {Splitter(delimiter): None} if delimiter else {}
    for at in () if delimiter else opening:
        following = lines[at + 1] if at + 1 < len(lines) else ""
        # Delimiters are sought in the first line, and in those that might be the header.
        if at == opening[0] or not _DATE.search(lines[at][:_MAX_HEADER_LENGTH]):
            ways |= dict.fromkeys(splitters_for(lines[at][:_MAX_HEADER_LENGTH], following))
    if not opening:
        raise InputError(f"{name} is empty. Check that its export finished.")
    is_ruled = any(way.starts for way in ways)
    if not delimiter and not is_ruled and "  " in lines[opening[-1]]:
        ways[aligned_splitter(lines[opening[0] :])] = None
    views = {
        way: [(at + 1, way.split(lines[at][:_MAX_HEADER_LENGTH])) for at in opening] for way in ways
    }
    layouts = {way: _layout(view, knows, columns) for way, view in views.items()}
    way = _best_way(layouts)
    table = _table_with_header(name, views[way], layouts[way], columns)
    table.delimiter = way.delimiter
    records: Records = way.records(lines, layouts[way].body_after, len(table.header))
    if mend is not None:
        records = mend(table.header, records, way.delimiter)
    return _add_rows(table, records, layouts[way].header)


def table_of_grid(
    grid: Sequence[list[str]],
    name: str,
    *,
    knows: Callable[[str], bool],
    columns: Sequence[str] = (),
) -> Table:
    """Find the header and the rows of a spreadsheet, whose cells are already apart."""
    filled = ((at, cells) for at, cells in enumerate(grid, 1) if any(cells))
    opening = list(islice(filled, _HEADER_SEARCH_LINES))
    if not opening:
        raise InputError(f"{name} is empty. Check that its export finished.")
    layout = _layout(opening, knows, columns)
    table = _table_with_header(name, opening, layout, columns)
    table.line_word, table.is_sheet = "row", True
    after = layout.body_after
    return _add_rows(table, enumerate(grid[after:], after + 1), layout.header)


class _Evidence(IntEnum):
    """The grounds for believing a layout, from the weakest to the strongest.

    The given columns are those that the user names for a file that may have no header.
    """

    NONE = auto()
    ROW_OF_WORDS_ABOVE_DATA = auto()
    ROWS_FIT_GIVEN_COLUMNS = auto()
    HEADER_FITS_GIVEN_COLUMNS = auto()
    KNOWN_NAMES = auto()
    KNOWN_NAMES_OVER_ROWS_THAT_FIT = auto()


class _Merit(NamedTuple):
    """How likely a layout is to be right. The higher wins, and each field only breaks ties."""

    evidence: _Evidence
    known_names: int = 0
    tidiness: int = 0  # It drops by one for each name that has a stray mark stuck to it.
    fitting_rows: int = 0
    width: int = 0


@dataclass(frozen=True)
class _TableLayout:
    """One reading of where a file's header is, and where its data begins."""

    merit: _Merit
    header: list[str]  # It is empty if the file has no header of its own.
    body_after: int  # This is the number of the last line that is not data.


def _layout(
    opening: list[tuple[int, list[str]]], knows: Callable[[str], bool], columns: Sequence[str]
) -> _TableLayout:
    """Try each of the opening rows as the header, and also none, and return the best layout."""
    widths = [len(cells) for _, cells in opening]
    usual_width = max(widths, key=lambda width: (widths.count(width), width))
    best = _layout_without_header(opening, usual_width, columns)
    is_above_data = True
    for position, (line, cells) in enumerate(opening):
        names = [cell for cell in cells if cell]
        numbers = sum(bool(_VALUE.fullmatch(cell)) for cell in names)
        if any(_DATE.search(cell) for cell in names) or 2 * numbers > len(names):
            # This is data, unless it is as short as a title's `Exported,2025-01-01`.
            is_above_data &= len(names) < 3
            continue
        known_names = len({squash(cell) for cell in names if knows(cell)})
        rows_below = opening[position + 1 :]
        fitting_rows = sum(_fits(row, len(cells)) for _, row in rows_below)
        is_full_row = len(cells) == usual_width and 2 * len(names) > usual_width > 1
        is_wide_enough = is_full_row or (known_names and len(cells) >= usual_width)
        if known_names > max(1, numbers):
            evidence = _Evidence.KNOWN_NAMES
            # A title can hold known words too, but the rows below won't fit it.
            if 3 * fitting_rows >= len(rows_below):
                evidence = _Evidence.KNOWN_NAMES_OVER_ROWS_THAT_FIT
            # Half of a longer delimiter leaves the other half stuck to the names.
            strays = sum(bool(_STRAY_MARK.search(cell)) for cell in names)
            merit = _Merit(evidence, known_names, tidiness=-strays, fitting_rows=fitting_rows)
        elif is_above_data and not numbers and is_wide_enough:
            evidence = _Evidence.ROW_OF_WORDS_ABOVE_DATA
            if columns and _fits(cells, len(columns)):
                evidence = _Evidence.HEADER_FITS_GIVEN_COLUMNS
            fitting_rows = fitting_rows if usual_width > 1 else 0
            merit = _Merit(evidence, known_names, fitting_rows=fitting_rows, width=len(names))
        else:
            is_above_data &= not (numbers and is_full_row and usual_width > 2)
            continue
        if merit > best.merit:
            best = _TableLayout(merit, cells, line)
    return best


def _layout_without_header(
    opening: list[tuple[int, list[str]]], usual_width: int, columns: Sequence[str]
) -> _TableLayout:
    """Return the layout in which no row is a header. Any header has to beat it."""
    if columns:
        fitting_rows = sum(_fits(cells, len(columns)) for _, cells in opening)
        if 5 * fitting_rows >= len(opening):
            merit = _Merit(_Evidence.ROWS_FIT_GIVEN_COLUMNS, fitting_rows=fitting_rows)
            return _TableLayout(merit, [], _before_data(opening))
    # Rows that were not split at all are equally wide, which proves nothing.
    even_rows = sum(len(cells) == usual_width > 1 for _, cells in opening)
    return _TableLayout(_Merit(_Evidence.NONE, fitting_rows=even_rows, width=usual_width), [], 0)


def _best_way(layouts: dict[Splitter, _TableLayout]) -> Splitter:
    """Return the way of splitting lines that gave the best layout."""

    def rank(way: Splitter) -> tuple[bool, _Merit, bool]:
        merit, is_spaces = layouts[way].merit, way.delimiter.startswith(" ")
        # Spaces split almost anything evenly and lose empty cells, so they need names to win.
        splits_evenly = bool(way.delimiter and not is_spaces and merit.fitting_rows)
        is_plausible = merit.evidence is not _Evidence.NONE or splits_evenly
        return is_plausible, merit, not is_spaces

    return max(layouts, key=rank)


def _before_data(opening: list[tuple[int, list[str]]]) -> int:
    """Return the last line of any title above rows that have no header."""
    return next((line - 1 for line, cells in opening if sum(map(bool, cells)) > 1), 0)


def _fits(cells: Sequence[str], width: int) -> bool:
    """Return whether a row has this many cells, allowing for a delimiter at its end."""
    return len(cells) == width or (len(cells) == width + 1 and not cells[-1])


def _table_with_header(
    name: str, opening: list[tuple[int, list[str]]], layout: _TableLayout, columns: Sequence[str]
) -> Table:
    """Return an empty table under the file's header, or under the columns that were given."""
    if not layout.header and not columns:
        raise NoHeaderError(name, max((cells for _, cells in opening[:5]), key=len))
    table = Table(name, list(layout.header or columns))
    if len(table.header) > MAX_COLUMNS:
        raise InputError(f"{name} has over {MAX_COLUMNS:,} columns. Export only those needed.")
    if layout.header and columns:
        if not _fits(layout.header, len(columns)):
            table.notes.append("Its own header was used, as the columns named don't fit it.")
        elif list(map(squash, columns)) != list(map(squash, layout.header[: len(columns)])):
            table.header = list(columns)
            table.notes.append("The columns named replace its own header.")
    above = sum(line <= layout.body_after and any(cells) for line, cells in opening)
    if above := above - bool(layout.header):
        table.notes.append(f"Set aside: {above} line{'s' * (above > 1)} above the table.")
    return table


def _add_rows(table: Table, records: Records, own_header: list[str]) -> Table:
    """Add the records to the table, leaving out repeated headers, rulers, remarks and totals."""
    width = len(table.header)
    remarks = []
    for line, cells in _below_units(table, iter(records)):
        filled = len(cells) - cells.count("")
        if not filled or cells == own_header or _is_ruler(cells):
            continue
        if (filled == 1 and width > 2) or (len(cells) != width and _is_remark(cells)):
            remarks.append(line)
        elif len(cells) == width or (len(cells) > width and not any(cells[width:])):
            table.rows.append(tuple(cells[:width]))
            table.lines.append(line)
        elif len(cells) < width and not any(table.header[len(cells) :]):
            table.rows.append((*cells, *[""] * (width - len(cells))))
            table.lines.append(line)
        else:
            table.misfits.append((line, len(cells)))
    while table.rows and _is_total(table.rows[-1], table.rows[:-1][-20:]):
        table.rows.pop()
        table.notes.append(f"Set aside: the totals in {table.line_word} {table.lines.pop()}.")
    if remarks:
        more = f" and {len(remarks) - 1:,} more" * (len(remarks) > 1)
        table.notes.append(f"Set aside as remarks: {table.line_word} {remarks[0]}{more}.")
    return table


def _below_units(table: Table, records: Iterator[tuple[int, list[str]]]) -> Records:
    """Yield the records, less a row of units under the header, which joins the columns' names."""
    for line, cells in records:
        if not any(cells) or _is_ruler(cells):
            continue
        units = [cell for cell in cells if cell]
        has_digits = any(re.search(r"\d", cell) for cell in units)
        if has_digits or 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in units) <= len(units):
            yield line, cells
        else:
            for at, unit in enumerate(cells[: len(table.header)]):
                if unit := unit.strip("()[]#- "):
                    table.header[at] += f" [{unit}]"
        break
    yield from records


def _is_ruler(cells: list[str]) -> bool:
    return cells[0][:1] in "-=+:" and bool(RULER.fullmatch("".join(cells)[:2000]))


def _is_remark(cells: list[str]) -> bool:
    return len(cells) == 1 or cells[0].startswith("#")


def _is_total(row: Sequence[str], above: Sequence[Sequence[str]]) -> bool:
    """Return whether a last row sums up the rows above it."""
    # A team may be called Total, but its rows have dates like the others.
    labelled = any(_TOTAL.fullmatch(cell) for cell in row)
    lacks = any(all(cells[at] for cells in above) for at, cell in enumerate(row) if not cell)
    first = next(at for at, cell in enumerate(row) if cell)
    replaces_number = bool(_TOTAL.fullmatch(row[first])) and all(
        re.search(r"\d", cells[first]) for cells in above
    )
    return labelled and not any(map(_DATE.search, row)) and (lacks or replaces_number)
