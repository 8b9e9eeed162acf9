"""The endpoint's rules and peers, on real WireGuard and nftables, with its orders in a file."""

import json
import shlex
import socket
import sys
import time

import pytest

from burstlane.bridge.firewall import identity_rules, node_rules
from burstlane.system.json_files import write_json
from tests.support.live import until
from tests.support.machines import Box, Network
from tests.support.sites import ENDPOINT, HOME, LISTED, TUNNEL, UNLISTED, bridge_host, plug_in

pytestmark = pytest.mark.bridge

RUN_THE_ENDPOINT = """
import json, pathlib, sys, threading
from burstlane.bridge.endpoint import Endpoint
folder = pathlib.Path(sys.argv[1])
Endpoint(folder, lambda report: json.loads((folder / "orders").read_text())).run(threading.Event())
"""
CONNECT_A_NODE = """
import json, pathlib, sys, time
from burstlane.bridge import wireguard
tunnel, key = json.loads(sys.argv[1]), pathlib.Path("/run/key")
print(wireguard.own_key(key), flush=True)
wireguard.bring_up(key, tunnel["address"] + "/16", 1380)
wireguard.connect(tunnel, ["10.200.0.0/24", "198.51.100.0/25"])
print("connected", flush=True)
time.sleep(900)
"""
NAME_THE_ENDPOINT = "from burstlane.bridge.neighbours import own_endpoint; print(own_endpoint())"
UPDATE = """
import json, sys
from burstlane.bridge.neighbours import Neighbours
Neighbours(sys.argv[1], sys.exit).update(json.loads(sys.argv[2]))
"""


def opening(host, port=None):
    return {"host": host, "ports": port and (port, port), "protocol": "tcp"}


class Tunnels:
    def __init__(self, cleanup, folder):
        self._cleanup, self._folder = cleanup, folder
        self.home = cleanup(Network.new())
        self.home.ip(f"address add {HOME}/24 dev lo")
        self.host = bridge_host(cleanup, self.home)
        self.host.run("sysctl", "-qw", "net.ipv4.ip_forward=0")
        self.orders = {"network": TUNNEL, "port": 51820, "mtu": 1380}
        self.order(sources=[], at_home=[], peers=[], enrol_at=[])
        self.box = self._python(self.host, "endpoint", RUN_THE_ENDPOINT, folder)
        until(lambda: "burstlane0" in self.host.run("ip", "-br", "link", "show", "up"))

    def order(self, **changes):
        self.orders |= changes
        write_json(self._folder / "orders", self.orders)

    def node(self, number, team):
        network = self._cleanup(Network.new())
        plug_in(self.host, network, number)
        network.address = f"10.251.0.{number}"
        tunnel = {"address": network.address, "network": TUNNEL, "endpoint": f"{ENDPOINT}:51820"}
        tunnel["endpoint_key"] = self.box.run("wg show burstlane0 public-key")
        box = self._python(network, f"node-{number}", CONNECT_A_NODE, json.dumps(tunnel))
        key = until(lambda: box.output().split())[0]
        peer = {"node": str(number), "team": team, "address": network.address, "key": key}
        self.order(peers=[*self.orders["peers"], peer | {"lease_end": time.time() + 900}])
        until(lambda: "connected" in box.output())
        network.box = box
        network.place = network.listen(network.address).getsockname()
        return network

    def _python(self, network, name, *words):
        own_run = ("sh", "-c", 'mount -t tmpfs tmpfs /run && exec "$@"', "sh")
        log = self._folder / f"{name}.log"
        return self._cleanup(Box(network, log, *own_run, sys.executable, "-c", *words))


@pytest.fixture
def tunnels(cleanup, tmp_path):
    return Tunnels(cleanup, tmp_path)


def test_nodes_reach_the_list_and_their_own_team_until_they_are_taken_off(tunnels):
    listener, other = tunnels.home.listen(HOME), tunnels.home.listen(HOME).getsockname()
    listed = listener.getsockname()
    tunnels.order(at_home=[opening(*listed)])
    first, second, stranger = tunnels.node(10, "a"), tunnels.node(11, "a"), tunnels.node(12, "b")
    with first.entered():
        kept = until(lambda: first.reaches(*listed) and socket.create_connection(listed, 10))
    for node in (second, stranger):
        until(lambda node=node: node.reaches(*listed))
    assert not first.reaches(*other)
    assert first.reaches(*second.place)
    assert not first.reaches(*stranger.place) and not stranger.reaches(*first.place)
    assert tunnels.home.reaches(*stranger.place)  # as the gateway does

    tunnels.order(at_home=[opening(*other)], peers=tunnels.orders["peers"][:2])
    until(lambda: len(tunnels.box.run("wg show burstlane0 peers").split()) == 2)
    assert first.reaches(*other) and not stranger.reaches(*other, timeout=1)
    with kept, pytest.raises(ConnectionResetError):
        kept.sendall(b"late")
        kept.recv(1)


def test_with_the_server_away_a_key_lasts_as_long_as_its_lease(tunnels, tmp_path):
    peers = [
        {
            "node": letter,
            "team": "a",
            "address": f"10.251.0.{n}",
            "key": letter * 42 + "A=",
            "lease_end": end,
        }
        for letter, n, end in (("B", 2, time.time()), ("C", 3, time.time() + 900))
    ]
    tunnels.order(peers=peers)
    until(lambda: len(tunnels.box.run("wg show burstlane0 peers").split()) == 2)
    (tmp_path / "orders").unlink()
    until(lambda: tunnels.box.run("wg show burstlane0 peers") == peers[1]["key"])


def test_down_leaves_the_machine_as_it_was(tunnels, tmp_path):
    tunnels.box.close()
    assert "burstlane_bridge" in tunnels.host.run("nft", "list", "tables")
    down = (sys.executable, "-m", "burstlane", "bridge", "down")
    until(lambda: "burstlane0" not in tunnels.host.run("ip", "-br", "link"))
    tunnels.host.run(*down, env={"BURSTLANE_HOME": str(tmp_path)})
    assert tunnels.host.run("nft", "list", "tables") == ""
    assert tunnels.host.run("sysctl", "-n", "net.ipv4.ip_forward") == "0"


def test_the_public_side_leads_to_enrolment_alone_and_only_while_it_is_expected(tunnels, cleanup):
    server = tunnels.home.listen(HOME)
    known, unknown = cleanup(Network.new()), cleanup(Network.new())
    for number, network in enumerate((known, unknown), 10):
        plug_in(tunnels.host, network, number)
    assert not known.reaches(ENDPOINT, 51820)
    tunnels.order(enrol_at=[server.getsockname()], sources=["198.51.100.10/32"])
    until(lambda: known.reaches(ENDPOINT, 51820))
    call, (caller, _) = server.accept()
    call.close()
    assert caller == "10.251.0.1"
    assert not unknown.reaches(ENDPOINT, 51820, timeout=1)
    # Forwarding was off, and turning it on has opened no way around the tunnel.
    known.ip(f"route add 10.200.0.0/24 via {ENDPOINT}")
    tunnels.home.ip("route add 198.51.100.0/24 via 10.201.0.2")
    assert not known.reaches(*server.getsockname(), timeout=1)


def test_on_the_operators_own_link_the_node_holds_itself_and_its_pods_to_the_list(cleanup):
    home, node, pod = (cleanup(Network.new()) for _ in range(3))
    home.cable(node, "vpn", f"{HOME}/24", "eth0", "10.200.0.2/24")
    node.cable(pod, "pod", "10.9.0.1/24", "eth0", "10.9.0.2/24")
    home.ip(*(f"address add {port}/32 dev lo" for port in (LISTED, UNLISTED)))
    home.ip("route add 10.9.0.0/24 via 10.200.0.2")
    node.ip(f"route add 203.0.113.0/24 via {HOME}")
    pod.ip(*(f"route add {source} via 10.9.0.1" for source in ("203.0.113.0/24", "10.200.0.0/24")))
    node.run("sysctl", "-qw", "net.ipv4.ip_forward=1")
    listed, other = (home.listen("0.0.0.0").getsockname()[1] for _ in range(2))
    reach = {"home": [f"{HOME}/32"], "at_home": [opening(HOME, listed)]}
    places = [(HOME, listed), (HOME, other), (LISTED, listed), (LISTED, other), (UNLISTED, listed)]
    for internet, wanted in ((None, [1, 0, 1, 1, 1]), ([opening(LISTED, listed)], [1, 0, 1, 0, 0])):
        node.run("nft", "-f", "-", text=node_rules(reach, internet))
        for caller in (node, pod):
            assert [caller.reaches(*place) for place in places] == wanted
        assert home.reaches(*pod.listen("10.9.0.2").getsockname())


def test_only_root_reaches_the_metadata_service_that_holds_the_nodes_identity(cleanup):
    node, pod, cloud = (cleanup(Network.new()) for _ in range(3))
    node.cable(cloud, "out", "192.0.2.2/24", "in", "192.0.2.1/24")
    node.cable(pod, "pods", "10.42.0.1/24", "eth0", "10.42.0.2/24")
    pod.ip("route add default via 10.42.0.1")
    cloud.ip("route add default via 192.0.2.2")
    node.run("sysctl", "-qw", "net.ipv4.ip_forward=1")
    for port in (80, 53):
        cloud.listen("192.0.2.1", port)

    def reaches(network, uid, port):
        become = f"setpriv --reuid {uid} --regid {uid} --clear-groups".split()
        return network.run(*become, "bash", "-c", f": </dev/tcp/192.0.2.1/{port} && echo y; :")

    callers = [(node, 0, 80), (node, 65534, 53), (node, 65534, 80), (pod, 0, 80)]
    assert all(reaches(*caller) for caller in callers)
    node.run("nft", "-f", "-", text=identity_rules("http://192.0.2.1", [("192.0.2.9", 80)]))
    assert [bool(reaches(*caller)) for caller in callers] == [True, True, False, False]


def test_what_neighbours_send_to_their_tunnel_addresses_never_reaches_the_bridge(tunnels):
    def python(node, *words):
        return node.box.run(shlex.join([sys.executable, "-c", *words]))

    nodes = first, second = tunnels.node(10, "a"), tunnels.node(11, "a")
    until(lambda: first.reaches(*second.place))
    for node in nodes:
        node.ip("link delete eth0")
    first.cable(second, "ens5", "192.0.2.1/24", "ens5", "192.0.2.2/24")
    bridge_key = tunnels.box.run("wg show burstlane0 public-key")
    listed = [
        {"key": peer["key"], "address": node.address, "endpoint": python(node, NAME_THE_ENDPOINT)}
        for node, peer in zip(nodes, tunnels.orders["peers"], strict=True)
    ]
    assert not first.reaches(*second.place, timeout=1)  # They have lost their way to the bridge.
    python(first, UPDATE, bridge_key, json.dumps(listed[1:]))
    python(second, UPDATE, bridge_key, json.dumps(listed[:1]))
    until(lambda: first.reaches(*second.place) and second.reaches(*first.place))

    python(first, UPDATE, bridge_key, "[]")
    assert first.box.run("wg show burstlane0 peers") == bridge_key
