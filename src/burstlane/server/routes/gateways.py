"""Gateways call these routes, and so does a replica that is draining."""

import hashlib
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Body

from burstlane.control.act.pod_links import link_pod_of
from burstlane.control.credentials import scoped_token
from burstlane.db import queries
from burstlane.model.events import Event, GatewayHeard, ReplicaLeaving, RequestsServed, ServedLine
from burstlane.model.providers.managed import ManagedPool
from burstlane.model.wire.gateway import (
    SYNC_PATH,
    GatewayReply,
    GatewayReport,
    Replica,
    Route,
    RouteTable,
)
from burstlane.model.wire.gateway_checks import checked_report
from burstlane.policy.views.gateway_table import route_for_gateway
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import machine
from burstlane.supervisor.network.gate import gate_key

router = APIRouter()


@router.post(SYNC_PATH, dependencies=[machine("gateway")], response_model=None)
def sync(
    installation: CurrentInstallation, body: Annotated[dict[str, Any], Body()]
) -> GatewayReply:
    """Take a gateway's load and usage, and answer with the routes if they have changed."""
    report, now, monitor = checked_report(body), time.time(), installation.loop.replica_monitor
    entries, config = installation.gateways.routes(), installation.fleet.config
    news: list[Event] = list(_usage(report, entries, now))
    if monitor:
        monitor.hear(report)
    elif report["loads"]:
        news.append(GatewayHeard(now, json.dumps(report | {"usage": []})))
    installation.loop.inbox.append(news)
    routes = [route_for_gateway(config, entries[lineage], report) for lineage in sorted(entries)]
    routes = [_with_ways_to_nodes(installation, route) for route in routes]
    callers = installation.identities.callers()
    version = hashlib.sha256(json.dumps([routes, callers], sort_keys=True).encode()).hexdigest()
    table = RouteTable(version=version, routes=routes, callers=callers)
    if monitor:
        return monitor.reply(report, table)
    return GatewayReply(table=None if report["table"] == version else table)


@router.post("/attempts/{attempt}/{rank}/drain", dependencies=[machine("attempt/{attempt}")])
def drain(installation: CurrentInstallation, attempt: str, rank: int) -> dict[str, bool]:
    """Return whether no gateway has a request on a replica. One that is told to stop
    keeps asking.
    """
    with installation.database.reading() as connection:
        workload = queries.find_workload(connection, attempt.partition(".")[0])
        found, monitor = (
            queries.find_attempt(connection, attempt),
            installation.loop.replica_monitor,
        )
    if not (found and found.url and workload.scaling):
        return {"drained": True}
    if found.stop_reason in ("retired", "cancelled"):  # The loop has seen to that.
        return {"drained": True}
    if not found.leaving:
        installation.loop.inbox.append([ReplicaLeaving(time.time(), attempt)])
    return {"drained": bool(monitor and monitor.is_drained(workload.scaling.lineage, attempt))}


def _with_ways_to_nodes(installation: Installation, route: Route) -> Route:
    """Add the way to each replica on a direct node or in a managed cluster, and each gate's key."""
    managed, replicas = installation.fleet.config.pools_of(ManagedPool), list[Replica]()
    for replica in route["replicas"]:
        if "node" in replica and (pool := managed.get(replica["pool"])):
            replica = replica | {"link_pod": link_pod_of(pool, route["team"], replica["node"])}
        elif "node" in replica:
            replica = replica | {"ssh": installation.links.for_gateway(replica["node"])}
        if replica.get("gated"):
            token = scoped_token(installation.database.secret, f"attempt/{replica['id']}")
            replica = replica | {"gate_key": gate_key(token)}
        replicas.append(replica)
    return route | {"replicas": replicas}


def _usage(report: GatewayReport, entries: dict[str, Any], now: float) -> Iterator[RequestsServed]:
    """Turn each batch of a gateway's usage into an event."""
    for batch in report["usage"]:
        lines = []
        for line in batch["lines"]:
            # A replica's id begins with its version's. The team's own belong to the newest.
            workload, _, rest = line["replica"].partition(".")
            if rest.startswith("own-") and line["service"] in entries:
                workload = entries[line["service"]]["head"]
            tokens = line["prompt_tokens"] + line["completion_tokens"]
            key, busy_s = line.get("key", ""), line.get("busy_s", 0)
            lines.append(ServedLine(workload, line["pool"], line["requests"], tokens, key, busy_s))
        yield RequestsServed(min(batch["at"], now), batch["key"], tuple(lines))
