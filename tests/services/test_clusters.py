"""These tests run services and workers on real Slurm and real Kubernetes."""

import http.client
import sys
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import pytest

from burstlane.client._api import Api
from tests.support.kubernetes import BURSTLANE, BUSYBOX, HOST, HOST_PYTHON, TOOLS
from tests.support.live import until
from tests.support.policy import burst, offer
from tests.support.queues import REDIS_PASSWORD, RedisProducer, redis_server
from tests.support.replicas import opener, submit_service, wait_for_replicas

WORKER = """
import os, time
from burstlane.queues import work

def handle(message):
    print("took", message.body.decode(), message.deliveries, flush=True)
    while message.body == b"slow" and not os.path.exists(os.environ["GO"]):
        time.sleep(0.05)

work(handle)
"""


def overflow_and_cancel(live, shared, python, **spec):
    """One replica in the cluster and one on a node that joins it, each in mid-reply."""
    until(lambda: len(live.client.nodes(owned_too=True)) == 2)
    event = {"at": datetime.now(UTC).isoformat(), "duration": "1h", "replicas": 2}
    keys = {"replicas": {"min": 1, "max": 2}, "schedule": [event], "concurrency": 1}
    submit_service(live, "chat", python, gpus=2, paths=[str(shared)], **keys | spec)
    wait_for_replicas(live, "chat", 2)
    call = opener(live, "chat")
    replies = [call(f"/until{shared}/end") for _ in range(2)]
    assert [reply.readline() for reply in replies] == [b"home\n", b"london\n"]
    assert "with no key" not in str(live.client.workload("chat")["warnings"])
    live.client.cancel("chat")
    (shared / "end").touch()
    assert [reply.read() for reply in replies] == [b"the end\n"] * 2
    live.wait("chat", "cancelled")


def follow_a_queue(live, shared, host, paths=(), **spec):
    """From zero and back; then a worker that is stopped in mid-task finishes it."""
    with redis_server(host) as url:
        producer, go = RedisProducer(url, "stream"), shared / "go"
        (live.home / "secrets").mkdir(mode=0o700, exist_ok=True)
        (live.home / "secrets/QUEUE_PASSWORD").write_text(REDIS_PASSWORD)
        spec |= {"kind": "worker", "queue": producer.spec | {"poll": 0.5, "cooldown": 0}}
        spec |= {"gpus": 1, "grace": 120, "paths": [str(shared), *paths], "env": {"GO": str(go)}}
        live.submit("drain", f"{sys.executable} worker.py", {"worker.py": WORKER}, **spec)
        until(lambda: "nothing waits" in live.client.why("drain")["summary"])
        assert live.attempts("drain") == []
        producer.send("a", "b")
        until(lambda: [attempt for attempt in live.attempts("drain") if attempt["ended"]], 180)
        assert [(attempt["pool"], attempt["state"]) for attempt in live.attempts("drain")] == [
            ("home", "retired")
        ]

        producer.send("slow")
        until(lambda: "took slow" in live.log("drain"), 180)
        live.client.cancel("drain")
        go.touch()
        live.wait("drain", "cancelled")
        taken = [line for line in live.log("drain").splitlines() if line.startswith("took")]
        assert taken == ["took a 1", "took b 1", "took slow 1"]
        assert producer.redis.xpending(producer.key, "burstlane")["pending"] == 0

    def counted():
        return [
            unit["count"] for unit in Api(live.client).get("/cost/units") if unit["unit"] == "task"
        ]

    until(lambda: counted() == [3])


@contextmanager
def gateway_from_the_chart(cluster):
    """Yields what calls a path at its pod. The server stays outside the cluster."""
    lab, live, where = cluster.lab, cluster.live, ("-n", "edge")
    token = live.json("token", "create", "edge", "--for", "gateway")["token"]
    # The lab's image borrows this machine's Python.
    folders = {f"python-{index}": source for index, source in enumerate(HOST_PYTHON)}
    gateway = {"enabled": True, "replicas": 1, "tokenSecret": "token", "tls": {"plain": True}}
    gateway |= {
        "env": [{"name": "PATH", "value": "/bin"}],
        "resources": {"requests": {"cpu": "10m"}},
        "extraVolumes": [
            {"name": key, "hostPath": {"path": folder}} for key, folder in folders.items()
        ],
        "extraVolumeMounts": [
            {"name": key, "mountPath": folder} for key, folder in folders.items()
        ],
    }
    server = {"enabled": False, "url": live.json("up")["url"], "tls": {"enabled": False}}
    lab.kubectl("create", "namespace", "edge")
    lab.kubectl("create", "secret", "generic", "token", f"--from-literal=token={token}", *where)
    values = {"image": BURSTLANE, "config": {"mode": "observe"}, "admissionPolicies": False}
    lab.helm_install("edge", server=server, gateway=gateway, **values)

    def call(path):
        lab.kubectl("rollout", "status", "deployment/edge-gateway", "--timeout=180s", *where)
        (pod,) = lab.get("pods", "app.kubernetes.io/name=burstlane-gateway")
        with closing(
            http.client.HTTPConnection(pod["status"]["podIP"], 8760, timeout=180)
        ) as connection:
            connection.request(
                "GET", path, headers={"X-Api-Key": (live.home / "token").read_text().strip()}
            )
            return connection.getresponse().read()

    try:
        yield call
    finally:
        lab.run(TOOLS / "helm", "uninstall", "edge", "--no-hooks", *where)


def london(cluster):
    node = offer(gpus="A100:2", memory="8GB")
    return burst(node, idle_timeout=1, **{"mounts": str(cluster.shared)} | cluster.burst)


@pytest.mark.slurm
def test_a_service_overflows_from_slurm_and_a_worker_follows_a_queue(slurm_cluster):
    cluster = slurm_cluster
    cluster.occupy(nodes=1)
    pools = cluster.config["pools"] | {"london": london(cluster)}
    live = cluster.live.up(**cluster.config | {"pools": pools})
    overflow_and_cancel(live, cluster.shared, sys.executable)
    follow_a_queue(live, cluster.shared, "127.0.0.1")


@pytest.mark.kubernetes
def test_overflow_a_deployment_as_baseline_a_worker_and_a_gateway_on_kubernetes(kubernetes_cluster):
    cluster = kubernetes_cluster
    cluster.occupy(2, 1)
    pools = cluster.config["pools"] | {"london": london(cluster)}
    live = cluster.live.up(**cluster.config | {"pools": pools})
    serve = "mkdir /tmp/w; echo theirs > /tmp/w/index.html; exec httpd -f -p 8000 -h /tmp/w"
    container = {"name": "web", "image": BUSYBOX, "command": ["sh", "-c", serve]}
    container["ports"] = [{"containerPort": 8000}]
    pod = {"containers": [container], "terminationGracePeriodSeconds": 0}
    template = {"metadata": {"labels": {"app": "web"}}, "spec": pod}
    cluster.lab.create(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", "namespace": "burstlane-default"},
            "spec": {"selector": {"matchLabels": {"app": "web"}}, "template": template},
        }
    )
    try:
        cluster.lab.kubectl("rollout", "status", "deployment/web", "-n", "burstlane-default")
        submit_service(live, "front", health="/", baseline={"deployment": "web"})
        overflow_and_cancel(live, cluster.shared, "python", cpus=0.1, memory="300MB")
        assert opener(live, "front")().read() == b"theirs\n"
        assert live.attempts("front") == []
        with gateway_from_the_chart(cluster) as call:
            follow_a_queue(live, cluster.shared, HOST, HOST_PYTHON, cpus=0.1, memory="300MB")
            assert call("/front/") == b"theirs\n"
    finally:
        cluster.lab.kubectl("delete", "deployment", "web", "-n", "burstlane-default")
