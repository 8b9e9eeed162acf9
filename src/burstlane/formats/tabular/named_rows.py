"""Reads a table whose columns have set names, such as a price file or a bill, row by row."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from burstlane.formats.tabular.numerals import BLANKS, plain_number
from burstlane.formats.tabular.tables import Table, read_table, squash
from burstlane.model.errors import InputError


@dataclass(frozen=True)
class Row:
    """One row of a file whose columns have set names."""

    table: Table
    line: int
    cells: dict[str, str]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.table.where(self.line)}: {problem}")

    def text(self, column: str) -> str:
        if not self.cells[column]:
            raise self.error(f"`{column}` is empty. Fill it in, or remove the row.")
        return self.cells[column]

    def number(self, column: str) -> Decimal:
        number = self.number_if_any(column)
        if number is None:
            raise self.error(f"`{column}` has no value. Fill it in, or remove the row.")
        return number

    def number_if_any(self, column: str) -> Decimal | None:
        cell = self.cells.get(column, "")
        if cell.lower() in BLANKS:
            return None
        try:
            text = cell.strip("$ ")
            number = Decimal(plain_number(text, self.table.decimal_mark([text])))
        except ValueError as error:
            raise self.error(f"in `{column}`, {error}. Write it like 1234.5.") from None
        if not 0 <= number <= 10**12:
            raise self.error(f"`{column}` is {cell}. Give a number from 0 to 10^12.")
        return number

    def count(self, column: str) -> int:
        number = self.number(column)
        if number != int(number):
            raise self.error(f"`{column}` is {number}. Give a whole number.")
        return int(number)


def read_rows(
    data: bytes, name: str, required: Sequence[str], optional: Sequence[str] = ()
) -> list[Row]:
    """Return a file's rows. The named columns may be in any order, and among any others."""
    wanted = {squash(column): column for column in (*required, *optional)}

    def meaning(cell: str) -> str | None:
        return wanted.get(squash(cell)) or wanted.get(squash(re.sub(r"[(\[].*", "", cell)))

    table = read_table(data, name, knows=lambda cell: meaning(cell) is not None)
    found = {column: at for at, cell in enumerate(table.header) if (column := meaning(cell))}
    if absent := [column for column in required if column not in found]:
        raise InputError(f"{name} has no `{absent[0]}` column. It needs {', '.join(required)}.")
    if table.misfits:
        raise InputError(f"{table.describe_misfit()} Correct it, or remove it.")
    return [
        Row(table, line, {column: cells[at] for column, at in found.items()})
        for line, cells in zip(table.lines, table.rows, strict=True)
    ]
