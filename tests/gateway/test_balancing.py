"""Where requests go, how they wait, and when they are sent again."""

import http.client
import threading
import time

import pytest

from burstlane.gateway import health_checks
from burstlane.gateway.addresses import may_call
from burstlane.policy.scaling import gauges
from tests.support.gateways import closed_port, reply_on, until


def hold(gateway, count):
    """Requests that stay on their replica, or in the queue, each placed before the next."""
    connections, service = [], gateway.service()
    for _ in range(count):
        before = service.meter.in_flight + len(service.queue)
        connections.append(gateway.send("POST", "/chat/held"))
        until(lambda before=before: service.meter.in_flight + len(service.queue) > before)
    return connections


def loads(gateway):
    return {backend.id: backend.in_flight for backend in gateway.service().backends.values()}


def test_home_fills_first_and_then_the_fewest_in_flight_wins(gateway, replica):
    far, near = [replica(name, home=False) for name in "xy"], [replica(name) for name in "ab"]
    gateway.serve(*far, *near, concurrency=3)
    held = hold(gateway, 6)
    assert loads(gateway) == {"a": 3, "b": 3, "x": 0, "y": 0}
    held += hold(gateway, 4)
    assert loads(gateway) == {"a": 3, "b": 3, "x": 2, "y": 2}
    near[0].go.set()
    until(lambda: loads(gateway)["a"] == 0)
    assert gateway.ask().json["replica"] == "a"


def test_home_overflows_at_what_it_is_found_to_carry(gateway, replica):
    gateway.serve(replica("a"), replica("x", home=False), concurrency=16, fill=2)
    held = hold(gateway, 4)
    assert (len(held), loads(gateway)) == (4, {"a": 2, "x": 2})


def test_a_full_queue_answers_429_and_the_rest_are_served_in_order(gateway, replica):
    behind = replica()
    gateway.serve(behind, concurrency=1, max_queue=3)
    held = hold(gateway, 1)
    for number in range(3):
        held.append(gateway.send("POST", "/chat/", str(number)))
        until(lambda number=number: len(gateway.service().queue) > number)
    refused = gateway.ask()
    assert (refused.status, refused.json["error"]["code"]) == (429, "busy")
    assert 1 <= int(refused.getheader("Retry-After")) <= 60
    behind.go.set()
    assert [reply_on(connection).status for connection in held] == [200] * 4
    assert [request.body for request in behind.seen if request.body][-1] == b"2"


def test_a_wait_behind_busy_replicas_ends_in_429(gateway, replica):
    gateway.serve(replica(), concurrency=1, max_wait_s=0.05)
    [_held] = hold(gateway, 1)
    assert gateway.ask().status == 429


def test_s5_all_that_were_held_through_a_cold_start_are_answered(gateway, replica):
    behind = replica()
    behind.health = 503
    behind.go.set()
    gateway.serve(behind.entry(state="starting"), health="/health", max_wait_s=0.01)
    held = hold(gateway, 60)
    until(lambda: gateway.control.gauges.waiting("id-chat", time.monotonic()) == 60)
    assert not behind.seen
    gateway.serve(behind.entry(state="starting"), health="/health")
    behind.health = 200
    assert [reply_on(connection).status for connection in held] == [200] * 60


def test_a_start_that_never_ends_gives_503(gateway):
    gateway.serve(hold_s=0.05)
    reply = gateway.ask()
    assert reply.status == 503
    assert "burstlane why chat" in reply.json["error"]["message"]


def test_a_service_that_ends_releases_its_queue(gateway):
    gateway.serve()
    [held] = hold(gateway, 1)
    gateway.control.routes.clear()
    assert reply_on(held).status == 404


def test_s2_a_leaving_replica_finishes_its_stream_and_gets_no_more(gateway, replica, monkeypatch):
    monkeypatch.setattr(gauges, "_MEETING_S", 0)
    stays, leaves = replica("stays"), replica("leaves")
    gateway.serve(stays, leaves)
    streams = [gateway.send("POST", "/chat/stream").getresponse() for _ in range(2)]

    def drained():
        with gateway.control.lock:
            return gateway.control.gauges.drained("id-chat", "leaves", time.monotonic())

    gateway.serve(stays, leaves.entry(state="draining"))
    assert {gateway.ask().json["replica"] for _ in range(5)} == {"stays"}
    reports = len(gateway.control.reports)
    until(lambda: len(gateway.control.reports) > reports + 1)
    assert not drained()
    stays.go.set()
    leaves.go.set()
    assert all(stream.read().endswith(b"[DONE]\n\n") for stream in streams)
    until(drained)
    assert len(leaves.seen) == 1


def test_a_replica_whose_lease_has_lapsed_is_the_last_resort(gateway, replica):
    lapsed = replica("lapsed").entry(until=time.time() - 1)
    gateway.serve(lapsed, replica("paid", home=False), concurrency=1)
    until(lambda: any(backend.lapsed for backend in gateway.service().usable))
    [_held] = hold(gateway, 1)
    assert loads(gateway) == {"lapsed": 0, "paid": 1}
    assert gateway.ask().json["replica"] == "lapsed"


def test_a_post_that_was_never_sent_goes_to_another_replica(either_loop, replica):
    port, url = closed_port()
    with port:
        either_loop.serve(replica("gone").entry(url=url), replica("x", home=False))
        assert either_loop.ask("POST", body="once").json["body"] == "once"


@pytest.mark.parametrize("failure", ["hangs up", "503"])
@pytest.mark.parametrize(
    ("method", "headers", "again"),
    [
        ("GET", {}, True),
        ("PUT", {}, True),
        ("POST", {"Idempotency-Key": "k"}, True),
        ("POST", {}, False),
    ],
)
def test_only_a_safe_request_is_sent_twice(gateway, replica, failure, method, headers, again):
    bad = replica(
        script=lambda handler: handler.reply(503, b"") if failure == "503" else handler.hang_up()
    )
    good = replica("good", home=False)
    gateway.serve(bad, good)
    reply = gateway.ask(method, "/chat/", b"the body", headers)
    assert reply.status == (200 if again else 503 if failure == "503" else 502)
    assert (len(bad.seen), [request.body for request in good.seen]) == (1, [b"the body"] * again)


def test_a_request_that_breaks_replicas_is_tried_three_times_at_most(gateway, replica):
    all_bad = [replica(name, script=lambda handler: handler.hang_up()) for name in "abcde"]
    gateway.serve(*all_bad)
    assert gateway.ask().status == 502
    assert sum(len(bad.seen) for bad in all_bad) == 3


def test_a_body_too_large_to_keep_is_not_sent_again(gateway, replica):
    good = replica("good", home=False)
    gateway.serve(replica(script=lambda handler: handler.hang_up()), good)
    assert gateway.ask("PUT", body=bytes(2_000_000)).status == 502
    assert not good.seen


def test_a_stream_that_breaks_is_seen_to_be_cut_and_is_not_repeated(either_loop, replica):
    def dies(request):
        request.begin_stream()
        request.event("half")
        request.hang_up()

    other = replica("other", home=False)
    either_loop.serve(replica(script=dies), other)
    with pytest.raises(http.client.IncompleteRead):
        either_loop.ask()
    assert not other.seen


def test_a_silent_replica_gives_504(gateway, replica):
    gateway.serve(replica(), timeout_s=0.05)
    assert gateway.ask("POST", "/chat/held").status == 504
    assert loads(gateway) == {"a": 0}


@pytest.mark.parametrize("streaming", [False, True])
def test_the_replica_is_told_when_the_client_leaves(either_loop, replica, streaming):
    told = threading.Event()

    def generate(request):
        if streaming:
            request.begin_stream()
        try:
            request.rfile.read(1)
        finally:
            told.set()

    behind = replica(script=generate)
    either_loop.serve(behind)
    client = either_loop.send("POST")
    until(lambda: behind.seen)
    assert not told.is_set()
    client.close()
    until(told.is_set)
    until(lambda: loads(either_loop) == {"a": 0})


def test_a_client_that_leaves_the_queue_never_reaches_a_replica(gateway, replica):
    behind = replica()
    gateway.serve(behind, concurrency=1)
    first, second = hold(gateway, 2)
    second.close()
    until(lambda: not gateway.service().queue)
    behind.go.set()
    assert reply_on(first).status == 200
    assert len(behind.seen) == 1


def test_an_unhealthy_replica_is_left_out_until_it_recovers(gateway, replica, monkeypatch):
    monkeypatch.setattr(health_checks, "_HEALTHY_EVERY_S", 0.02)
    home = replica("a")
    gateway.serve(home, replica("x", home=False), health="/health")
    gateway.control.away = True
    home.health = 503
    until(lambda: gateway.ask().json["replica"] == "x")
    home.health = 200
    until(lambda: gateway.ask().json["replica"] == "a")


def test_two_gateways_share_a_replicas_room(start, replica):
    one, two = start(), start()
    one.serve(replica("a"), replica("x", home=False), concurrency=2)
    two.catch_up()
    _held = hold(one, 2)
    until(lambda: any(backend.elsewhere == 2 for backend in two.service().usable))
    assert two.ask().json["replica"] == "x"


def test_one_bad_address_does_not_spoil_the_table(gateway, replica):
    good = replica()
    gateway.serve(good.entry(id="bad", url="http://host:port/\r\nX: y"), good)
    assert loads(gateway) == {"a": 0}


@pytest.mark.parametrize(
    ("ip", "allowed"),
    [
        ("169.254.0.7", False),
        ("::ffff:169.254.0.7", False),
        ("fe80::1%eth0", False),
        ("fd00:ec2::254", False),
        ("10.1.2.3", True),
        ("::1", True),
    ],
)
def test_link_local_addresses_are_ruled_out(ip, allowed):
    assert may_call(ip) is allowed
