"""This module tells a joined node which others it reaches inside its cloud, and not by home."""

import ipaddress

from burstlane.control.act.enrolment import is_joined
from burstlane.db import enrolments, queries
from burstlane.db.database import Database
from burstlane.model.config.config import Config
from burstlane.model.wire.nodes import Neighbour
from burstlane.policy.state.records import Node


def checked_endpoint(text: str) -> str:
    """Return `address:port` unchanged, or raise ValueError if it is not in that form."""
    address, _, port = text.partition(":")
    ipaddress.IPv4Address(address)
    if not (port.isascii() and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError("an endpoint is an IPv4 address, a colon and a port")
    return text


def neighbours_of(database: Database, config: Config, node: Node) -> list[Neighbour]:
    """Return the other nodes of the same team and pool, if their work runs in pods.

    Other work is told its peers' addresses in the cloud, and needs no tunnel between them.
    """
    pool = node.offer.pool
    is_tunnelled = bool(config.bridge.endpoint) and is_joined(config, pool)
    if not (is_tunnelled and config.pools[config.engine_pool(pool)].runs_in_pods):
        return []
    with database.reading() as connection:
        rows, endpoints = enrolments.listing(connection), enrolments.cloud_endpoints(connection)
        others = [
            rows[other.id]
            for other in queries.live_nodes(connection)
            if (other.team, other.offer.pool) == (node.team, pool)
            and other.phase != "releasing"
            and other.id != node.id
            and other.id in rows
        ]
    return [
        Neighbour(key=row.public_key, address=row.address, endpoint=endpoints[row.node])
        for row in sorted(others, key=lambda row: row.node)
        if row.public_key and row.address and row.node in endpoints
    ]
