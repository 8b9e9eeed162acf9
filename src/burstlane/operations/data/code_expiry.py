"""This module deletes the code and packed environments that no workload has used for a while.

Workloads share archives by digest, so one may be named again at any moment. An archive is therefore
first marked, and deleted only in a later round. Whoever wants a marked archive races that round for
its verdict, and exactly one of them wins.

    expiring/DIGEST          when it was marked
    expiring/DIGEST.verdict  `keep` or `delete`
"""

import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import Connection, select

from burstlane.control.clock import Clock
from burstlane.db import queries, tables
from burstlane.db.books import audit_log
from burstlane.db.codec import decode
from burstlane.db.database import Database
from burstlane.db.event_names import STORED_NAMES
from burstlane.model.events import Submission, Submitted
from burstlane.model.keys import code_key
from burstlane.model.units import format_size
from burstlane.policy.state import topics
from burstlane.storage.store import Entry, MissingObjectError, Store

_MARKS = "expiring"
_KEEP, _DELETE = b"keep", b"delete"
# A submission that saw no mark has long been written down by then.
NOTICE_S = 600
_MAX_LISTING_BYTES = 2**17
_DELETION_WAIT_S = 10


def claim(store: Store, digest: str) -> bool:
    """Keep an archive from expiring now. Return False if it is too late for that."""
    return not store.exists(_mark(digest)) or _settle(store, digest, _KEEP)


def wait_for_deletion(store: Store, digest: str) -> None:
    """Wait for a deletion that is under way, which would take a new upload of the archive too."""
    deadline = time.monotonic() + _DELETION_WAIT_S
    while not claim(store, digest):
        if time.monotonic() > deadline:  # Its server died halfway.
            return _unmark(store, digest)
        time.sleep(0.1)
    return None


class CodeExpirer:
    """This class marks and deletes unused archives, one round at a time."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database, self._clock = database, clock
        self._origin = clock.now() - clock.monotonic()
        self._pieces: dict[str, list[str]] = {}  # An archive's contents never change.

    def run_round(self, store: Store, period: float) -> None:
        """Mark the archives unused for `period`, and delete those marked long enough ago."""
        # A clock that is set forward by mistake must not age everything at once.
        now = min(self._clock.now(), self._origin + self._clock.monotonic())
        marked = {entry.key.split("/")[1].partition(".")[0] for entry in store.list(_MARKS)}
        archives = {
            name[1]: entry
            for entry in store.list("code")
            if (name := re.fullmatch(r"code/([0-9a-f]{64})\.tar\.gz", entry.key))
        }
        with self._database.reading() as connection:
            used = _digests_in_use(connection, now - period)
        # An environment's pieces go only after its listing, which so never lacks any.
        used.update(*(self._pieces_of(store, *archive) for archive in archives.items()))
        unused = {name for name, entry in archives.items() if entry.modified <= now - period} - used
        for digest in sorted(marked - unused):
            _unmark(store, digest)
        for digest in sorted(unused - marked):
            store.put(_mark(digest), b"%d" % now)
        gone = [archives[name] for name in sorted(unused & marked) if _delete(store, name, now)]
        if gone:
            size = format_size(sum(entry.size for entry in gone))
            message = f"{len(gone):,} unused archives of code and environments ({size}) expired"
            with self._database.writing() as connection:
                audit_log.record(connection, "expire", message, at=now)

    def _pieces_of(self, store: Store, digest: str, entry: Entry) -> Iterable[str]:
        """Return the digests that an archive lists, if it is a packed environment's listing."""
        if digest not in self._pieces and entry.size <= _MAX_LISTING_BYTES:
            try:
                pieces = json.loads(store.get(entry.key))["pieces"]
                self._pieces[digest] = [str(piece) for piece in pieces]
            except (MissingObjectError, ValueError, LookupError, TypeError, RecursionError):
                self._pieces[digest] = []  # It is a folder of code.
        return self._pieces.get(digest, ())


def _digests_in_use(connection: Connection, since: float) -> set[str]:
    """Return what is named by live work, by its earlier stages, and by work that ended `since`."""
    rows, inbox = tables.workloads.c, tables.inbox.c
    # The inbox is read first, since a submission moves from there to the workloads.
    inbox_rows = select(inbox.data).where(inbox.kind == STORED_NAMES[Submitted])
    live = [decode(Submitted, data).job for data in connection.execute(inbox_rows).scalars()]
    running = connection.execute(select(rows.job).where(rows.ended_at.is_(None)))
    live += [decode(Submission, data) for data in running.scalars()]
    seen = {job.id for job in live}
    for job in live:  # The list grows as it is read. `recover` may run these stages again.
        if earlier := set(job.after) - seen:
            seen |= earlier
            stages = connection.execute(select(rows.job).where(rows.id.in_(earlier)))
            live += [decode(Submission, data) for data in stages.scalars()]
    used = {digest for job in live for digest in (job.code, job.environment)}
    for schedule in queries.facts_on(connection, topics.SCHEDULES).values():
        used.update(schedule.archives)
    for data in connection.execute(select(rows.job).where(rows.ended_at > since)).scalars():
        job = decode(Submission, data)
        used |= {job.code, job.environment}
    return set(filter(None, used))


def _delete(store: Store, digest: str, now: float) -> bool:
    """Delete a marked archive if its notice has run out and nobody has claimed it."""
    with suppress(MissingObjectError, ValueError):
        if now < int(store.get(_mark(digest))) + NOTICE_S:
            return False
        if is_deleted := _settle(store, digest, _DELETE):
            store.delete(code_key(digest))
        _unmark(store, digest)
        return is_deleted
    _unmark(store, digest)  # It is only a verdict that came late.
    return False


def _settle(store: Store, digest: str, verdict: bytes) -> bool:
    """Try to write an archive's verdict, and return whether that verdict stands."""
    key = f"{_mark(digest)}.verdict"
    try:
        return store.create(key, verdict) or store.get(key) == verdict
    except MissingObjectError:
        return False  # The other side has won, and has finished.


def _unmark(store: Store, digest: str) -> None:
    store.delete(_mark(digest))
    store.delete(f"{_mark(digest)}.verdict")


def _mark(digest: str) -> str:
    return f"{_MARKS}/{digest}"
