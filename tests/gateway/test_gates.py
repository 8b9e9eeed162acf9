"""In a cluster, only a gateway that holds a replica's key gets through the gate in front of it."""

import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from urllib.parse import urlsplit

import pytest

from burstlane.bridge.firewall import replica_rules
from burstlane.gateway import backends, health_checks
from burstlane.gateway.pod_tunnels import PodTunnelAddress
from burstlane.supervisor.attempt.replica import ReplicaSupervisor
from burstlane.supervisor.network import gate, link_pod
from burstlane.supervisor.network.gate import ReplicaGate, gate_key
from burstlane.supervisor.network.multiplexer import Multiplexer
from burstlane.supervisor.network.ports import REPLICA_PORTS, free_port
from tests.support.gateways import PATIENCE_S, closed_port, reply_on, until
from tests.support.machines import Network

KEY, NODE = gate_key("an attempt's token"), "192.0.2.2"
REQUEST = b"GET /anything HTTP/1.1\r\nHost: replica\r\nUser-Agent: %b\r\n\r\n" % (b"x" * 64)


@pytest.fixture
def gate_before():
    """Open a gate in front of a URL, and return its entry in a route."""

    def gate_before(url, name="gated"):
        listener = socket.create_server(("127.0.0.1", 0))
        connect = partial(socket.create_connection, ("127.0.0.1", urlsplit(url).port))
        stack.enter_context(closing(ReplicaGate(listener, connect, KEY)))
        entry = {"id": name, "url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        return entry | {"pool": "home", "home": True, "state": "ready", "gate_key": KEY}

    with ExitStack() as stack:
        yield gate_before


def answer_to(url, data):
    with socket.create_connection(
        (urlsplit(url).hostname, urlsplit(url).port), PATIENCE_S
    ) as caller:
        caller.sendall(data)
        with suppress(ConnectionResetError):
            return caller.recv(100)
    return b""


def test_a_gateway_with_the_key_is_served_as_if_there_were_no_gate(
    either_loop, replica, gate_before
):
    only = replica()
    either_loop.serve(gate_before(only.url), health="/health")
    body = b"0123456789" * 100_000
    for _ in range(3):
        assert either_loop.ask("POST", "/chat/echo", body).status == 200
    assert [(seen.path, seen.body) for seen in only.seen] == [("/echo", body)] * 3


@pytest.mark.parametrize("first", [b"", gate_key("another's token").encode(), KEY[:-1].encode()])
def test_a_caller_without_the_key_never_reaches_the_replica(replica, gate_before, first):
    url = gate_before((only := replica()).url)["url"]
    assert answer_to(url, first + REQUEST) == b"" and not only.seen
    assert answer_to(url, KEY.encode() + REQUEST).startswith(gate.OPEN)
    until(lambda: only.seen)


def test_a_silent_caller_is_dropped(replica, gate_before, monkeypatch):
    monkeypatch.setattr(gate, "_KEY_WITHIN_S", 0.05)
    assert answer_to(gate_before(replica().url)["url"], KEY[:10].encode()) == b""


def test_a_post_for_a_dead_replica_behind_a_live_gate_goes_to_another(
    gateway, replica, gate_before
):
    held, dead = closed_port()
    with held:
        gateway.serve(gate_before(dead), replica(home=False))
        assert gateway.ask("POST", "/chat/", b"once").status == 200


def test_a_replica_behind_a_gate_is_called_by_a_loopback_name(gateway, replica, gate_before):
    """Some servers that listen on loopback refuse any other `Host`."""

    def redirect(request):
        request.reply(302, b"", Location=f"http://{request.headers['Host']}/next")

    entry = gate_before((only := replica(script=redirect)).url)
    gateway.serve(entry | {"url": entry["url"].replace("127.0.0.1", "localhost")})
    assert gateway.ask().getheader("Location") == "/chat/next"
    assert only.seen[0].headers["Host"].startswith("127.0.0.1:")


def test_a_gate_goes_on_after_its_process_was_out_of_threads(replica, gate_before, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    url = gate_before(replica().url)["url"]
    with monkeypatch.context() as limited:
        limited.setattr(threading.Thread, "start", refuse)
        assert answer_to(url, KEY.encode()) == b""
    assert answer_to(url, KEY.encode()) == gate.OPEN


@pytest.fixture
def silent_gate():
    """Yield a listener that answers nobody, and its entry in a route."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        entry = {"id": "new", "url": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        yield listener, entry | {"pool": "home", "home": True, "state": "ready", "gate_key": KEY}


@pytest.mark.parametrize("is_called", [False, True])
def test_a_replica_that_was_never_reached_is_reported_at_its_first_failed_check(
    gateway, silent_gate, monkeypatch, is_called
):
    """An update drains the old replica before a third check could have timed out."""
    monkeypatch.setattr(health_checks, "_TIMEOUT_S", 0.05)
    monkeypatch.setattr(health_checks, "_DOUBTFUL_EVERY_S", 10 * PATIENCE_S)
    monkeypatch.setattr(backends, "CONNECT_TIMEOUT_S", 10 * PATIENCE_S)
    gateway.serve()
    with ExitStack() as stack:
        if is_called:
            stack.enter_context(closing(gateway.send()))
            until(lambda: gateway.service().queue)
        gateway.serve(silent_gate[1])

        def health():
            with gateway.control.lock:
                return gateway.control.gauges.healthy("id-chat", "new", time.monotonic())

        until(lambda: health() is False)


def test_requests_that_another_replica_answered_are_not_counted_as_failed(
    gateway, replica, silent_gate
):
    """Ten failures would stop an update at once, though its replica may soon be in reach."""
    (listener, entry), control = silent_gate, gateway.control
    gateway.serve(entry, replica(home=False))
    waiting = [gateway.send("POST", "/chat/", b"once") for _ in range(12)]
    until(lambda: sum(backend.in_flight for backend in gateway.service().backends.values()) == 12)
    listener.close()
    assert [reply_on(connection).status for connection in waiting] == [200] * 12
    until(lambda: control.gauges.outcomes("id-chat", "a") == (12, 0))
    assert control.gauges.outcomes("id-chat", "new") == (0, 0)


def test_a_gate_is_passed_at_the_far_end_of_a_managed_clusters_link(
    either_loop, replica, gate_before, monkeypatch
):
    near, far = socket.socketpair()
    with closing(Multiplexer(near)) as link, closing(Multiplexer(far, link_pod._dial_replica)):
        monkeypatch.setattr(PodTunnelAddress, "_open_link", lambda _: link)
        pod = {"kubeconfig": None, "context": None, "namespace": "nlp", "node": "eks-1"}
        either_loop.serve(gate_before((only := replica()).url) | {"node": "eks-1", "link_pod": pod})
        assert either_loop.ask("POST", "/chat/", b"hello").status == 200
        assert [seen.body for seen in only.seen] == [b"hello"]


class Reports(dict):
    """This stands for a supervisor's reporter."""

    def report(self, kind, **fields):
        self[kind] = fields


@pytest.fixture
def networks():
    """Yield a node and its neighbour. This thread is on the node meanwhile."""
    with closing(Network.new()) as node, closing(Network.new()) as neighbour:
        node.cable(neighbour, "eth0", f"{NODE}/24", "eth0", "192.0.2.1/24")
        with node.entered():
            yield node, neighbour


@contextmanager
def supervised(node, host=None, nodes=(), **serving):
    """Yield the port and the reports of a ready replica, which listens at `host` or as told."""
    spec = {"contact": {"url": "", "token": "an attempt's token"}, "rank": 0, "nodes": nodes}
    serving |= {"health": None, "start_timeout_s": 60}
    supervisor = ReplicaSupervisor(spec, serving, reports := Reports())
    port = int(supervisor.variables["PORT"])
    node.listen(host or supervisor.variables["BURSTLANE_HOST"], port)
    supervisor.start(lambda: None)
    until(lambda: "ready" in reports)
    yield port, reports
    supervisor.halt()
    for held in filter(None, (supervisor._claim, supervisor._metrics_claim, supervisor._gate)):
        held.close()


@pytest.mark.bridge
def test_in_a_cluster_a_neighbour_finds_only_the_gate(networks, monkeypatch):
    node, neighbour = networks
    monkeypatch.setenv("BURSTLANE_ADDRESS", NODE)
    with supervised(node, nodes=["n1"]) as (port, reports), neighbour.entered():
        assert reports.keys() == {"ready"} and reports["ready"]["gated"]
        assert not neighbour.reaches(NODE, port)
        assert answer_to(reports["ready"]["url"], REQUEST) == b""
        assert answer_to(reports["ready"]["url"], KEY.encode()) == gate.OPEN


@pytest.mark.bridge
def test_a_replica_that_listens_everywhere_is_warned_of_or_else_firewalled(networks):
    node, neighbour = networks
    with supervised(node, "0.0.0.0") as (port, reports):
        assert neighbour.reaches(NODE, port) and "with no key" in reports["warning"]["message"]
    node.run("nft", "-f", "-", text=replica_rules(REPLICA_PORTS))
    with supervised(node, "0.0.0.0", firewalled=True) as (port, reports):
        assert not neighbour.reaches(NODE, port) and "warning" not in reports
    for _ in range(20):
        assert neighbour.reaches(*node.listen(NODE, free_port("")).getsockname())
