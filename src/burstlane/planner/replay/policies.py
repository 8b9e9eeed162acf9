"""Writes an option as a `burstlane.yaml`. Replay runs that, and `--write-config` saves it."""

import math
import re
from typing import Any, NamedTuple, get_args

from burstlane.model.config.config import DEFAULT_TEAM
from burstlane.model.gpus import named_gpus
from burstlane.model.tiers import OPEN
from burstlane.model.workload.spec import WorkType
from burstlane.planner.assumptions import Assumptions, Profile
from burstlane.planner.options import FleetOption
from burstlane.planner.settings import MAX_GPUS
from burstlane.planner.work import EVERYONE, JobColumns

HOME, CLOUD = "home", "cloud"
CPUS_PER_GPU = 8

_WORK_TYPES = get_args(get_args(WorkType)[0])


class Identity(NamedTuple):
    """The team and type that a group's workloads are submitted with."""

    name: str  # It is valid in a config.
    team: str
    type: str | None = None


def identities(work: JobColumns, given: Assumptions) -> list[Identity]:
    names = _valid_names(
        [DEFAULT_TEAM if group.name == EVERYONE else group.name for group in work.groups]
    )
    if given.by == "type" and all(name in _WORK_TYPES for name in names):
        return [Identity(name, DEFAULT_TEAM, name) for name in names]
    return [Identity(name, name) for name in names]


def policy_for(option: FleetOption, work: JobColumns, given: Assumptions) -> dict[str, Any]:
    """Return the config for an option.

    The owned pool is rounded up to whole nodes, which is all that a config can say.
    """
    per_node = min(given.gpus_per_node, option.owned)
    home = {
        "engine": "local",
        "country": given.country,
        "on_prem": True,
        "nodes": math.ceil(option.owned / per_node) if per_node else 1,
        "gpus": _gpus(given, per_node),
        "gpu_hour_cost": round(given.owned_price, 6),
    }
    pools = {HOME: _stated(home)}
    if option.market:
        pools[CLOUD] = cloud_pool(given, spot=option.market == "spot")
    who = identities(work, given)
    teams: dict[str, dict[str, Any]] = {identity.team: {} for identity in who}
    datasets = {}
    for identity, group in zip(who, work.groups, strict=True):
        profile = group.profile
        if profile.tier and not identity.type:
            teams[identity.team]["default_tier"] = profile.tier
        if profile.data_size:
            holders = pools if profile.cloud_copy else [HOME]
            datasets[identity.name] = {
                "tier": profile.tier or OPEN,
                "size": f"{profile.data_size / 1e9:f}".rstrip("0").rstrip(".") + "GB",
                "copies": dict.fromkeys(holders, f"/data/{identity.name}"),
            }
    lanes = _lanes(option, work, given, who) if option.market else None
    return _stated(
        {
            "currency": given.currency,
            "pools": pools,
            "lanes": lanes,
            "datasets": datasets or None,
            "teams": teams,
            # A history does not say what its teams' shares were, so the oldest goes first.
            "fair_share": False if len(teams) > 1 else None,
        }
    )


def cloud_pool(given: Assumptions, *, spot: bool) -> dict[str, Any]:
    """Return a sandbox pool with nodes of 1, 2, 4... GPUs, all at the assumed price for each."""
    sizes = sorted({2**power for power in range(given.gpus_per_node.bit_length())})
    offers = [
        {
            "type": f"gpu-{size}",
            "gpus": _gpus(given, size),
            "cpus": size * CPUS_PER_GPU,
            "on_demand": round(size * round(given.on_demand_price, 6), 6),
            "spot": round(size * round(given.spot_price, 6), 6) if spot else None,
        }
        for size in dict.fromkeys([*sizes, given.gpus_per_node])
    ]
    pool = {
        "cloud": "sandbox",
        "joins": HOME,
        "country": given.cloud_country,
        "max_gpus": MAX_GPUS if given.max_gpus is None else given.max_gpus,
        "boot_time": _duration(given.boot_time),
        "idle_timeout": _duration(given.idle_timeout),
        "bandwidth": f"{given.bandwidth / 125e3:f}".rstrip("0").rstrip(".") + "Mbit/s",
        "egress_per_gb": round(given.egress_price, 6),
        "interruption_rate": given.interruption_rate if spot else None,
        "offers": [_stated(offer) for offer in offers],
    }
    return _stated(pool)


class _Patience(NamedTuple):
    """How long a lane's work may wait for home, and what an hour of that is worth."""

    max_wait_s: float
    delay_cost: float | None


def _patience(option: FleetOption, profile: Profile, given: Assumptions) -> _Patience:
    if option.max_wait_s is None:
        price = profile.delay_cost or option.delay_cost
        return _Patience(profile.max_wait, price if profile.max_wait else None)
    # A group with a limit of its own keeps to it under any fixed wait.
    limit_s = math.inf if profile.max_wait == given.profile.max_wait else profile.max_wait
    return _Patience(min(option.max_wait_s, limit_s), None)


def _lanes(
    option: FleetOption, work: JobColumns, given: Assumptions, who: list[Identity]
) -> list[dict[str, Any]]:
    """Return a lane for each limit and price of waiting, and one for the groups that stay home.

    The bursting lane with the most groups comes last, and catches all the rest.
    """
    # The groups that stay home are under None.
    members: dict[_Patience | None, list[str]] = {}
    for position, group in enumerate(work.groups):
        own = None if position in option.kept_home else _patience(option, group.profile, given)
        members.setdefault(own, []).append(who[position].name)
    order = sorted(members, key=lambda own: (own is not None, len(members[own])))
    key, pools = "type" if who[0].type else "team", [CLOUD] if option.cloud_only else [HOME, CLOUD]
    lanes: list[dict[str, Any]] = []
    for patience in order:
        names = members[patience]
        if patience is None:
            lanes.append({"name": "stay-home", "match": {key: names}, "pools": [HOME]})
            continue
        own_lane = {"name": f"burst-{names[0]}"[:63].rstrip("._-"), "match": {key: names}}
        lane: dict[str, Any] = {"name": "burst"} if patience == order[-1] else own_lane
        lane |= {"pools": pools, "delay_cost": patience.delay_cost}
        lanes.append(_stated(lane | {"max_wait": _duration(patience.max_wait_s)}))
    return lanes


def _valid_names(names: list[str]) -> list[str]:
    """Return each name as near to itself as a config allows, and unlike the others."""
    valid, taken = [], set()
    for position, name in enumerate(names):
        tidy = re.sub(r"[^A-Za-z0-9._-]+", "-", name).strip("._-")[:54] or "team"
        while (spelling := re.sub(r"\W", "_", tidy.upper())) in taken:
            tidy += f"-{position + 1}"
        taken.add(spelling)
        valid.append(tidy)
    return valid


def _gpus(given: Assumptions, number: int) -> str:
    return str(named_gpus(given.gpu, number)) if number else "0"


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("m", 60)):
        if seconds and seconds % size == 0:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.10g}s"


def _stated(section: dict[str, Any]) -> dict[str, Any]:
    """Return the section without the keys that have no value."""
    return {key: value for key, value in section.items() if value is not None}
