"""The root token may do everything. It is the same on all of an installation's servers."""

import os
import re
import secrets

from sqlalchemy import select, update

from burstlane.db import tables
from burstlane.db.database import Database
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import InputError
from burstlane.model.wire.gateway import token_digest

_VARIABLE = "BURSTLANE_SERVER_TOKEN"
_HASHED = "sha256 "  # No token has a space.


def api_token(home: AppFolder, database: Database) -> str:
    """Return the root token, and keep it in the folder's token file.

    It comes from $BURSTLANE_SERVER_TOKEN, else from a shared database, else from the file, and is
    otherwise made anew.
    """
    given = os.environ.get(_VARIABLE, "").strip()
    if given and not re.fullmatch(r"[!-~]{16,1000}", given):
        raise InputError(
            f"{_VARIABLE} has to be 16 to 1,000 ASCII characters, with no space. "
            "Make one with: openssl rand -hex 32"
        )
    with os.fdopen(os.open(home.token, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        os.fchmod(file.fileno(), 0o600)
        kept = file.read().strip()
        token = given or kept or secrets.token_urlsafe(32)
        token = _agree(database, token, given=bool(given))
        if token != kept:
            file.seek(0)
            file.write(token)
            file.truncate()
    return token


def _agree(database: Database, token: str, *, given: bool) -> str:
    """Return the token that all servers agree on, proposing this one.

    The database holds the token itself only where servers have no other way to share it.
    """
    column, hashed = tables.installation.c.token, _HASHED + token_digest(token)
    stored = None if not database.postgres else hashed if given else token
    # The row is written only if it changes, since a write would wait for a leader that has frozen.
    insist = given or not database.postgres
    differs = column.is_distinct_from(stored) if insist else column.is_(None)
    with database.autocommit() as connection:
        connection.execute(update(tables.installation).where(differs).values(token=stored))
        agreed: str | None = connection.execute(select(column)).scalar_one()
    if agreed in (None, hashed):
        return token
    if str(agreed).startswith(_HASHED):
        raise InputError(
            f"This installation's servers are started with {_VARIABLE}. Set it here too."
        )
    return str(agreed)
