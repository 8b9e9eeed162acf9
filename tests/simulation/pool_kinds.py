"""This module turns some of a seed's burst pools into direct ones, or into managed clusters.

A scenario describes each pool as a sandbox, whose market the simulated cloud plays in any case.
"""

import random

from burstlane.clouds.cloud import CloudPool, Provider
from burstlane.model.config.config import Config

JOINED, DIRECT, MANAGED = "joined", "direct", "managed"
_REGIONS = {"GB": "london", "FR": "paris", "US": "ohio"}
_SANDBOX_KEYS = ("cloud", "joins", "offers", "boot_command", "kill_command")


class DirectPool(CloudPool):
    """A pool of direct nodes, on a cloud that bills by the second."""

    provider = Provider(name="simulated", regions={name: at for at, name in _REGIONS.items()})


def draw_kinds(seed, given):
    """Return each burst pool's kind, and take out of `given` what only a sandbox can play."""
    draw = random.Random(f"kinds {seed}")
    pools = {name: pool for name, pool in given["pools"].items() if "cloud" in pool}
    kinds = {name: draw.choice([JOINED, JOINED, DIRECT, MANAGED]) for name in pools}
    for name, pool in pools.items():
        for offer in pool["offers"] if kinds[name] != JOINED else ():
            offer.pop("spot_prices", None)
    return kinds


def config_of(given, kinds):
    pools = {name: _as_kind(pool, kinds.get(name)) for name, pool in given["pools"].items()}
    context = {"clouds": {"simulated": DirectPool}}
    return Config.model_validate(given | {"pools": pools}, context=context)


def _as_kind(sandbox, kind):
    if kind not in (DIRECT, MANAGED):
        return sandbox
    pool = {key: value for key, value in sandbox.items() if key not in _SANDBOX_KEYS}
    pool["region"] = _REGIONS[pool["country"]]
    if kind == DIRECT:
        return pool | {"cloud": "simulated"}
    offers = [
        {key: value for key, value in offer.items() if key != "disk_price"}
        for offer in sandbox["offers"]
    ]
    return pool | {
        "cloud": "kubernetes",
        "preset": "custom",
        "offers": offers,
        "node_labels": {"spot": {"spot": "true"}},
        "kubernetes": {"context": "simulated", "supervisor_image": "burstlane"},
    }
