"""Works out the route that gateways are given for each service.

The routes are committed together with the change that they show.
"""

from typing import Any

from burstlane.model.config.config import Config
from burstlane.model.wire.gateway import DEFAULT_HOLD_S, GatewayReport, Replica, Route
from burstlane.model.wire.replica_urls import metrics_url
from burstlane.policy.eligibility.traits import traits_of
from burstlane.policy.state import topics
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import families, in_force, replicas_of, scaling_of
from burstlane.policy.state.state import State


def publish_routes(state: State) -> None:
    """Store the route of each service that has changed, and forget those of ended services."""
    routes = {
        lineage: _entry(state, family)
        for lineage, family in families(state).items()
        if traits_of(family[0].job.spec).serves
    }
    for lineage in state.facts[topics.GATEWAY_ROUTES].values.keys() - routes.keys():
        state.facts[topics.GATEWAY_ROUTES].forget(lineage)
    for lineage, entry in routes.items():
        if entry != state.facts[topics.GATEWAY_ROUTES].get(lineage):
            state.facts[topics.GATEWAY_ROUTES].set(lineage, entry)


def _entry(state: State, family: list[Workload]) -> dict[str, Any]:
    """Return a service's route, with the tiers that bind it and its newest version.

    A request may reach any version, so in an update the strictest of them binds it.
    """
    versions, config = in_force(family) or family, state.fleet.config
    head = versions[-1]
    spec, scaling = head.job.spec, scaling_of(head)
    tiers = sorted(
        {
            tier
            for version in versions
            for tier in state.rules.eligibility(
                state.workloads.scheduling_classes[version.job.id]
            ).tiers
        }
    )
    replicas = [replica for version in family for replica in _replicas(state, version)]
    metrics_port = spec.baseline.metrics_port if spec.baseline else None
    replicas += [
        Replica(
            id=own.id,
            url=own.url,
            pool=own.pool,
            home=True,
            state="draining" if scaling.ending else "starting",
            metrics=metrics_url(own.url, spec.metrics, metrics_port),
        )
        for own in scaling.own or ()
    ]
    route = Route(
        id=scaling.lineage,
        name=head.job.name,
        team=head.job.team,
        public=all(version.job.spec.public for version in versions),
        replicas=[
            replica
            for replica in replicas
            if replica["pool"] in config.pools and not config.tiers_broken(tiers, replica["pool"])
        ],
        # Versions may differ in their paths, and it is the old one that is serving.
        health=spec.health if len({version.job.spec.health for version in family}) == 1 else None,
        concurrency=spec.concurrency,
        fill=min(scaling.fill or spec.concurrency, spec.concurrency),
        max_queue=spec.max_queue,
        max_wait_s=spec.max_wait,
        hold_s=max(spec.start_timeout, DEFAULT_HOLD_S),
        timeout_s=spec.request_timeout,
        max_body_bytes=spec.max_body,
    )
    # Callers may use the names of any version, until an update is over.
    if models := sorted({model for version in versions for model in version.job.spec.model}):
        route["models"], route["created"] = models, head.job.submitted_at
    return {"route": route, "tiers": tiers, "head": head.job.id}


def _replicas(state: State, version: Workload) -> list[Replica]:
    """Return the replicas of one version that have an address to send requests to."""
    replicas = []
    for status in replicas_of(state, version):
        if not ((attempt := status.attempt) and attempt.url):
            continue
        node = state.nodes.get(attempt.slots[0].node)
        replica = Replica(
            id=attempt.id,
            url=attempt.url,
            pool=attempt.pool,
            home=attempt.market == "owned",
            state="draining" if status.leaving else "ready",
            until=node.drain_at if node else None,
        )
        if state.fleet.config.pools[attempt.pool].linked:
            replica["node"] = attempt.slots[0].node
        if attempt.gated:
            replica["gated"] = True
        replicas.append(replica)
    return replicas


def route_for_gateway(config: Config, entry: dict[str, Any], gateway: GatewayReport) -> Route:
    """Return the route as this gateway may see it.

    Requests are data, so a gateway outside the service's tier is given no replica.
    """
    route: Route = entry["route"]
    places = _places_of(config, gateway)
    for tier in entry["tiers"]:
        if not any(config.inside(tier, *place) for place in places):
            known = "lies outside" if places else "has not said where it is, so it may lie outside"
            fix = "Use a gateway started with a `--pool` or `--country` inside it."
            return route | {"replicas": [], "refused": f"This gateway {known} tier {tier}. {fix}"}
    return route


def _places_of(config: Config, gateway: GatewayReport) -> list[tuple[str | None, bool, str | None]]:
    """Return where a gateway may be: each a country, whether that is on-prem, and a pool."""
    if gateway["pool"] in config.pools:
        pool = config.pools[gateway["pool"]]
        return [(pool.country, pool.on_prem, gateway["pool"])]
    if gateway["country"] or not gateway["embedded"]:
        return [(gateway["country"], False, None)] if gateway["country"] else []
    beside = {name: pool for name, pool in config.pools.items() if pool.is_local}
    if server := config.server:
        return [(server.country, server.on_prem, name) for name in beside or [None]]
    return [(pool.country, pool.on_prem, name) for name, pool in beside.items()]
