"""These tests burst from a real server into a second real cluster, behind a stand-in autoscaler."""

import json
import sqlite3
import sys
import urllib.request
from contextlib import closing, suppress

import pytest

from burstlane.client._api import Api
from burstlane.engines.kubernetes.api import path_of
from burstlane.model.app_folder import AppFolder
from tests.support.kubernetes import HOST
from tests.support.live import Live, until
from tests.support.managed import ManagedCluster, running_cloud_lab
from tests.support.policy import home
from tests.support.queues import REDIS_PASSWORD, RedisProducer, redis_server

pytestmark = pytest.mark.kubernetes

# It saves only when it is told to stop, so each resume shows that a notice was used.
TRAIN = """
saved=$BURSTLANE_CHECKPOINT_DIR/attempts
echo "attempt $BURSTLANE_ATTEMPT in $BURSTLANE_POOL after [$(cat $saved 2>/dev/null)]"
[ "$BURSTLANE_POOL" = home ] && exit
trap 'printf $BURSTLANE_ATTEMPT >> $saved; exit' TERM
echo "waiting $BURSTLANE_ATTEMPT"
sleep 600 & wait
"""
WORKER = """
import time
from burstlane.queues import work

def handle(message):
    print("took", message.body.decode(), message.deliveries, flush=True)
    time.sleep(2 if message.body == b"slow" else 0)

work(handle)
"""
SLOW_S = 240


@pytest.fixture(scope="module")
def cloud_lab(kubernetes_lab):
    with running_cloud_lab(kubernetes_lab) as lab:
        yield lab


@pytest.fixture
def laptop(cloud_lab, tmp_path):
    """Yield a server that listens only on loopback, and the cluster that it may burst into."""
    live, cloud = Live(tmp_path), ManagedCluster(cloud_lab, tmp_path)
    yield live, cloud
    try:
        live.close()
    finally:
        cloud.close()


@pytest.fixture
def beside_the_cluster(cloud_lab):
    """Move the test into the cloud's network, where a queue is within reach of server and pods."""
    with cloud_lab.network():
        yield


@pytest.fixture
def only_restricted_pods(cloud_lab):
    """Have the team's namespace enforce Pod Security's strictest level."""

    def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        with cloud_lab.network():
            path = path_of("namespaces", name="burstlane-default")
            cloud_lab.admin.patch(path, {"metadata": {"labels": labels}})

    enforce("restricted")
    yield
    enforce(None)


def wait_for_log(live, name, text):
    try:
        until(lambda: text in live.log(name), SLOW_S, every=0.5)
    except AssertionError as error:
        error.add_note(f"{live.log(name)}\n{audit(live)}\n{(live.home / 'server.log').read_text()}")
        raise


def audit(live):
    return "\n".join(row["message"] for row in live.client.audit())


def books_and_bill(live, cloud):
    """Return what is booked once every node has gone, and what the nodes' lifetimes cost."""
    cloud.autoscaler.keeps_empty_s = 0
    until(lambda: not (cloud.autoscaler.live() or live.client.nodes()), SLOW_S, every=0.5)
    with closing(sqlite3.connect(AppFolder(str(live.home)).database)) as rows:

        def is_each_node_booked():
            """The server lists no late node, and books it at its first look after the end."""
            names = {node for (node,) in rows.execute("SELECT node FROM ledger")}
            found = [record for record in cloud.records() if record.host]
            hosts = {record.host for record in found}
            return hosts == set(cloud.autoscaler.instances) and all(
                one.node in names for one in found
            )

        with suppress(AssertionError):  # The sums then show what is missing.
            until(is_each_node_booked, every=0.2)
        [[booked]] = rows.execute("SELECT total(amount) FROM ledger WHERE node IS NOT NULL")
        offers = [json.loads(data)["offer"] for (data,) in rows.execute("SELECT data FROM nodes")]
    prices = {(one["type"], one["market"]): one["price"] + one["disk_price"] for one in offers}
    return booked, sum(
        prices[one.type, one.market] * (one.ended_at - one.started_at) / 3600
        for one in cloud.autoscaler.instances.values()
    )


def reclaim(live, cloud, name):
    """Give notice to the workload's node, and wait until its attempt has ended."""
    *earlier, attempt = live.attempts(name)
    cloud.reclaim(attempt["node"])
    until(lambda: live.attempts(name)[len(earlier)]["ended"], SLOW_S, every=0.2)


def places(attempts):
    return [(attempt["pool"], attempt["state"]) for attempt in attempts]


def test_a_job_of_a_cluster_passes_a_sold_out_offer_loses_its_spot_node_and_resumes_at_home(
    kubernetes_cluster, cloud_lab, tmp_path
):
    with closing(ManagedCluster(cloud_lab, tmp_path)) as cloud:
        cloud.autoscaler.stock = {("g4dn.xlarge", "spot"): 0}
        end_their_job = kubernetes_cluster.occupy(2, 2)
        config = kubernetes_cluster.config | cloud.config
        config["pools"] |= {"eks": cloud.pool(markets="spot")}
        live = kubernetes_cluster.live.up(**config)
        until(lambda: len(live.client.nodes(owned_too=True)) == 2)
        live.submit("train", TRAIN, gpus=1, checkpoint="auto", market="spot", grace=10)

        wait_for_log(live, "train", "waiting 1")
        assert cloud.autoscaler.asked == [("g4dn.xlarge", "spot"), ("g5.xlarge", "spot")]
        assert "the autoscaler says FailedScheduling: Failed to schedule pod" in audit(live)
        cloud.autoscaler.stock["g5.xlarge", "spot"] = 0
        reclaim(live, cloud, "train")
        end_their_job()

        attempts = live.wait("train")["attempts"]
        assert places(attempts) == [("eks", "reclaimed"), ("home", "succeeded")]
        assert "attempt 2 in home after [1]" in live.log("train")
        booked, billed = books_and_bill(live, cloud)
        assert booked == pytest.approx(billed, rel=0.01)


@pytest.mark.usefixtures("only_restricted_pods")
def test_a_job_of_a_laptop_loses_its_spot_node_resumes_on_another_and_comes_home(laptop):
    live, cloud = laptop
    live.up(pools={"home": home(gpus=1), "eks": cloud.pool(markets="spot")}, **cloud.config)
    live.submit("other", "echo started; exec sleep 600", gpus=1, latency="critical")
    wait_for_log(live, "other", "started")
    live.submit("train", TRAIN, gpus=1, checkpoint="auto", market="spot", grace=10, duration="9h")

    wait_for_log(live, "train", "waiting 1")
    reclaim(live, cloud, "train")
    wait_for_log(live, "train", "waiting 2")
    live.client.cancel("other")

    attempts = live.wait("train")["attempts"]
    assert places(attempts) == [("eks", "reclaimed"), ("eks", "moved"), ("home", "succeeded")]
    assert "attempt 2 in eks after [1]" in live.log("train")
    assert "attempt 3 in home after [12]" in live.log("train")
    booked, billed = books_and_bill(live, cloud)
    assert booked == pytest.approx(billed, rel=0.01)
    assert not cloud.autoscaler.repacked
    until(lambda: not cloud.lab.get("pods"))


def test_a_node_in_another_region_gets_no_data(laptop):
    live, cloud = laptop
    cloud.autoscaler.region, cloud.autoscaler.keeps_empty_s = "us-east-1", SLOW_S
    live.up(pools={"home": home(gpus=0), "eks": cloud.pool()}, **cloud.config)
    live.submit("claims", "echo ran", gpus=1, tier="uk-only")

    until(lambda: "region=us-east-1, not eu-west-2" in audit(live), SLOW_S, every=0.5)
    live.client.cancel("claims")
    booked, billed = books_and_bill(live, cloud)
    # This node lives for a few seconds, so the margin is what one second of it costs.
    assert booked == pytest.approx(billed, abs=0.6e6 / 3600)
    assert live.attempts("claims") == []
    assert not cloud.lab.get("secrets", "!owner")
    assert [sorted(job["metadata"]["labels"]) for job in cloud.lab.get("jobs")] == [
        ["burstlane/claim", "burstlane/gang", "burstlane/holds", "burstlane/owner"]
    ]


def test_half_a_gang_is_given_back_its_late_node_is_booked_and_a_whole_one_meets(laptop):
    live, cloud = laptop
    cloud.autoscaler.most_delivered, cloud.autoscaler.keeps_empty_s = 1, SLOW_S
    pool = cloud.pool(markets="on-demand", types="g4dn.xlarge", gang_wait=1, cool_off="1h")
    live.up(pools={"home": home(gpus=0), "eks": pool}, **cloud.config)
    meet = """if [ $RANK = 0 ]; then nc -l -p $MASTER_PORT </dev/null
    else until echo "from rank $RANK" | nc $MASTER_ADDR $MASTER_PORT; do sleep 1; done; fi"""
    live.submit("gang", meet, gpus=1, nodes=2)

    until(lambda: "only 1 of the gang's 2 nodes came" in audit(live), SLOW_S, every=0.5)
    until(lambda: not cloud.lab.get("pods"), SLOW_S, every=0.2)
    cloud.autoscaler.most_delivered = 2
    until(lambda: sum(bool(one.started_at) for one in cloud.autoscaler.live()) == 2, SLOW_S)
    live.up(pools={"home": home(gpus=0), "eks": pool | {"gang_wait": "3m"}}, **cloud.config)

    wait_for_log(live, "gang", "from rank 1")
    (attempt,) = live.wait("gang")["attempts"]
    assert len(set(attempt["nodes"])) == 2
    # Each node was rented twice, and no second of its life is booked twice or left out.
    booked, billed = books_and_bill(live, cloud)
    assert len(cloud.autoscaler.instances) == 2
    assert audit(live).count("with no record, and is booked") == 1
    assert booked == pytest.approx(billed, rel=0.01)


def test_a_worker_follows_a_queue_and_leaves_its_node_to_a_job_whose_own_comes_and_is_booked(
    beside_the_cluster, laptop
):
    live, cloud = laptop
    cloud.autoscaler.most_delivered, cloud.autoscaler.keeps_empty_s = 1, SLOW_S
    # The lab's image has no Python. This one is given none of the packages that are installed.
    python, paths = f"{sys._base_executable} -S", sorted({"/usr", sys.base_prefix})
    pool = cloud.pool(markets="on-demand", types="g4dn.xlarge", mounts=paths)
    live.up(pools={"home": home(gpus=0), "eks": pool}, **cloud.config)
    (live.home / "secrets").mkdir(mode=0o700, exist_ok=True)
    (live.home / "secrets/QUEUE_PASSWORD").write_text(REDIS_PASSWORD)
    with redis_server(HOST) as url:
        producer = RedisProducer(url, "stream")
        producer.send("a", "b")
        keys = {"kind": "worker", "queue": producer.spec | {"poll": 0.5}, "replicas": {"max": 1}}
        live.submit(
            "drain", f"{python} worker.py", {"worker.py": WORKER}, gpus=1, paths=paths, **keys
        )
        wait_for_log(live, "drain", "took b")
        (pod,) = cloud.lab.get("pods", "burstlane/run")
        logs = ("logs", "-n", pod["metadata"]["namespace"], pod["metadata"]["name"])
        until(lambda: "took b" in cloud.lab.kubectl(*logs, expect=None), every=0.5)

        live.submit("train", "true", gpus=1)
        until(lambda: len(cloud.autoscaler.asked) == 2, SLOW_S)
        producer.send("slow")
        wait_for_log(live, "drain", "took slow")
        live.client.cancel("drain")
        live.wait("drain", "cancelled")
        assert producer.redis.xpending(producer.key, "burstlane")["pending"] == 0
    taken = [line for line in live.log("drain").splitlines() if line.startswith("took")]
    assert taken == ["took a 1", "took b 1", "took slow 1"]
    assert [attempt["pool"] for attempt in live.attempts("drain")] == ["eks"]

    # The job's claim has the worker's node, and only now does the one come that was ordered for it.
    until(lambda: sum(bool(record.host) for record in cloud.records()) == 2, SLOW_S, every=0.2)
    cloud.autoscaler.most_delivered = 2
    live.wait("train")
    until(lambda: sum(bool(one.started_at) for one in cloud.autoscaler.live()) == 2, SLOW_S)
    booked, billed = books_and_bill(live, cloud)
    assert booked == pytest.approx(billed, rel=0.01)
    assert audit(live).count("-surplus was billed") == 1
    units = Api(live.client).get("/cost/units")
    assert [(one["unit"], one["count"]) for one in units if one["name"] == "drain"] == [("task", 3)]


def test_with_the_server_killed_a_service_serves_on_and_a_job_ends_at_its_lease(laptop):
    live, cloud = laptop
    pool = cloud.pool(markets="on-demand", lease="28s", cool_off=1)
    live.up(pools={"home": home(gpus=0), "eks": pool}, **cloud.config)
    serve = "echo hello > index.html; exec httpd -f -p $PORT"
    keys = {"kind": "service", "public": True, "replicas": {"min": 1, "max": 1}}
    live.submit("site", serve, gpus="A10G:1", **keys)
    live.submit("train", TRAIN, gpus="T4:1", checkpoint="auto", grace=2, tier="uk-only")
    wait_for_log(live, "train", "waiting 1")
    until(lambda: live.client.workload("site")["replicas"]["ready"], SLOW_S, every=0.5)
    url = until(lambda: live.client.workload("site")["url"]).rstrip("/")

    def page():
        with urllib.request.urlopen(f"{url}/index.html", timeout=SLOW_S) as reply:
            return reply.read()

    def deadline():
        jobs = cloud.lab.get("jobs", "burstlane/run")
        (job,) = [job for job in jobs if "train" in job["metadata"]["annotations"].values()]
        return job["spec"]["activeDeadlineSeconds"]

    assert page() == b"hello\n"
    (sealed,) = cloud.lab.get("pods", "burstlane/sealed=true")
    assert sealed["metadata"]["annotations"]["burstlane/workload"] == "train"
    host, first = cloud.host_of(live.attempts("train")[-1]["node"]), deadline()
    until(lambda: deadline() > first + 2, SLOW_S, every=0.5)
    live.kill_server()

    until(lambda: cloud.autoscaler.instances[host].ended_at, SLOW_S)
    assert page() == b"hello\n"
    cloud.autoscaler.stock["g4dn.xlarge", "on-demand"], cloud.autoscaler.says_no = 0, False
    asked = len(cloud.autoscaler.asked)
    live.up()
    until(lambda: live.attempts("train")[0]["state"] == "lease")
    # Its next node is never brought, and cancelling withdraws the claim without waiting for one.
    until(lambda: len(cloud.autoscaler.asked) > asked)
    for name in ("train", "site"):
        live.client.cancel(name)
    booked, billed = books_and_bill(live, cloud)
    assert booked == pytest.approx(billed, rel=0.01)
    assert "its work no longer needs it" in audit(live)


def test_doctor_proves_the_pool_and_names_a_missing_right(laptop):
    live, cloud = laptop
    pools = {"home": home(gpus=0), "eks": cloud.pool()}

    def findings(*words):
        report = json.loads(live.command("doctor", "--json", *words, expect=None).stdout)
        return {found["check"]: found for found in report["findings"] if found["pool"] == "eks"}

    live.up(pools=pools, **cloud.config)
    found = findings("--yes")
    for check in ("credentials", "rights", "region", "admission", "node"):
        assert found[check]["level"] == "ok", found[check]
    assert cloud.autoscaler.asked == [("g4dn.xlarge", "on-demand")]

    live.up(pools=pools, teams={"default": {}, "robotics": {}}, **cloud.config)
    found = findings("--no-jobs")
    assert found["rights"]["level"] == "failure"
    assert "create jobs in burstlane-robotics" in found["rights"]["detail"]
