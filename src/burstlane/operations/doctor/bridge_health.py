"""This module checks whether rented nodes could reach home. It changes and rents nothing."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from burstlane.bridge.reach import declared, target_of_url, unresolved
from burstlane.clouds.cloud import Finding
from burstlane.control.act.enrolment import is_bridged, is_joined, obstacle, servers_of
from burstlane.db import enrolments, queries
from burstlane.db.database import Database
from burstlane.model.config.config import Config
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.units import format_duration
from burstlane.model.wire.nodes import Contact

_SILENT_S = 30
# WireGuard shakes hands every two minutes while there is traffic, and nodes always send some.
_STALE_HANDSHAKE_S = 200


def health(database: Database, config: Config, contact: Contact, now: float) -> list[Finding]:
    """Return the findings about the way home, if a pool needs one or there is a bridge."""
    if not (config.bridge.endpoint or any(is_bridged(config, name) for name in config.pools)):
        return []
    findings = [_check_server(config, contact), *_check_allowlist(config, servers_of(contact))]
    if config.bridge.endpoint:
        findings += _check_tunnels(database, now)
    return findings


def _check_server(config: Config, contact: Contact) -> Finding:
    """Check that nodes could reach the server's URL, and could trust it."""
    if problem := obstacle(config, contact):
        return Finding("server", "failure", *problem)
    url = contact["url"]
    host = urlsplit(url).hostname or ""
    if host in ("localhost", "::1") or host.startswith("127."):
        fix = "Start the server with --host and --advertise."
        return Finding("server", "failure", f"Rented nodes can't reach {url}.", fix)
    fix = "Start the server with --tls-auto, or with --tls-cert, --tls-key and --tls-ca."
    if not url.startswith("https:"):
        return Finding(
            "server", "failure", f"Nodes take their orders from {url} in the clear.", fix
        )
    if "ca" not in contact:
        return Finding("server", "warning", "Nodes trust every public CA, and pin none.", fix)
    return Finding("server", "ok", f"Nodes call {url}, and pin its CA.")


def _check_allowlist(config: Config, servers: tuple[str, ...]) -> Iterator[Finding]:
    """Check the list of what nodes may reach at home."""
    bridge = config.bridge
    if not bridge.endpoint and not (bridge.home and bridge.network):
        detail = "Only your own firewall limits what nodes reach at home."
        fix = "Set `bridge.home` and `bridge.network`, or `bridge.endpoint` if there is no VPN."
        yield Finding("list", "warning", detail, fix)
        return
    if names := unresolved(config, servers):
        detail = f"{', '.join(names)}: no address that a node could use."
        yield Finding("list", "failure", detail, "Correct the names, or list addresses.")
    else:
        count = len(declared(config, servers))
        yield Finding("list", "ok", f"Nodes may reach {count} places at home, and no other.")
    homes = {config.home_of(name) for name in config.pools if is_joined(config, name)}
    for name in sorted(homes):
        home = config.pools[name]
        if not (bridge.engine or (isinstance(home, SlurmPool) and home.slurm.controller)):
            detail = f"The list has no way to the engine of pool {name}."
            yield Finding("engine", "failure", detail, "Add its host and port to `bridge.engine`.")
    if bridge.endpoint and not bridge.home:
        hosts = ", ".join(sorted({target_of_url(url).host for url in servers}))
        detail = f"Only listed hosts, such as {hosts}, can call nodes. A gateway elsewhere can't."
        yield Finding("home", "warning", detail, "List home's networks in `bridge.home`.")


def _check_tunnels(database: Database, now: float) -> Iterator[Finding]:
    """Check that the bridge calls in, and that each ready node's tunnel is alive."""
    with database.reading() as connection:
        report = enrolments.bridge_report(connection)
        ready = [node.id for node in queries.live_nodes(connection) if node.phase == "ready"]
    if report is None or now - report.seen_at > _SILENT_S:
        when = f"for {format_duration(round(now - report.seen_at))}" if report else "yet"
        detail = f"The bridge has not called in {when}, so no node is let in or out."
        yield Finding("bridge", "failure", detail, "Start `burstlane bridge` at the endpoint.")
        return
    yield Finding("bridge", "ok", f"The bridge is up, with the key {report.public_key}.")
    shaken = {name: report.handshakes[name] for name in ready if name in report.handshakes}
    # A report is a few seconds old, and 0 may only mean that the node is newer.
    if stale := [name for name, at in shaken.items() if at and now - at > _STALE_HANDSHAKE_S]:
        detail = f"No handshake lately with {', '.join(stale[:10])}."
        yield Finding("tunnels", "failure", detail, "Check that UDP reaches the endpoint's port.")
    elif shaken:
        yield Finding("tunnels", "ok", f"Nodes with a tunnel: {len(shaken)}.")
