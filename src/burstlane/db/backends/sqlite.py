"""SQLite keeps the database in one file, for one server."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, create_engine, event


class Sqlite:
    """This backend lets one thread write at a time, while any number read."""

    advice = "Check its disk's free space."
    shared = False

    def __init__(self, file: Path) -> None:
        file.touch(mode=0o600)
        self.name = str(file)
        self._engine = create_engine(URL.create("sqlite", database=str(file)), max_overflow=-1)
        event.listen(self._engine, "connect", _configure)
        # SQLite's own wait for its one writer sleeps in long steps; a lock hands over at once.
        self._writer = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN")
            yield connection

    @contextmanager
    def writing(self, *, alone: bool = False) -> Iterator[Connection]:
        with self._writer, self._engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def close(self) -> None:
        self._engine.dispose()


def _configure(connection: Any, _: object) -> None:
    connection.isolation_level = None  # Transactions begin where we say.
    # It is FULL because what was written down before an outside call has to survive a power cut.
    for pragma in ("busy_timeout=10000", "journal_mode=WAL", "synchronous=FULL"):
        connection.execute(f"PRAGMA {pragma}")
