"""This module defines what the rest of the code needs from SQLite or PostgreSQL."""

from contextlib import AbstractContextManager
from typing import Protocol

from sqlalchemy import Connection


class DatabaseBackend(Protocol):
    """A backend opens transactions on one kind of database."""

    name: str  # It appears in messages, so it holds no password.
    advice: str  # It tells the operator what to check when the database fails.
    shared: bool  # It is true if several servers may use the database at once.

    def reading(self) -> AbstractContextManager[Connection]:
        """Open a transaction that sees one snapshot of the database."""

    def writing(self, *, alone: bool = False) -> AbstractContextManager[Connection]:
        """Open a transaction that may write. Transactions that are `alone` take turns."""

    def close(self) -> None: ...
