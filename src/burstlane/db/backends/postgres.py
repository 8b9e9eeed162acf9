"""PostgreSQL is the database for production, which several servers may share."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, create_engine, text

from burstlane.model.errors import InputError

# A database that vanishes without a word must not hold a thread for the system's two hours.
_CONNECTION_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}
# A server that freezes inside a transaction must not hold up the others for long.
_SESSION = "SET lock_timeout = '20s'; SET idle_in_transaction_session_timeout = '60s'"
_ALONE = text("SELECT pg_advisory_xact_lock(hashtext('burstlane'), hashtext(current_schema()))")
_EVICT = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
    "WHERE application_name = :name AND usename = current_user AND xact_start IS NOT NULL"
)
_CHANNEL = "burstlane_inbox"


class Postgres:
    """This backend adds what several servers need: notifications, and evicting an old leader."""

    advice = "Check that PostgreSQL is up, and BURSTLANE_DATABASE_URL."
    shared = True

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            # The driver's own message may quote the password.
            raise InputError(
                "The database's URL can't be read. Write it like "
                "postgresql://user:password@host/name, with any @, /, % or space in the password "
                "percent-encoded."
            ) from None
        self.name = f"{given.get('dbname', '(default)')} on {given.get('host', 'this machine')}"
        # This is also the server's id, by which a successor finds its sessions.
        self.session = f"burstlane-{secrets.token_hex(6)}"
        ours = {"application_name": self.session, "client_encoding": "UTF8"}
        self._options: dict[str, Any] = {**_CONNECTION_DEFAULTS, **given, **ours}
        options = {"creator": self._connect, "pool_pre_ping": True}
        self._engine = create_engine(
            "postgresql+psycopg://", pool_size=8, max_overflow=12, **options
        )
        # With a pool of its own, the leader's heartbeat can't be delayed by a crowd of requests.
        self._autocommit_engine = create_engine(
            "postgresql+psycopg://", pool_size=1, isolation_level="AUTOCOMMIT", **options
        )
        self._listener: psycopg.Connection[Any] | None = None

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        with self._engine.connect() as connection:
            connection.execution_options(isolation_level="REPEATABLE READ")
            with connection.begin():
                yield connection

    @contextmanager
    def writing(self, *, alone: bool = False) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if alone:
                connection.execute(_ALONE)
            yield connection

    @contextmanager
    def autocommit(self) -> Iterator[Connection]:
        """Yield a connection on which each statement commits by itself.

        A process that freezes while it has one holds no lock.
        """
        with self._autocommit_engine.connect() as connection:
            yield connection

    def evict(self, connection: Connection, session: str) -> None:
        """Roll back whatever another server has under way."""
        connection.execute(_EVICT, {"name": session})

    def notify(self, connection: Connection) -> None:
        """Wake the leader when this transaction commits."""
        connection.exec_driver_sql(f"NOTIFY {_CHANNEL}")

    def listen(self, timeout_s: float) -> bool:
        """Wait for a `notify`, from one thread only. Return False if the connection has failed."""
        try:
            if self._listener is None:
                self._listener = self._connect()
                self._listener.autocommit = True
                self._listener.execute(f"LISTEN {_CHANNEL}")
            else:
                list(self._listener.notifies(timeout=timeout_s, stop_after=1))
        except psycopg.Error:
            self.stop_listening()
            return False
        return True

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    def close(self) -> None:
        self.stop_listening()
        self._engine.dispose()
        self._autocommit_engine.dispose()

    def _connect(self) -> psycopg.Connection[Any]:
        connection = psycopg.connect(**self._options)
        connection.execute(_SESSION)
        connection.commit()
        return connection
