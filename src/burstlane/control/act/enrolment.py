"""This is the server's side of a rented machine's boot: its script, enrolment, key and seal.

A machine enrols once, by spending the boot token in its script. To seal it is to have it shut out
the internet.
"""

import hashlib
import ipaddress
import os
import zlib
from collections.abc import Collection
from urllib.parse import urlsplit

from sqlalchemy import Connection

from burstlane.bridge.reach import addresses_of, reach_of, target_of_url
from burstlane.bridge.script import BootFacts, SshKeys, boot_script, boots_direct_node, cloud_orders
from burstlane.control.credentials import scoped_token
from burstlane.db import enrolments, queries
from burstlane.db.books.audit_log import record
from burstlane.db.database import Database
from burstlane.db.enrolments import BridgeReport, Enrolment
from burstlane.direct import ssh
from burstlane.direct.keys import Keys
from burstlane.direct.layout import through_the_link
from burstlane.model.config.bridge import Bridge, parse_target
from burstlane.model.config.config import Config
from burstlane.model.config.nfs import parse_export
from burstlane.model.config.pools import CloudPool
from burstlane.model.errors import BurstlaneError, InputError
from burstlane.model.events import Submission
from burstlane.model.roles import ForbiddenError
from burstlane.model.wire.nodes import (
    BootSpec,
    BridgeOrders,
    Contact,
    NfsMount,
    Peer,
    Tunnel,
    Welcome,
)
from burstlane.policy.eligibility.residency import tiers_of
from burstlane.policy.eligibility.scheduling_class import scheduling_class_of
from burstlane.policy.state.records import Node

_RELEASED = ("releasing", "gone")
_REPORT_EVERY_S = 5
_USE_TLS = "Start the server with --tls-auto, or with --tls-cert, --tls-key and --tls-ca."


def is_real(config: Config, pool: str) -> bool:
    """Return whether the pool's nodes are machines that boot from a script."""
    return isinstance(config.pools.get(pool), CloudPool)


def is_joined(config: Config, pool: str) -> bool:
    """Return whether the pool's nodes are real machines that join a cluster at home."""
    return is_real(config, pool) and not config.pools[pool].direct


def is_bridged(config: Config, pool: str) -> bool:
    """Return whether the pool's nodes reach home over the bridge or the operator's own link."""
    settings = config.pools[pool]
    by_ssh = isinstance(settings, CloudPool) and settings.ssh.via == "bridge"
    return by_ssh or is_joined(config, pool)


def servers_of(contact: Contact) -> tuple[str, ...]:
    return (contact["url"], *contact.get("others", ()))


def grant(database: Database, config: Config, node: Node, contact: Contact) -> str:
    """Return the node's boot script, and record its enrolment the first time.

    The script is stored, so that no later change makes a retried launch differ.
    """
    with database.writing() as connection:
        if script := enrolments.script_of(connection, node.id):
            return script
        bridge, pool = config.bridge, config.pool_as(node.offer.pool, CloudPool)
        bridged = is_bridged(config, node.offer.pool)
        if pool.direct and not ssh.has_client():
            raise InputError(ssh.NO_CLIENT)
        if not bridged:
            contact = through_the_link(contact)
        elif problem := obstacle(config, contact) or _no_way_home(pool, contact):
            raise InputError(" ".join(problem))
        endpoint = bridge.endpoint if bridged else None
        enrolments.forget_gone(connection)
        expires_at = min(node.rented_at + node.offer.boot_s + pool.join_timeout, node.drain_at)
        script = boot_script(
            BootFacts(
                node.id,
                pool.provider,
                scoped_token(database.secret, f"boot/{node.id}"),
                expires_at,
                servers_of(contact),
                contact.get("ca", ""),
                endpoint or "",
                pool.metadata_url,
                pool.endpoint,
                pool.identity,
                pool.spot_shutdown_s if node.offer.market == "spot" else None,
                _ssh_keys(database, node) if pool.direct else None,
            )
        )
        address = _free_address(connection, bridge, node.id) if endpoint else None
        job = queries.find_workload(connection, node.tags["job_id"]).job
        seal = is_restricted(config, job)
        enrolment = Enrolment(node.id, expires_at, address, None, None, seal, False)
        enrolments.add(connection, enrolment, script)
    return script


def check_nodes_keep_their_kind(connection: Connection, config: Config) -> None:
    """Raise InputError if the config takes a live joined node for a direct one, or the reverse.

    The server would lose its hold on the node's work, and delete the node for its silence.
    """
    for node in queries.live_nodes(connection):
        pool, script = node.offer.pool, enrolments.script_of(connection, node.id)
        if not script or not is_real(config, pool):
            continue
        if config.pools[pool].direct and not boots_direct_node(script):
            raise InputError(
                f"Node {node.id} has joined a cluster, but pool {pool!r} has no `joins`, which "
                "makes it a pool of direct nodes. Add `joins`, with the name of the cluster's pool."
            )
        if is_joined(config, pool) and boots_direct_node(script):
            raise InputError(
                f"Node {node.id} is a direct node, but pool {pool!r} has `joins`. "
                "Remove that key until the pool is empty."
            )


def _ssh_keys(database: Database, node: Node) -> SshKeys:
    keys = Keys(database.secret)
    return SshKeys(keys.first_host_key(node.id).private, keys.server.public, keys.gateway.public)


def obstacle(config: Config, contact: Contact) -> tuple[str, str] | None:
    """Return why no node could reach home by WireGuard, and the fix, or None if they could.

    It looks up no name.
    """
    if not (endpoint := config.bridge.endpoint):
        return None
    if "ca" not in contact or any(
        not server.startswith("https:") for server in servers_of(contact)
    ):
        return "Nodes enrol across the internet, and need TLS with a CA to pin.", _USE_TLS
    fix = "Give the server an --advertise URL with its private address at home."
    for url in servers_of(contact):
        host = urlsplit(url).hostname or ""
        if _is_loopback(url) or ":" in host:
            return f"Nodes can't reach {url} through an IPv4 tunnel.", fix
        if config.bridge.is_node(host) or host == parse_target(endpoint).host:
            return f"The server's {host} is one of the bridge's own addresses.", fix
    return None


def _no_way_home(pool: CloudPool, contact: Contact) -> tuple[str, str] | None:
    """Return why a node could not safely reach the server over any link, and the fix.

    Such a node would be paid for until its token expired.
    """
    urls = servers_of(contact)
    for url in urls:
        if not url.startswith("https:") and not _is_loopback(url):
            return f"A node would get the cluster's keys from {url} unencrypted.", _USE_TLS
    # A cloud whose API is somewhere else may be an emulator on this very machine.
    prefix = pool.provider.endpoint_variable_prefix
    by_variable = prefix and any(name.startswith(prefix) for name in os.environ)
    if all(map(_is_loopback, urls)) and not (pool.endpoint or by_variable):
        fix = "Start the server with --tls-auto and a --host that they reach, over the bridge."
        return f"Rented nodes can't reach {urls[0]}.", fix
    return None


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    return host in ("localhost", "::1") or host.startswith("127.")


def waiting_node(connection: Connection, name: str, now: float, claim: str | None = None) -> Node:
    """Return the node if its boot token is unspent, or was spent by the machine with `claim`.

    Raises ForbiddenError otherwise, and if the token has expired or the node has been released.
    """
    node, enrolment = queries.find_node(connection, name), enrolments.find(connection, name)
    if node is None or enrolment is None or node.phase in _RELEASED:
        raise ForbiddenError(f"Node {name} has been released, and its boot token with it.")
    if enrolment.claim not in (None, claim and _digest(claim)):
        raise ForbiddenError(f"The boot token of node {name} has been used.")
    if now >= enrolment.expires_at:
        raise ForbiddenError(
            f"The boot token of node {name} has expired. "
            "If machines take this long to boot, raise the pool's `join_timeout`, and its `lease` "
            "if that is shorter."
        )
    return node


def spend(database: Database, node: Node, claim: str, public_key: str | None) -> None:
    """Spend the node's boot token for one machine. Raises ForbiddenError if another has done so."""
    with database.writing() as connection:
        rows = enrolments.listing(connection)
        if public_key and any(other.public_key == public_key for other in _others(rows, node.id)):
            raise ForbiddenError("Another node has this key. Each makes its own.")
        if not enrolments.spend(connection, node.id, _digest(claim), public_key):
            raise ForbiddenError(f"The boot token of node {node.id} has been used.")
        if (row := rows[node.id]).claim is None:
            about = {"team": node.team, "pool": node.offer.pool, "node": node.id}
            details = {"address": row.address, "public_key": public_key}
            message = f"node {node.id} spent its boot token"
            record(connection, "enrol", message, at=None, details=details, **about)


def welcome(
    connection: Connection, config: Config, node: Node, contact: Contact, join: str
) -> Welcome:
    """Return what a node is told when it enrols: its lease, its tunnel and what it may reach."""
    bridge, enrolment, tunnel = config.bridge, enrolments.find(connection, node.id), None
    if enrolment and enrolment.address and bridge.endpoint:
        if (report := enrolments.bridge_report(connection)) is None:
            raise BurstlaneError("No bridge has called in. Start `burstlane bridge`.")
        tunnel = Tunnel(
            address=enrolment.address,
            network=str(bridge.tunnel),
            endpoint=bridge.endpoint,
            endpoint_key=report.public_key,
            mtu=bridge.mtu,
        )
    boot = BootSpec(
        node=node.id,
        contact=contact | {"address_file": None},
        lease_end=node.lease_end,
        drain_s=node.drain_s,
        attempts_dir=None,
        join=join,
    )
    reach = reach_of(config, servers_of(contact))
    pool = config.pool_as(node.offer.pool, CloudPool)
    return Welcome(
        boot=boot,
        setup=bridge.setup or "",
        nfs=[_nfs_mount(at, export) for at, export in pool.nfs.items()],
        reach=reach,
        tunnel=tunnel,
        cloud=cloud_orders(pool.provider),
    )


def _nfs_mount(at: str, text: str) -> NfsMount:
    server, path, options = parse_export(text)
    return NfsMount(source=f"{server.host}:{path}", at=at, options=[*options])


def orders_for_bridge(
    database: Database, config: Config, contact: Contact, report: BridgeReport
) -> BridgeOrders:
    """Store the bridge's report, and return the peers and rules that it is to have.

    A key is listed from its node's enrolment until its release, and no longer.
    """
    bridge, servers = config.bridge, servers_of(contact)
    if not bridge.endpoint:
        raise InputError(
            "The server's config has no `bridge.endpoint`. Set it to this machine's public name. "
            "With a VPN or an interconnect of your own, no bridge has to run."
        )
    with database.reading() as connection:
        last, rows = enrolments.bridge_report(connection), enrolments.listing(connection)
        nodes = [node for node in queries.live_nodes(connection) if node.phase not in _RELEASED]
    if not last or last.public_key != report.public_key or _is_stale(last, report.seen_at):
        with database.writing() as connection:
            enrolments.save_bridge_report(connection, report)
    ours = [(node, rows[node.id]) for node in nodes if node.id in rows]
    peers = [
        Peer(node=node.id, team=node.team, address=row.address, key=key, lease_end=node.lease_end)
        for node, row in ours
        if row.address and (key := row.public_key)
    ]
    # The way stays open after enrolment, so that a node whose tunnel fails can say why.
    expected = any(row.address and not node.joined and not node.closed for node, row in ours)
    targets = map(target_of_url, servers if expected else ())
    return BridgeOrders(
        network=str(bridge.tunnel),
        port=int(bridge.endpoint.rpartition(":")[2]),
        mtu=bridge.mtu,
        sources=[*bridge.sources],
        at_home=reach_of(config, servers)["at_home"],
        peers=peers,
        enrol_at=[
            (at, target.ports[0])
            for target in targets
            if target.ports
            for at in addresses_of(target)
        ],
    )


def is_restricted(config: Config, job: Submission) -> bool:
    """Return whether any tier binds the job.

    A view counts as its dataset, since the job's checkpoints may come from a run that had that.
    """
    return bool(tiers_of(config, scheduling_class_of(job)))


def require_sealed(database: Database, nodes: Collection[str]) -> None:
    """Ask these nodes to shut out the internet, and raise until each has said that it has."""
    with database.reading() as connection:
        unsealed = [
            name
            for name in nodes
            if not (row := enrolments.find(connection, name)) or not row.sealed
        ]
    if unsealed:
        with database.writing() as connection:
            for node in unsealed:
                enrolments.change(connection, node, seal_wanted=True)
        raise BurstlaneError(f"node {unsealed[0]} has yet to shut out the internet")


def _is_stale(last: BridgeReport, now: float) -> bool:
    return not 0 <= now - last.seen_at < _REPORT_EVERY_S


def _others(rows: dict[str, Enrolment], node: str) -> list[Enrolment]:
    return [row for name, row in rows.items() if name != node]


def _digest(claim: str) -> str:
    return hashlib.sha256(claim.encode()).hexdigest()


def _free_address(connection: Connection, bridge: Bridge, node: str) -> str:
    """Return a free tunnel address, searching from a point that depends on the node's name.

    Firewalls and Slurm may still know the lowest free one as a node that has just gone.
    """
    taken = {enrolment.address for enrolment in enrolments.listing(connection).values()}
    first, size = int(bridge.tunnel[2]), bridge.tunnel.num_addresses - 3
    start = zlib.crc32(node.encode())
    for step in range(size):
        if (address := str(ipaddress.IPv4Address(first + (start + step) % size))) not in taken:
            return address
    raise InputError(f"All {size} addresses in {bridge.tunnel} are taken. Widen `bridge.network`.")
