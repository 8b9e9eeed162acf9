"""What differs between SQLite and PostgreSQL."""

from contextlib import AbstractContextManager
from typing import Protocol

from sqlalchemy import Connection


class DatabaseBackend(Protocol):
    name: str  # For messages, so with no password.
    advice: str  # What to check when it fails.
    shared: bool  # Whether several servers may use it at once.

    def reading(self) -> AbstractContextManager[Connection]:
        """A transaction that sees one snapshot."""

    def writing(self, *, alone: bool = False) -> AbstractContextManager[Connection]:
        """A transaction. Those that are `alone` take turns."""

    def close(self) -> None: ...
