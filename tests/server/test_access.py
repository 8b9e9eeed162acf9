"""These tests cover roles, tokens, secrets, datasets and browser sessions on one live server."""

import json
import subprocess
import sys
from contextlib import closing
from urllib.parse import quote

import pytest

from burstlane.cli.embedded import connect_or_start
from burstlane.client import BurstlaneError, Client, InputError, NotFoundError
from burstlane.client._api import Api
from burstlane.control.credentials import scoped_token
from burstlane.db.database import Database
from tests.support.access import call, client_with, new_token
from tests.support.live import Live, until
from tests.support.policy import burst, home

pytestmark = pytest.mark.slow

CONFIG = {
    "pools": {"home": home(), "london": burst()},
    "teams": {"vision": {}, "speech": {}},
    "datasets": {"claims": {"tier": "open", "teams": ["vision"]}},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    live = Live(tmp_path_factory.mktemp("access"))
    live.env["BURSTLANE_SECRET_SERVERS_OWN"] = "for-admins-only"
    try:
        live.url = live.up(**CONFIG).client.server()["url"]
        yield live
    finally:
        live.close()


def reconfigure(server, **changes):
    (server.folder / "burstlane.yaml").write_text(json.dumps(CONFIG | changes))
    server.client.reload()


@pytest.fixture
def isolated(server):
    """Members' work is accepted, and stays queued while the one GPU is busy."""
    pools = {"home": home(isolation="bubblewrap")}
    blocker = server.submit("blocker", "sleep 600", team="vision", gpus=1, cpus=1)
    until(lambda: server.client.workload(blocker)["state"] == "running")
    reconfigure(server, pools=pools)
    yield
    for workload in reversed(server.client.workloads()):
        server.client.cancel(workload["id"])
    until(lambda: not server.client.workloads())  # Or the next test's blocker would burst.
    reconfigure(server)


def audited(server, action):
    return [row for row in server.client.audit() if row["action"] == action]


def files_holding(server, text):
    files = (path for path in server.home.rglob("*") if path.is_file())
    return [file.name for file in files if text.encode() in file.read_bytes()]


def test_a_token_from_making_to_revoking(server):
    made = server.json("token", "create", "ci", "--team", "vision", "--expires", "1h")
    client = Client(server.url, made["token"])
    assert Api(client).get("/session")["roles"] == {"vision": "member"}
    assert files_holding(server, made["token"]) == []
    assert files_holding(server, (server.home / "token").read_text()) == ["token"]
    assert made["id"] in server.command("token", "list").stdout

    server.command("token", "revoke", made["token"])
    with pytest.raises(BurstlaneError, match="was revoked"):
        client.workloads()
    rows = [row for row in audited(server, "token") if made["id"] in row["message"]]
    assert [(row["actor"], row["team"]) for row in rows] == [("root", "vision")] * 2
    assert audited(server, "sign-in-refused")[-1]["actor"] == made["actor"]


def test_a_token_expires(server):
    wish = {"name": "brief", "roles": {"vision": "viewer"}, "lifetime_s": 1}
    token = Api(server.client).post("/tokens", wish)["token"]
    until(lambda: "expired at" in call(f"{server.url}/v1/workloads", token=token).text)


@pytest.mark.parametrize(
    ("wish", "words"),
    [
        ({"roles": {"speech": "viewer"}}, "role admin in team speech"),
        ({"roles": {"vision": "admin", "*": "viewer"}}, "admin in the installation"),
        ({"component": "gateway"}, "admin in the installation"),
        ({}, "either for teams, for a component or for calls"),
        ({"roles": {"vision": "member"}, "lifetime_s": 1e9}, "lifetime_s"),
        ({"roles": {"vision": "member"}, "name": "a\nb"}, "not a valid name"),
    ],
)
def test_a_teams_admin_hands_out_no_more_than_the_team(server, wish, words):
    api = Api(client_with(server, vision="admin", speech="member"))
    assert api.post("/tokens", {"name": "ok", "roles": {"vision": "admin"}})["token"]
    with pytest.raises(BurstlaneError, match=words):
        api.post("/tokens", {"name": "more"} | wish)


def test_a_member_may_not_run_as_the_servers_user(server):
    """Not on a sandbox node either, which is a process of the same user."""
    with pytest.raises(InputError, match=r"(?s)home: access: .*`isolation`.*london: access"):
        client_with(server, vision="admin").submit({"run": "id", "gpus": 1})
    refusal = audited(server, "refuse")[-1]
    assert (refusal["actor"][:11], refusal["team"]) == ("token:test:", "vision")


def test_a_member_submits_and_cancels_in_their_own_name(server, isolated):
    member, other = client_with(server, vision="member"), client_with(server, speech="member")
    work = {"name": "same", "run": "true", "gpus": 1}
    mine = member.submit(work, idempotency_key="k")["id"]
    theirs = other.submit(work, idempotency_key="k")["id"]
    assert member.submit(work, idempotency_key="k")["id"] == mine != theirs
    assert (member.workload("same")["id"], member.workload("same")["team"]) == (mine, "vision")
    assert [workload["id"] for workload in other.workloads()] == [theirs]
    with pytest.raises(NotFoundError):
        other.cancel(mine)
    with pytest.raises(BurstlaneError, match="role member in team vision"):
        client_with(server, vision="viewer", speech="member").cancel(mine)

    member.cancel("same")
    actor = Api(member).get("/session")["actor"]
    rows = {row["action"]: row["actor"] for row in server.client.audit(workload=mine)}
    assert (rows["submit"], rows["cancel"]) == (actor, actor)


def test_what_was_made_from_a_dataset_keeps_to_its_teams(server, isolated):
    run = "echo names; echo names > $BURSTLANE_OUTPUT_DIR/rows"
    reconfigure(server)
    server.wait(server.submit("reads", run, team="vision", datasets=["claims"]))
    server.wait(server.submit("plain", "true", team="vision", datasets=[]))
    reconfigure(server, pools={"home": home(isolation="bubblewrap")})
    speech = client_with(server, speech="member")
    both = client_with(server, speech="member", vision="viewer")
    later = {"run": "true", "gpus": 1, "datasets": []}
    with pytest.raises(InputError, match="claims is not open to team speech"):
        speech.submit(later | {"datasets": ["claims"]})
    with pytest.raises(InputError, match="no workload 'plain'"):
        speech.submit(later | {"after": ["plain"]})
    with pytest.raises(InputError, match="claims is not open to team speech"):
        both.submit(later | {"after": ["reads"]})
    both.cancel(both.submit(later | {"after": ["plain"]})["id"])

    assert both.outputs("reads", server.folder / "out") == ["rows"]
    reconfigure(server, datasets={"claims": {"tier": "open", "teams": []}})
    with pytest.raises(BurstlaneError, match="not open to your teams"):
        both.outputs("reads", server.folder / "out")
    with pytest.raises(BurstlaneError, match="not open to your teams"):
        list(both.logs("reads"))


def test_a_secret_reaches_its_teams_work_and_nothing_else(server):
    value = "s3cr3t-of-vision"
    words = [sys.executable, "-m", "burstlane", "secret", "set", "KEY", "--team", "vision"]
    subprocess.run(words, input=f"{value}\n".encode(), env=server.env, check=True)
    run = 'printf %s "${KEY:0:5}"; sleep 0.4; echo "${KEY:5} has ${#KEY}"'
    server.wait(server.submit("uses", run, team="vision", secrets=["KEY"]))
    assert server.log("uses") == f"*** has {len(value)}\n"
    assert files_holding(server, value) == []
    assert [(secret["team"], secret["name"]) for secret in server.json("secret", "list")] == [
        ("vision", "KEY")
    ]

    for name in ("KEY", "SERVERS_OWN"):
        with pytest.raises(InputError, match=f"team speech has no secret {name}"):
            client_with(server, speech="member").submit({"run": "env", "secrets": [name]})
    server.command("secret", "delete", "KEY", "--team", "vision")
    assert [row["message"] for row in audited(server, "secret")] == [
        "secret KEY set",
        "secret KEY deleted",
    ]


def browser(server, token):
    """Signed in by a link. Returns its cookie."""
    link = Api(Client(server.url, token)).post("/session/links?next=/runs")["url"]
    reply = call(link)
    assert (reply.status, reply.headers["Location"]) == (303, "/runs")
    cookie, *attributes = reply.headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=lax"} <= set(attributes)
    assert call(link).status == 401
    return cookie


def test_a_browser_changes_nothing_without_the_csrf_token(server):
    cookie, url = browser(server, (server.home / "token").read_text()), f"{server.url}/v1/session"
    session = call(url, Cookie=cookie).json()
    assert session["actor"] == audited(server, "sign-in")[-1]["actor"] == "root"
    good = {"X_CSRF_Token": session["csrf_token"]}
    for headers in ({}, {"X_CSRF_Token": "guess"}, good | {"Origin": "http://127.0.0.1:1"}):
        assert call(url, "DELETE", Cookie=cookie, **headers).status == 403
    assert call(f"{url}/links", "POST", Cookie=cookie, **good).status == 422
    assert call(url, token=cookie.partition("=")[2]).status == 401

    reply = call(url, "DELETE", Cookie=cookie, Origin=server.url, **good)
    assert reply.json() == {"ended": True} and "Max-Age=0" in reply.headers["Set-Cookie"]
    assert call(url, Cookie=cookie).status == 401


def test_a_session_has_its_tokens_roles_and_ends_with_it(server):
    cookie = browser(server, new_token(server.client, "laptop", speech="viewer"))
    session = call(f"{server.url}/v1/session", Cookie=cookie).json()
    assert (session["roles"], session["teams"]) == ({"speech": "viewer"}, ["speech"])
    Api(server.client).delete("/tokens/laptop")
    assert call(f"{server.url}/v1/session", Cookie=cookie).status == 401


@pytest.mark.parametrize("page", ["//example.test", "/\\example.test", "https://a", "/a\r\nb: c"])
def test_a_link_leads_to_no_other_site(server, page):
    with pytest.raises(InputError, match="next"):
        Api(server.client).post(f"/session/links?next={quote(page)}")


def test_an_attempt_that_has_ended_gets_no_secrets_while_its_workload_goes_on(server):
    Api(server.client).put("/secrets/vision/KEY", {"value": "hush"})
    run = '[ "$BURSTLANE_ATTEMPT" != 1 ] && sleep 600'
    spec = {"team": "vision", "datasets": [], "secrets": ["KEY"], "retries": 1}
    job = server.submit("twice", run, **spec)
    until(lambda: len(server.attempts("twice")) == 2)
    with closing(Database(server.home / "burstlane.db")) as database:
        tokens = [scoped_token(database.secret, f"attempt/{job}.0.{number}") for number in (1, 2)]
    ended, live = (
        call(f"{server.url}/v1/attempts/{job}.0.{number}/0/secrets", "POST", token)
        for number, token in enumerate(tokens, 1)
    )
    server.client.cancel(job)
    Api(server.client).delete("/secrets/vision/KEY")
    assert (ended.status, live.json()) == (404, {"KEY": "hush"})


def test_a_member_is_not_told_that_the_server_has_no_config(server, monkeypatch, capsys):
    monkeypatch.chdir(server.folder)
    monkeypatch.setenv("BURSTLANE_URL", server.url)
    monkeypatch.setenv("BURSTLANE_TOKEN", new_token(server.client, vision="member"))
    connect_or_start()
    assert capsys.readouterr().err == ""


def test_who_may_retry_a_job_or_resume_from_it(server, isolated, tmp_path):
    ada, grace = client_with(server, vision="member"), client_with(server, vision="member")
    (tmp_path / "private").write_text("Ada's own")
    keys = {"run": "true", "gpus": 1, "checkpoint": "auto", "datasets": ["claims"]}
    first = ada.submit(keys | {"name": "stopped"}, folder=tmp_path)["id"]
    ada.cancel(first)

    with pytest.raises(BurstlaneError, match="role member"):
        client_with(server, vision="viewer").retry(first)
    outsider, watcher = ({"speech": "member"} | more for more in ({}, {"vision": "viewer"}))
    with pytest.raises(NotFoundError):
        client_with(server, **outsider).retry(first)
    resuming = keys | {"name": "resuming", "datasets": [], "resume_from": first}
    with pytest.raises(InputError, match="There is no workload"):
        client_with(server, **outsider).submit(resuming)
    with pytest.raises(InputError, match="claims is not open to team speech"):
        client_with(server, **watcher).submit(resuming)

    # A teammate's retry sends no folder of theirs, whatever folder the job names.
    assert Api(ada).get(f"/workloads/{first}/origin")["folder"] == str(tmp_path)
    second = grace.retry(first, fresh=True)
    assert "runs the code that was sent before" in second["warnings"][0]
    assert Api(grace).get(f"/workloads/{second['id']}/origin")["folder"] is None

    # Nor does a member's command become an admin's by being retried by one.
    grace.cancel(second["id"])
    reconfigure(server)
    with pytest.raises(InputError, match="only an admin may"):
        server.client.retry(second["id"], fresh=True)
