"""Tokens and tiers."""

import time

import pytest

from burstlane.gateway.server_sync import GatewayLocation
from burstlane.model.wire.gateway import token_digest
from tests.support.gateways import TOKEN, read_all, reply_on, until


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def private(gateway, replica):
    for token, teams, expires in [
        ("ours", ["nlp"], time.time() + 3600),
        ("theirs", ["vision"], None),
        ("expired", ["nlp"], time.time() - 1),
    ]:
        gateway.control.callers[token_digest(token)] = {"teams": teams, "expires": expires}
    behind = replica()
    gateway.serve(behind, public=False)
    return behind


def test_only_the_teams_live_tokens_get_in_with_or_without_the_server(gateway, private):
    cases = [
        ({}, 401),
        (bearer(""), 401),
        (bearer("wrong"), 401),
        (bearer(token_digest("ours")), 401),
        (bearer("expired"), 401),
        (bearer("theirs"), 403),
        (bearer("ours"), 200),
        (bearer(TOKEN), 200),
        ({"authorization": "bearer  ours "}, 200),
        ({"X-Api-Key": "ours"}, 200),
    ]
    for gateway.control.away in (False, True):
        assert [(headers, gateway.ask(headers=headers).status) for headers, _ in cases] == cases
    assert len(private.seen) == 8


@pytest.mark.parametrize("public", [False, True])
def test_our_token_never_reaches_a_replica_but_its_own_key_does(gateway, private, public):
    gateway.serve(private, public=public)
    seen = gateway.ask(headers={"X-Api-Key": "ours", **bearer("the-servers-key")}).json["headers"]
    assert seen["Authorization"] == "Bearer the-servers-key"
    assert "ours" not in str(seen) + str(gateway.ask(headers=bearer("ours")).json)


def test_a_new_token_and_a_new_service_work_at_once_and_a_revoked_token_stops(gateway, replica):
    gateway.control.callers[token_digest("new")] = {"teams": ["nlp"], "expires": None}
    gateway.control.serve(replica(), public=False)
    assert gateway.ask(headers=bearer("new")).status == 200
    del gateway.control.callers[token_digest("new")]
    gateway.catch_up()
    assert gateway.ask(headers=bearer("new")).status == 401


def test_a_gateway_outside_the_tier_refuses_before_the_body(gateway, replica):
    behind = replica()
    gateway.serve(behind, refused="It is uk-only, and this gateway is in US.")
    head = b"POST /chat/ HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 9\r\n\r\n"
    reply = read_all(gateway.raw(head))
    assert reply.startswith(b"HTTP/1.1 451") and b"uk-only" in reply
    assert not behind.seen
    assert gateway.control.reports[-1]["country"] == "GB"


def test_a_tightened_tier_empties_the_queue(gateway, replica):
    behind = replica()
    gateway.serve()
    waiting = gateway.send("POST", body="private")
    until(lambda: gateway.service().queue)
    gateway.serve(behind, refused="It is now on-prem.")
    assert reply_on(waiting).status == 451
    assert not behind.seen


def test_saved_routes_are_not_used_from_another_country(start, replica):
    here = start()
    here.serve(replica())
    here.close()
    here.control.away = True
    assert start(place=GatewayLocation(country="US")).ask().json["error"]["code"] == "no-routes"


def test_metrics_need_a_token_and_show_only_its_teams(gateway, private):
    gateway.ask(headers=bearer("ours"))
    assert gateway.ask("GET", "/-/metrics").status == 401
    page = gateway.ask("GET", "/-/metrics", headers=bearer("ours")).body.decode()
    assert 'burstlane_gateway_requests_total{service="chat",status="200"} 1.0' in page
    assert 'burstlane_gateway_latency_seconds_count{service="chat"} 1.0' in page
    assert b"chat" not in gateway.ask("GET", "/-/metrics", headers=bearer("theirs")).body


def test_the_dashboards_cookie_neither_reaches_a_replica_nor_is_set_by_one(gateway, replica):
    def script(request):
        cookies = "burstlane-session-1a2b=planted\r\nSet-Cookie: theme=light"
        request.reply(200, b"", Set_Cookie=cookies)

    behind = replica(script=script)
    gateway.serve(behind)
    ours = "burstlane-session-1a2b=secret"
    for sent, seen in [(f"a=1; {ours}; b=2", "a=1; b=2"), (f"{ours}; a=1", "a=1"), (ours, None)]:
        reply = gateway.ask(headers={"Cookie": sent})
        assert behind.seen[-1].headers["Cookie"] == seen
        assert reply.headers.get_all("Set-Cookie") == ["theme=light"]
