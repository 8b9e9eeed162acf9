"""This module finds the descriptors of the installed providers: the built-in ones, and those of
plug-ins.

A plug-in registers its `Cloud` class under the entry point group `burstlane.clouds`. That class's
attribute `pool_type` is its class of pool, whose `provider` is its descriptor. The built-in
descriptors are in the model, so reading them imports no SDK.
"""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points

from burstlane.model.config.pools import BurstPool, CloudPool
from burstlane.model.errors import InputError
from burstlane.model.providers.built_in import BUILT_IN_CLOUDS
from burstlane.model.providers.provider import Provider


def pool_type_of(cloud: str) -> type[BurstPool]:
    """Return the cloud's class of pool. It is `CloudPool` if no installed package describes it.

    Raises InputError if the cloud's package is installed but can't be used.
    """
    if cloud in BUILT_IN_CLOUDS:
        return BUILT_IN_CLOUDS[cloud]
    if (entry_point := _plug_ins().get(cloud)) is None:
        return CloudPool
    try:
        pool_type = getattr(entry_point.load(), "pool_type", CloudPool)
    except ImportError as error:
        raise InputError(
            f"The package of the cloud {cloud} can't be imported: {error}. Install it again."
        ) from None
    is_pool_type = isinstance(pool_type, type) and issubclass(pool_type, CloudPool)
    if not is_pool_type or (pool_type is not CloudPool and pool_type.provider.name != cloud):
        raise InputError(
            f"The `pool_type` of {entry_point.value} has to be a subclass of CloudPool whose "
            f"`provider` is named {cloud!r}. Tell the package's authors."
        )
    return pool_type


def provider_of(cloud: str) -> Provider:
    """Return the cloud's descriptor. An unknown or broken cloud gets one that states nothing."""
    try:
        return pool_type_of(cloud).provider
    except InputError:
        # Reading a config that uses the cloud reports this. Nothing else has to fail for it.
        return CloudPool.provider


def real_providers() -> dict[str, Provider]:
    """Return the descriptor of every installed real cloud that has one, by name."""
    providers = map(provider_of, [*BUILT_IN_CLOUDS, *_plug_ins()])
    return {provider.name: provider for provider in providers if provider.name and provider.is_real}


def country_of(cloud: str, region: str) -> str | None:
    """Return the region's country, or None if it is unknown, which only the tier `open` allows."""
    return provider_of(cloud).regions.get(region)


def install_hint(extra: str) -> str:
    """Return the sentence that says how to install a built-in provider's or engine's SDK."""
    return f"In burstlane's source folder, run `pip install '.[{extra}]'`."


@cache
def _plug_ins() -> Mapping[str, EntryPoint]:
    return {
        entry_point.name: entry_point
        for entry_point in entry_points(group="burstlane.clouds")
        if entry_point.name not in BUILT_IN_CLOUDS
    }
