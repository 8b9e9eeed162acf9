"""These functions print results for people and for programs."""

import json
import re
import sys
from collections.abc import Iterable, Sequence

from burstlane.model.errors import InputError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. A cell's text can't move the cursor or break a row."""
    cells = [["-" if cell is None else plain(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def note(message: str) -> None:
    """Print a remark on standard error, out of the stream that a program would read."""
    print(message, file=sys.stderr, flush=True)


def write_new(path: str, text: str) -> None:
    """Write a file, but refuse to replace one that exists."""
    try:
        with open(path, "x", encoding="utf-8") as file:  # noqa: PTH123 - pathlib is slow to import
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} is already there. Move it, or name another file.") from None


def plain(text: str) -> str:
    """Replace control characters with spaces, so that others' text can't drive the terminal."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def note_rehearsal(pools: Iterable[str]) -> None:
    """Remind the user that these sandbox pools, if there are any, cost nothing."""
    if names := ", ".join(pools):
        note(f"Sandbox ({names}): a rehearsal on this machine. It costs nothing.")
