"""Showing a listing again whenever it changes."""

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
    """Until Ctrl-C. A terminal is redrawn; a pipe gets each version, as one line if it is JSON."""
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
    if not sys.stdout.isatty():
        return text
    width, height = shutil.get_terminal_size()
    header, *rows = text.splitlines()
    room = max(height - 3, 1)
    if len(rows) > room:
        rows = [f"({len(rows) - room} older ones are not shown)", *rows[-room:]]
    return _HOME_AND_CLEAR + "\n".join(line[:width] for line in (header, *rows))
