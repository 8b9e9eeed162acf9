"""Builds the fleet, the markets and the workloads with which one option is replayed."""

from dataclasses import dataclass
from typing import Any

from burstlane.clouds.sandbox.market import SandboxMarket
from burstlane.clouds.sandbox.trace import read_trace
from burstlane.model.config.config import DEFAULT_TEAM, Config
from burstlane.model.config.pools import BurstPool, LocalPool
from burstlane.model.errors import InputError
from burstlane.model.fleet import Fleet, OwnedNode, Shape
from burstlane.model.providers.sandbox import SandboxPool
from burstlane.model.units import GB, MAX_DURATION_S
from burstlane.model.workload.spec import WorkloadSpec
from burstlane.planner.assumptions import Assumptions
from burstlane.planner.options import FleetOption
from burstlane.planner.owned_pools import as_local, owned_gpus
from burstlane.planner.rates import checkpointing
from burstlane.planner.replay.policies import CPUS_PER_GPU, HOME, cloud_pool, identities, policy_for
from burstlane.planner.work import JobColumns

_MEMORY_PER_GPU, _DISK = 64 * GB, 1000 * GB
_GRACE_S = 30


@dataclass(frozen=True)
class Scenario:
    """Everything that differs between the replays of two options."""

    fleet: Fleet
    markets: dict[str, SandboxMarket]
    specs: list[WorkloadSpec]  # There is one for each group, without its jobs' sizes.


def scenario_for(option: FleetOption, work: JobColumns, given: Assumptions) -> Scenario:
    """Build an option's scenario, from the user's own config if the option has one."""
    config = option.config or Config.model_validate(policy_for(option, work, given))
    config = _enforced(config)
    # With no budget a lease is always renewed, so a long one gives the same bill much sooner.
    unlimited = all(team.budget is None for team in config.teams.values())
    pools, markets = dict(config.pools), {}
    sizes = owned_gpus(config, given.fleet) if option.config else {HOME: option.owned}
    owned_nodes = {}
    for name, pool in config.pools.items():
        if pool.owned:
            pools[name] = local = as_local(pool, sizes[name], given.gpu, given.gpus_per_node)
            owned_nodes[name] = _owned_nodes(name, local, sizes[name])
            continue
        played = _as_replayed(pool, given, long_leases=unlimited)
        trace = read_trace(played.spot_trace.path) if played.spot_trace else given.trace
        markets[name] = SandboxMarket(name, played, trace, epoch=work.window[0])
        # A real cloud's pool keeps its class, so that its provider's charges still apply.
        timing = {"lease": played.lease, "boot_time": played.boot_time, "zones": played.zones}
        pools[name] = pool.model_copy(update=timing) if pool.is_real_cloud else played
    fleet = Fleet(
        config.model_copy(update={"pools": pools}),
        owned_nodes,
        {name: market.offers() for name, market in markets.items()},
    )
    return Scenario(fleet, markets, _specs(option, config, work, given))


def _enforced(config: Config) -> Config:
    """Return the config with every team's work placed, as it will be once the trial is over."""
    teams = {name: team.model_copy(update={"mode": None}) for name, team in config.teams.items()}
    return config.model_copy(update={"mode": "enforce", "teams": teams})


def _as_replayed(pool: BurstPool, given: Assumptions, *, long_leases: bool) -> SandboxPool:
    """Return a burst pool as the sandbox's market plays it, in real time and with real reclaims."""
    changes: dict[str, Any] = {"time_scale": 1}
    if long_leases:
        changes["lease"] = MAX_DURATION_S
    if not isinstance(pool, SandboxPool):
        # A real cloud's offers come from its API, so the assumed prices stand in.
        assumed = SandboxPool.model_validate(cloud_pool(given, spot=True))
        changes |= {"offers": assumed.offers, "boot_time": given.boot_time}
        common = {key: getattr(pool, key) for key in BurstPool.model_fields}
        pool = SandboxPool.model_construct(**common)
    if "seed" not in pool.model_fields_set:
        changes["seed"] = given.seed
    if given.trace and not pool.spot_trace:
        changes["zones"] = given.trace_zones
    elif not pool.spot_trace:
        changes["reclaim_rate"] = pool.reclaim_rate or pool.interruption_rate
    return pool.model_copy(update=changes)


def _owned_nodes(name: str, pool: LocalPool, total: int) -> tuple[OwnedNode, ...]:
    """Return an owned pool's nodes. Their `total` of GPUs may leave the last one short."""
    assert pool.gpus is not None
    each, nodes = pool.gpus.number, []
    for first in range(0, total, each or 1):
        gpus = pool.gpus._replace(number=min(each, total - first))
        cpus, memory = gpus.number * CPUS_PER_GPU, gpus.number * _MEMORY_PER_GPU
        shape = Shape.of(gpus, pool.gpu_memory, cpus, memory, _DISK)
        nodes.append(OwnedNode(f"{name}-{first // each}", shape, tuple(range(gpus.number))))
    return tuple(nodes)


def _specs(
    option: FleetOption, config: Config, work: JobColumns, given: Assumptions
) -> list[WorkloadSpec]:
    """Return a workload spec for each group, without the size that each job has of its own."""
    specs = []
    for identity, group, what_if in zip(
        identities(work, given), work.groups, checkpointing(work), strict=True
    ):
        profile = group.profile
        own_data = [identity.name] if profile.data_size and not option.config else []
        checkpoints = what_if if option.market == "spot" else profile.checkpoint
        spec = {
            "run": "replayed",
            "team": _team_in(config, identity.team),
            "type": identity.type,
            "latency": profile.latency,
            "tier": profile.tier,
            # Under the user's own policy, work that states no tier gets the default, as it would.
            "datasets": None if option.config and not profile.tier else own_data,
            "output_size": f"{profile.output_size or 0}B",
            "checkpoint": "auto" if checkpoints else "none",
            "grace": given.checkpoint_time + _GRACE_S if checkpoints else None,
        }
        specs.append(WorkloadSpec.model_validate(spec))
    return specs


def _team_in(config: Config, team: str) -> str:
    """Return the team in the config that a history's team stands for."""
    names = config.team_names
    if team in names:
        return team
    if len(names) == 1 or DEFAULT_TEAM in names:
        return DEFAULT_TEAM if DEFAULT_TEAM in names else next(iter(names))
    raise InputError(
        f"The history has work of {team!r}, which is not a team in the config. Add it to `teams`, "
        f"or add a team named `{DEFAULT_TEAM}` for all the others."
    )
