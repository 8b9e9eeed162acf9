"""These tests use the commands and the API as the manual describes them."""

import http.client
import json
import stat
from decimal import Decimal
from urllib.parse import urlsplit

import pytest

from burstlane import client


def test_run_needs_no_config_and_no_server_and_exits_with_the_jobs_code(live):
    assert "burstlane up" in live.command("ps", expect=1).stderr
    (live.folder / "hello.yaml").write_text("run: echo hello; exit 3")
    assert live.command("run", "hello.yaml", expect=3).stdout == "hello\n"
    assert "hello failed" in live.command("wait", "hello", expect=1).stdout
    assert stat.S_IMODE((live.home / "token").stat().st_mode) == 0o600
    assert live.json("down")["stopped"]
    assert not live.json("down")["stopped"]


def test_a_first_config_is_valid_and_a_bad_reload_keeps_the_old_one(live):
    live.command("init")
    assert "already there" in live.command("init", expect=2).stderr
    assert live.json("check", "burstlane.yaml")["kind"] == "config"
    (live.folder / "bad.yaml").write_text("pools:\n  home: {engine: locall}")
    assert "bad.yaml:2: pools.home.engine" in live.command("up", "-c", "bad.yaml", expect=2).stderr
    first = live.json("up")
    assert "Did you mean `local`" in live.command("up", "-c", "bad.yaml", expect=2).stderr
    assert live.json("up") == first
    assert first["rehearsal_pools"] == ["rehearsal"]


def test_every_command_prints_the_promised_json(shared_server):
    server = shared_server
    file = server.write(
        "shown", run="echo hi; echo 1 > $BURSTLANE_OUTPUT_DIR/n; sleep 1", gpus="H100"
    )
    options = server.json("submit", file, "--dry-run")["options"]
    assert (server.json("ps", "--all"), server.bill()["vms"]) == ([], [])
    name = server.json("submit", file)["id"]
    assert server.client.nodes()[0].keys() >= {"id", "pool", "market", "state"}
    assert server.json("wait", "shown")["id"] == name
    (job,) = server.json("ps", "--all")
    assert job.keys() >= {"id", "name", "kind", "team", "state", "cost", "url", "attempts"}
    assert job["attempts"][0].keys() >= {"pool", "node", "market", "started", "ended"}
    assert server.json("why", name)["options"] == options
    assert [(o["market"], o["verdict"], o["reason"], o["expected_cost"]) for o in options][::2] == [
        ("owned", "refused", "no-fit", None),
        ("on-demand", "chosen", "cheapest", "3.00"),
    ]
    assert server.json("logs", "shown")["text"] == "hi\n"
    assert server.json("outputs", "shown")["files"] == ["n"]
    cost = server.json("cost")
    assert Decimal(cost["total"]) == Decimal(cost["by_team"]["default"]) >= Decimal(job["cost"]) > 0
    assert {"allocate", "release"} <= {row["action"] for row in server.json("audit") if row["team"]}
    assert server.json("sandbox", "bill")["vms"][0]["tags"]["environment"] == "burst"
    for words in (["ps", "-a"], ["cost"], ["why", name], ["sandbox", "bill"]):
        done = server.command(*words)
        assert "costs nothing" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["submit", "nowhere.yaml"], "Can't read nowhere.yaml"),
        (["why", "nobody"], "There is no workload 'nobody'"),
        (["sandbox", "reclaim", "../x"], "No sandbox node"),
        (["cost", "--month", "May"], "is not a month"),
        (["sumbit"], "Did you mean `submit`"),
    ],
)
def test_bad_input_exits_with_2(shared_server, words, message):
    assert message in shared_server.command(*words, expect=2).stderr


def test_work_that_can_never_run_is_refused_with_a_reason_for_each_pool(shared_server):
    file = shared_server.write("vain", run="true", gpus="H100", datasets=["claims"])
    error = shared_server.command("submit", file, expect=2).stderr
    assert "home: no-fit" in error and "london: residency" in error


def request(server, method, path, token, **headers):
    connection = http.client.HTTPConnection(urlsplit(server.client.server()["url"]).netloc)
    connection.request(method, path, headers={"Authorization": f"Bearer {token}"} | headers)
    reply = connection.getresponse()
    return reply.status, json.loads(reply.read())


def test_a_large_body_is_refused_before_it_is_sent(shared_server):
    token = (shared_server.home / "token").read_text()
    length = {"Content-Length": str(10**9)}
    assert request(shared_server, "POST", "/v1/workloads", token, **length)[0] == 413


def test_the_clients_public_names():
    assert set(client.__all__) == {
        *("Client", "LogChunk", "BurstlaneError", "InputError", "NotFoundError", "ServerAwayError"),
        "NotRunningError",
    }
