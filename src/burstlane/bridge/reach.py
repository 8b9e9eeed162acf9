"""This module works out the declared list: all that a node may reach, with the names at home
looked up.
"""

import ipaddress
import os
import socket
import time
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from burstlane.model.config.bridge import SLURMCTLD_PORT, Target, parse_target
from burstlane.model.config.config import Config
from burstlane.model.config.nfs import parse_export
from burstlane.model.config.pools import CloudPool
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.providers.built_in import BUCKET_KINDS
from burstlane.model.wire.nodes import Opening, Reach

_FRESH_S = 60
# By name: when it was last asked for, and the last answer.
_known: dict[str, tuple[float, list[str]]] = {}


def reach_of(config: Config, servers: Iterable[str]) -> Reach:
    """Return what a joined node may reach. A name that can't be found opens nothing."""
    return _reach(config, declared(config, servers))


def reach_of_direct_node(config: Config) -> Reach:
    """Return what a direct node may reach. It calls the server through its link, and needs no
    cluster.
    """
    stores = [store for store in _stores(config) if _is_at_home(config, store)]
    targets = [*map(parse_target, config.bridge.allow), *_name_servers(config), *stores]
    return _reach(config, targets) | {"ssh": True}


def _reach(config: Config, at_home: Iterable[Target]) -> Reach:
    """Resolve the targets into the addresses that a node's firewall opens."""
    bridge = config.bridge
    reach = Reach(home=[*bridge.home], at_home=[], internet=[], names={})
    for target in at_home:
        for address in addresses_of(target):
            reach["at_home"].append(_opening(target._replace(host=address)))
            if target.is_named:
                reach["names"].setdefault(target.host, address)
    beyond = [*map(parse_target, bridge.internet)]
    beyond += [store for store in _stores(config) if not _is_at_home(config, store)]
    if bridge.endpoint:
        beyond += [parse_target(f"{bridge.endpoint}/{protocol}") for protocol in ("udp", "tcp")]
    reach["internet"] = [*map(_opening, beyond)]
    return reach


def _name_servers(config: Config) -> list[Target]:
    return [
        Target(server, (53, 53), kind) for server in config.bridge.dns for kind in ("udp", "tcp")
    ]


def declared(config: Config, servers: Iterable[str]) -> list[Target]:
    bridge = config.bridge
    targets = [*map(target_of_url, servers)]
    targets += map(parse_target, (*bridge.engine, *bridge.pod_network, *bridge.allow))
    targets += _name_servers(config)
    for pool in config.pools_of(SlurmPool).values():
        if controller := pool.slurm.controller:
            host, ports, _ = parse_target(controller)
            targets.append(Target(host, ports or (SLURMCTLD_PORT, SLURMCTLD_PORT)))
    for rented in config.pools_of(CloudPool).values():
        targets += [parse_export(export).server for export in rented.nfs.values()]
    targets += [store for store in _stores(config) if _is_at_home(config, store)]
    return list(dict.fromkeys(targets))


def unresolved(config: Config, servers: Iterable[str]) -> list[str]:
    return sorted({target.host for target in declared(config, servers) if not addresses_of(target)})


def target_of_url(url: str) -> Target:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return Target(parts.hostname or "", (port, port))


def addresses_of(target: Target) -> list[str]:
    """Return the target's addresses other than loopback. If DNS is away, its last answer stands."""
    if not target.is_named:
        return [] if target.host.startswith("127.") else [target.host]
    asked_at, found = _known.get(target.host, (None, []))
    if asked_at is None or time.monotonic() - asked_at > _FRESH_S:
        try:
            answers = socket.getaddrinfo(target.host, None, socket.AF_INET, socket.SOCK_STREAM)
            found = sorted({str(answer[4][0]) for answer in answers})
        except (OSError, UnicodeError):
            pass
        _known[target.host] = time.monotonic(), found
    return [address for address in found if not address.startswith("127.")]


def _stores(config: Config) -> Iterator[Target]:
    """Yield the endpoints of the pools' buckets and of the server's own."""
    endpoints = [pool.store.endpoint for pool in config.pools.values() if pool.store]
    yield from (target_of_url(url) for url in endpoints if url)
    given = config.server.store_env if config.server else {}
    named = [value for name, value in given.items() if "ENDPOINT" in name.upper()]
    if config.server and any(map(config.signs_for, config.pools)):
        # A signed URL leads to where the server itself reaches its bucket.
        scheme = (config.server.store or "").partition("://")[0]
        if kind := BUCKET_KINDS.get(scheme):
            named += [os.environ.get(variable, "") for variable in kind.endpoint_variables]
    for value in named:
        if value.startswith(("http://", "https://")):
            try:
                yield target_of_url(value)
            except ValueError:  # The store itself says what is wrong with it.
                continue


def _is_at_home(config: Config, store: Target) -> bool:
    """Return whether a store is at home. With home's networks unlisted, any private address is."""
    home = [*map(ipaddress.IPv4Network, config.bridge.home)]
    return any(
        any(address in network for network in home) if home else address.is_private
        for address in map(ipaddress.IPv4Address, addresses_of(store))
    )


def _opening(target: Target) -> Opening:
    return Opening(host=target.host, ports=target.ports, protocol=target.protocol)
