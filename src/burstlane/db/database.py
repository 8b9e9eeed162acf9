"""Opening the database, and the fence that lets only its leader write."""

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
        """One consistent view."""
        return guarded(self._backend, self._backend.reading())

    def writing(self) -> AbstractContextManager[Connection]:
        return guarded(self._backend, self._backend.writing())

    def autocommit(self) -> AbstractContextManager[Connection]:
        """For statements that stand alone: no lock that another server needs outlasts one."""
        return (
            guarded(self._backend, self.postgres.autocommit()) if self.postgres else self.writing()
        )

    def take_lead(self) -> int:
        """A new epoch, which fences off whoever led before."""
        epoch = tables.installation.c.epoch
        with self.autocommit() as connection:
            statement = update(tables.installation).values(epoch=epoch + 1).returning(epoch)
            return int(connection.execute(statement).scalar_one())

    @contextmanager
    def leading(self, epoch: int) -> Iterator[Connection]:
        with self.writing() as connection:
            _require(connection, _HOLD_EPOCH, epoch)
            yield connection

    def confirm_lead(self, epoch: int) -> None:
        """Raises DeposedError. On SQLite, the home's lock already keeps other servers out."""
        if self.postgres:
            with self.autocommit() as connection:
                _require(connection, _EPOCH, epoch)

    def close(self) -> None:
        self._backend.close()


def open_backend(location: Location) -> DatabaseBackend:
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
    """Raises DatabaseError in place of the drivers' errors."""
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
