"""Small JSON files that one process writes while others may be reading them."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def write_json(path: Path, value: object, *, replace: bool = True, mode: int = 0o600) -> None:
    """Write the file whole or not at all. By default only its owner may read it.

    Without `replace`, the first writer wins and later ones change nothing.
    """
    unfinished = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with os.fdopen(os.open(unfinished, os.O_WRONLY | os.O_CREAT, mode), "w") as file:
            json.dump(value, file)
        if replace:
            unfinished.replace(path)
        else:
            with suppress(FileExistsError):
                os.link(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """Return the file's value, or None if it is absent or was cut short by a power failure."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
