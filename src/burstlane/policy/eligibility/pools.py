"""Works out which owned nodes and which offers a scheduling class is eligible for.

The answer depends only on the config and the fleet, so it is cached for each class. To refuse a
pool for a new reason, raise `_IneligibleError` in one of `_POOL_CHECKS`, or add a check there.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from burstlane.model.config.config import Config, Lane, Match, is_url
from burstlane.model.config.pools import CloudPool
from burstlane.model.fleet import Fleet, Market, Offer, Shape
from burstlane.model.providers.unpriced import with_missing_prices
from burstlane.model.reasons import Option, RefusalReason
from burstlane.model.tiers import OPEN
from burstlane.model.units import format_size
from burstlane.policy.eligibility.capacity import group_of
from burstlane.policy.eligibility.data_paths import data_path_refusal, is_copied_by_server
from burstlane.policy.eligibility.native_jobs import native_job_refusal, resources_on_offer
from burstlane.policy.eligibility.permissions import access_refusal
from burstlane.policy.eligibility.remote_data import inputs_fetched_in, misplaced_destination
from burstlane.policy.eligibility.residency import datasets_given, store_is_inside, tiers_of
from burstlane.policy.eligibility.scheduling_class import (
    Resources,
    SchedulingClass,
    copies_per_node,
)
from burstlane.policy.eligibility.sealed_reach import out_of_reach


class OwnedFit(NamedTuple):
    """A group of identical nodes in an owned pool that could run the work."""

    pool: str
    shape: Shape
    resources: Resources
    at_once: int
    """How many such tasks the group could run at the same time, if it were empty."""
    group: str
    """The key of the group's capacity index."""


class OfferFit(NamedTuple):
    """An offer whose nodes could run the work."""

    offer: Offer
    resources: Resources
    per_node: int
    """How many such members one node holds."""


@dataclass(slots=True)
class Eligibility:
    """Where the tasks of one scheduling class may run at all, and why not elsewhere."""

    lane: Lane
    tiers: tuple[str, ...]
    homes: list[OwnedFit] = field(default_factory=list)
    fits: list[OfferFit] = field(default_factory=list)
    refusals: list[Option] = field(default_factory=list)
    time_scale: float = 1
    """How much faster than real time the fastest sandbox among the offers plays."""
    given: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The datasets, or views of them, that the work gets in each pool that it may use."""

    @property
    def is_limited_by_tier(self) -> bool:
        """Return whether residency rules out any pool."""
        return any(option.reason == "residency" for option in self.refusals)


class _IneligibleError(Exception):
    """A pool, or one of its markets, is refused. `why` shows the code and the detail."""

    def __init__(self, reason: RefusalReason, detail: str) -> None:
        self.reason, self.detail = reason, detail


def eligibility_for(fleet: Fleet, scheduling_class: SchedulingClass) -> Eligibility:
    """Return the class's lane, and for every pool and market either its fits or a refusal."""
    config = fleet.config
    tiers = tiers_of(config, scheduling_class)
    lane = _lane_for(config, scheduling_class, tiers)
    if scheduling_class.traits.serves:  # Requests can't wait for home as a job does.
        lane = lane.model_copy(update={"max_wait": 0})
    eligibility = Eligibility(lane, tiers)
    preferred = [name for name in lane.pools if name in config.pools]
    for name in dict.fromkeys([*preferred, *config.pools]):
        given = datasets_given(config, scheduling_class, name)
        for market in _markets_of(fleet, name):
            try:
                for check in _POOL_CHECKS:
                    check(_PoolQuery(fleet, scheduling_class, lane, name, given))
                eligibility.given[name] = given
                if market == "owned":
                    eligibility.homes += _owned_fits(fleet, scheduling_class, name)
                else:
                    eligibility.fits += _offer_fits(fleet, scheduling_class, name, market)
            except _IneligibleError as refusal:
                option = Option(name, market, "refused", refusal.reason, refusal.detail)
                eligibility.refusals.append(option)
    scales = (config.burst_pool(fit.offer.pool).playback_speed for fit in eligibility.fits)
    eligibility.time_scale = max(scales, default=1)
    return eligibility


def _markets_of(fleet: Fleet, name: str) -> list[Market]:
    """Return the markets that `why` has a row for in this pool, spot first."""
    pool = fleet.config.pools[name]
    if pool.owned:
        return ["owned"]
    sold: set[Market] = {offer.market for offer in fleet.offers.get(name, ())}
    if isinstance(pool, CloudPool):  # A market with no price has to say so.
        sold.update(pool.markets)
    return sorted(sold or {"on-demand"}, reverse=True)


def _lane_for(config: Config, scheduling_class: SchedulingClass, tiers: tuple[str, ...]) -> Lane:
    """Return the first lane that matches. Work that matches none stays on owned pools."""
    if scheduling_class.probe:
        return Lane(name="doctor", pools=(scheduling_class.probe,))
    if not config.lanes:
        return Lane(name="default", pools=tuple(config.pools))
    datasets = scheduling_class.datasets or ()
    size = sum(config.datasets[name].size for name in datasets if name in config.datasets)
    size += sum(found.size for found in scheduling_class.inputs if not found.is_dataset)
    for lane in config.lanes:
        if _matches(lane.match, scheduling_class, tiers or (OPEN,), size):
            return lane
    owned = tuple(name for name, pool in config.pools.items() if pool.owned)
    return Lane(name="unmatched", pools=owned)


def _matches(
    match: Match, scheduling_class: SchedulingClass, tiers: tuple[str, ...], size: int
) -> bool:
    """Return whether work with these tiers, and datasets of this total size, meets a `match`."""
    for key in ("team", "kind", "type", "stage", "latency"):
        wanted = getattr(match, key)
        if wanted is not None and getattr(scheduling_class, key) not in wanted:
            return False
    return (
        (match.tier is None or any(tier in match.tier for tier in tiers))
        and (match.min_dataset_size is None or size >= match.min_dataset_size)
        and (match.max_dataset_size is None or size <= match.max_dataset_size)
    )


# Whether the work may use a pool at all.


class _PoolQuery(NamedTuple):
    """What a check is asked: whether this class, in this lane, may use the pool called `name`."""

    fleet: Fleet
    scheduling_class: SchedulingClass
    lane: Lane
    name: str
    given: tuple[str, ...]
    """The datasets, or views of them, that the work would get there."""


def _check_residency(query: _PoolQuery) -> None:
    """The pool, the server and the buckets that its files pass through must be in every tier."""
    config, name = query.fleet.config, query.name
    pool, tiers = config.pools[name], tiers_of(config, query.scheduling_class, query.given)
    if broken := config.tiers_broken(tiers, name):
        where = f"in {pool.country}" if pool.country else "with no `country`"
        premises = "on-prem" if pool.on_prem else "not on-prem"
        raise _IneligibleError(
            "residency", f"outside tier {', '.join(broken)}: {where}, {premises}"
        )
    for tier in tiers:
        if not store_is_inside(config, tier, name):
            fix = "" if config.server else "; if it is not, give it a `server.country`"
            raise _IneligibleError(
                "residency", f"the server keeps its files, outside tier {tier}{fix}"
            )
    if problem := misplaced_destination(config, query.scheduling_class.destination, tiers):
        raise _IneligibleError("residency", problem)
    if tiers and (problem := data_path_refusal(query.fleet, tiers, name)):
        raise _IneligibleError("residency", problem)


def _check_latency(query: _PoolQuery) -> None:
    """Critical work stays on owned pools, and sensitive work stays in home's country."""
    config, latency = query.fleet.config, query.scheduling_class.latency
    pool = config.pools[query.name]
    if latency == "critical" and not pool.owned:
        raise _IneligibleError("latency", "latency-critical work never bursts")
    if latency == "sensitive":
        # Home is the lane's first owned pool, or else the one that this pool belongs to.
        owned = (name for name in query.lane.pools if config.pools[name].owned)
        country = config.pools[next(owned, config.home_of(query.name))].country
        if pool.country != country or (country is None and not pool.owned):
            raise _IneligibleError("latency", f"not in home's country ({country or 'not set'})")


def _check_lane(query: _PoolQuery) -> None:
    if query.name not in query.lane.pools:
        raise _IneligibleError("lane", f"lane {query.lane.name!r} does not include this pool")


def _check_access(query: _PoolQuery) -> None:
    config = query.fleet.config
    if problem := access_refusal(config, query.scheduling_class, query.name, query.given):
        raise _IneligibleError("access", problem)


def _check_replica_role(query: _PoolQuery) -> None:
    is_owned = query.fleet.config.pools[query.name].owned
    if query.scheduling_class.baseline and not is_owned:
        raise _IneligibleError("baseline", "the baseline stays on owned capacity")
    if query.scheduling_class.rented_only and is_owned:
        raise _IneligibleError("transfer", "this replica is to be ready in a burst pool")


def _check_links(query: _PoolQuery) -> None:
    """The work's declared I/O has to fit in what each link has for batch work, even when idle."""
    config = query.fleet.config
    for link, rate in query.scheduling_class.io:
        is_on_link = link in config.links and query.name in config.pools_on(link)
        if is_on_link and rate > config.links[link].for_batch:
            needs, has = format_size(rate), format_size(config.links[link].for_batch)
            raise _IneligibleError(
                "link", f"needs {needs}/s of link {link}; batch work may have {has}/s"
            )


def _check_adopted_job(query: _PoolQuery) -> None:
    if refusal := native_job_refusal(query.fleet.config, query.scheduling_class, query.name):
        raise _IneligibleError(*refusal)


def _check_environment(query: _PoolQuery) -> None:
    """The pool's nodes must have the network, the mounts and the runtime that the work needs."""
    config, scheduling_class, name = query.fleet.config, query.scheduling_class, query.name
    pool = config.pools[name]
    if scheduling_class.queue_on_server and pool.linked:
        raise _IneligibleError(
            "no-fit",
            "its nodes can't reach a queue on the server's loopback; give the queue an "
            "address that nodes reach",
        )
    if missing := [path for path in scheduling_class.paths if not pool.sees(path)]:
        raise _IneligibleError("no-fit", f"{missing[0]} is not among the pool's `mounts`")
    if scheduling_class.image and config.runs_on_server(name):
        raise _IneligibleError("no-fit", "the local engine runs no images; remove `image`")


def _check_datasets(query: _PoolQuery) -> None:
    """Every dataset must be able to reach the pool, within the lane's `max_transfer`."""
    config, name, limit = query.fleet.config, query.name, query.lane.max_transfer
    # On a cluster the job's own supervisor copies data, as the job's user.
    for dataset in () if config.runs_on_server(name) else query.given:
        copies = config.datasets[dataset].copies
        if not copies or name in copies or config.datasets[dataset].url:
            continue
        if query.scheduling_class.adopted_in:
            problem = f"{dataset} has no copy here, and adopted jobs get none"
            raise _IneligibleError("transfer", problem)
        if not sources_of(config, dataset, name):
            raise _IneligibleError("transfer", f"no copy of {dataset} is among the pool's `mounts`")
    travelling = (dataset for dataset in query.given if must_travel(config, dataset, name))
    size = sum(config.datasets[dataset].size for dataset in travelling)
    if not config.pools[name].owned:
        fetched = inputs_fetched_in(config, query.scheduling_class.inputs, name, query.given)
        size += sum(found.size for found in fetched)
    if limit is not None and size > limit:
        problem = f"{format_size(size)} to move; the lane allows {format_size(limit)}"
        raise _IneligibleError("transfer", problem)


def _check_seal(query: _PoolQuery) -> None:
    """A node that is sealed for the work must still reach its inputs and its outputs' bucket."""
    config, scheduling_class = query.fleet.config, query.scheduling_class
    fetched = inputs_fetched_in(config, scheduling_class.inputs, query.name, query.given)
    places = [*filter(None, [*(found.place for found in fetched), scheduling_class.destination])]
    is_sealed = places and tiers_of(config, scheduling_class)
    if is_sealed and (problem := out_of_reach(config, query.name, places)):
        raise _IneligibleError("transfer", problem)


# The first check that fails gives the reason, so residency comes first.
_POOL_CHECKS = (
    _check_residency,
    _check_latency,
    _check_lane,
    _check_access,
    _check_replica_role,
    _check_links,
    _check_adopted_job,
    _check_environment,
    _check_datasets,
    _check_seal,
)


def sources_of(config: Config, dataset: str, pool: str) -> list[str]:
    """Return the pools whose copy of the dataset can be read from `pool`."""
    copies, in_place = config.datasets[dataset].copies, config.datasets[dataset].in_place
    sees_all = (is_copied_by_server(config, pool) and not in_place) or config.runs_on_server(pool)
    return [
        source
        for source, path in copies.items()
        # Nothing is copied from a URL, but a job may read one in place from anywhere.
        if (in_place if is_url(path) else sees_all or config.pools[pool].sees(path))
    ]


def must_travel(config: Config, dataset: str, pool: str) -> bool:
    """Return whether the pool needs a copy. A dataset that lists none is taken to be at home."""
    if config.datasets[dataset].url:  # Nodes fetch it themselves, as they do an input.
        return False
    copies = config.datasets[dataset].copies
    return pool not in copies if copies else not config.pools[pool].owned


# Which of a pool's nodes or offers are large enough.


def _owned_fits(fleet: Fleet, scheduling_class: SchedulingClass, name: str) -> list[OwnedFit]:
    """Return the pool's groups of identical nodes that could hold the task, or raise."""
    shapes, homes = Counter(node.shape for node in fleet.owned.get(name, ())), []
    for shape, count in shapes.items():
        if count >= scheduling_class.nodes and (resources := scheduling_class.resources_on(shape)):
            at_once = count * copies_per_node(resources, shape) // scheduling_class.nodes
            homes.append(OwnedFit(name, shape, resources, at_once, group_of(name, shape)))
    if name not in fleet.owned and name in fleet.away:
        raise _IneligibleError("no-capacity", f"its nodes are not known: {fleet.away[name]}")
    if not homes:
        has = "; ".join(f"{count} x ({shape})" for shape, count in shapes.items()) or "no nodes"
        raise _IneligibleError("no-fit", f"needs {_needs(scheduling_class)}; the pool has {has}")
    _check_quota(fleet.config, scheduling_class, min(home.resources.gpus for home in homes))
    return homes


def _offer_fits(
    fleet: Fleet, scheduling_class: SchedulingClass, name: str, market: Market
) -> list[OfferFit]:
    """Return the pool's offers on this market that could hold the task, or raise."""
    config, pool = fleet.config, fleet.config.pools[name]

    # 1. Keep those that are large enough. Work without GPUs never rents a node that has some.
    fits = [
        OfferFit(offer, resources, copies_per_node(resources, offer.shape))
        for offer in _offers_on_market(fleet, scheduling_class, name, market)
        if (resources := resources_on_offer(scheduling_class, offer.shape))
        and bool(resources.gpus) == bool(offer.shape.gpus)
    ]
    if not fits:
        wants_gpus = any(choice.number for choice in scheduling_class.gpus)
        nothing = "no offer" if wants_gpus else "no offer without GPUs"
        detail = f"{nothing} holds {_needs(scheduling_class)}"
        if (native := scheduling_class.rented_needs) and native.gpus:
            detail += f", where a GPU is {' or '.join(map(str, native.gpus))}"
        listed = fleet.offers.get(name, ())
        raise _IneligibleError("no-fit", with_missing_prices(detail, pool, listed, market))

    # 2. Keep those with enough CPUs to feed their GPUs, counting the CPUs that the engine keeps.
    least = config.min_cpus_per_gpu_in(name)
    kept = config.reserve_in(name).cpus
    fits = [
        fit
        for fit in fits
        if fit.offer.shape.millicpus >= (least * fit.offer.shape.gpus - kept) * 1000
    ]
    if not fits:
        raise _IneligibleError("no-fit", f"the offers that fit have under {least:g} CPUs per GPU")

    # 3. Keep those that the cap and the quota would allow if nothing else were running.
    fits = [fit for fit in fits if within_cap(config, fit.offer, scheduling_class.nodes, 0, 0)]
    if not fits:
        raise _IneligibleError("cap", "it needs more than the pool's whole cap")
    _check_quota(config, scheduling_class, min(fit.resources.gpus for fit in fits))
    return fits


def _offers_on_market(
    fleet: Fleet, scheduling_class: SchedulingClass, name: str, market: Market
) -> list[Offer]:
    """Return the pool's offers on this market, or raise if the workload's `market` forbids it."""
    offers = [offer for offer in fleet.offers.get(name, ()) if offer.market == market]
    wanted = scheduling_class.market
    if scheduling_class.traits.serves:  # On-demand is always open to it, as cover for spot.
        if market == "spot" and wanted != "spot":
            raise _IneligibleError("market", "a service uses spot only with `market: spot`")
    elif wanted not in ("auto", market) and not scheduling_class.off_spot:
        # Work asks for spot to pay less, and a reservation is paid for.
        offers = [offer for offer in offers if offer.prepaid and not scheduling_class.probe]
        if not offers:
            raise _IneligibleError("market", f"the workload asks for {wanted}")
    return offers


def within_cap(config: Config, offer: Offer, nodes: int, gpus: int, cpu_nodes: int) -> bool:
    """Return whether `nodes` more fit beside the `gpus` and `cpu_nodes` that the pool rents."""
    pool = config.burst_pool(offer.pool)
    if offer.shape.gpus:
        return gpus + nodes * offer.shape.gpus <= pool.max_gpus
    return cpu_nodes + nodes <= pool.max_cpu_nodes


def _check_quota(config: Config, scheduling_class: SchedulingClass, gpus_per_node: int) -> None:
    """Refuse a task that is larger than its team's quota and all that the team could borrow."""
    team = config.teams.get(scheduling_class.team)
    if team is None or (quota := team.gpu_quota) is None:
        return
    if team.borrow and scheduling_class.checkpoints:
        lenders = (other for name, other in config.teams.items() if name != scheduling_class.team)
        quota += min(team.borrow, sum(lender.most_lent for lender in lenders))
    if gpus_per_node * scheduling_class.nodes > quota:
        raise _IneligibleError(
            "quota", f"it needs more than the team's whole quota of {quota} GPUs"
        )


def _needs(task: SchedulingClass) -> str:
    """Put what a task of this class needs into words, for a refusal."""
    parts = [
        " or ".join(f"{choice} GPUs" for choice in task.gpus if choice.number),
        task.gpu_memory and f"{format_size(task.gpu_memory)} a GPU",
        task.cpus and f"{task.cpus:g} CPUs",
        task.sidecar_cpus and f"{task.sidecar_cpus:g} CPUs for sidecars",
        task.memory and f"{format_size(task.memory)} of memory",
        task.disk and f"{format_size(task.disk)} of disk",
    ]
    each = ", ".join(part for part in parts if part) or "1 CPU"
    return f"{task.nodes} nodes with {each}" if task.nodes > 1 else each
