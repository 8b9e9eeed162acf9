"""Any HTTP goes through as it was sent."""

import hashlib
import http.client
import json
import random
import threading

import pytest

from burstlane.gateway import exchange, inbound
from tests.support.gateways import PATIENCE_S, read_all, reply_on, until


def canned(data):
    def script(request):
        request.wfile.write(data)
        request.hang_up()

    return script


def test_methods_paths_and_bodies_arrive_on_one_connection(either_loop, replica):
    behind = replica()
    either_loop.serve(behind)
    client = http.client.HTTPConnection("127.0.0.1", either_loop.port, timeout=PATIENCE_S)
    for method, asked, arrives, body in [
        ("GET", "/chat", "/", None),
        ("GET", "/chat?a=1", "/?a=1", None),
        ("POST", "/chat/v1/a%20b/?q=/../&r", "/v1/a%20b/?q=/../&r", "é".encode()),
        ("PATCH", "/CHAT//x", "//x", b"{}"),
        ("DELETE", "http://elsewhere.invalid/chat/x", "/x", None),
    ]:
        client.request(method, asked, body)
        seen = json.load(client.getresponse())
        assert (seen["method"], seen["body"]) == (method, (body or b"").decode())
        assert behind.seen[-1].requestline == f"{method} {arrives} HTTP/1.1"
    client.close()


def test_headers_pass_except_those_of_one_hop(gateway, replica):
    behind = replica()
    gateway.serve(behind)
    sent = {
        "X-Mine": "kept",
        "X-Empty": "",
        "Connection": "x-hop, content-length",
        "X-Hop": "dropped",
        "Keep-Alive": "timeout=1",
        "X-Forwarded-For": "10.0.0.9",
        "X-Forwarded-Prefix": "/made-up",
    }
    assert gateway.ask("POST", "/chat/", b"hi", sent).json["headers"] == {
        "Host": behind.url.removeprefix("http://"),
        "Accept-Encoding": "identity",
        "Content-Length": "2",
        "X-Mine": "kept",
        "X-Empty": "",
        "X-Forwarded-For": "10.0.0.9, 127.0.0.1",
        "X-Forwarded-Host": f"127.0.0.1:{gateway.port}",
        "X-Forwarded-Prefix": "/chat",
        "X-Forwarded-Proto": "http",
    }


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_goes_up_and_comes_down_whole(either_loop, replica, chunked):
    either_loop.serve(
        replica(script=lambda handler: handler.reply(200, handler.body, "application/x-bytes"))
    )
    data = random.Random(1).randbytes(8_000_000)
    body = (data[at : at + 70_001] for at in range(0, len(data), 70_001)) if chunked else data
    reply = either_loop.ask("PUT", "/chat/", body)
    assert hashlib.sha256(reply.body).digest() == hashlib.sha256(data).digest()


def test_a_client_that_does_not_read_slows_the_replica_down(either_loop, replica):
    size = 40_000_000
    either_loop.serve(replica(script=lambda handler: handler.reply(200, bytes(size), "text/plain")))
    connection = either_loop.send()
    [client] = until(
        lambda: [client for client in list(either_loop.gateway.proxy.clients) if client.congested]
    )
    reports = len(either_loop.control.reports)
    until(lambda: len(either_loop.control.reports) > reports + 3)
    assert client.transport.get_write_buffer_size() < 1_000_000
    assert len(reply_on(connection).body) == size


def test_an_event_reaches_the_client_before_the_next_is_made(either_loop, replica):
    behind = replica()
    either_loop.serve(behind)
    reply = either_loop.send("POST", "/chat/stream").getresponse()
    assert b"first" in reply.readline()
    behind.go.set()
    assert reply.read().endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("answer", "status", "body"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\nuntil closed", 200, b"until closed"),
        (b"HTTP/1.1 204 No Content\r\n\r\n", 204, b""),
        (b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n", 304, b""),
        (b"HTTP/1.1 103 \r\nLink: x\r\n\r\nHTTP/1.1 418 \r\nContent-Length: 1\r\n\r\nt", 418, b"t"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\naHTTP/1.1 200 OK\r\n\r\nb", 200, b"a"),
    ],
)
def test_every_way_to_end_a_reply(gateway, replica, answer, status, body):
    gateway.serve(replica(script=canned(answer)))
    reply = gateway.ask()
    assert (reply.status, reply.body) == (status, body)


def test_cookies_and_trailers_come_back(gateway, replica):
    head = (
        b"HTTP/1.1 200 OK\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\nTransfer-Encoding: chunked\r\n"
    )
    gateway.serve(replica(script=canned(head + b"\r\n1\r\nx\r\n0\r\nX-Sum: 9\r\n\r\n")))
    reply = read_all(gateway.raw(b"GET /chat/ HTTP/1.1\r\nConnection: close\r\n\r\n"))
    assert reply == head + b"Connection: close\r\n\r\n1\r\nx\r\n0\r\nX-Sum: 9\r\n\r\n"


def test_pipelined_requests_are_answered_in_order(either_loop, replica):
    either_loop.serve(replica())
    asked = (
        b"HEAD /chat/1 HTTP/1.1\r\n\r\nGET /none HTTP/1.1\r\n\r\nGET /chat/3 HTTP/1.1\r\n\r\nbad"
    )
    replies = read_all(either_loop.raw(asked)).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"404", b"200", b"400"]
    assert replies[0].endswith(b"\r\n\r\n")
    assert b'"path": "/3"' in replies[2]


def test_an_http_1_0_client_gets_no_chunks(gateway, replica):
    behind = replica()
    behind.go.set()
    gateway.serve(behind)
    head, _, body = read_all(gateway.raw(b"GET /chat/stream HTTP/1.0\r\n\r\n")).partition(
        b"\r\n\r\n"
    )
    assert b"chunked" not in head
    assert body.startswith(b"data: ") and body.endswith(b"[DONE]\n\n")


def test_expect_is_answered_before_the_body(gateway, replica):
    gateway.serve(replica())
    head = b"POST /chat/ HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 2\r\n"
    client = gateway.raw(head + b"Connection: close\r\n\r\n")
    assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"hi")
    assert b'"body": "hi"' in read_all(client)


def test_an_offer_of_http_2_does_not_lose_the_body(gateway, replica):
    gateway.serve(replica())
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAM"}
    seen = gateway.ask("POST", "/chat/", b"prompt", offer).json
    assert seen["body"] == "prompt"
    assert not offer.keys() & seen["headers"].keys()


def test_a_websocket_carries_both_ways_and_holds_its_slot(either_loop, replica):
    def shout(request):
        request.wfile.write(b"HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        while (line := request.rfile.readline()) != b"bye\n":
            request.wfile.write(line.upper())
        request.hang_up()

    either_loop.serve(replica(script=shout))
    upgrade = b"GET /chat/ws HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    client = either_loop.raw(upgrade + b"early\n")
    with client.makefile("rb") as lines:
        assert lines.readline().startswith(b"HTTP/1.1 101")
        assert http.client.parse_headers(lines)["Upgrade"] == "websocket"
        assert lines.readline() == b"EARLY\n"
        assert either_loop.service().meter.in_flight == 1
        client.sendall(b"later\nbye\n")
        assert lines.read() == b"LATER\n"
    client.close()
    until(lambda: either_loop.service().meter.in_flight == 0)


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ("{own}/base/docs/", "/chat/docs/"),
        ("/base/docs/", "/chat/docs/"),
        ("/chat/docs/", "/chat/docs/"),
        ("https://login.invalid/base/", "https://login.invalid/base/"),
    ],
)
def test_a_redirect_to_the_replica_stays_behind_the_gateway(gateway, replica, given, seen):
    behind = replica(
        script=lambda handler: handler.reply(307, b"", Location=given.format(own=behind.url))
    )
    gateway.serve(behind.entry(url=f"{behind.url}/base/"))
    assert gateway.ask("GET", "/chat/docs").getheader("Location") == seen
    assert behind.seen[0].path == "/base/docs"


def test_a_domain_serves_each_service_at_its_root(start, replica):
    gateway = start(domain="models.example")
    gateway.serve(replica())
    assert (
        gateway.ask("GET", "/v1/x", headers={"Host": "Chat.models.example:443"}).json["path"]
        == "/v1/x"
    )


@pytest.mark.parametrize(
    ("asked", "status"),
    [
        (b"\x16\x03\x01 a TLS hello", 400),
        (b"GET /chat/%2e%2E/other HTTP/1.1\r\nConnection: close\r\n\r\n", 400),
        (b"POST /chat/ HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"POST /chat/ HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (b"POST /chat/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nnot hex\r\n", 400),
        (b"POST /chat/ HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 501),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 405),
        (b"GET /chat/ HTTP/1.1\r\nX: " + b"x" * 70_000, 431),
        (b"GET /chat/" + b"x" * 70_000 + b" HTTP/1.1\r\n\r\n", 431),
        (b"POST /chat/ HTTP/1.1\r\nContent-Length: 101\r\n\r\n", 413),
        (b"POST /chat/ HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n65\r\n" + bytes(101), 413),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_bad_requests_are_refused_and_reach_no_replica(gateway, replica, asked, status):
    behind = replica()
    gateway.serve(behind, max_body_bytes=100)
    head, _, body = read_all(gateway.raw(asked)).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d" % status)
    assert json.loads(body)["error"]["message"]
    assert not behind.seen


def test_a_refusal_reaches_a_client_that_is_still_uploading(either_loop, replica):
    either_loop.serve(replica(), max_body_bytes=1000)
    assert either_loop.ask("POST", "/chat/", bytes(5_000_000)).status == 413


def test_clients_that_stall_are_let_go(gateway, replica, monkeypatch):
    monkeypatch.setattr(inbound, "HEAD_TIMEOUT_S", 0.05)
    monkeypatch.setattr(exchange, "BODY_TIMEOUT_S", 0.05)
    gateway.serve(replica())
    assert read_all(gateway.raw(b"GET /chat/ HT")) == b""
    monkeypatch.setattr(inbound, "HEAD_TIMEOUT_S", PATIENCE_S)
    assert b" 408 " in read_all(gateway.raw(b"PUT /chat/ HTTP/1.1\r\nContent-Length: 9\r\n\r\nab"))
    assert gateway.service().meter.in_flight == 0


def test_connections_over_the_limit_are_told_so(gateway):
    gateway.gateway.proxy.max_clients = 1
    with gateway.raw():
        until(lambda: gateway.gateway.proxy.clients)
        assert gateway.ask("GET", "/-/healthz").json["error"]["code"] == "too-many-connections"


def test_concurrent_callers_each_get_their_own_reply(either_loop, replica):
    either_loop.serve(replica("a"), replica("b"), concurrency=2)
    answers = {}

    def call(caller):
        for turn in range(10):
            answers[f"{caller}-{turn}"] = either_loop.ask("POST", body=f"{caller}-{turn}").json

    callers = [threading.Thread(target=call, args=(number,)) for number in range(10)]
    for thread in callers:
        thread.start()
    for thread in callers:
        thread.join()
    assert len(answers) == 100
    assert all(sent == answer["body"] for sent, answer in answers.items())


@pytest.mark.parametrize(
    ("method", "chunked", "status"), [("GET", False, 200), ("POST", False, 404), ("PUT", True, 200)]
)
def test_a_body_that_a_replica_skips_does_not_spoil_the_next_request(
    gateway, replica, monkeypatch, method, chunked, status
):
    monkeypatch.setattr("tests.support.gateways._Handler.read_body", lambda _: b"")
    behind = replica(
        script=lambda handler: handler.reply(status if handler.path == "/first" else 200, b"{}")
    )
    gateway.serve(behind)
    framing, body = (b"Transfer-Encoding: chunked", b"0\r\n\r\n")
    if not chunked:
        framing, body = b"Content-Length: 2", b"{}"
    head = b"%b /chat/first HTTP/1.1\r\nConnection: close\r\n%b\r\n\r\n" % (
        method.encode(),
        framing,
    )
    assert read_all(gateway.raw(head + body)).startswith(b"HTTP/1.1 %d" % status)
    assert not any(backend.idle for backend in gateway.service().backends.values())
    assert gateway.ask("POST", "/chat/second").status == 200
