"""These tests run workloads through a real server, in real pods."""

import json
import os
import signal
from decimal import Decimal

import pytest

from burstlane.clouds.sandbox.account import SandboxAccount
from burstlane.engines.kubernetes.api import path_of
from tests.support.environments import make_venv
from tests.support.kubernetes import EMPTY, HOME_NODES, HOST_PYTHON
from tests.support.live import until
from tests.support.policy import burst, offer

pytestmark = pytest.mark.kubernetes

TEAMS = {"default": {}, "vision": {}, "speech": {}}
LOOK_AROUND = """
echo uid $(id -u); ls /var/run/secrets || echo no token
dd if=/dev/zero of=/dev/shm/batch bs=1M count=100 && echo shm holds it
cat $BURSTLANE_DATASET_CLAIMS/rows; touch $BURSTLANE_DATASET_CLAIMS/x || echo read-only
ls $BURSTLANE_DATASET_CLAIMS/../payroll || echo no neighbours
"""
# Each step needs both nodes. The first attempt saves step 3, and then waits to be killed.
TRAIN = """
import os, pathlib, socket, time
saved = pathlib.Path(os.environ["BURSTLANE_CHECKPOINT_DIR"], "step")
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "1":
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.1)
    while step := peer.recv(1):
        peer.sendall(step)
else:
    peer = socket.create_server(("", address[1])).accept()[0]
    start = int(saved.read_text()) if saved.exists() else 0
    print("starting after step", start)
    for step in range(start + 1, 6):
        peer.sendall(b"%d" % step)
        assert peer.recv(1) == b"%d" % step
        if step == 3:
            saved.write_text("3")
            time.sleep(600)
"""


def up(cluster, london=None, **config):
    pools = cluster.config["pools"] | ({"london": london} if london else {})
    live = cluster.live.up(**cluster.config | {"pools": pools, "teams": TEAMS} | config)
    until(lambda: len(live.client.nodes(owned_too=True)) == 2)
    return live


def rented(cluster, **changes):
    mounts = str(cluster.shared)
    return burst(offer(memory="8GB"), idle_timeout=2, mounts=mounts, **cluster.burst, **changes)


def pods_of(cluster, name):
    pods = cluster.lab.get("pods", "burstlane/run")
    return [pod for pod in pods if pod["metadata"]["annotations"].get("burstlane/workload") == name]


def evict(cluster, name):
    """Evict a workload's one pod, as draining its node would, and return the pod's namespace."""
    (about,) = [pod["metadata"] for pod in pods_of(cluster, name)]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": about["name"]}}
    path = path_of("pods", about["namespace"], about["name"])
    cluster.lab.admin.create(f"{path}/eviction", eviction)
    return about["namespace"]


def test_pods_are_confined_any_image_runs_and_each_failure_has_its_owner(cluster):
    for name in ("claims", "payroll"):
        (cluster.shared / name).mkdir()
        (cluster.shared / name / "rows").write_text(f"rows of {name}\n")
    (cluster.shared / "claims").chmod(0o777)
    claims = {"tier": "open", "copies": {"home": str(cluster.shared / "claims")}}
    absent = {"tier": "open", "copies": {"home": str(cluster.shared / "misspelt")}}
    cluster.settings["keep_failed"] = 1
    live = up(cluster, datasets={"claims": claims, "absent": absent})
    small = {"cpus": 0.1, "memory": "300MB"}
    live.submit("starved", "true", team="speech", datasets=["absent"], **small)
    again = '[ "$BURSTLANE_ATTEMPT" = 2 ] || { echo up; sleep 600; }'
    live.submit("evicted", again, team="vision", **small)
    live.submit("confined", LOOK_AROUND, team="speech", datasets=["claims"], **small)
    live.submit("bare", "echo nothing but a shell", team="speech", image=EMPTY, **small)
    live.submit("greedy", "python -c 'b\"x\" * 10**9'", team="speech", **small)
    live.submit("typo", "true", team="speech", image="localhost/No:Such:Image", **small)

    live.wait_for_log("evicted", "up")
    assert evict(cluster, "evicted") == "burstlane-vision"
    assert [attempt["state"] for attempt in live.wait("evicted")["attempts"]] == [
        "preempted",
        "succeeded",
    ]

    live.wait("confined")
    seen = live.log("confined").splitlines()
    for line in ("uid 65532", "no token", "shm holds it", "rows of claims", "read-only"):
        assert line in seen
    assert "no neighbours" in seen
    live.wait("bare")
    assert live.log("bare") == "nothing but a shell\n"
    for name, words in (
        ("greedy", "out of memory"),
        ("typo", "bad image"),
        ("starved", "has no files"),
    ):
        failed = live.wait(name, "failed")
        assert words in failed["message"]
        assert len(failed["attempts"]) == 1
    until(lambda: not any(cluster.lab.get(kind, "!owner") for kind in ("jobs", "pods", "secrets")))


def test_a_pod_that_is_evicted_and_gone_between_two_surveys_was_preempted_and_not_lost(cluster):
    live = up(cluster)
    live.submit("job", '[ "$BURSTLANE_ATTEMPT" = 2 ] || { echo up; sleep 600; }', team="vision")
    live.wait_for_log("job", "up")

    os.kill(live.pid, signal.SIGSTOP)
    try:
        evict(cluster, "job")
        until(lambda: not pods_of(cluster, "job"))
    finally:
        os.kill(live.pid, signal.SIGCONT)

    states = [attempt["state"] for attempt in live.wait("job")["attempts"]]
    assert states == ["preempted", "succeeded"]


def test_a_gang_bursts_loses_a_node_resumes_and_leaves_the_cluster_as_it_was(cluster):
    cluster.occupy(2, 2)
    live = up(cluster, rented(cluster))
    spec = {"team": "vision", "nodes": 2, "gpus": 1, "checkpoint": "1s", "grace": 1}
    live.submit("train", "python train.py", {"train.py": TRAIN}, **spec)
    until(lambda: any(attempt["checkpointed"] for attempt in live.attempts("train")), timeout=180)

    # Room for anybody's pod, and yet none lands there.
    nodes = live.attempts("train")[0]["nodes"]
    assert cluster.node_names() == sorted([*HOME_NODES, *nodes])
    stranger = cluster.job("stranger", "true", 0, "default")
    stranger["spec"]["template"]["spec"]["nodeSelector"] = {"burstlane/node": nodes[0]}
    cluster.lab.create(stranger)
    until(lambda: "untolerated taint" in json.dumps(cluster.lab.get("pods", "job-name=stranger")))

    SandboxAccount(live.home).machine(nodes[0]).power_off("reclaimed")
    first, second = live.wait("train")["attempts"]
    assert (first["pool"], second["pool"], second["number"]) == ("london", "london", 2)
    assert nodes[0] not in second["nodes"]
    assert "starting after step 3" in live.log("train")
    until(lambda: cluster.node_names() == list(HOME_NODES) and not live.client.nodes())
    assert not any(vm["running"] for vm in live.bill()["vms"])
    until(lambda: not cluster.lab.get("jobs", "burstlane/owner"))


def test_a_kubectl_job_is_adopted_bursts_and_is_booked_to_its_team(cluster):
    cluster.occupy(2, 2)
    live = up(cluster, rented(cluster, notice=5))
    marker = cluster.shared / "ran"
    cluster.submit_held(f"sleep 2; hostname > {marker}", 1, "speech", name="transcribe")
    (found,) = until(lambda: live.client.workloads(ended_too=True))

    (attempt,) = live.wait(found["id"])["attempts"]
    assert (found["name"], found["team"], attempt["pool"]) == ("transcribe", "speech", "london")
    (pod,) = cluster.lab.get("pods", "job-name=transcribe")
    assert marker.read_text() == f"{pod['metadata']['name']}\n"
    assert pod["spec"]["nodeName"] == attempt["node"]
    assert pod["metadata"]["namespace"] == "burstlane-speech"
    until(lambda: cluster.node_names() == list(HOME_NODES) and not live.client.nodes())
    cost = live.json("cost")
    assert Decimal(cost["burst_by_team"]["speech"]) == Decimal(cost["burst"]) > 0


def test_a_job_with_more_gpu_pods_than_home_has_nodes_runs_there(cluster):
    live = up(cluster, rented(cluster))
    cluster.submit_held("sleep 2", 1, "speech", parallelism=4, completions=4)
    (found,) = until(lambda: live.client.workloads(ended_too=True))

    (attempt,) = live.wait(found["id"])["attempts"]
    assert (attempt["pool"], attempt["gpus"]) == ("home", 4)
    assert sorted(attempt["nodes"]) == list(HOME_NODES)


def test_observe_mode_meters_and_advises_with_rights_that_can_write_nothing(cluster):
    lab, london = cluster.lab, rented(cluster)
    cluster.home |= {"gpu_hour_cost": 3600, "start_within": 1}
    cluster.settings["namespaces"] = {"vision": "default"}
    config = {"mode": "observe", "teams": TEAMS}
    pools = cluster.config["pools"] | {"london": london}
    lab.helm_install("observer", config=config | {"pools": pools}, server={"enabled": False})
    token = lab.token("observer")
    cluster.settings["kubeconfig"] = lab.write_kubeconfig(cluster.folder / "ro.conf", token=token)
    its = "app.kubernetes.io/instance=observer"
    rights = lab.kubectl("get", "clusterroles,roles", "-A", "-o", "json", "-l", its)
    rules = [rule for role in json.loads(rights)["items"] for rule in role["rules"]]
    assert {verb for rule in rules for verb in rule["verbs"]} == {"list", "watch"}

    end_their_job = cluster.occupy(2, 2)
    cluster.occupy(1, 1)
    live = up(cluster, london, **config)
    advice = until(lambda: [row for row in live.client.audit() if row["action"] == "observe"])
    assert "theirs-1" in advice[0]["message"]
    assert "london" in advice[0]["message"]
    end_their_job()
    until(lambda: Decimal(live.client.cost()["by_team"].get("vision", 0)) > 0)
    assert live.bill()["vms"] == []
    assert "refused" not in (live.home / "server.log").read_text()


def test_a_packed_environment_runs_on_a_node_that_cannot_see_home(cluster):
    venv, cache = make_venv(cluster.shared / "venv"), cluster.folder / "cache"
    cluster.occupy(2, 2)
    london = rented(cluster, cache=str(cache)) | cluster.burst_hiding(cluster.shared)
    live = up(cluster, london | {"mounts": HOST_PYTHON})
    spec = {"team": "vision", "gpus": 1, "environment": str(venv), "paths": HOST_PYTHON}
    live.submit("job", f"[ -e {venv} ] || echo unseen; greet", **spec)

    assert [attempt["pool"] for attempt in live.wait("job")["attempts"]] == ["london"]
    unseen, greeting = live.log("job").splitlines()
    assert unseen == "unseen"
    assert greeting.startswith(f"hello from {cache}/")
    assert [folder.name for folder in cache.iterdir()] == ["vision"]


def test_work_restarts_elsewhere_when_its_node_at_home_dies(cluster):
    live = up(cluster)
    live.submit("job", '[ "$BURSTLANE_ATTEMPT" = 2 ] || { echo up; sleep 600; }', team="vision")
    live.wait_for_log("job", "up")
    (first,) = until(lambda: [attempt for attempt in live.attempts("job") if attempt["node"]])
    cluster.kill_node(first["node"])
    lost, second = live.wait("job")["attempts"]
    assert lost["state"] == "lost"
    assert {first["node"], second["node"]} == set(HOME_NODES)
