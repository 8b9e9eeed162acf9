"""What gateways call, and a replica that is on its way out."""

import hashlib
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Body

from burstlane.db import queries
from burstlane.model.events import Event, GatewayHeard, ReplicaLeaving, RequestsServed, ServedLine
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

router = APIRouter()


@router.post(SYNC_PATH, dependencies=[machine("gateway")], response_model=None)
def sync(here: CurrentInstallation, body: Annotated[dict[str, Any], Body()]) -> GatewayReply:
    """Takes a gateway's load and usage, and answers with the routes if they have changed."""
    report, now, watch = checked_report(body), time.time(), here.loop.replica_monitor
    entries, config = here.gateways.routes(), here.fleet.config
    news: list[Event] = list(_usage(report, entries, now))
    if watch:
        watch.hear(report)
    elif report["loads"]:
        news.append(GatewayHeard(now, json.dumps(report | {"usage": []})))
    here.loop.inbox.append(news)
    routes = [route_for_gateway(config, entries[it], report) for it in sorted(entries)]
    routes = [_with_ways_to_nodes(here, route) for route in routes]
    callers = here.identities.callers()
    version = hashlib.sha256(json.dumps([routes, callers], sort_keys=True).encode()).hexdigest()
    table = RouteTable(version=version, routes=routes, callers=callers)
    if watch:
        return watch.reply(report, table)
    return GatewayReply(table=None if report["table"] == version else table)


@router.post("/attempts/{attempt}/{rank}/drain", dependencies=[machine("attempt/{attempt}")])
def drain(here: CurrentInstallation, attempt: str, rank: int) -> dict[str, bool]:
    """A replica that has been told to stop asks until no gateway has a request on it."""
    with here.database.reading() as connection:
        workload = queries.find_workload(connection, attempt.partition(".")[0])
        found, watch = queries.find_attempt(connection, attempt), here.loop.replica_monitor
    if not (found and found.url and workload.scaling):
        return {"drained": True}
    if found.stop_reason in ("retired", "cancelled"):  # The loop has seen to that.
        return {"drained": True}
    if not found.leaving:
        here.loop.inbox.append([ReplicaLeaving(time.time(), attempt)])
    return {"drained": bool(watch and watch.is_drained(workload.scaling.lineage, attempt))}


def _with_ways_to_nodes(here: Installation, route: Route) -> Route:
    replicas: list[Replica] = [
        replica | {"ssh": here.links.for_gateway(replica["node"])} if "node" in replica else replica
        for replica in route["replicas"]
    ]
    return route | {"replicas": replicas}


def _usage(report: GatewayReport, entries: dict[str, Any], now: float) -> Iterator[RequestsServed]:
    for batch in report["usage"]:
        lines = []
        for it in batch["lines"]:
            # A replica's id begins with its version's. The team's own belong to the newest.
            workload, _, rest = it["replica"].partition(".")
            if rest.startswith("own-") and it["service"] in entries:
                workload = entries[it["service"]]["head"]
            tokens = it["prompt_tokens"] + it["completion_tokens"]
            lines.append(ServedLine(workload, it["pool"], it["requests"], tokens))
        yield RequestsServed(min(batch["at"], now), batch["key"], tuple(lines))
