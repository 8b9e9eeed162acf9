"""Sizes a config's owned pools for a replay, which can't ask a cluster what it has."""

import math

from burstlane.model.config.config import Config
from burstlane.model.config.pools import LocalPool, OwnedPool
from burstlane.model.errors import InputError
from burstlane.model.gpus import named_gpus


def stated_gpus(pool: OwnedPool) -> int | None:
    """Return a pool's GPUs, or None if it leaves them for the server to find."""
    if isinstance(pool, LocalPool) and pool.gpus is not None:
        return pool.nodes * pool.gpus.number
    return None


def owned_gpus(config: Config, fleet: int | None) -> dict[str, int]:
    """Return each owned pool's GPUs. Those that state none share the rest of `fleet` evenly."""
    stated = {name: stated_gpus(pool) for name, pool in config.pools_of(OwnedPool).items()}
    unsized = [name for name, gpus in stated.items() if gpus is None]
    if unsized and fleet is None:
        raise InputError(f"Pool {unsized[0]!r} does not say how many GPUs it has. Give --fleet.")
    rest = max((fleet or 0) - sum(gpus or 0 for gpus in stated.values()), 0)
    shares = {name: (rest + position) // len(unsized) for position, name in enumerate(unsized)}
    return {name: shares[name] if gpus is None else gpus for name, gpus in stated.items()}


def as_local(pool: OwnedPool, gpus: int, model: str, gpus_per_node: int) -> LocalPool:
    """Return the pool as one whose nodes burstlane fills by itself, with that many GPUs."""
    if isinstance(pool, LocalPool) and pool.gpus is not None:
        return pool
    each = max(min(gpus_per_node, gpus), 1)
    keys = {key: getattr(pool, key) for key in OwnedPool.model_fields}
    keys |= {"engine": "local", "gpus": named_gpus(model, each), "nodes": math.ceil(gpus / each)}
    return LocalPool.model_construct(**keys)
