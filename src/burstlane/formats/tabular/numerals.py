"""Reads numbers as they are written around the world: 1,234.5 and 1.234,5 and 1 234,5."""

import re
import unicodedata
from collections.abc import Iterable

# Ways to say that there is no value. Anything else that is not a number is a mistake.
BLANKS = frozenset(
    ["", "-", "--", "n/a", "na", "#n/a", "nan", "nat", "<na>", "none", "null", "(null)", "<nil>",
     "\\n", "unknown", "undefined", "[n/a]", "[not supported]", "[unknown error]",
     "\N{EN DASH}", "\N{EM DASH}"]
)  # fmt: skip

_EITHER_WAY = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUP_GAP = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
_WRITTEN = {
    mark: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:\{group}\d\d)*(?:\{group}\d{{3}})+|\d+)(?:\{mark}\d*)?"
        rf"|\{mark}\d+)(?:[eE][-+]?\d{{1,3}})?"
    )
    for mark, group in (".,", ",.")
}


class AmbiguousNumberError(ValueError):
    """The number, such as 1,234, depends on a decimal mark that nothing has settled."""


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that these cells prove, or None if they prove neither or both."""
    proven = set()
    for cell in cells:
        if "," in cell or "." in cell:
            marks = _possible_marks(_tidy(cell))
            if len(marks) == 1:
                proven.add(marks[0])
    return proven.pop() if len(proven) == 1 else None


def plain_number(cell: str, mark: str | None = None) -> str:
    """Return the number in the form that `float` and `Decimal` read.

    `mark` is the decimal mark, and settles a number that can be read in two ways.
    """
    text = _tidy(cell)
    marks = _possible_marks(text)
    if not marks:
        raise ValueError(f"{cell!r} is not a number")
    if len(marks) == 1 or not _EITHER_WAY.fullmatch(text):
        mark = marks[0]
    elif mark is None:
        raise AmbiguousNumberError(f"{cell!r} may have a decimal mark or a thousands mark")
    return text.replace(",", "") if mark == "." else text.replace(".", "").replace(",", ".")


def _tidy(cell: str) -> str:
    text = unicodedata.normalize("NFKC", cell[:100]).replace("\N{MINUS SIGN}", "-")
    return _GROUP_GAP.sub("", text.strip().removeprefix("'"))


def _possible_marks(text: str) -> list[str]:
    return [mark for mark, pattern in _WRITTEN.items() if pattern.fullmatch(text)]
