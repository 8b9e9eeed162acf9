"""Who may go where: everything about a demand that depends only on the fleet."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from burstlane.model.config.config import Config, Lane, Match, is_url
from burstlane.model.fleet import Fleet, Market, Offer, Shape
from burstlane.model.providers.regions import REGIONS
from burstlane.model.providers.unpriced import with_missing_prices
from burstlane.model.reasons import Option, Reason
from burstlane.model.tiers import OPEN
from burstlane.model.units import format_size
from burstlane.policy.eligibility.capacity import group_of
from burstlane.policy.eligibility.data_paths import data_path_refusal, is_copied_by_server
from burstlane.policy.eligibility.permissions import access_refusal
from burstlane.policy.eligibility.residency import datasets_given, store_is_inside, tiers_of
from burstlane.policy.eligibility.scheduling_class import (
    Resources,
    SchedulingClass,
    copies_per_node,
)


class OwnedFit(NamedTuple):
    """Like nodes of an owned pool that could run the work."""

    pool: str
    shape: Shape
    resources: Resources
    at_once: int
    group: str


class OfferFit(NamedTuple):
    offer: Offer
    resources: Resources
    per_node: int


@dataclass(slots=True)
class Eligibility:
    lane: Lane
    tiers: tuple[str, ...]
    homes: list[OwnedFit] = field(default_factory=list)
    fits: list[OfferFit] = field(default_factory=list)
    refusals: list[Option] = field(default_factory=list)
    time_scale: float = 1  # of the fastest-playing pool among the fits
    # For each allowed pool, the datasets that the work gets there.
    given: dict[str, tuple[str, ...]] = field(default_factory=dict)


class _RefusedError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        self.reason, self.detail = reason, detail


def eligibility_for(fleet: Fleet, demand: SchedulingClass) -> Eligibility:
    config = fleet.config
    tiers = tiers_of(config, demand)
    route = Eligibility(_lane_for(config, demand, tiers), tiers)
    if demand.kind == "service":  # Requests can't wait for home as a job does.
        route.lane = route.lane.model_copy(update={"max_wait": 0})
    order = [name for name in route.lane.pools if name in config.pools]
    for name in dict.fromkeys([*order, *config.pools]):
        owned = config.pools[name].owned
        sold: set[Market] = {offer.market for offer in fleet.offers.get(name, ())}
        if config.pools[name].cloud in REGIONS:  # A market with no price has to say so.
            sold.update(config.pools[name].markets)
        markets: list[Market] = ["owned"] if owned else sorted(sold or {"on-demand"}, reverse=True)
        for market in markets:
            try:
                route.given[name] = _admit(fleet, demand, route.lane, name)
                if owned:
                    route.homes += _homes(fleet, demand, name)
                else:
                    route.fits += _fits(fleet, demand, name, market)
            except _RefusedError as no:
                route.refusals.append(Option(name, market, "refused", no.reason, no.detail))
    route.time_scale = max((config.pools[it.offer.pool].time_scale for it in route.fits), default=1)
    return route


def _lane_for(config: Config, demand: SchedulingClass, tiers: tuple[str, ...]) -> Lane:
    if demand.probe:
        return Lane(name="doctor", pools=(demand.probe,))
    if not config.lanes:
        return Lane(name="default", pools=tuple(config.pools))
    size = sum(config.datasets[it].size for it in demand.datasets or () if it in config.datasets)
    for lane in config.lanes:
        if _matches(lane.match, demand, tiers or (OPEN,), size):
            return lane
    return Lane(name="unmatched", pools=tuple(n for n, it in config.pools.items() if it.owned))


def _matches(match: Match, demand: SchedulingClass, tiers: tuple[str, ...], size: int) -> bool:
    for key in ("team", "kind", "type", "stage", "latency"):
        wanted = getattr(match, key)
        if wanted is not None and getattr(demand, key) not in wanted:
            return False
    return (
        (match.tier is None or any(tier in match.tier for tier in tiers))
        and (match.min_dataset_size is None or size >= match.min_dataset_size)
        and (match.max_dataset_size is None or size <= match.max_dataset_size)
    )


def _admit(fleet: Fleet, demand: SchedulingClass, lane: Lane, name: str) -> tuple[str, ...]:
    config = fleet.config
    pool, home = config.pools[name], config.pools[config.home_of(name)]
    given = datasets_given(config, demand, name)
    tiers = tiers_of(config, demand, given)
    if broken := config.tiers_broken(tiers, name):
        where = f"in {pool.country}" if pool.country else "with no `country`"
        premises = "on-prem" if pool.on_prem else "not on-prem"
        raise _RefusedError("residency", f"outside tier {', '.join(broken)}: {where}, {premises}")
    for tier in tiers:
        if not store_is_inside(config, tier, name):
            fix = "" if config.server else "; if it is not, give it a `server.country`"
            raise _RefusedError(
                "residency", f"the server keeps its files, outside tier {tier}{fix}"
            )
    if tiers and (problem := data_path_refusal(fleet, tiers, name)):
        raise _RefusedError("residency", problem)
    if not pool.owned and demand.latency == "critical":
        raise _RefusedError("latency", "latency-critical work never bursts")
    if demand.latency == "sensitive":
        # Home is the lane's first owned pool.
        country = next(
            (config.pools[it] for it in lane.pools if config.pools[it].owned), home
        ).country
        if pool.country != country or (country is None and not pool.owned):
            raise _RefusedError("latency", f"not in home's country ({country or 'not set'})")
    if name not in lane.pools:
        raise _RefusedError("lane", f"lane {lane.name!r} does not include this pool")
    if problem := access_refusal(config, demand, name, given):
        raise _RefusedError("access", problem)
    if demand.baseline and not pool.owned:
        raise _RefusedError("baseline", "the baseline stays on owned capacity")
    if demand.stager and pool.owned:
        raise _RefusedError("transfer", "this replica is to take the datasets to a burst pool")
    for link, rate in demand.io:
        if link in config.links and name in config.pools_on(link):
            _check_link(config, link, rate)
    if demand.adopted_in and config.engine_pool(name) == name and not pool.owned:
        raise _RefusedError(
            "no-fit",
            f"it is a native job of the cluster behind pool {demand.adopted_in}, and this pool's "
            "nodes join no cluster; submit it with burstlane, or give the pool `joins`",
        )
    if demand.adopted_in not in (None, config.engine_pool(name)):
        raise _RefusedError("no-fit", f"it is a job of the cluster behind pool {demand.adopted_in}")
    if demand.nodes > 1 and not demand.adopted_in and _pods_meet_through_home(config, name):
        raise _RefusedError(
            "no-fit",
            "a gang's pods would talk through the bridge at home, which is slow and billed as "
            "egress; give gangs a pool with no `joins`",
        )
    if demand.queue_on_server and pool.direct:
        raise _RefusedError(
            "no-fit",
            "a direct node can't reach a queue on the server's loopback; give the queue an "
            "address that nodes reach",
        )
    if missing := [path for path in demand.paths if not pool.sees(path)]:
        raise _RefusedError("no-fit", f"{missing[0]} is not among the pool's `mounts`")
    if demand.image and config.runs_on_server(name):
        raise _RefusedError("no-fit", "the local engine runs no images; remove `image`")
    for dataset in () if config.runs_on_server(name) else given:
        _check_reach(config, demand, dataset, name)
    size = sum(config.datasets[it].size for it in given if must_travel(config, it, name))
    if lane.max_transfer is not None and size > lane.max_transfer:
        limit = format_size(lane.max_transfer)
        raise _RefusedError("transfer", f"{format_size(size)} to move; the lane allows {limit}")
    return given


def _pods_meet_through_home(config: Config, name: str) -> bool:
    """A pod has only its overlay, and on a rented node that runs over the tunnel."""
    is_tunnelled = bool(config.bridge.endpoint) and config.pools[name].cloud in REGIONS
    return is_tunnelled and config.pools[config.engine_pool(name)].engine == "kubernetes"


def _check_link(config: Config, link: str, rate: float) -> None:
    if rate > (most := config.links[link].for_batch):
        needs, has = format_size(rate), format_size(most)
        raise _RefusedError("link", f"needs {needs}/s of link {link}; batch work may have {has}/s")


def _check_reach(config: Config, demand: SchedulingClass, dataset: str, pool: str) -> None:
    """On a cluster the job's own supervisor copies data, as the job's user."""
    copies = config.datasets[dataset].copies
    if not copies or pool in copies:
        return
    if demand.adopted_in:
        raise _RefusedError("transfer", f"{dataset} has no copy here, and adopted jobs get none")
    if not sources_of(config, dataset, pool):
        raise _RefusedError("transfer", f"no copy of {dataset} is among the pool's `mounts`")


def sources_of(config: Config, dataset: str, pool: str) -> list[str]:
    """The pools whose copy of the dataset can be read from `pool`."""
    copies, in_place = config.datasets[dataset].copies, config.datasets[dataset].in_place
    sees_all = (is_copied_by_server(config, pool) and not in_place) or config.runs_on_server(pool)
    return [
        source
        for source, path in copies.items()
        # Nothing is copied from a URL, but a job may read one in place from anywhere.
        if (in_place if is_url(path) else sees_all or config.pools[pool].sees(path))
    ]


def must_travel(config: Config, dataset: str, pool: str) -> bool:
    """A dataset that lists no copies is taken to be at home."""
    copies = config.datasets[dataset].copies
    return pool not in copies if copies else not config.pools[pool].owned


def _homes(fleet: Fleet, demand: SchedulingClass, name: str) -> list[OwnedFit]:
    shapes = Counter(node.shape for node in fleet.owned.get(name, ()))
    homes = [
        OwnedFit(name, shape, take, at_once // demand.nodes, group_of(name, shape))
        for shape, count in shapes.items()
        if count >= demand.nodes and (take := demand.resources_on(shape))
        for at_once in [count * copies_per_node(take, shape)]
    ]
    if name not in fleet.owned and name in fleet.away:
        raise _RefusedError("no-capacity", f"its nodes are not known: {fleet.away[name]}")
    if not homes:
        has = "; ".join(f"{count} x ({shape})" for shape, count in shapes.items()) or "no nodes"
        raise _RefusedError("no-fit", f"needs {_needs(demand)}; the pool has {has}")
    _check_quota(fleet.config, demand, min(home.resources.gpus for home in homes))
    return homes


def _fits(fleet: Fleet, demand: SchedulingClass, name: str, market: Market) -> list[OfferFit]:
    config, pool = fleet.config, fleet.config.pools[name]
    offers = [offer for offer in fleet.offers.get(name, ()) if offer.market == market]
    if demand.kind == "service":  # On-demand is always open to it, as cover for spot.
        if market == "spot" and demand.market != "spot":
            raise _RefusedError("market", "a service uses spot only with `market: spot`")
    elif demand.market not in ("auto", market) and not demand.off_spot:
        # Work asks for spot to pay less, and a reservation is paid for.
        offers = [offer for offer in offers if offer.prepaid and not demand.probe]
        if not offers:
            raise _RefusedError("market", f"the workload asks for {demand.market}")
    fits = [
        OfferFit(offer, take, copies_per_node(take, offer.shape))
        for offer in offers
        if (take := demand.resources_on(offer.shape)) and bool(take.gpus) == bool(offer.shape.gpus)
    ]
    if not fits:
        wants_cpu_node = not any(wish.number for wish in demand.gpus)
        none = "no offer without GPUs" if wants_cpu_node else "no offer"
        detail = f"{none} holds {_needs(demand)}"
        listed = fleet.offers.get(name, ())
        raise _RefusedError("no-fit", with_missing_prices(detail, pool, listed, market))
    least = config.min_cpus_per_gpu if pool.min_cpus_per_gpu is None else pool.min_cpus_per_gpu
    kept = config.pools[config.engine_pool(name)].reserve.cpus
    fits = [
        it for it in fits if it.offer.shape.millicpus >= (least * it.offer.shape.gpus - kept) * 1000
    ]
    if not fits:
        raise _RefusedError("no-fit", f"the offers that fit have under {least:g} CPUs per GPU")
    fits = [it for it in fits if within_cap(config, it.offer, demand.nodes, 0, 0)]
    if not fits:
        raise _RefusedError("cap", "it needs more than the pool's whole cap")
    _check_quota(config, demand, min(fit.resources.gpus for fit in fits))
    return fits


def within_cap(config: Config, offer: Offer, nodes: int, gpus: int, cpu_nodes: int) -> bool:
    """Whether `nodes` more fit beside the `gpus` and `cpu_nodes` that the pool has rented."""
    pool = config.pools[offer.pool]
    if offer.shape.gpus:
        return gpus + nodes * offer.shape.gpus <= (pool.max_gpus or 0)
    return cpu_nodes + nodes <= pool.max_cpu_nodes


def _check_quota(config: Config, demand: SchedulingClass, gpus_per_node: int) -> None:
    team = config.teams.get(demand.team)
    if team is None or (quota := team.gpu_quota) is None:
        return
    if team.borrow and demand.checkpoints:
        others = (it for name, it in config.teams.items() if name != demand.team)
        quota += min(team.borrow, sum(it.most_lent for it in others))
    if gpus_per_node * demand.nodes > quota:
        raise _RefusedError("quota", f"it needs more than the team's whole quota of {quota} GPUs")


def _needs(demand: SchedulingClass) -> str:
    parts = [
        " or ".join(f"{wish} GPUs" for wish in demand.gpus if wish.number),
        demand.gpu_memory and f"{format_size(demand.gpu_memory)} a GPU",
        demand.cpus and f"{demand.cpus:g} CPUs",
        demand.sidecar_cpus and f"{demand.sidecar_cpus:g} CPUs for sidecars",
        demand.memory and f"{format_size(demand.memory)} of memory",
        demand.disk and f"{format_size(demand.disk)} of disk",
    ]
    each = ", ".join(part for part in parts if part) or "1 CPU"
    return f"{demand.nodes} nodes with {each}" if demand.nodes > 1 else each
