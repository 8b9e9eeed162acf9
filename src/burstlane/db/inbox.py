"""The inbox is the one way in which the API and the adapters tell the control loop anything."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from burstlane.db import tables
from burstlane.db.codec import encode
from burstlane.db.database import Database
from burstlane.db.event_names import STORED_NAMES
from burstlane.db.upserts import insert_if_new
from burstlane.model.errors import BurstlaneError
from burstlane.model.events import Event

MAX_BATCH = 500
_HANDLED_S = 10
_TAKEOVER_S = 30

_INSERT = insert(tables.inbox).returning(tables.inbox.c.id)
_OLDEST = select(tables.inbox).order_by(tables.inbox.c.id).limit(MAX_BATCH)
_DELETE = delete(tables.inbox).where(tables.inbox.c.id.in_(bindparam("ids", expanding=True)))
_SPAN = select(func.min(tables.inbox.c.id), func.max(tables.inbox.c.id))
_RECEIPT = select(tables.submissions).where(tables.submissions.c.key == bindparam("key"))


class InboxRow(NamedTuple):
    """A row holds one event that the loop has yet to apply, as its stored name and its JSON."""

    id: int
    kind: str
    data: str


class Receipt(NamedTuple):
    """A receipt holds what was answered the first time that an idempotency key was used."""

    key: str
    fingerprint: str
    reply: str


class Inbox:
    """The inbox is a durable queue of events. Any thread may append; only the leader reads."""

    def __init__(self, database: Database, on_arrival: Callable[[], None] = lambda: None) -> None:
        self._database, self._on_arrival = database, on_arrival
        self._progress = threading.Condition()
        with database.reading() as connection:
            self._newest: int = (
                connection.execute(select(func.max(tables.inbox.c.id))).scalar() or 0
            )
        self._handled = 0
        # If this process's own loop is the reader, no other server has to be notified.
        self.read_here = False

    def append(
        self, events: Sequence[Event], receipt: Receipt | None = None, *, epoch: int | None = None
    ) -> Receipt | None:
        """Store the events durably, and return the receipt.

        If the receipt's key is taken, nothing is added and the first receipt is returned. With an
        `epoch`, it raises DeposedError unless that is still the leader's.
        """
        rows = [{"kind": STORED_NAMES[type(event)], "data": encode(event)} for event in events]
        if not rows:
            return receipt
        database = self._database
        with database.writing() if epoch is None else database.leading(epoch) as connection:
            if receipt:
                claim = insert_if_new(tables.submissions, connection.dialect.name)
                if connection.execute(claim, receipt._asdict()).first() is None:
                    return _receipt(connection, receipt.key)
            newest = max(connection.execute(_INSERT, rows).scalars())
            if database.postgres and not self.read_here:
                database.postgres.notify(connection)
        with self._progress:
            self._newest = max(self._newest, newest)
        self._on_arrival()
        return receipt

    def append_answer(self, call: Callable[[], Sequence[Event]], epoch: int | None) -> None:
        """Make an outside call for the leader of `epoch`. A deposed one makes and saves none."""
        if epoch is not None:
            self._database.confirm_lead(epoch)
        self.append(call(), epoch=epoch)

    def receipt(self, key: str) -> Receipt | None:
        with self._database.reading() as connection:
            return _receipt(connection, key)

    def oldest(self) -> list[InboxRow]:
        """Return the next batch of rows, without removing them."""
        with self._database.reading() as connection:
            return [InboxRow(*row) for row in connection.execute(_OLDEST)]

    def remove(self, connection: Connection, inbox_rows: Sequence[InboxRow]) -> None:
        if inbox_rows:
            connection.execute(_DELETE, {"ids": [inbox_row.id for inbox_row in inbox_rows]})

    def mark_handled(self, inbox_rows: Sequence[InboxRow]) -> None:
        """Wake those who wait for these rows. Call it once their removal is committed."""
        with self._progress:
            self._handled = inbox_rows[-1].id if inbox_rows else self._handled
            self._progress.notify_all()

    def wait_until_handled(self, timeout_s: float | None = None) -> None:
        """Wait until the loop has applied every event that has been appended so far.

        A listing then shows what its caller has just submitted, through whichever server.
        """
        if self._database.postgres:
            return self._wait_for_leader(_TAKEOVER_S if timeout_s is None else timeout_s)
        with self._progress:
            newest = self._newest
            self._progress.wait_for(
                lambda: self._handled >= newest, _HANDLED_S if timeout_s is None else timeout_s
            )
        return None

    def _wait_for_leader(self, timeout_s: float) -> None:
        """Poll until the rows that are in the inbox now have been removed.

        On PostgreSQL ids commit out of order, so only a row's removal shows that it was handled.
        """
        began, newest = time.monotonic(), None
        while True:
            with self._database.reading() as connection:
                first, last = connection.execute(_SPAN).one()
            newest = newest or last
            if first is None or first > newest:
                return
            if (waited := time.monotonic() - began) >= timeout_s:
                raise BurstlaneError(
                    f"No leader has caught up in {timeout_s:g}s. What was handed in is safe. "
                    "`burstlane servers` says which leads; read its log."
                )
            with self._progress:
                self._progress.wait(min(0.01 + waited / 4, 0.25))


def _receipt(connection: Connection, key: str) -> Receipt | None:
    row = connection.execute(_RECEIPT, {"key": key}).first()
    return Receipt(*row) if row else None
