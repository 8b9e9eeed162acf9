"""This module works out which database a server's folder uses."""

import os
import re
from pathlib import Path

from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError

Location = Path | str  # SQLite's file, or PostgreSQL's URL

VARIABLE = "BURSTLANE_DATABASE_URL"


def wanted(home: AppFolder) -> Location:
    """Return the database in the variable, else the one last used here, else the SQLite file."""
    if url := os.environ.get(VARIABLE, "").strip():
        return url
    pointer = _pointer(home)
    return pointer.read_text().strip() if pointer.exists() else home.database


def locate(home: AppFolder) -> Location:
    """Return what `wanted` does, but refuse to leave a SQLite file that exists.

    The server would lose sight of the work that is recorded there.
    """
    location = wanted(home)
    if isinstance(location, str) and home.database.exists():
        raise InputError(
            f"{home.path} keeps its installation in SQLite. To move it to PostgreSQL, run "
            f"`burstlane backup FILE` without {VARIABLE}, then `burstlane restore FILE` with it. "
            "To start afresh, use another BURSTLANE_HOME."
        )
    return location


def remember(home: AppFolder, location: Location) -> None:
    """Note which PostgreSQL database this folder uses.

    Otherwise a command that lacks the variable would start a second installation here.
    """
    if isinstance(location, str):
        _pointer(home).touch(mode=0o600)
        _pointer(home).write_text(without_password(location))


def without_password(url: str) -> str:
    url = re.sub(r"^([^:]+://[^:@/]*):[^@/]*@", r"\1@", url)
    base, _, query = url.partition("?")
    kept = [
        pair
        for pair in query.split("&")
        if pair and not pair.partition("=")[0].endswith("password")
    ]
    return f"{base}?{'&'.join(kept)}" if kept else base


def _pointer(home: AppFolder) -> Path:
    return home.path / "database-url"
