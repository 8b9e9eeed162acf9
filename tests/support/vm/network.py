"""This is the lab's network: a home, a cloud's machines, and a small internet between them.

    home (203.0.113.10) ── the internet (198.51.100.0/24) ── 192.0.2.N, translated to a machine's
private address

Each side is a network namespace, and none has a route out. As behind a laptop's router, nothing can
open a connection to home. As in a cloud, a machine gets only what its firewall admits.
"""

import ipaddress
import itertools
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tests.support.live import until
from tests.support.machines import Box, Network

# Whatever listens on the loopback of `LabNetwork.internet` is served at these addresses. The
# last lies in the cloud's own network, and home has no route to it.
INTERNET, STRANGER, NEIGHBOUR = "198.51.100.1", "198.51.100.254", "10.255.255.1"
HOME_ADDRESS, _HOME_ROUTER = "203.0.113.10", "203.0.113.1"
_METADATA_ADDRESS = "10.255.255.254"
METADATA_URL = f"http://{_METADATA_ADDRESS}"


@dataclass(frozen=True)
class Opening:
    """This is one rule of a cloud's firewall. `protocol` is tcp, udp or all."""

    source: str
    protocol: str = "all"
    ports: tuple[int, int] = (0, 65535)


@dataclass(frozen=True)
class Plug:
    """This is a machine's place in the network."""

    private_address: str
    public_address: str | None
    openings: frozenset[Opening]
    metadata_port: int


def gateway_of(private_address):
    return str(ipaddress.ip_network(f"{private_address}/16", strict=False)[1])


class LabNetwork:
    """This class builds the namespaces, routes and firewalls, and can cut or move home."""

    def __init__(self, folder, round_trip_ms=0):
        self._cleanup, self._lock = ExitStack(), threading.RLock()
        self._plugs, self._is_cut = {}, False
        self._numbers = itertools.count(2)
        self.internet, self.home = Network.new(), Network.new()
        self._cleanup.callback(self.internet.close)
        self._cleanup.callback(self.home.close)
        settings = ("ip_forward", "conf.all.route_localnet", "conf.all.proxy_arp")
        self.internet.run("sysctl", *(f"net.ipv4.{name}=1" for name in settings))
        if round_trip_ms:
            self._lay_slow_cable(folder, round_trip_ms)
        else:
            self.internet.cable(self.home, "home", None, "uplink", None)
        self.internet.ip(f"address add {_HOME_ROUTER}/24 dev home")
        self.move_home(HOME_ADDRESS)
        self._load_rules()

    def close(self):
        self._cleanup.close()

    def new_public_address(self):
        return f"192.0.2.{next(self._numbers)}"

    def move_home(self, address):
        """Give home another public address, as when a laptop changes networks."""
        self.home_address = address
        self.home.ip(
            "address flush dev uplink",
            f"address add {address}/24 dev uplink",
            "link set uplink up",
            f"route add 192.0.2.0/24 via {_HOME_ROUTER}",
            f"route add 198.51.100.0/24 via {_HOME_ROUTER}",
        )

    @contextmanager
    def home_cut_off(self):
        """Drop every packet to and from home, and tell neither end."""
        self._cut(True)
        try:
            yield
        finally:
            self._cut(False)

    def plug_in(self, tap, plug):
        """Make the device `tap` for a machine, or change what its firewall admits."""
        with self._lock:
            before, self._plugs[tap] = self._plugs.get(tap), plug
            if before is None:
                self.internet.ip(
                    f"tuntap add {tap} mode tap",
                    f"address add {gateway_of(plug.private_address)}/32 dev {tap}",
                    f"link set {tap} up",
                    f"route replace {plug.private_address}/32 dev {tap}",
                )
            if plug != before:
                self._load_rules()

    def unplug(self, tap):
        with self._lock:
            del self._plugs[tap]
            self.internet.ip(f"link delete {tap}")
            self._load_rules()

    def _cut(self, is_cut):
        with self._lock:
            self._is_cut = is_cut
            self._load_rules()

    def _lay_slow_cable(self, folder, round_trip_ms):
        """This kernel may lack netem, so the packets pass through VDE's wirefilter."""
        self.internet.ip("tuntap add home mode tap", "tuntap add uplink mode tap")
        hub, log = folder / "hub", folder / "cable.log"
        switch = f"sleep infinity | vde_switch --hub --tap uplink --sock {hub}"
        wire = f"sleep infinity | wirefilter -v {hub}:tap://home -d {round_trip_ms / 2}"
        self.internet.ip("link set home up", "link set uplink up")
        for command, device in ((switch, "uplink"), (wire, "home")):
            self._cleanup.callback(Box(self.internet, log, "sh", "-c", command).close)
            until(lambda: "LOWER_UP" in self.internet.run("ip", "link", "show", device))  # noqa: B023
        self.internet.ip(f"link set uplink netns {self.home.path}")

    def _load_rules(self):
        arriving = [f"ip daddr {{ {INTERNET}, {STRANGER}, {NEIGHBOUR} }} dnat to 127.0.0.1"]
        # A gang has to use its private addresses: a firewall takes the public ones for strangers.
        forwarded = ["ct state established,related accept", 'iifname "vm*" ct status dnat drop']
        for tap, plug in self._plugs.items():
            private, public = plug.private_address, plug.public_address
            metadata = f"ip daddr {_METADATA_ADDRESS} tcp dport 80"
            arriving.append(f"iifname {tap} {metadata} dnat to 127.0.0.1:{plug.metadata_port}")
            if public:
                arriving.append(f"ip daddr {public} dnat to {private}")
            forwarded += [_admitting(tap, opening) for opening in plug.openings]
        cut = ["iifname home drop", "oifname home drop"] if self._is_cut else []
        chains = {
            "arriving { type nat hook prerouting priority dstnat": arriving,
            "forwarded { type filter hook forward priority 0; policy drop": cut + forwarded,
            "served { type filter hook input priority 0": cut,
            "answered { type filter hook output priority 0": cut,
        }
        body = "".join(f"chain {head};\n{_lines(rules)}}}\n" for head, rules in chains.items())
        text = f"add table ip lab\ndelete table ip lab\ntable ip lab {{\n{body}}}\n"
        self.internet.run("nft", "-f", "-", text=text)


def _admitting(tap, opening):
    rule = f"oifname {tap} ip saddr {opening.source}"
    if opening.protocol != "all":
        rule += f" {opening.protocol} dport {opening.ports[0]}-{opening.ports[1]}"
    return f"{rule} accept"


def _lines(rules):
    return "".join(f"{rule}\n" for rule in rules)
