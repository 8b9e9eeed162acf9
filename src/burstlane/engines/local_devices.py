"""This module shares this machine's GPUs among the local pools, so that each has its own."""

from itertools import count, islice

from burstlane.model.config.config import Config
from burstlane.model.config.pools import LocalPool
from burstlane.model.errors import InputError


def declared_devices(config: Config) -> dict[str, tuple[int, ...]]:
    """Return the device numbers of each local pool that declares its `gpus` or its `devices`.

    A pool that lists no `devices` gets the lowest numbers that are left, in the config's order.
    """
    pools = config.pools_of(LocalPool)
    devices = {name: pool.devices for name, pool in pools.items() if pool.devices is not None}
    owners: dict[int, str] = {}
    for name, listed in devices.items():
        for device in listed:
            if owners.setdefault(device, name) != name:
                raise InputError(
                    f"Pools {owners[device]!r} and {name!r} both list device {device}, so two jobs "
                    "would run on that GPU. Take it out of one pool's `devices`."
                )
    free = (device for device in count() if device not in owners)
    for name, pool in pools.items():
        if pool.gpus is not None and name not in devices:
            devices[name] = tuple(islice(free, pool.gpus.number * pool.nodes))
    return devices
