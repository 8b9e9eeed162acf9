"""Says whether a sealed node could reach the buckets and hubs that restricted work needs.

It goes by the config alone, so a place that has a name counts as reachable only if that is listed.
"""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from urllib.parse import urlsplit

from burstlane.model.config.bridge import Target, parse_target
from burstlane.model.config.config import Config
from burstlane.model.config.pools import CloudPool
from burstlane.model.providers.built_in import BUCKET_PROVIDERS
from burstlane.model.workload.remote import RemotePlace


def out_of_reach(config: Config, pool: str, places: Iterable[RemotePlace]) -> str | None:
    """Return why a sealed node of the pool can't reach one of the places, or None."""
    settings = config.pools[pool]
    if not isinstance(settings, CloudPool):
        return None
    for place in places:
        address = urlsplit(place.address)
        host, port = address.hostname or "", address.port or _usual_port(address.scheme)
        if not (_has_private_endpoint(settings, place) or _is_open(config, host, port)):
            key = "allow" if _lies_in(host, config.bridge.home) or place.on_prem else "internet"
            return (
                f"its nodes are sealed for restricted work, and can't reach {place.url}; an "
                f"operator can list {host}:{port} in `bridge.{key}`"
            )
    return None


def _usual_port(scheme: str) -> int:
    return 443 if scheme == "https" else 80


def _has_private_endpoint(pool: CloudPool, place: RemotePlace) -> bool:
    """Return whether the network that `export terraform` makes leads to the bucket privately.

    Azure's endpoint is for the installation's own account, and S3's for one region.
    """
    if place.endpoint or pool.direct or BUCKET_PROVIDERS[place.scheme].name != pool.cloud:
        return False
    return place.scheme == "gs" or (place.scheme == "s3" and place.region == pool.region)


def _is_open(config: Config, host: str, port: int) -> bool:
    bridge = config.bridge
    with suppress(ValueError):
        if IPv4Address(host).is_private and not _lies_in(host, bridge.home):
            return True
    listed = [*map(parse_target, (*bridge.internet, *bridge.allow))]
    for settings in config.pools.values():
        if settings.store and settings.store.endpoint:
            store = urlsplit(settings.store.endpoint)
            store_port = store.port or _usual_port(store.scheme)
            listed.append(Target(store.hostname or "", (store_port, store_port)))
    return any(
        (target.host == host if target.is_named else _lies_in(host, [target.host]))
        and (not target.ports or target.protocol == "tcp")
        and (not target.ports or target.ports[0] <= port <= target.ports[1])
        for target in listed
    )


def _lies_in(host: str, networks: Iterable[str]) -> bool:
    """Return whether the host is an address in one of the networks."""
    with suppress(ValueError):
        return any(IPv4Address(host) in IPv4Network(network) for network in networks)
    return False
