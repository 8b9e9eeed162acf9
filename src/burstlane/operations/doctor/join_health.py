"""This module checks whether rented machines would join their clusters. It rents nothing."""

import socket
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from burstlane.bridge.reach import addresses_of
from burstlane.engines.joining import JoinChecker
from burstlane.model.api.doctor import CheckView, finding
from burstlane.model.config.nfs import parse_export
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError
from burstlane.model.fleet import Fleet

_CONNECT_WITHIN_S = 5


def check_joining(fleet: Fleet, engines: Mapping[str, object]) -> Iterator[CheckView]:
    """Ask each cluster's engine about itself and the pools that join it, and try their exports."""
    config = fleet.config
    for name, pool in config.pools.items():
        if isinstance(pool, CloudPool):
            yield from (_try_export(name, at, export) for at, export in pool.nfs.items())
        home = config.engine_pool(name)
        engine = engines.get(home)
        if not isinstance(engine, JoinChecker) or home in fleet.away:
            continue
        if pool.owned:
            yield from _asked(name, engine.examine)
            continue
        # The image, and so what a machine has, can differ with its GPUs.
        offers = {offer.shape.gpu_model: offer for offer in fleet.offers.get(name, ())}
        findings = {
            (found["check"], found["detail"]): found
            for offer in offers.values()
            for found in _asked(name, partial(engine.check_join, offer))
        }
        yield from findings.values()


def _asked(pool: str, ask: Callable[[], list[CheckView]]) -> list[CheckView]:
    try:
        return ask()
    except BurstlaneError as error:
        fix = "Check the cluster, and the server's credentials for it."
        return [finding("engine", pool, "failure", f"No answer: {error}", fix)]


def _try_export(pool: str, at: str, text: str) -> CheckView:
    """Check that an export's server listens. Only a node can tell whether it is let in."""
    server = parse_export(text).server
    port, addresses = (server.ports or (0, 0))[0], addresses_of(server)
    if not addresses:
        detail = f"{server.host}, which serves {at}, has no address that a node could use."
        return finding("nfs", pool, "failure", detail, "Give its address in the pool's `nfs`.")
    try:
        socket.create_connection((addresses[0], port), _CONNECT_WITHIN_S).close()
    except OSError as error:
        detail = f"{server.host}, which serves {at}, does not answer on port {port}: {error}."
        return finding("nfs", pool, "failure", detail, "Start its NFS server, with version 4.")
    return finding("nfs", pool, "ok", f"{server.host}, which serves {at}, answers on port {port}.")
