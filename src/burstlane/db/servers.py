"""This module records the servers of an installation, and which of them leads."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from sqlalchemy import Connection, Double, cast, delete, func, insert, select, update

from burstlane.db import tables

# A leader that shows no heartbeat for this long is replaced.
SILENCE_S = 6
_FORGET_AFTER_S = 600

_SERVERS, _INSTALLATION = tables.servers.c, tables.installation.c


@dataclass(frozen=True)
class Server:
    """This is what a server tells the others about itself with each heartbeat."""

    id: str
    url: str
    ca: str | None  # what nodes are to trust, as PEM
    host: str
    pid: int
    version: str
    config: str  # a digest, to tell whether all the servers have the same
    # Other servers reach this very one here, even if `url` is shared, and trust this certificate.
    own_url: str | None = None
    certificate: str | None = None


class LeaderRecord(NamedTuple):
    """The record says who leads in which epoch, and how far that server's heartbeat has counted."""

    epoch: int
    leader: str | None
    beat: int | None  # None if the leader has left
    reloads: int


def heartbeat(connection: Connection, server: Server) -> None:
    """Count the server's heartbeat up, and add its row if it has none."""
    values = asdict(server) | {"seen_at": _now(connection)}
    mine = update(tables.servers).where(_SERVERS.id == server.id)
    if not connection.execute(mine.values(beat=_SERVERS.beat + 1, **values)).rowcount:
        connection.execute(insert(tables.servers).values(beat=0, **values))


def leave(connection: Connection, server: str) -> None:
    connection.execute(delete(tables.servers).where(_SERVERS.id == server))


def forget_silent(connection: Connection, seconds: float = _FORGET_AFTER_S) -> None:
    connection.execute(delete(tables.servers).where(_SERVERS.seen_at <= _now(connection) - seconds))


def listing(connection: Connection) -> list[Any]:
    """Return the servers' rows. Each also has `silent_s`, the time since its last heartbeat."""
    silent_s = (_now(connection) - _SERVERS.seen_at).label("silent_s")
    query = select(tables.servers, silent_s).order_by(_SERVERS.url, _SERVERS.id)
    return list(connection.execute(query))


def lead(connection: Connection) -> LeaderRecord:
    joined = tables.installation.outerjoin(tables.servers, _SERVERS.id == _INSTALLATION.leader)
    query = select(_INSTALLATION.epoch, _INSTALLATION.leader, _SERVERS.beat, _INSTALLATION.reloads)
    return LeaderRecord(*connection.execute(query.select_from(joined)).one())


def claim(connection: Connection, server: str, seen: int) -> int | None:
    """Take the lead and return the new epoch, or None if another has done so since `seen`."""
    statement = update(tables.installation).where(_INSTALLATION.epoch == seen)
    won = connection.execute(statement.values(epoch=seen + 1, leader=server)).rowcount
    return seen + 1 if won else None


def resign(connection: Connection, epoch: int) -> None:
    """End the epoch and leave the lead free, unless another server has taken it already."""
    statement = update(tables.installation).where(_INSTALLATION.epoch == epoch)
    connection.execute(statement.values(epoch=epoch + 1, leader=None))


def announce_reload(connection: Connection) -> int:
    """Tell every server to read its config again, and return the new count of reloads."""
    statement = update(tables.installation).values(reloads=_INSTALLATION.reloads + 1)
    return int(connection.execute(statement.returning(_INSTALLATION.reloads)).scalar_one())


def _now(connection: Connection) -> Any:
    """Return SQL for the database's clock, since the servers' own clocks may differ."""
    if connection.dialect.name == "sqlite":
        return (func.julianday("now", type_=Double) - 2440587.5) * 86400
    return cast(func.extract("epoch", func.clock_timestamp()), Double)
