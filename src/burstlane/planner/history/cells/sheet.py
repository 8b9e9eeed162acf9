"""Gives access to a table's columns by their meaning."""

import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from burstlane.formats.tabular.numerals import BLANKS, AmbiguousNumberError, plain_number
from burstlane.formats.tabular.tables import Table, squash
from burstlane.model.errors import InputError, near_miss
from burstlane.planner.history.cells.dates import UnclearError
from burstlane.planner.history.cells.names import ROLES, meaning_of, unit_in
from burstlane.planner.history.curve import Floats, Texts
from burstlane.planner.history.findings import Findings, counted, listed
from burstlane.planner.history.options import ReadOptions

Mask = NDArray[np.bool_]

MAX_GPUS = 10_000_000
_SKIP = "Correct it, or pass --skip-bad-rows to leave such rows out."


class Sheet:
    """A table whose columns are looked up by role, and which accounts for every row it loses."""

    def __init__(self, table: Table, options: ReadOptions, findings: Findings) -> None:
        self.table, self.options, self.findings = table, options, findings
        # This marks the rows with no fault so far.
        self.sound: Mask = np.ones(len(table.rows), bool)
        self._positions = self._find_columns()
        findings.rows = len(table.rows) + len(table.misfits)
        findings.notes += table.notes

    def __len__(self) -> int:
        return len(self.table.rows)

    def has(self, *roles: str) -> bool:
        """Return whether there is a column for any of these roles."""
        return any(role in self._positions for role in roles)

    def first_of(self, *roles: str) -> str | None:
        return next((role for role in roles if role in self._positions), None)

    def positions(self, role: str) -> list[int]:
        """Return the positions of the columns with this role, the best first."""
        return self._positions.get(role, [])

    def assign(self, role: str, position: int) -> None:
        """Make one column the only one with this role, and take any other role from it."""
        for other in list(self._positions):
            self._positions[other] = [at for at in self._positions[other] if at != position]
            if not self._positions[other]:
                del self._positions[other]
        self._positions[role] = [position]

    def name(self, role: str) -> str:
        return self.table.header[self._positions[role][0]]

    def unit(self, role: str) -> str:
        meaning = meaning_of(self.name(role))
        if meaning is not None:
            return meaning.unit
        words = re.split(r"[\W_]+", self.name(role))
        return unit_in(self.name(role)) or (words[-1] if words[-1] in ("ms", "min", "h") else "")

    def peek(self, role: str) -> list[str]:
        """Return a column's cells, without listing the column among those used."""
        return self.table.column(self._positions[role][0])

    def cells(self, role: str, shown_as: str | None = None) -> list[str]:
        """Return a column's cells, and list the column among those used."""
        self.findings.columns[shown_as or role] = self.name(role)
        return self.peek(role)

    def texts(self, *roles: str) -> Texts:
        """Return the first of these columns that says anything, with its blanks made empty."""
        for role in filter(self.has, roles):
            cells = self.peek(role)
            tidy = {
                cell: "" if cell.lower() in BLANKS else unicodedata.normalize("NFC", cell[:200])
                for cell in set(cells)
            }
            if any(tidy.values()):
                self.findings.columns[roles[0]] = self.name(role)
                return np.array([tidy[cell] for cell in cells], object)
        return np.full(len(self), "", object)

    def numbers(self, role: str, *, most: float = MAX_GPUS) -> Floats:
        """Return a column as numbers, with NaN where a cell is blank."""
        return self.amounts(self.cells(role), self.name(role), most=most)

    def counts(self, role: str, *, most: float) -> Floats:
        """Return a column of whole numbers, in which 1,234 and 1.234 can only be thousands."""
        grouped = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
        cells = [
            cell[:-4] + cell[-3:] if grouped.fullmatch(cell) else cell for cell in self.cells(role)
        ]
        return self.amounts(cells, self.name(role), most=most)

    def amounts(self, cells: list[str], column: str, *, most: float = MAX_GPUS) -> Floats:
        values = self.plain_floats(cells)
        if values is None:
            mark = self.decimal_mark(cells)
            values = self.convert(
                cells, column, "a number", lambda cell: float(plain_number(cell.strip("% "), mark))
            )
        return self.within(values, cells, column, most)

    def within(self, values: Floats, cells: list[str], column: str, most: float) -> Floats:
        """Reject the rows whose value is below zero or above `most`, and make those values NaN."""
        faulty = (values < 0) | (values > most)
        self.reject(faulty, lambda at: f"`{column}` is {cells[at][:40]}, which is out of range")
        return np.where(faulty, np.nan, values)

    def plain_floats(self, cells: list[str]) -> Floats | None:
        """Read all the cells at once if each is a number as programs write them, or return None."""
        try:
            values = np.array(cells, float)
        except ValueError:
            return None
        is_in_doubt = self.options.decimal == "," or self.table.may_be_localised
        return None if is_in_doubt and any("." in cell for cell in cells) else values

    def decimal_mark(self, cells: Sequence[str]) -> str | None:
        bare = {cell.strip("% ") for cell in set(cells)}
        return self.options.decimal or self.table.decimal_mark(bare)

    def convert(
        self, cells: list[str], column: str, what: str, read: Callable[[str], float]
    ) -> Floats:
        """Apply `read` to each cell that is not blank. It raises ValueError for a bad one."""
        values, bad = {}, set()
        for cell in dict.fromkeys(cells):
            try:
                values[cell] = np.nan if cell.lower() in BLANKS else read(cell)
            except AmbiguousNumberError:
                doubt = "may have a decimal mark or a thousands mark. Pass --decimal point or comma"
                raise self.unclear(cells.index(cell), column, cell, doubt) from None
            except UnclearError as doubt:
                raise self.unclear(cells.index(cell), column, cell, str(doubt)) from None
            except (ValueError, OverflowError):
                values[cell] = np.nan
                bad.add(cell)
        if bad:
            faulty = np.array([cell in bad for cell in cells])
            self.reject(faulty, lambda at: f"`{column}` is {cells[at][:60]!r}, which is not {what}")
        return np.array([values[cell] for cell in cells], float)

    def unclear(self, row: int, column: str, cell: str, doubt: str) -> InputError:
        return InputError(f"{self.where(row)}: {cell[:60]!r} in `{column}` {doubt}.")

    def reject(self, faulty: Mask, problem: Callable[[int], str]) -> None:
        """Stop at the first faulty row, unless told to leave such rows out."""
        faulty = faulty & self.sound
        if not faulty.any():
            return
        first = int(faulty.argmax())
        if not self.options.skip_bad_rows:
            raise InputError(f"{self.where(first)}: {problem(first)}. {_SKIP}")
        self.leave_out(faulty, f"that can't be read ({problem(first)})")

    def leave_out(self, rows: Mask, why: str) -> None:
        """Leave rows out with a warning. `why` completes the phrase "3 rows ..."."""
        rows = rows & self.sound
        if rows.any():
            first = f"{self.table.line_word} {self.table.lines[int(rows.argmax())]}"
            self.findings.warn(f"Left out {counted(rows.sum(), 'row')} {why}, from {first}.")
            self.sound = self.sound & ~rows
            if not self.sound.any():
                raise InputError(
                    f"{self.table.name} has only rows {why}. "
                    "Fill them in, or name another column with --columns."
                )

    def keep(self, rows: Mask) -> None:
        """Forget the other rows, which are not records of the kind being read."""
        self.table.rows = list(compress(self.table.rows, rows))
        self.table.lines = list(compress(self.table.lines, rows))
        self.sound = self.sound[rows]

    def check_widths(self) -> None:
        """Refuse rows with the wrong number of fields, but for a last row that was cut short."""
        table = self.table
        if not table.misfits:
            return
        line, width = table.misfits[0]
        is_last = len(table.misfits) == 1 and line > max(table.lines, default=sys.maxsize)
        if is_last and width < len(table.header):
            self.findings.warn(f"Left out the last row, {table.line_word} {line}: it is cut short.")
        elif self.options.skip_bad_rows and table.rows:
            self.findings.warn(
                f"Left out {counted(len(table.misfits), 'row')} with the wrong number of fields, "
                f"from {table.line_word} {line}."
            )
        else:
            fix = (
                _SKIP
                if len(table.rows) >= len(table.misfits)
                else "Check --columns and --delimiter."
            )
            raise InputError(f"{table.describe_misfit()} {fix}")

    def where(self, row: int) -> str:
        return self.table.where(self.table.lines[row])

    def lacks(self, what: str, fix: str) -> InputError:
        """Return the error for a missing column, which lists the columns that there are."""
        columns = listed([name for name in self.table.header if name], 30)
        return InputError(f"{self.table.name} has no column for {what}. It has: {columns}. {fix}")

    def _find_columns(self) -> dict[str, list[int]]:
        """Return the columns for each role, going by their names and then by `--columns`."""
        header = self.table.header
        meanings = [
            (meaning, at) for at, name in enumerate(header) if (meaning := meaning_of(name))
        ]
        self._positions = {}
        for meaning, at in sorted(meanings, key=lambda pair: (pair[0].rank, not pair[0].unit)):
            self._positions.setdefault(meaning.role, []).append(at)
        for role, name in self.options.roles.items():
            if role not in ROLES:
                raise InputError(f"--columns: {role!r} is not a meaning. {near_miss(role, ROLES)}")
            matches = [at for at, cell in enumerate(header) if cell == name] or [
                at for at, cell in enumerate(header) if squash(name) in _spellings(cell)
            ]
            if matches:
                self.assign(role, matches[0])
            elif not self.has(role):
                raise self.lacks(f"{role}={name}", "Correct --columns.")
            else:
                self.findings.warn(f"It has no `{name}`, so `{self.name(role)}` gives {role}.")
        return self._positions


def _spellings(name: str) -> tuple[str, str]:
    return squash(name), squash(re.sub(r"[(\[].*", "", name))
