"""This module opens the database, and fences it so that only the leading server can commit."""

import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sqlalchemy import Connection, Executable, bindparam, insert, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from burstlane.db import tables
from burstlane.db.backends.backend import DatabaseBackend
from burstlane.db.backends.sqlite import Sqlite
from burstlane.db.location import Location
from burstlane.db.schema import HEAD_REVISION as HEAD_REVISION
from burstlane.db.schema import migrate
from burstlane.model.audit_chain import GENESIS
from burstlane.model.errors import BurstlaneError, InputError

if TYPE_CHECKING:
    from burstlane.db.backends.postgres import Postgres

_EPOCH = select(tables.installation.c.id).where(tables.installation.c.epoch == bindparam("epoch"))
# While this lock is held nobody can take the lead, so a commit is never late. SQLite needs none.
_HOLD_EPOCH = _EPOCH.with_for_update(read=True)


class DatabaseError(BurstlaneError):
    """The database failed. If that was during a commit, the transaction may have happened."""


class DeposedError(BurstlaneError):
    """Another server has taken the lead, so this one may commit nothing."""


class Database:
    """This is an open database of either kind. Opening it brings its tables up to date."""

    def __init__(self, location: Location) -> None:
        self._backend = backend = open_backend(location)
        self.postgres = cast("Postgres", backend) if backend.shared else None
        try:
            with guarded(backend, backend.writing(alone=True)) as connection:
                migrate(connection, backend.name)
                if connection.execute(select(tables.installation)).first() is None:
                    first = {"id": secrets.token_hex(8), "secret": secrets.token_hex(32)}
                    connection.execute(insert(tables.installation), first)
                    connection.execute(insert(tables.audit_head).values(id=1, rows=0, hash=GENESIS))
                row = connection.execute(select(tables.installation)).one()
        except BaseException:
            backend.close()
            raise
        self.installation: str = row.id
        self.secret: str = row.secret

    def reading(self) -> AbstractContextManager[Connection]:
        """Open a transaction that sees one snapshot of the database."""
        return guarded(self._backend, self._backend.reading())

    def writing(self) -> AbstractContextManager[Connection]:
        return guarded(self._backend, self._backend.writing())

    def autocommit(self) -> AbstractContextManager[Connection]:
        """Return a connection for statements that stand alone.

        No lock that another server needs outlasts one statement.
        """
        return (
            guarded(self._backend, self.postgres.autocommit()) if self.postgres else self.writing()
        )

    def take_lead(self) -> int:
        """Start a new epoch and return it. Whoever led before can commit nothing more."""
        epoch = tables.installation.c.epoch
        with self.autocommit() as connection:
            statement = update(tables.installation).values(epoch=epoch + 1).returning(epoch)
            return int(connection.execute(statement).scalar_one())

    @contextmanager
    def leading(self, epoch: int) -> Iterator[Connection]:
        """Open a transaction for the leader of `epoch`. Raises DeposedError if that has ended."""
        with self.writing() as connection:
            _require(connection, _HOLD_EPOCH, epoch)
            yield connection

    def confirm_lead(self, epoch: int) -> None:
        """Raise DeposedError if `epoch` has ended.

        SQLite needs no check, since the lock on the server's folder keeps other servers out.
        """
        if self.postgres:
            with self.autocommit() as connection:
                _require(connection, _EPOCH, epoch)

    def close(self) -> None:
        self._backend.close()


def open_backend(location: Location) -> DatabaseBackend:
    """Return the backend for a SQLite file or a PostgreSQL URL."""
    if isinstance(location, Path):
        return Sqlite(location)
    if not location.startswith(("postgresql://", "postgres://")):
        raise InputError(
            "BURSTLANE_DATABASE_URL has to look like postgresql://user:password@host/name. "
            "For SQLite, leave it unset."
        )
    try:
        from burstlane.db.backends.postgres import Postgres
    except ImportError:
        raise InputError(
            "PostgreSQL needs burstlane's `postgres` extra. In its source folder, run: "
            "pip install '.[postgres]'"
        ) from None
    return Postgres(location)


@contextmanager
def guarded(
    backend: DatabaseBackend, transaction: AbstractContextManager[Connection]
) -> Iterator[Connection]:
    """Enter the transaction, and raise DatabaseError in place of the drivers' own errors."""
    try:
        with transaction as connection:
            yield connection
    except (DBAPIError, PoolTimeoutError) as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
        message = f"The database {backend.name} failed: {cause}. {backend.advice}"
        raise DatabaseError(message) from error


def _require(connection: Connection, query: Executable, epoch: int) -> None:
    if connection.execute(query, {"epoch": epoch}).first() is None:
        raise DeposedError("Another server has taken over this database.")
