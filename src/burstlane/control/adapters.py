"""This module opens the engines and clouds that a config names."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from burstlane.clouds.access import NodeAccess
from burstlane.clouds.ceilings import with_ceilings
from burstlane.clouds.cloud import Cloud
from burstlane.clouds.registry import install_hint
from burstlane.control.shapes import less_reserve, usable
from burstlane.direct.engine import DirectEngine
from burstlane.engines.engine import Engine
from burstlane.engines.local import LocalEngine
from burstlane.model.config.config import Config
from burstlane.model.errors import InputError
from burstlane.model.fleet import Fleet, Offer
from burstlane.system.entry_points import find_entry_point

_CLOUDS_AT_ONCE = 8


@dataclass(frozen=True)
class Adapters:
    """These are one config's open engines and clouds, with the fleet that they reported."""

    fleet: Fleet
    engines: dict[str, Engine]  # by the pool whose engine it is: see Config.engine_pool
    clouds: dict[str, Cloud]  # by burst pool

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()
        for cloud in self.clouds.values():
            getattr(cloud, "close", lambda: None)()  # Only one that holds a connection has it.


def engine_of(config: Config, pool: str, home: Path, installation: str) -> Engine:
    """Return the engine that runs a pool's work. A burst pool's is built in."""
    settings = config.pools[pool]
    if settings.has_autoscaler:
        with _needing_its_extra(pool, settings.cloud or ""):
            from burstlane.managed.engine import ManagedEngine
        return ManagedEngine(pool, config, home, installation)
    if not settings.owned:
        kind = DirectEngine if settings.direct else LocalEngine
        return kind(pool, config, home, installation)
    engine: Engine = _adapter("engines", pool, config, home, installation)
    return engine


def engine_call_queue(config: Config, pool: str) -> str:
    """Return the queue in which calls to a pool's engine wait, apart from those to its cloud."""
    return pool if config.pools[pool].owned else f"{pool} (its nodes)"


def cloud_of(config: Config, pool: str, home: Path, installation: str) -> Cloud:
    cloud: Cloud = _adapter("clouds", pool, config, home, installation)
    return cloud


def offers_of(config: Config, pool: str, cloud: Cloud) -> tuple[Offer, ...]:
    """Return the cloud's offers, less what each node keeps back, and with any spot ceilings."""
    reserve = config.reserve_in(pool)
    offers = with_ceilings(cloud.offers()) if config.pools[pool].is_real_cloud else cloud.offers()
    return tuple(replace(offer, shape=less_reserve(offer.shape, reserve)) for offer in offers)


def connect(config: Config, home: Path, installation: str) -> Adapters:
    """Open every pool's adapters, and ask for the local nodes and the clouds' offers."""
    engines: dict[str, Engine] = {}
    clouds: dict[str, Cloud] = {}
    for name, pool in config.pools.items():
        if config.engine_pool(name) == name:
            engines[name] = engine_of(config, name, home, installation)
        if pool.cloud:
            clouds[name] = cloud_of(config, name, home, installation)
            if pool.direct and not isinstance(clouds[name], NodeAccess):
                raise InputError(
                    f"The cloud {pool.cloud} of pool {name!r} has no direct nodes. "
                    "Name the cluster that its nodes join, with `joins`."
                )
    # The loop asks the clusters, so that one that is down can't stop the server from starting.
    owned = {
        name: usable(engine.survey(()).nodes, config.owned_pool(name))
        for name, engine in engines.items()
        if config.pools[name].is_local
    }
    names = [node.id for nodes in owned.values() for node in nodes]
    if twice := {name for name in names if names.count(name) > 1}:
        raise InputError(f"Two pools have a node named {min(twice)!r}. Rename one of the pools.")
    with ThreadPoolExecutor(
        _CLOUDS_AT_ONCE
    ) as threads:  # One that is away takes seconds to say so.
        asked = {
            name: threads.submit(offers_of, config, name, cloud) for name, cloud in clouds.items()
        }
    offers = {name: answer.result() for name, answer in asked.items()}
    return Adapters(Fleet(config, owned, offers, installation), engines, clouds)


def _adapter(group: str, pool: str, config: Config, home: Path, installation: str) -> Any:
    """Load the pool's engine or cloud from its entry point."""
    name = config.pools[pool].engine or config.pools[pool].cloud or ""
    if not (entry_point := find_entry_point(f"burstlane.{group}", name)):
        raise InputError(f"Pool {pool} needs {name}, which is not installed. Install its package.")
    with _needing_its_extra(pool, name):
        return entry_point.load()(pool, config, home, installation)


@contextmanager
def _needing_its_extra(pool: str, extra: str) -> Iterator[None]:
    """Turn a module that is missing into an error that says how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        fix = install_hint(extra)
        raise InputError(f"Pool {pool!r} needs the module {error.name}. {fix}") from None
