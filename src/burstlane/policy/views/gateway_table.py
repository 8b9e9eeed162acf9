"""What gateways are told of each service. It is committed with the change that it shows."""

from typing import Any

from burstlane.model.config.config import Config
from burstlane.model.wire.gateway import DEFAULT_HOLD_S, GatewayReport, Replica, Route
from burstlane.policy.state.cluster_state import ClusterState
from burstlane.policy.state.records import Workload
from burstlane.policy.state.replicas import families, in_force, replicas_of, scaling_of


def publish_routes(state: ClusterState) -> None:
    routes = {
        lineage: _entry(state, family)
        for lineage, family in families(state).items()
        if family[0].job.spec.kind == "service"
    }
    for lineage in state.gateway_routes.values.keys() - routes.keys():
        state.gateway_routes.forget(lineage)
    for lineage, entry in routes.items():
        if entry != state.gateway_routes.get(lineage):
            state.gateway_routes.set(lineage, entry)


def _entry(state: ClusterState, family: list[Workload]) -> dict[str, Any]:
    """A request may reach any version, so in an update the strictest of them binds it."""
    versions, config = in_force(family) or family, state.fleet.config
    head = versions[-1]
    spec, scaling = head.job.spec, scaling_of(head)
    tiers = sorted(
        {tier for it in versions for tier in state.route(state.demands[it.job.id]).tiers}
    )
    replicas = [it for version in family for it in _replicas(state, version)]
    replicas += [
        Replica(
            id=it.id,
            url=it.url,
            pool=it.pool,
            home=True,
            state="draining" if scaling.ending else "starting",
            metrics=it.url + spec.metrics,
        )
        for it in scaling.own or ()
    ]
    route = Route(
        id=scaling.lineage,
        name=head.job.name,
        team=head.job.team,
        public=all(it.job.spec.public for it in versions),
        replicas=[
            it
            for it in replicas
            if it["pool"] in config.pools and not config.tiers_broken(tiers, it["pool"])
        ],
        # Versions may differ in their paths, and it is the old one that is serving.
        health=spec.health if len({it.job.spec.health for it in family}) == 1 else None,
        concurrency=spec.concurrency,
        fill=min(scaling.fill or spec.concurrency, spec.concurrency),
        max_queue=spec.max_queue,
        max_wait_s=spec.max_wait,
        hold_s=max(spec.start_timeout, DEFAULT_HOLD_S),
        timeout_s=spec.request_timeout,
        max_body_bytes=spec.max_body,
    )
    return {"route": route, "tiers": tiers, "head": head.job.id}


def _replicas(state: ClusterState, version: Workload) -> list[Replica]:
    replicas = []
    for it in replicas_of(state, version):
        if not ((attempt := it.attempt) and attempt.url):
            continue
        node = state.nodes.get(attempt.slots[0].node)
        replica = Replica(
            id=attempt.id,
            url=attempt.url,
            pool=attempt.pool,
            home=attempt.market == "owned",
            state="draining" if it.leaving else "ready",
            until=node.drain_at if node else None,
        )
        if state.fleet.config.pools[attempt.pool].direct:
            replica["node"] = attempt.slots[0].node
        replicas.append(replica)
    return replicas


def route_for_gateway(config: Config, entry: dict[str, Any], gateway: GatewayReport) -> Route:
    """Requests are data, so a gateway outside the service's tier is given no replica."""
    route: Route = entry["route"]
    places = _places_of(config, gateway)
    for tier in entry["tiers"]:
        if not any(config.inside(tier, *place) for place in places):
            known = "lies outside" if places else "has not said where it is, so it may lie outside"
            fix = "Use a gateway started with a `--pool` or `--country` inside it."
            return route | {"replicas": [], "refused": f"This gateway {known} tier {tier}. {fix}"}
    return route


def _places_of(config: Config, gateway: GatewayReport) -> list[tuple[str | None, bool, str | None]]:
    """Its country, whether it is on the premises, and its pool."""
    if gateway["pool"] in config.pools:
        pool = config.pools[gateway["pool"]]
        return [(pool.country, pool.on_prem, gateway["pool"])]
    if gateway["country"] or not gateway["embedded"]:
        return [(gateway["country"], False, None)] if gateway["country"] else []
    beside = {name: it for name, it in config.pools.items() if it.engine == "local"}
    if server := config.server:
        return [(server.country, server.on_prem, name) for name in beside or [None]]
    return [(it.country, it.on_prem, name) for name, it in beside.items()]
