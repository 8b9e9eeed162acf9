"""The declared list: all that a node may reach, with the names at home looked up."""

import ipaddress
import os
import socket
import time
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from burstlane.model.config.bridge import Target, parse_target
from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.providers.built_in import BUCKET_KINDS
from burstlane.model.wire.nodes import Opening, Reach

_SLURMCTLD_PORT = 6817
_FRESH_S = 60
# By name: when it was last asked for, and the last answer.
_known: dict[str, tuple[float, list[str]]] = {}


def reach_of(config: Config, servers: Iterable[str]) -> Reach:
    """A name that can't be found opens nothing. `unresolved` lists those."""
    return _reach(config, declared(config, servers))


def reach_of_direct_node(config: Config) -> Reach:
    """It calls the server through its link, and has no business with a cluster."""
    stores = [store for store in _stores(config) if _is_at_home(config, store)]
    targets = [*map(parse_target, config.bridge.allow), *_name_servers(config), *stores]
    return _reach(config, targets) | {"ssh": True}


def _reach(config: Config, at_home: Iterable[Target]) -> Reach:
    bridge = config.bridge
    reach = Reach(home=[*bridge.home], at_home=[], internet=[], names={})
    for target in at_home:
        for address in addresses_of(target):
            reach["at_home"].append(_opening(target._replace(host=address)))
            if target.is_named:
                reach["names"].setdefault(target.host, address)
    beyond = [*map(parse_target, bridge.internet)]
    beyond += [it for it in _stores(config) if not _is_at_home(config, it)]
    if bridge.endpoint:
        beyond += [parse_target(f"{bridge.endpoint}/{it}") for it in ("udp", "tcp")]
    reach["internet"] = [*map(_opening, beyond)]
    return reach


def _name_servers(config: Config) -> list[Target]:
    return [Target(it, (53, 53), kind) for it in config.bridge.dns for kind in ("udp", "tcp")]


def declared(config: Config, servers: Iterable[str]) -> list[Target]:
    bridge = config.bridge
    targets = [*map(target_of_url, servers)]
    targets += map(parse_target, (*bridge.engine, *bridge.pod_network, *bridge.allow))
    targets += _name_servers(config)
    for pool in config.pools_of(SlurmPool).values():
        if controller := pool.slurm.controller:
            host, ports, _ = parse_target(controller)
            targets.append(Target(host, ports or (_SLURMCTLD_PORT, _SLURMCTLD_PORT)))
    targets += [it for it in _stores(config) if _is_at_home(config, it)]
    return list(dict.fromkeys(targets))


def unresolved(config: Config, servers: Iterable[str]) -> list[str]:
    return sorted({it.host for it in declared(config, servers) if not addresses_of(it)})


def target_of_url(url: str) -> Target:
    parts = urlsplit(url)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return Target(parts.hostname or "", (port, port))


def addresses_of(target: Target) -> list[str]:
    """Loopback is no use to a node. While the name server is away, its last answer stands."""
    if not target.is_named:
        return [] if target.host.startswith("127.") else [target.host]
    asked_at, found = _known.get(target.host, (None, []))
    if asked_at is None or time.monotonic() - asked_at > _FRESH_S:
        try:
            answers = socket.getaddrinfo(target.host, None, socket.AF_INET, socket.SOCK_STREAM)
            found = sorted({str(it[4][0]) for it in answers})
        except (OSError, UnicodeError):
            pass
        _known[target.host] = time.monotonic(), found
    return [it for it in found if not it.startswith("127.")]


def _stores(config: Config) -> Iterator[Target]:
    endpoints = [it.store.endpoint for it in config.pools.values() if it.store]
    yield from (target_of_url(it) for it in endpoints if it)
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
    """Where home's networks are not listed, a private address is taken to be there."""
    home = [*map(ipaddress.IPv4Network, config.bridge.home)]
    return any(
        any(address in network for network in home) if home else address.is_private
        for address in map(ipaddress.IPv4Address, addresses_of(store))
    )


def _opening(target: Target) -> Opening:
    return Opening(host=target.host, ports=target.ports, protocol=target.protocol)
