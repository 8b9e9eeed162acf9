"""What a gateway reports, and how it lives through outages and restarts."""

import gzip
import json
import stat
import threading
import time

import pytest

from burstlane.gateway import server_sync
from burstlane.gateway.usage import UsageReader
from burstlane.model.errors import InputError
from burstlane.model.wire.gateway_checks import checked_report
from tests.support.gateways import TOKEN, Control, Running, until

TOKENS = {"prompt_tokens": 11, "details": {"cached_tokens": 3}, "completion_tokens": 5}


def test_it_serves_with_the_server_away_even_after_its_own_restart(start, replica, tmp_path):
    first, signed = start(), {"Authorization": f"Bearer {TOKEN}"}
    first.serve(replica(), public=False)
    first.control.away = True
    until(lambda: first.gateway.proxy.server_away)
    assert first.ask(headers=signed).status == 200
    first.close()
    second = start()
    assert (second.ask(headers=signed).status, second.ask().status) == (200, 401)
    [saved] = tmp_path.glob("cache/*/table-*")
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    assert TOKEN not in saved.read_text()

    # What both served meanwhile is booked once the server is back.
    second.control.away = False
    until(lambda: second.control.used("requests") == 2)
    until(lambda: not list(tmp_path.glob("cache/*/usage-*")))


@pytest.mark.parametrize("damage", ["", '{"format": 1, "data": {"routes": 3}}', "[1]"])
def test_damaged_saved_routes_are_set_aside(start, replica, tmp_path, damage):
    first = start()
    first.serve(replica())
    first.close()
    next(tmp_path.glob("cache/*/table-*")).write_text(damage)
    first.control.away = True
    second = start()
    assert second.ask("GET", "/-/healthz").status == 503
    second.control.away = False
    second.catch_up()
    assert second.ask().status == second.ask("GET", "/-/healthz").status == 200


def test_a_frozen_or_babbling_server_holds_up_no_request(replica, tmp_path, monkeypatch):
    monkeypatch.setattr(server_sync, "_TIMEOUT_S", 0.05)
    thaw = threading.Event()

    class Moody(Control):
        mood = None

        def __call__(self, report):
            return self.mood() if self.mood else super().__call__(report)

    control = Moody()
    gateway = Running(control, tmp_path / "no" / "such" / "folder")
    gateway.serve(replica())
    for control.mood in (thaw.wait, lambda: {"table": {"routes": None}}):
        until(lambda: gateway.gateway.proxy.server_away)
        assert gateway.ask().status == 200
        control.mood = None
        until(lambda: not gateway.gateway.proxy.server_away)
    thaw.set()
    gateway.close()


def test_leaving_finishes_streams_and_reports_them(either_loop, replica):
    gateway, behind = either_loop, replica()
    gateway.serve(behind)
    stream = gateway.send("POST", "/chat/stream").getresponse()
    gateway.stop()
    until(lambda: gateway.gateway.proxy.leaving)
    behind.go.set()
    assert stream.read().endswith(b"[DONE]\n\n")
    until(lambda: not gateway.thread.is_alive())
    assert [gateway.control.used(key) for key in ("prompt_tokens", "completion_tokens")] == [7, 2]
    assert gateway.control.gauges.gateways(time.monotonic()) == []


def test_answers_are_counted_for_home_and_burst_apart(gateway, replica):
    def answer(request):
        body = json.dumps({"usage": TOKENS}).encode()
        request.reply(int(request.path[1:]), gzip.compress(body), Content_Encoding="gzip")

    gateway.serve(replica("a", script=answer))
    for status in (200, 200, 400, 500):
        gateway.ask("POST", f"/chat/{status}")
    gateway.serve(replica("x", home=False, script=answer))
    gateway.ask("POST", "/chat/200")
    gateway.close()
    lines = [line for usage in gateway.control.usage.values() for line in usage["lines"]]
    for pool, home, requests in (("home", True, 2), ("london", False, 1)):
        own = [line for line in lines if (line["pool"], line["home"]) == (pool, home)]
        assert sum(line["requests"] for line in own) == requests
        assert sum(line["prompt_tokens"] for line in own) == 11 * requests
    assert gateway.control.gauges.outcomes("id-chat", "a") == (3, 1)


@pytest.mark.parametrize(("last", "counted"), [(b"data: [DONE]", 1), (b"data: [MORE]", 0)])
def test_a_stream_counts_if_its_client_hangs_up_at_the_last_event(gateway, replica, last, counted):
    hung_up = threading.Event()

    def generate(request):
        request.begin_stream()
        request.event({"usage": TOKENS})
        request.wfile.write(b"e\r\n%b\n\n\r\n" % last)
        try:
            request.rfile.read(1)
        finally:
            hung_up.set()

    gateway.serve(replica(script=generate))
    client = gateway.send("POST")
    with client.getresponse() as reply:
        until(lambda: reply.readline().strip() == last)
    client.close()
    until(hung_up.is_set)
    gateway.close()
    assert gateway.control.used("requests") == counted
    assert gateway.control.used("completion_tokens") == 5 * counted


def test_reports_become_signals_with_the_teams_own_servers_figures(gateway, replica):
    behind, control = replica(), gateway.control
    behind.metrics = "llamacpp:requests_deferred 3\nllamacpp:requests_processing 1\n"
    gateway.serve(behind.entry(state="starting", metrics=f"{behind.url}/metrics"), concurrency=1)
    gateway.ask()
    _held = [gateway.send("POST", "/chat/held") for _ in range(3)]
    until(lambda: control.gauges.waiting("id-chat", time.monotonic()) == 2)
    until(lambda: '"engine"' in json.dumps(control.reports))
    with control.lock:
        signals = control.gauges.signals("id-chat", ready=1, starting=0, now=time.monotonic())
    assert (signals.queue, signals.engine_waiting, signals.engine_slots) == (2, 3, 1)
    assert min(signals.arrival_rps, signals.service_s, signals.p95_s, signals.in_flight) > 0
    assert (
        sum(report["loads"]["id-chat"]["arrived"] for report in control.reports if report["loads"])
        == 4
    )


@pytest.mark.parametrize(
    ("reply", "counts"),
    [
        (json.dumps({"usage": TOKENS, "data": [0.5] * 1000}), (11, 5)),
        (
            json.dumps({"text": '"usage": {"prompt_tokens": 999}', "usage": TOKENS}, indent=2),
            (11, 5),
        ),
        (f'data: {{"usage":null}}\n\ndata: {json.dumps({"usage": TOKENS})}\n\n' * 2, (11, 5)),
        ('{"usage":{"input_tokens":9,"output_tokens":1}} {"usage":{"output_tokens":40}}', (9, 40)),
        ('{"usage":{"prompt_tokens":-1,"completion_tokens":"5"}}', (0, 0)),
        ('{"usage":{"prompt_tokens":1e400,"completion_tokens":true}}', (0, 0)),
        ('["usage", {"prompt_tokens": 4}]', (0, 0)),
    ],
    ids=range(7),
)
def test_tokens_are_found_however_a_reply_is_cut_up(reply, counts):
    for size in (1, 2, 7, 64, 100_000):
        reader = UsageReader()
        for at in range(0, len(reply), size):
            reader.feed(reply[at : at + size].encode())
        assert (reader.prompt_tokens, reader.completion_tokens) == counts


def test_a_malformed_report_is_refused_by_name(gateway, replica):
    gateway.serve(replica())
    good = until(lambda: [report for report in gateway.control.reports if report["loads"]])[0]
    load = good["loads"]["id-chat"]
    assert checked_report(good | {"from_a_later_version": 1})
    for key, value, named in [
        ("seconds", float("nan"), "seconds"),
        ("url", "javascript:alert(1)", "url"),
        ("loads", {"x": load | {"queue": -1}}, "loads"),
        ("loads", {"x": load | {"latencies": [[999, 1]]}}, "latencies"),
        ("usage", [{"key": "k"}], "usage"),
    ]:
        with pytest.raises(InputError, match=f"`{named}`"):
            checked_report(good | {key: value})
