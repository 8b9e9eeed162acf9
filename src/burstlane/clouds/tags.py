"""This module defines the tags on everything that is rented.

With them alone a machine can be costed and recovered.
"""

import math
from collections.abc import Mapping

from burstlane.clouds.cloud import ANY_INSTALLATION, Launch, Machine
from burstlane.model.events import NodeEnd
from burstlane.model.wire.nodes import BootSpec

# Lower case and hyphens, which all three clouds accept in a key.
PREFIX = "burstlane-"
INSTALLATION = "burstlane-installation"
POOL = "burstlane-pool"
NODE = "burstlane-node"
PRICE = "burstlane-price"  # millionths of the installation's currency per hour
LEASE_END = "burstlane-lease-end"  # whole seconds since 1970

# These keep their plain names, by which a cloud's cost reports are grouped.
_PLAIN = ("environment", "workload_type", "team", "job")


def cloud_tags(launch: Launch, boot: BootSpec, extra: Mapping[str, str]) -> dict[str, str]:
    """Return one node's tags, with the operator's `extra`.

    Each cloud fits them to its own rules.
    """
    given = {_cloud_key(key): value for key, value in launch.tags.items()}
    ours = {POOL: launch.offer.pool, NODE: boot["node"], PRICE: str(launch.offer.price)}
    return {**extra, **given, **ours, LEASE_END: lease_value(boot["lease_end"])}


def lease_value(lease_end: float) -> str:
    return str(math.ceil(lease_end))


def is_ours(tags: Mapping[str, str], pool: str, installation: str) -> bool:
    if not tags.get(INSTALLATION) or not tags.get(NODE) or tags.get(POOL) != pool:
        return False
    return installation in (ANY_INSTALLATION, tags[INSTALLATION])


def machine_of(
    machine_id: str,
    tags: Mapping[str, str],
    started_at: float,
    ended_at: float | None = None,
    end_reason: NodeEnd | None = None,
    *,
    stopped: bool = False,
) -> Machine:
    """Build a machine from the tags that `cloud_tags` made. A mangled lease reads as over."""
    plain = {key: tags[key] for key in _PLAIN if key in tags}
    plain |= {
        key.removeprefix(PREFIX).replace("-", "_"): value
        for key, value in tags.items()
        if key.startswith(PREFIX)
    }
    times = (started_at, ended_at, end_reason, _number(tags.get(LEASE_END)))
    return Machine(machine_id, tags[NODE], plain, _number(tags.get(PRICE)), *times, stopped)


def _cloud_key(key: str) -> str:
    return key if key in _PLAIN else PREFIX + key.replace("_", "-")


def _number(text: str | None) -> int:
    return int(text) if text and text.isascii() and text.isdigit() else 0
