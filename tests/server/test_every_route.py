"""Every route in the OpenAPI description, called by those who should get nothing from it.

Everything that team `tiger` has is named after it, so a leak shows as that word in a reply.
A new route needs a rule from `burstlane.server.rules`, and seldom anything here.
"""

import re
from contextlib import closing
from typing import NamedTuple
from urllib.parse import quote, urlencode

import pytest
from fastapi import APIRouter

from burstlane.client._api import Api
from burstlane.control.credentials import scoped_token
from burstlane.db.database import Database
from burstlane.server import app
from tests.support.access import call, new_token
from tests.support.live import Live, until
from tests.support.policy import burst, home

# By a parameter's name. These are the team's own.
TIGERS = {
    "name": "tiger-job",
    "workload": "tiger-job",
    "team": "tiger",
    "dataset": "tiger-data",
    "token": "tiger-ci",
    "secret": "TIGER_KEY",
}
NEUTRAL = {"stream": "0.1.0", "path": "result", "digest": "0" * 64, "month": "2026-01"}
_WORK = {"text": '{"run": "true", "team": "tiger", "datasets": []}'}
# For changes that teams may make: a body that would be accepted from tiger's own admin.
BODIES = {
    "POST /v1/workloads": _WORK,
    "POST /v1/dry-runs": _WORK,
    "POST /v1/tokens": {"name": "new", "roles": {"tiger": "viewer"}},
    "PUT /v1/secrets/{team}/{secret}": {"value": "replaced"},
}
# Changes that concern only the caller.
SELF_SERVICE = {"DELETE /v1/session", "POST /v1/session/links", "PUT /v1/code/{digest}"}
NODES_ADDRESS = "127.0.0.9"
FOR_NODES = {"node", "attempt", "boot", "files"}
FOR_TEAMS = {"viewer", "member", "team-admin"}


class Route(NamedTuple):
    """This is one route of the OpenAPI description, with its access rules."""

    method: str
    template: str
    rules: set[str]
    parameters: list[dict]

    def __str__(self):
        return f"{self.method} {self.template}"

    def paths(self):
        """With only what it requires, and with each filter that can name something of tiger's."""
        path, query = self.template, {}
        for parameter in self.parameters:
            value = (TIGERS | NEUTRAL).get(parameter["name"], "1")
            if parameter["in"] == "path":
                path = path.replace(f"{{{parameter['name']}}}", quote(value))
            elif parameter["required"]:
                query[parameter["name"]] = value
        filters = [{}]
        for parameter in (parameter for parameter in self.parameters if parameter["in"] == "query"):
            choices = [True] if parameter["name"] == "all" else parameter["schema"].get("enum", [])
            choices = [TIGERS[parameter["name"]]] if parameter["name"] in TIGERS else choices
            filters += [{parameter["name"]: choice} for choice in choices]
        return [f"{path}?{urlencode(query | entry)}" for entry in filters]


class Walk(NamedTuple):
    """This calls every route of a live server."""

    url: str
    routes: list[Route]
    tokens: dict[str, str]
    ids: list[str]

    def replies(self, token, routes=None):
        for route in self.routes if routes is None else routes:
            for path in route.paths():
                yield (
                    route,
                    path,
                    call(self.url + path, route.method, token, BODIES.get(str(route))),
                )

    def leak(self, route, path, reply):
        """A refusal may repeat what was asked."""
        found = re.findall("|".join([r"tiger[\w-]*", *self.ids]), reply.text, re.IGNORECASE)
        asked = f"{path} {BODIES.get(str(route))}" if reply.status >= 400 else ""
        return [item for item in found if item not in asked]


def routes_in(description):
    return [
        Route(method.upper(), path, set(operation["x-access"]), operation.get("parameters", []))
        for path, methods in description["paths"].items()
        for method, operation in methods.items()
    ]


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("walk"))
    try:
        live.up(
            pools={"home": home(gpus=0, gpu_hour_cost=1), "london": burst()},
            teams={"tiger": {"budget": 1000, "gpu_quota": 4}, "otter": {"budget": 10}},
            datasets={"tiger-data": {"tier": "open", "teams": "tiger"}},
            bridge={"network": [f"{NODES_ADDRESS}/32"]},
            limits={"failed_sign_ins_per_minute": 10_000},
        )
        api, spec = Api(live.client), {"team": "tiger", "datasets": ["tiger-data"]}
        api.put("/secrets/tiger/TIGER_KEY", {"value": "stripes"})
        run = "echo tiger-log; echo tiger-output > $BURSTLANE_OUTPUT_DIR/result"
        ids = [live.submit("tiger-job", run, **spec)]
        ids += [live.submit("tiger-burst", "sleep 600", gpus=1, **spec)]
        live.wait("tiger-job")
        ids += [until(live.client.nodes)[0]["id"]]
        with closing(Database(live.home / "burstlane.db")) as database:
            secret = database.secret
        calls = {"team": "tiger", "services": ["tiger-job"]}
        tokens = {
            "root": (live.home / "token").read_text(),
            "viewer": new_token(live.client, "watcher", tiger="viewer"),
            "tiger": new_token(live.client, "tiger-ci", tiger="admin"),
            "otter": new_token(live.client, otter="admin"),
            "node": scoped_token(secret, "node/other"),
            "attempt": scoped_token(secret, "attempt/other.0.1"),
            "key": api.post("/tokens", {"name": "app", "calls": calls})["token"],
            "gateway": api.post("/tokens", {"name": "edge", "component": "gateway"})["token"],
        }
        url = live.client.server()["url"]
        routes = routes_in(call(f"{url}/openapi.json", token=tokens["root"]).json())
        yield Walk(url, routes, tokens, ids)
    finally:
        live.close()


def test_every_route_names_a_rule_and_only_signing_in_is_open(monkeypatch):
    forgetful = APIRouter()
    forgetful.get("/forgotten", include_in_schema=False)(lambda: None)
    monkeypatch.setattr(app, "ROUTERS", (*app.ROUTERS, forgetful))
    routes = routes_in(app.create_app(None).openapi())
    assert [str(route) for route in routes if not route.rules] == ["GET /v1/forgotten"]
    unguarded = [route.template for route in routes if "anyone" in route.rules]
    assert [name for name in unguarded if re.match("/v1/(?!sign-in)", name)] == []


@pytest.mark.slow
@pytest.mark.parametrize("who", [None, "node", "attempt", "made-up"])
def test_strangers_and_other_nodes_get_nowhere(walk, who):
    for route, path, reply in walk.replies(walk.tokens.get(who, who)):
        assert reply.status == 401 or route.rules == {"anyone"}, (str(route), reply)
        assert not walk.leak(route, path, reply), (str(route), reply)


@pytest.mark.slow
def test_a_nodes_token_is_good_for_that_node(walk):
    reply = call(f"{walk.url}/v1/nodes/other/sync", "POST", walk.tokens["node"], {})
    assert reply.status == 200


@pytest.mark.slow
def test_from_a_rented_nodes_address_only_the_nodes_own_routes_answer(walk):
    """Even with the root token. On their own routes, it is the usual rule that refuses it."""
    for route in walk.routes:
        url = walk.url + route.paths()[0]
        reply = call(url, route.method, walk.tokens["root"], source=NODES_ADDRESS)
        assert reply.status == 403, (str(route), reply)
        assert ("A rented node may call only" in reply.text) == (not route.rules <= FOR_NODES)
    sync = f"{walk.url}/v1/nodes/other/sync"
    assert call(sync, "POST", walk.tokens["node"], {}, source=NODES_ADDRESS).status == 200
    whoami = f"{walk.url}/v1/session"
    assert call(whoami, token=walk.tokens["root"], source="127.0.0.10").status == 200


@pytest.mark.slow
def test_a_gateways_token_is_good_for_nothing_else(walk):
    others = [route for route in walk.routes if route.rules not in ({"gateway"}, {"anyone"})]
    for route, _, reply in walk.replies(walk.tokens["gateway"], others):
        assert reply.status == 403, (str(route), reply)


@pytest.mark.slow
def test_a_calling_key_is_good_for_no_route(walk):
    closed = [route for route in walk.routes if route.rules != {"anyone"}]
    for route, _, reply in walk.replies(walk.tokens["key"], closed):
        assert reply.status == 403, (str(route), reply)


def trespasses(walk, token, routes=None):
    """Where the holder of the token learns or changes something of tiger's."""
    found = {}
    for route, path, reply in walk.replies(token, routes):
        if route.rules == {"anyone"}:
            allowed = True
        elif not route.rules <= FOR_TEAMS or not route.rules:
            allowed = reply.status == 403
        elif "tiger" in path.partition("?")[0].lower() or route.method != "GET":
            # A 422 shows nothing. Add a body to BODIES, or a value to NEUTRAL.
            allowed = reply.status in (403, 404) or str(route) in SELF_SERVICE
        else:
            allowed = reply.status in (200, 403, 404)
        if not allowed or walk.leak(route, path, reply):
            found[str(route)] = (path, reply.status, reply.text[:300])
    return found


@pytest.mark.slow
def test_another_teams_admin_learns_and_changes_nothing(walk):
    assert trespasses(walk, walk.tokens["otter"]) == {}


@pytest.mark.slow
def test_the_walk_would_notice_a_leak(walk):
    """Routes that forgot to keep to the caller's teams would answer as they do to tiger."""
    reads = [route for route in walk.routes if route.method == "GET"]
    seen = trespasses(walk, walk.tokens["tiger"], reads).keys()
    listings = ("workloads", "nodes", "cost", "audit", "tokens", "secrets")
    assert {f"GET /v1/{route}" for route in listings} <= seen
    assert {str(route) for route in reads if "/workloads/{name}" in route.template} <= seen


@pytest.mark.slow
def test_a_viewer_reads_and_changes_nothing(walk):
    for route, _, reply in walk.replies(walk.tokens["viewer"]):
        if route.rules == {"anyone"}:
            continue
        if route.rules != {"viewer"}:
            assert reply.status == 403, (str(route), reply)
        elif route.method == "GET":
            assert reply.status < 500 and reply.status != 401, (str(route), reply)
        else:
            assert reply.status in (403, 404) or str(route) in SELF_SERVICE, (str(route), reply)
    output = call(f"{walk.url}/v1/workloads/tiger-job/outputs/result", token=walk.tokens["viewer"])
    assert output.text == "tiger-output\n"


@pytest.mark.slow
def test_a_body_is_not_waited_for_from_a_stranger(walk):
    long = {"Content_Length": "5000000"}
    assert call(f"{walk.url}/v1/workloads", "POST", **long).status == 401
    assert call(f"{walk.url}/v1/sign-in/token", "POST", **long).status == 413
