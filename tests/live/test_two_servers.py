"""These tests run two real servers on one real PostgreSQL."""

import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from burstlane.client import Client
from tests.support.live import until
from tests.support.policy import burst, home
from tests.support.servers import Servers

pytestmark = pytest.mark.postgres


@pytest.fixture
def pair(tmp_path, postgres_url):
    servers = Servers(tmp_path, postgres_url)
    yield servers
    servers.close()


def gated(live):
    """A command that notes each of its runs, and ends once the file `go` exists."""
    return f"echo run >> {live.folder}/runs; until [ -e {live.folder}/go ]; do sleep 0.1; done"


def assert_ran_once_and_booked(live, name, node):
    (live.folder / "go").touch()
    assert [attempt["node"] for attempt in live.wait(name)["attempts"]] == [node]
    until(lambda: not live.client.nodes())
    bill = live.bill()
    assert (live.folder / "runs").read_text() == "run\n"
    assert [(machine["id"], machine["running"]) for machine in bill["vms"]] == [(node, False)]
    booked = Decimal(live.client.cost("all")["burst"])
    assert booked > 0 and abs(booked - Decimal(bill["total"])) <= Decimal("0.00001")


def status_of(url):
    try:
        return urllib.request.urlopen(url).status
    except urllib.error.HTTPError as error:
        return error.code


def test_a_leader_killed_in_mid_launch_is_replaced_with_nothing_lost_or_doubled(pair):
    first, second = pair.add(), pair.add()
    assert first.leads()
    with pair.in_mid_launch(lambda: pair.submit("train", gated(pair), gpus=1)) as node:
        first.close()
    pair.submit("meanwhile", "true")  # Accepted while nobody leads.
    pair.wait("meanwhile")
    assert second.leads()
    assert_ran_once_and_booked(pair, "train", node)
    assert sorted(peer["role"] for peer in pair.json("servers")) == ["leader", "silent"]


def test_a_leader_that_freezes_is_replaced_and_comes_back_as_a_standby(pair):
    first, second = pair.add(), pair.add()
    with pair.in_mid_launch(lambda: pair.submit("train", gated(pair), gpus=1)) as node:
        first.send(signal.SIGSTOP)
    # The client's open connection is to the frozen server, and so is the node's first try.
    until(lambda: pair.client.workload("train")["state"] == "running")
    assert second.leads()

    first.send(signal.SIGCONT)
    until(lambda: "stands by" in first.log.read_text())
    assert first.client.workload("train")["state"] == "running"
    assert_ran_once_and_booked(pair, "train", node)

    second.send(signal.SIGTERM)
    assert second.process.wait() == 0
    until(first.leads)
    pair.wait(pair.submit("again", "true"))


def test_either_server_shows_what_was_handed_to_the_other(pair):
    leader, standby = pair.add(), pair.add()
    waits = {"run": "true", "gpus": 1, "duration": "10h"}
    pair.configure(teams={"default": {"gpu_quota": 1}}, pools={"home": home()})
    standby.client.reload()
    until(lambda: leader.client.server()["rehearsal_pools"] == [])
    until(lambda: len({peer["config"] for peer in pair.client.servers()}) == 1)

    pair.wait(pair.submit("warm", "true"))
    pair.submit("blocker", "sleep 600", gpus=1)
    for writer, reader in [(leader, standby), (standby, leader), (standby, standby)] * 5:
        name = writer.client.submit(waits)["id"]
        assert reader.client.workload(name)["state"] == "queued"
        writer.client.cancel(name)
        assert reader.client.workload(name)["state"] == "cancelled"
    assert standby.client.dry_run(waits)[0]["options"] == leader.client.dry_run(waits)[0]["options"]

    def submit(server):
        return Client(server.url, server.token).submit(waits, idempotency_key="once")["id"]

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(submit, [leader, standby] * 4))) == 1
    assert len(pair.client.workloads()) == 2


def test_a_node_renews_its_lease_through_a_server_that_started_after_it(pair):
    pair.configure(pools={"home": home(gpus=0), "london": burst(lease="12s", idle_timeout="1s")})
    first = pair.add()
    pair.submit("train", gated(pair), gpus=1, checkpoint="auto")
    until((pair.folder / "runs").exists)
    node = pair.client.nodes()[0]
    second = pair.add()
    first.send(signal.SIGTERM)
    until(second.leads)
    until(lambda: pair.bill()["vms"][0]["seconds"] > 14 or not pair.bill()["vms"][0]["running"])
    assert_ran_once_and_booked(pair, "train", node["id"])


def test_a_database_outage_is_reported_and_deposes_nobody(pair, postgres):
    first, second = pair.add(), pair.add()
    pair.submit("train", gated(pair))
    until((pair.folder / "runs").exists)
    postgres.stop()
    try:
        (pair.folder / "go").touch()
        assert "Check that PostgreSQL is up" in pair.command("ps", expect=1).stderr
        until(lambda: status_of(f"{second.url}/readyz") == 503)
        assert status_of(f"{second.url}/healthz") == 200
    finally:
        postgres.start()
    assert len(pair.wait("train")["attempts"]) == 1
    until(lambda: status_of(f"{second.url}/readyz") == 200)
    until(first.leads)
    assert postgres.sql(pair.url, "SELECT epoch FROM installation") == [(1,)]


def test_a_server_in_another_home_has_to_share_the_store(pair):
    store = {"store": str(pair.folder / "store")}
    first = pair.add()
    pair.env["BURSTLANE_HOME"] = str(pair.folder / "other")
    assert "one `server.store`" in pair.command("server", expect=2).stderr

    pair.env["BURSTLANE_HOME"] = str(pair.home)
    first.send(signal.SIGTERM)
    first.process.wait()
    assert "burstlane up" in pair.command("ps", expect=1).stderr
    pair.configure(server=store)
    pair.add()
    other = pair.add(env={"BURSTLANE_HOME": str(pair.folder / "other")})
    # With the first home's token, and code that the leader has to find.
    pair.wait(other.client.submit(pair.write("job", {"a": "found"}, run="cat a"))["id"])
    assert pair.log("job") == "found"
