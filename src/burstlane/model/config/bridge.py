"""The config's `bridge` section says how rented nodes reach home, and what they may reach."""

import ipaddress
import re
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Several, Text

SLURMCTLD_PORT = 6817
_WIREGUARD_NETWORK = "10.251.0.0/16"
_LABEL = r"[a-z0-9]([a-z0-9_-]{0,61}[a-z0-9])?"
_TARGET = re.compile(
    r"(?P<host>[^:\s]{1,253})(:(?P<first>\d{1,5})(-(?P<last>\d{1,5}))?(/(?P<protocol>tcp|udp))?)?",
    re.ASCII,
)


class Target(NamedTuple):
    """A target is a name, an address or a network. With no ports, every port and protocol is
    meant.
    """

    host: str
    ports: tuple[int, int] | None = None
    protocol: str = "tcp"

    @property
    def is_named(self) -> bool:
        return not re.fullmatch(r"[\d./]+", self.host)


def parse_target(text: str) -> Target:
    """Parse `host`, `host:port` or `host:first-last/udp`, where the host may be a network."""
    found = _TARGET.fullmatch(text.strip().lower())
    if found:
        first, last = found["first"], found["last"] or found["first"]
        ports = (int(first), int(last)) if first else None
        target = Target(found["host"], ports, found["protocol"] or "tcp")
        if ports and not 0 < ports[0] <= ports[1] < 2**16:
            raise InputError(f"{text[:80]!r}: ports run from 1 to 65535, the lower one first.")
        if not target.is_named:
            _network(target.host)
            return target
        if re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", target.host):
            return target
    raise InputError(
        f"{text[:80]!r} is not a place on an IPv4 network. "
        "Write one like nfs.example.org:2049, 10.0.0.7:8000-8100 or 10.0.0.0/24:8472/udp."
    )


def _target(text: str) -> str:
    parse_target(text)
    return text.strip().lower()


def _network(text: str) -> str:
    try:
        given = ipaddress.IPv4Interface(text.strip())
    except ValueError:
        problem = f"{text[:80]!r} is not an IPv4 network. Write one like 10.0.0.0/16."
        raise InputError(problem) from None
    if given.ip != given.network.network_address:
        raise InputError(f"{text!r} is a host and a mask. Write {given.ip} or {given.network}.")
    return str(given.network)


def _host(text: str) -> str:
    ports = parse_target(text).ports
    if "/" in text or (ports and ports[0] != ports[1]):
        raise InputError(f"{text[:80]!r} is not one host and port. Write it like gw.example.org.")
    return text.strip()


def _endpoint(text: str) -> str:
    host, ports, _ = parse_target(_host(text))
    return f"{host}:{ports[0] if ports else 51820}"


Network = Annotated[Text, AfterValidator(_network)]
Host = Annotated[Text, AfterValidator(_host)]
Place = Annotated[Text, AfterValidator(_target)]


class Bridge(Section):
    """With an `endpoint`, rented nodes reach home by WireGuard. Without one, they use your own
    link.
    """

    endpoint: Annotated[Text, AfterValidator(_endpoint)] | None = None
    """Nodes find `burstlane bridge` at this public host and port, which can't be the server's own
    address. The port is 51820 by default, and is used for both UDP and TCP.
    """
    network: Several[Network] = Field(default=(), max_length=100)
    """The nodes' addresses lie in this network. With WireGuard it is the tunnel's, 10.251.0.0/16 by
    default. On your own link, list the clouds' subnets. From these addresses the server answers
    only the routes for nodes and attempts.
    """
    home: Several[Network] = Field(default=(), max_length=100)
    """These are the networks at home, which must not overlap the cloud's subnet. They may call
    nodes, but nodes may call only the places in them that this section lists.
    """
    engine: Several[Place] = Field(default=(), max_length=100)
    """Nodes may reach Slurm's controllers or Kubernetes' API server at these addresses, in addition
    to a pool's `slurm.controller`.
    """
    dns: Several[Network] = Field(default=(), max_length=10)
    """Nodes may ask these name servers at home. `setup` can tell nodes to use them."""
    pod_network: Several[Network] = Field(default=(), max_length=10)
    """Nodes may reach all of this network of Kubernetes pods. For an overlay, also put its port in
    `allow`, such as `10.0.0.0/24:8472/udp`.
    """
    allow: Several[Place] = Field(default=(), max_length=1000)
    """Nodes may also reach these places at home, such as `nfs.example.org:2049`."""
    internet: Several[Place] = Field(default=(), max_length=1000)
    """A node with restricted work may reach only these places on the internet."""
    sources: Several[Network] = Field(default=(), max_length=1000)
    """Nodes may call the endpoint only from these public addresses, such as those of your NAT
    gateways. By default they may call from any.
    """
    mtu: int = Field(default=1380, ge=1280, le=9000)
    """This is the tunnel's MTU in bytes. The default fits in Google Cloud's 1460 bytes."""
    setup: Text | None = None
    """Each node runs this shell script as root, once it reaches home and before it joins, to add
    mounts, users or packages.
    """

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Check that the keys suit the kind of link, and that the tunnel's network is usable."""
        if self.sources and not self.endpoint:
            raise KeyProblem(("sources",), "this is only for WireGuard. Add `endpoint`.")
        if not self.endpoint:
            if (self.engine or self.allow or self.dns or self.pod_network) and not self.home:
                problem = "on your own link, nodes can't tell what else is home. List its networks."
                raise KeyProblem(("home",), problem)
            return self
        tunnel = self.tunnel
        if len(self.network) > 1 or not (tunnel.is_private and 8 <= tunnel.prefixlen <= 29):
            problem = f"WireGuard needs one private network of /8 to /29, as {_WIREGUARD_NETWORK}."
            raise KeyProblem(("network",), problem)
        for key in ("home", "pod_network"):
            for network in getattr(self, key):
                if ipaddress.IPv4Network(network).subnet_of(tunnel):
                    problem = f"{network} lies in the tunnel's {tunnel}. Choose another `network`."
                    raise KeyProblem((key,), problem)
        return self

    @property
    def tunnel(self) -> ipaddress.IPv4Network:
        """Return WireGuard's network. Its first address is the endpoint's own."""
        return ipaddress.IPv4Network(self.network[0] if self.network else _WIREGUARD_NETWORK)

    @property
    def node_networks(self) -> tuple[str, ...]:
        return self.network or ((_WIREGUARD_NETWORK,) if self.endpoint else ())

    def is_node(self, address: str) -> bool:
        """Return whether a call from this address comes from a rented node."""
        if not (networks := self.node_networks):
            return False
        try:
            caller = ipaddress.IPv4Address(address.removeprefix("::ffff:"))
        except ValueError:
            return False
        return any(caller in ipaddress.IPv4Network(network) for network in networks)
