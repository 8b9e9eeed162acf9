"""This module stores rented machines' enrolments, and the bridge's last report."""

import json
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, insert, or_, select, update

from burstlane.db import tables
from burstlane.db.upserts import upsert

_ROWS = tables.enrolments.c
# Beside the bridge's report, this table has a row for each node that has named its endpoint.
_NOTES, _REPORT, _ENDPOINT = tables.bridge.c, "bridge", "endpoint/"


class Enrolment(NamedTuple):
    """An enrolment holds a rented machine's tunnel address, its key and its firewall's state.

    A sealed machine has shut out the internet, as restricted data requires.
    """

    node: str
    expires_at: float
    address: str | None
    # This is a digest of the secret with which a machine has spent the boot token.
    claim: str | None
    public_key: str | None
    seal_wanted: bool
    sealed: bool


class BridgeReport(NamedTuple):
    """A report holds what the bridge said when it last called in, and when that was."""

    public_key: str
    seen_at: float
    handshakes: dict[str, float]  # by node; 0 if there has been none


_ENROLMENTS = select(*(_ROWS[name] for name in Enrolment._fields))


def find(connection: Connection, node: str) -> Enrolment | None:
    row = connection.execute(_ENROLMENTS.where(_ROWS.node == node)).first()
    return Enrolment(*row) if row else None


def listing(connection: Connection) -> dict[str, Enrolment]:
    return {row.node: Enrolment(*row) for row in connection.execute(_ENROLMENTS)}


def script_of(connection: Connection, node: str) -> str | None:
    """Return the node's stored boot script, if it has one."""
    return connection.execute(select(_ROWS.script).where(_ROWS.node == node)).scalar()


def add(connection: Connection, enrolment: Enrolment, script: str) -> None:
    connection.execute(insert(tables.enrolments), enrolment._asdict() | {"script": script})


def forget_gone(connection: Connection) -> None:
    """Delete the enrolments of nodes that are not live."""
    live = select(tables.nodes.c.id).where(tables.nodes.c.live)
    connection.execute(delete(tables.enrolments).where(_ROWS.node.not_in(live)))
    wanted = select(_ENDPOINT + _ROWS.node)
    is_stale = _NOTES.id.startswith(_ENDPOINT) & _NOTES.id.not_in(wanted)
    connection.execute(delete(tables.bridge).where(is_stale))


def spend(connection: Connection, node: str, claim: str, public_key: str | None) -> bool:
    """Spend a node's boot token, and return False if another machine has done so.

    It is one statement, so that of two machines with the token only one wins, on any server.
    """
    same = (_ROWS.claim == claim) & _ROWS.public_key.is_not_distinct_from(public_key)
    mine = update(tables.enrolments).where(_ROWS.node == node, or_(_ROWS.claim.is_(None), same))
    return bool(connection.execute(mine.values(claim=claim, public_key=public_key)).rowcount)


def change(connection: Connection, node: str, **values: Any) -> None:
    connection.execute(update(tables.enrolments).where(_ROWS.node == node).values(**values))


def bridge_report(connection: Connection) -> BridgeReport | None:
    data = connection.execute(select(_NOTES.data).where(_NOTES.id == _REPORT)).scalar()
    return BridgeReport(**json.loads(data)) if data else None


def save_bridge_report(connection: Connection, report: BridgeReport) -> None:
    row = {"id": _REPORT, "data": json.dumps(report._asdict())}
    connection.execute(upsert(tables.bridge, connection.dialect.name), row)


def cloud_endpoints(connection: Connection) -> dict[str, str]:
    """Return, by node, the address and port of its WireGuard in its cloud's own network."""
    rows = connection.execute(select(tables.bridge).where(_NOTES.id.startswith(_ENDPOINT)))
    return {row.id.removeprefix(_ENDPOINT): row.data for row in rows}


def save_cloud_endpoint(connection: Connection, node: str, endpoint: str) -> None:
    row = {"id": _ENDPOINT + node, "data": endpoint}
    connection.execute(upsert(tables.bridge, connection.dialect.name), row)
