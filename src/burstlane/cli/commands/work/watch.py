"""This module shows a listing again whenever it changes."""

import io
import json
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import NoReturn

from burstlane.client import ServerAwayError

_EVERY_S = 1
_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def keep_showing(show: Callable[[], None], *, as_json: bool) -> NoReturn:
    """Call `show` every second until Ctrl-C, and print its output whenever that changes.

    A terminal is redrawn. A pipe gets each version, as one line if it is JSON.
    """
    shown = None
    while True:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()):
            try:
                show()
            except ServerAwayError as error:
                if shown is None:
                    raise
                print(json.dumps({"error": str(error)}) if as_json else f"{error} Trying again.")
        if (text := out.getvalue()) != shown:
            shown = text
            print(json.dumps(json.loads(text)) if as_json else _frame(text), flush=True)
        time.sleep(_EVERY_S)


def _frame(text: str) -> str:
    """Return the text that redraws a terminal with as many of the newest rows as fit."""
    if not sys.stdout.isatty():
        return text
    width, height = shutil.get_terminal_size()
    header, *rows = text.splitlines()
    most_rows = max(height - 3, 1)
    if len(rows) > most_rows:
        rows = [f"({len(rows) - most_rows} older ones are not shown)", *rows[-most_rows:]]
    return _HOME_AND_CLEAR + "\n".join(line[:width] for line in (header, *rows))
