"""A cut reply is seen as cut, a leaver's request is dropped, and a busy replica is not dead."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from burstlane.gateway import health_checks
from burstlane.model.wire.readings import EngineReader
from burstlane.supervisor.attempt import replica as supervision
from tests.support.gateways import PATIENCE_S, read_all, reply_on, until


def test_over_http_1_0_a_cut_reply_ends_in_a_reset(either_loop, replica):
    def die_in_the_middle(request):
        request.begin_stream()
        request.event("half")
        request.hang_up()

    either_loop.serve(replica(script=die_in_the_middle))
    with pytest.raises(ConnectionResetError):
        read_all(either_loop.raw(b"GET /chat/ HTTP/1.0\r\n\r\n"))


@pytest.mark.parametrize("size", [1000, 400_000, 20_000_000])
def test_a_queued_request_is_dropped_when_its_client_leaves(gateway, replica, size):
    gateway.serve(only := replica(), concurrency=1)
    held = gateway.send("GET", "/chat/held")
    until(lambda: only.seen)
    with gateway.raw(b"POST /chat/ HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size + b"x" * size):
        until(lambda: gateway.service().queue)
    until(lambda: not gateway.service().queue)
    only.go.set()
    assert reply_on(held).status == 200 and len(only.seen) == 1
    assert gateway.gateway.proxy.spool_space.used == 0


class OneAtATime(BaseHTTPRequestHandler):
    """This handler answers nothing else while it works on a POST, like a simple image model."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.page)

    def do_POST(self):
        self.server.working.set()
        self.server.go.wait(PATIENCE_S)
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def listen():
    servers = []

    def listen(port, page=b""):
        servers.append(server := HTTPServer(("127.0.0.1", int(port)), OneAtATime))
        server.page, server.go, server.working = page, threading.Event(), threading.Event()
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield listen
    for server in servers:
        server.go.set()
        server.shutdown()
        server.server_close()


class Reports(list):
    """This stands for a supervisor's reporter."""

    def report(self, kind, **_):
        self.append(kind)


@pytest.fixture
def supervisor():
    spec = {"contact": {"url": ""}, "rank": 0}
    serving = {"health": "/health", "metrics": "/metrics", "start_timeout_s": 60, "drain_s": 0}
    watching = supervision.ReplicaSupervisor(spec, serving, Reports())
    yield watching
    watching.halt()
    watching._claim.close()
    watching._metrics_claim.close()


def test_a_replica_lives_while_it_works_on_a_request_and_no_longer(
    gateway, supervisor, listen, monkeypatch
):
    for name, seconds in {"_TIMEOUT_S": 0.1, "_PAUSE_S": 0.02, "_REQUEST_S": 0.2}.items():
        monkeypatch.setattr(supervision, name, seconds)
    monkeypatch.setattr(health_checks, "_TIMEOUT_S", 0.05)
    monkeypatch.setattr(health_checks, "_HEALTHY_EVERY_S", 0.05)
    server, given_up, excused = listen(supervisor.variables["PORT"]), threading.Event(), []
    is_working = supervisor._is_working_on_a_request
    supervisor._is_working_on_a_request = lambda now: excused.append(is_working(now)) or excused[-1]
    supervisor.start(given_up.set)
    until(lambda: supervisor.ready)
    url = f"http://127.0.0.1:{server.server_port}"
    entry = {"id": "a", "url": url, "pool": "home", "home": True, "state": "ready"}
    gateway.serve(entry, health="/health")
    rendering = gateway.send("POST", "/chat/render", b"")
    until(lambda: server.working.is_set() and any(excused))
    # From here on, the first failed check that is not excused ends it.
    monkeypatch.setattr(supervision, "UNHEALTHY_S", 0)
    excused.clear()
    [backend] = gateway.service().backends.values()
    until(lambda: len(excused) > 4 and backend.stalled)
    assert all(excused) and backend.healthy and not given_up.is_set()
    rendering.close()
    assert given_up.wait(PATIENCE_S) and "was unhealthy" in supervisor.problem
    until(lambda: not backend.healthy)


def test_tritons_metrics_are_read_from_their_own_port(supervisor, listen):
    supervisor.ready = True
    listen(supervisor.variables["PORT"], b"main")
    assert supervisor.metrics() == "main"
    page = b'nv_inference_pending_request_count{model="m",version="1"} 3\n'
    listen(supervisor.variables["BURSTLANE_METRICS_PORT"], page)
    assert EngineReader().read(supervisor.metrics())["waiting"] == 3


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
def test_sglangs_metrics_are_read(prefix):
    page = """
        sglang:num_queue_reqs{model_name="m",dp_rank="0"} 2.0
        sglang:num_queue_reqs{model_name="m",dp_rank="1"} 3.0
        sglang:num_running_reqs{model_name="m"} 8.0
        sglang:time_to_first_token_seconds_bucket{le="1.0",model_name="m"} %(count)s
        sglang:time_to_first_token_seconds_bucket{le="+Inf",model_name="m"} %(count)s
    """.replace("sglang:", prefix)
    reader = EngineReader()
    reader.read(page % {"count": 0})
    reading = reader.read(page % {"count": 20})
    assert (reading["waiting"], reading["running"], reading["p95_s"]) == (5, 8, 0.95)
