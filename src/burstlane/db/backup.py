"""This module backs the whole database up to one file, which either kind of database can load.

The file is gzipped JSON lines: a header; for each table, its columns and then one array a row; and
last, the count of rows. The store's files are not in it.
"""

import gzip
import json
import os
import re
import time
import zlib
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import Connection, MetaData, Table, delete, func, insert, inspect, select, update
from sqlalchemy.exc import DataError, IntegrityError, StatementError

from burstlane.db import servers, tables, tokens
from burstlane.db.books import audit_log
from burstlane.db.database import guarded, open_backend
from burstlane.db.event_names import STORED_NAMES
from burstlane.db.location import Location
from burstlane.db.schema import HEAD_REVISION, migrate, revision_of
from burstlane.db.upserts import upsert
from burstlane.model.errors import InputError
from burstlane.model.events import Reconciled, ResumeRequested
from burstlane.policy.state import topics

FORMAT = "burstlane-backup"
MAX_ROW_BYTES = 64 * 2**20
_BATCH_ROWS = 2000
_BATCH_BYTES = 16 * 2**20
# These tables are not part of the installation's history.
_LEFT_OUT = ("alembic_version", "servers")
# Nodes' names and engines' keys come from counters, which the backup rolls back. A name that is
# used again would be taken for the old machine or job, so each skips this many for every second.
_NAMES_SKIPPED = {"nodes": 1, "tickets": 1000}
_HEAD_START_S = 1000
_ABOUT_AN_EARLIER_PAUSE = (STORED_NAMES[Reconciled], STORED_NAMES[ResumeRequested])
# This key of a backup's header says that its servers record revoked tokens in the store.
_EXPECTS_RECORD = "expects_record"


class BackupSummary(NamedTuple):
    """A summary describes a backup that was written or restored. `rows` counts by table."""

    installation: str
    taken_at: float
    rows: dict[str, int]
    database: str


def write_backup(location: Location, file: Path) -> BackupSummary:
    """Write one consistent snapshot of the database, while servers go on writing to it.

    An existing file is replaced whole or not at all.
    """
    if isinstance(location, Path) and not location.exists():
        raise InputError(f"There is no installation in {location.parent}. Set BURSTLANE_HOME.")
    unfinished = file.with_name(f".{file.name}.{os.urandom(4).hex()}")
    try:
        with (
            closing(open_backend(location)) as backend,
            guarded(backend, backend.reading()) as connection,
        ):
            taken_at, revision = time.time(), revision_of(connection)
            if revision is None:
                raise InputError(f"The database {backend.name} holds no installation to back up.")
            # It holds the secret from which the nodes' tokens are made.
            descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(descriptor, "wb") as raw:
                with gzip.GzipFile("", "wb", 3, raw) as stream:
                    header = {"format": FORMAT, "revision": revision, "taken_at": taken_at}
                    header[_EXPECTS_RECORD] = True
                    rows = _dump(connection, header, stream)
                raw.flush()
                os.fsync(descriptor)
            installation = connection.execute(select(tables.installation.c.id)).scalar_one()
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
    return BackupSummary(installation, taken_at, rows, backend.name)


def restore_backup(
    location: Location, file: Path, *, replace: bool, as_of: float | None = None
) -> BackupSummary:
    """Load a backup in one transaction, and leave the installation paused in a new epoch.

    `as_of` says that the rows are older than the file, as when the database had been rolled back.
    """
    with closing(_lines(file)) as lines:
        first = next(lines, None)
        revision, taken_at = _header(first, file)
        expects_record = bool(first and first[0].get(_EXPECTS_RECORD))
        taken_at = min(taken_at, as_of or taken_at)
        with (
            closing(open_backend(location)) as backend,
            guarded(backend, backend.writing(alone=True)) as connection,
        ):
            revoked = _revoked_tokens(connection)
            audit_log.set_aside(connection)
            epoch = _clear(connection, backend.name, replace)
            migrate(connection, backend.name, revision)
            try:
                rows = _load(connection, lines)
                migrate(connection, backend.name)
                audit_log.put_back_later_rows(connection)
                installation = _pause(connection, taken_at, epoch, expects_record)
                _end_tokens(connection, revoked)
            except (DataError, IntegrityError, LookupError, TypeError, ValueError) as error:
                raise _damaged(file, error) from None
            except StatementError as error:
                if isinstance(error.orig, TypeError | ValueError):
                    raise _damaged(file, error) from None
                raise
    return BackupSummary(installation, taken_at, rows, backend.name)


def _own_tables(connection: Connection) -> MetaData:
    """Return our own tables, as they are at the database's revision. It may hold others too."""
    found, ours = MetaData(), {*tables.metadata.tables, *_LEFT_OUT}
    found.reflect(connection, only=lambda name, _: name in ours)
    return found


def _dump(connection: Connection, header: dict[str, Any], stream: gzip.GzipFile) -> dict[str, int]:
    """Write the header and every table to the stream, and return each table's count of rows."""

    def write(values: list[Any]) -> None:
        stream.write("".join(f"{json.dumps(value)}\n" for value in values).encode())

    counts = {}
    write([header])
    for name, table in sorted(_own_tables(connection).tables.items()):
        if name in _LEFT_OUT:
            continue
        write([{"table": name, "columns": table.c.keys()}])
        counts[name] = 0
        query = select(table).order_by(*table.primary_key).execution_options(yield_per=_BATCH_ROWS)
        for batch in connection.execute(query).partitions():
            write([tuple(row) for row in batch])
            counts[name] += len(batch)
    write([{"rows": counts}])
    return counts


def _lines(file: Path) -> Generator[tuple[Any, int], None, None]:
    """Yield each line's JSON value and its size in bytes."""
    try:
        with gzip.open(file) as stream:
            while line := stream.readline(MAX_ROW_BYTES):
                yield json.loads(line), len(line)
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError, RecursionError) as error:
        raise _damaged(file, error) from None
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}. Name a backup file.") from None


def _header(line: tuple[Any, int] | None, file: Path) -> tuple[str, float]:
    """Return the backup's revision and the time it was taken, or raise InputError."""
    header = line[0] if line and isinstance(line[0], dict) else {}
    revision, taken_at = str(header.get("revision")), header.get("taken_at")
    if header.get("format") != FORMAT or not re.fullmatch(r"(?!0000)\d{4}", revision):
        raise _damaged(file, None)
    if not isinstance(taken_at, float | int) or not 0 < taken_at < 2**35:
        raise _damaged(file, None)
    if revision > HEAD_REVISION:
        raise InputError(f"{file} was written by a newer burstlane. Upgrade this one.")
    return revision, taken_at


def _revoked_tokens(connection: Connection) -> set[str]:
    """Return what the database that is about to be replaced knows to be revoked."""
    has_tokens = inspect(connection).has_table(tables.tokens.name)
    return tokens.revoked(connection, time.time()) if has_tokens else set()


def _end_tokens(connection: Connection, revoked: set[str]) -> None:
    """Revoke these, and the one-time codes and links, which may have been used since."""
    now = time.time()
    one_time = {token.digest for token in tokens.live(connection, ("code", "link"), now)}
    for digest in revoked | one_time:
        tokens.revoke(connection, digest, now)


def _clear(connection: Connection, name: str, replace: bool) -> int:
    """Drop our tables and return the epoch that the database had.

    Raises InputError if a server is using it, or if it holds work and `replace` is not set.
    """
    if revision_of(connection) is None:
        return 0
    if connection.dialect.name == "postgresql":
        for server in servers.listing(connection):
            if server.silent_s < servers.SILENCE_S:
                raise InputError(
                    f"The server at {server.url} is using this database. Stop every server, wait "
                    f"{servers.SILENCE_S} seconds if one was killed, and try again."
                )
    used = (tables.workloads.c.id, tables.inbox.c.id, tables.ledger.c.id)
    if not replace and any(connection.execute(select(column).limit(1)).first() for column in used):
        raise InputError(
            f"The database {name} already holds an installation. Restore into an empty one, or "
            "back this one up and add --replace."
        )
    epoch: int = connection.execute(select(func.max(tables.installation.c.epoch))).scalar() or 0
    _own_tables(connection).drop_all(connection)
    return epoch


def _load(connection: Connection, lines: Iterator[tuple[Any, int]]) -> dict[str, int]:
    """Insert every table's rows and return their counts. Raises ValueError if any are missing."""
    known = _own_tables(connection).tables
    counts: dict[str, int] = {}
    line, _ = next(lines, (None, 0))
    while isinstance(line, dict) and "table" in line:
        table, columns = known[line["table"]], line["columns"]
        if sorted(columns) != sorted(table.c.keys()) or table.name in _LEFT_OUT:
            raise ValueError(f"the table {table.name} has other columns")
        counts[table.name], line = _load_table(connection, table, columns, lines)
    # Reading to the end is what checks the file's checksum.
    whole = line == {"rows": counts} and next(lines, None) is None
    if not whole or counts.keys() != known.keys() - _LEFT_OUT or counts["installation"] != 1:
        raise ValueError("rows are missing")
    return counts


def _load_table(
    connection: Connection, table: Table, columns: list[str], lines: Iterator[tuple[Any, int]]
) -> tuple[int, Any]:
    """Insert one table's rows. Return how many it had, and the line after them."""
    # Where the table is still the same, use the column types that the program writes through.
    current = tables.metadata.tables[table.name]
    statement = insert(current if sorted(current.c.keys()) == sorted(columns) else table)
    batch: list[dict[str, Any]] = []
    count = size = 0
    while True:
        line, length = next(lines, (None, 0))
        if is_row := isinstance(line, list):
            batch.append(dict(zip(columns, line, strict=True)))
            count, size = count + 1, size + length
        if batch and (not is_row or len(batch) == _BATCH_ROWS or size > _BATCH_BYTES):
            connection.execute(statement, batch)
            batch, size = [], 0
        if not is_row:
            break
    serial = table.autoincrement_column
    if count and serial is not None and connection.dialect.name == "postgresql":
        sequence = func.pg_get_serial_sequence(table.name, serial.name)
        connection.execute(select(func.setval(sequence, func.max(serial))))
    return count, line


def _pause(connection: Connection, taken_at: float, epoch_before: int, expects_record: bool) -> str:
    """Mark the restored installation as paused, start a new epoch, and return its id.

    The counters behind names skip ahead, and what is left of an earlier pause is deleted.
    """
    facts, now = tables.facts.c, time.time()
    recovery_topic, counters_topic = topics.RECOVERY.stored_name, topics.COUNTERS.stored_name

    def fact(topic: str, key: str) -> Any:
        query = select(facts.value).where(facts.topic == topic, facts.key == key)
        return json.loads(connection.execute(query).scalar() or "null")

    # A backup of an installation that was still paused lacks all that the earlier one lacked.
    since = (fact(recovery_topic, "paused") or {"taken_at": taken_at})["taken_at"]
    counters = {
        name: (fact(counters_topic, name) or 0)
        + each_second * (_HEAD_START_S + int(max(now - taken_at, 0)))
        for name, each_second in _NAMES_SKIPPED.items()
    }
    stale = facts.key.startswith("source/") | (facts.key == "resume")
    connection.execute(delete(tables.facts).where(facts.topic == recovery_topic, stale))
    connection.execute(delete(tables.inbox).where(tables.inbox.c.kind.in_(_ABOUT_AN_EARLIER_PAUSE)))
    paused = json.dumps({"taken_at": since, "restored_at": now, _EXPECTS_RECORD: expects_record})
    connection.execute(
        upsert(tables.facts, connection.dialect.name),
        [
            {"topic": recovery_topic, "key": "paused", "value": paused},
            *(
                {"topic": counters_topic, "key": name, "value": str(count)}
                for name, count in counters.items()
            ),
        ],
    )
    row = connection.execute(select(tables.installation)).one()
    epoch = max(row.epoch, epoch_before) + 1
    connection.execute(update(tables.installation).values(epoch=epoch, leader=None))
    when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(taken_at))
    message = f"restored from the backup of {when}, and paused in epoch {epoch}"
    audit_log.record(connection, "restore", message, at=now, actor="operator")
    return str(row.id)


def _damaged(file: Path, error: Exception | None) -> InputError:
    if isinstance(error, InputError):
        return error
    return InputError(
        f"{file} is not a whole burstlane backup, so nothing was changed. Use the file exactly as "
        "`burstlane backup` wrote it, or an earlier one."
    )
