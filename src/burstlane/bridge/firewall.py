"""This module writes nftables rules for the endpoint at home and for a node.

Each is one table, replaced whole.

A table can only refuse: what it accepts still has to pass the machine's other tables.
"""

import ipaddress
import socket
from collections import defaultdict
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

from burstlane.bridge.system import run
from burstlane.bridge.wireguard import INTERFACE
from burstlane.model.wire.nodes import BridgeOrders, Opening, Reach

ENDPOINT_TABLE, NODE_TABLE = "burstlane_bridge", "burstlane"
IDENTITY_TABLE, REPLICA_TABLE = "burstlane_identity", "burstlane_replicas"
# On the connections that a direct node relays to the installation's buckets. Only root can set it.
RELAY_MARK = 0x626C

# A node's own network, its pods and its cloud's services. Azure has those at a public address.
_NEARBY = "10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, 169.254.0.0/16, 168.63.129.16"
_NEARBY_V6 = "fc00::/7, fe80::/10, ff02::/16"
_REFUSE = ("meta l4proto tcp counter reject with tcp reset", "counter reject")
_FIT_THE_TUNNEL = f'oifname "{INTERFACE}" tcp flags syn tcp option maxseg size set rt mtu'


def load(rules: str) -> None:
    run("nft", "-f", "-", text=rules)


def removal(table: str) -> str:
    """Return the commands that delete a table.

    Adding it first lets that succeed if it is absent.
    """
    return f"add table inet {table}\ndelete table inet {table}\n"


def endpoint_rules(orders: BridgeOrders, *, router: bool) -> str:
    """Return the rules for the endpoint at home.

    Each packet is judged, so a line taken off the list also cuts the connections it allowed. A
    machine that was no `router` before forwards for the tunnel alone.
    """
    teams = defaultdict(list)
    for peer in orders["peers"]:
        teams[peer["team"]].append(peer["address"])
    within_teams = [
        f"ip saddr {_set(addresses)} ip daddr {_set(addresses)} accept"
        for addresses in teams.values()
        if len(addresses) > 1
    ]
    from_nodes = [
        "ct direction reply accept",
        "ct state related meta l4proto icmp accept",
        *within_teams,
        f"ip daddr {orders['network']} fib daddr type != local goto refuse",
        *map(_accept, orders["at_home"]),
        "goto refuse",
    ]
    check = f'iifname "{INTERFACE}" jump from_nodes'
    strangers = [
        f'iifname != "lo" meta l4proto {{ tcp, udp }} th dport {orders["port"]} {source} drop'
        for source in (f"ip saddr != {_set(orders['sources'])}", "meta nfproto ipv6")
        if orders["sources"]
    ]
    others = f'meta nfproto ipv4 iifname != "{INTERFACE}" oifname != "{INTERFACE}" drop'
    return _table(
        ENDPOINT_TABLE,
        _chain("refuse", _REFUSE),
        _chain("from_nodes", from_nodes),
        _chain("input", [check, *strangers], hooked=True),
        _chain("forward", [_FIT_THE_TUNNEL, check, *([] if router else [others])], hooked=True),
    )


def node_rules(reach: Reach, internet: Sequence[Opening] | None) -> str:
    """Return the rules for a node. The forward chain holds its pods to the same ones.

    `internet` has addresses, not names. None leaves the internet open.
    """
    outgoing = ['oifname "lo" accept', *map(_accept, reach["at_home"])]
    if reach.get("ssh"):
        # Only root can send from that port, and the node forwards nothing for its jobs.
        outgoing += ["tcp sport 22 accept", f"meta mark {RELAY_MARK} accept"]
    if reach["home"]:
        outgoing.append(f"ip daddr {_set(reach['home'])} goto home")
    beyond = []
    if internet is not None:
        # Replies too: a node with a public address must not answer a stranger either.
        beyond = [f"ip daddr {{ {_NEARBY} }} accept", f"ip6 daddr {{ {_NEARBY_V6} }} accept"]
        beyond += [f'oifname "{INTERFACE}" accept', *map(_accept, internet), *_REFUSE]
    return _table(
        NODE_TABLE,
        _chain("home", ["ct direction reply accept", "ct state related accept", *_REFUSE]),
        _chain("internet", beyond),
        _chain("outgoing", [*outgoing, "goto internet"]),
        _chain("output", ["jump outgoing"], hooked=True),
        _chain("forward", [_FIT_THE_TUNNEL, "jump outgoing"], hooked=True),
    )


def identity_rules(metadata_url: str, other_services: Iterable[tuple[str, int]] = ()) -> str:
    """Return rules by which only root may ask the services that hand out the machine's secrets.

    Only the metadata service's own port is closed, because its address may be the name server too.
    """
    url = urlsplit(metadata_url)
    address = ipaddress.IPv4Address(socket.gethostbyname(url.hostname or ""))
    port = url.port or (443 if url.scheme == "https" else 80)
    places = [f"ip daddr {address} tcp dport {port:d}"]
    places += [
        f"ip daddr {ipaddress.IPv4Address(host)} tcp dport {other_port:d}"
        for host, other_port in other_services
    ]
    refuse = "counter reject with tcp reset"
    return _table(
        IDENTITY_TABLE,
        _chain("output", [f"{there} meta skuid != 0 {refuse}" for there in places], hooked=True),
        _chain("forward", [f"{there} {refuse}" for there in places], hooked=True),
    )


def replica_rules(ports: range) -> str:
    """Return rules by which only the machine itself may connect to its replicas."""
    rule = f'iifname != "lo" tcp dport {ports[0]:d}-{ports[-1]:d} counter reject with tcp reset'
    return _table(REPLICA_TABLE, _chain("input", [rule], hooked=True))


def _accept(opening: Opening) -> str:
    rule = f"ip daddr {ipaddress.IPv4Network(opening['host'])}"
    if opening["ports"]:
        first, last = opening["ports"]
        protocol = "udp" if opening["protocol"] == "udp" else "tcp"
        rule += f" {protocol} dport {first:d}" + (f"-{last:d}" if last != first else "")
    return f"{rule} accept"


def _set(networks: Iterable[str]) -> str:
    """Write networks as a set, merged first, because nftables refuses members that overlap."""
    merged = ipaddress.collapse_addresses(map(ipaddress.IPv4Network, networks))
    return f"{{ {', '.join(map(str, merged))} }}"


def _chain(name: str, rules: Sequence[str], *, hooked: bool = False) -> str:
    hook = [f"type filter hook {name} priority filter; policy accept;"] if hooked else []
    return "".join(
        [f"  chain {name} {{\n", *(f"    {rule}\n" for rule in (*hook, *rules)), "  }\n"]
    )


def _table(name: str, *chains: str) -> str:
    return f"{removal(name)}table inet {name} {{\n{''.join(chains)}}}\n"
