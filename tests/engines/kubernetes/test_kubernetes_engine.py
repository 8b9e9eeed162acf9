"""These tests run the engine alone, on a real cluster."""

import json
from functools import partial

import pytest

from burstlane.engines.engine import OrderRefusedError
from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.engines.kubernetes.engine import KubernetesEngine
from burstlane.engines.kubernetes.watch import Watch
from burstlane.model.config.config import Config
from tests.support.kubernetes import HOME_NODES, TOOLS
from tests.support.kubernetes_objects import order
from tests.support.live import until

pytestmark = pytest.mark.kubernetes


@pytest.fixture
def connect(cluster):
    engines = []

    def connect(**settings):
        home = cluster.home | {"kubernetes": cluster.settings | settings}
        teams = {"default": {}, "vision": {}, "uninvited": {}}
        config = Config.model_validate(cluster.config | {"pools": {"home": home}, "teams": teams})
        engines.append(KubernetesEngine("home", config, cluster.folder, "abc123"))
        return engines[-1]

    yield connect
    for engine in engines:
        engine.close()


def first_member(engine, run):
    return engine.survey([run]).runs[run.key][0]


def test_a_watch_that_gets_410_lists_again_and_sees_what_was_deleted(cluster):
    # Events are watched straight from etcd, whose history can be dropped at will.
    lab, codes, path = cluster.lab, [], path_of("events", "kube-public")

    def add(name):
        about = {"metadata": {"name": name}, "involvedObject": {"namespace": "kube-public"}}
        return lab.admin.create(path, about)["metadata"]["resourceVersion"]

    class Late(KubernetesApi):
        def changes(self, path, query, version):
            if not codes:
                lab.admin.delete(f"{path}/first")
                lab.run(TOOLS / "etcdctl", "compact", add("second"))
            try:
                yield from super().changes(path, query, version)
            except ApiError as error:
                codes.append(error.code)
                raise

    add("first")
    api = Late(partial(sign_in, str(lab.admin_kubeconfig), None))
    watch = Watch(api, path, {}, lambda event: event["metadata"]["name"])
    until(lambda: watch.items() == ["second"])
    add("third")
    until(lambda: sorted(watch.items()) == ["second", "third"])
    watch.close()
    api.close()
    assert codes == [410]


@pytest.mark.parametrize("kind", ["token", "certificate"])
def test_a_plugin_is_asked_again_when_its_answer_is_refused(cluster, connect, kind):
    pki = cluster.lab.admin_kubeconfig.parent
    good = {"token": cluster.lab.token("burstlane")}
    if kind == "certificate":
        good = {
            "clientCertificateData": (pki / "admin.crt").read_text(),
            "clientKeyData": (pki / "admin.key").read_text(),
        }
    plugin = cluster.folder / "plugin"
    plugin.write_text(
        f"#!/bin/sh\ncd {cluster.folder}\n"
        f"test -e asked && exec cat good\ntouch asked\n"
        """echo '{"status": {"token": "revoked"}}'\n"""
    )
    plugin.chmod(0o755)
    (cluster.folder / "good").write_text(json.dumps({"status": good}))
    how = {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin"}
    kubeconfig = cluster.lab.write_kubeconfig(cluster.folder / "kubeconfig", exec=how)
    assert [node.id for node in connect(kubeconfig=kubeconfig).survey([]).nodes] == list(HOME_NODES)


def test_work_waits_in_the_queue_until_withdrawn_and_starts_only_once(cluster, connect):
    engine, waiting = connect(), order("big.0.1", gpus=3)
    engine.start(waiting)
    engine.start(waiting)
    until(lambda: "Insufficient nvidia.com/gpu" in first_member(engine, waiting.run).detail)
    assert len(cluster.lab.get("pods")) == 1
    assert engine.withdraw(waiting.run)
    assert engine.withdraw(waiting.run)
    until(lambda: not engine.survey([waiting.run]).runs)
    until(lambda: not any(cluster.lab.get(kind, "!owner") for kind in ("jobs", "pods", "secrets")))


def test_the_clusters_refusals_are_passed_on_and_its_quota_is_waited_for(cluster, connect):
    engine, lab = connect(), cluster.lab
    with pytest.raises(OrderRefusedError, match="Give team 'uninvited' its namespace"):
        engine.start(order(team="uninvited"))
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "spec": {"hard": {"pods": 0}}}
    lab.create(quota | {"metadata": {"name": "none", "namespace": "burstlane-default"}})
    level = "pod-security.kubernetes.io/enforce"
    lab.kubectl("label", "namespace", "burstlane-vision", f"{level}=restricted")
    try:
        until(lambda: lab.get("resourcequotas")[0].get("status"))
        over, unsafe = order("over.0.1"), order("unsafe.0.1", team="vision")
        engine.start(over)
        connect(supervisor_image=None, supervisor_path="/opt/supervisor").start(unsafe)

        def both():
            runs = engine.survey([over.run, unsafe.run]).runs
            (queued,), (refused,) = runs["over.0.1"], runs["unsafe.0.1"]
            return queued.detail and refused.error and (queued, refused)

        queued, refused = until(both)
    finally:
        lab.kubectl("delete", "resourcequota", "none", "-n", "burstlane-default")
        lab.kubectl("label", "namespace", "burstlane-vision", f"{level}-")
    assert queued.state == "queued"
    assert "exceeded quota" in queued.detail
    assert "hostPath" in refused.error


def test_taints_labels_and_other_peoples_work_are_read_from_the_nodes(cluster, connect):
    lab = cluster.lab
    lab.kubectl("taint", "node", "home-b", "reserved=ml:NoSchedule")
    try:
        cluster.occupy(2, 2)
        survey = connect().survey([])
        tolerant = connect(
            tolerations=[{"key": "reserved", "value": "ml"}],
            node_selector={"kubernetes.io/hostname": "home-b"},
        )
        (only,) = tolerant.survey([]).nodes
        placed = order()
        tolerant.start(placed)
        assert until(lambda: first_member(tolerant, placed.run).node) == "home-b"
        assert not tolerant.withdraw(placed.run)
    finally:
        lab.kubectl("taint", "node", "home-b", "reserved-")
    assert [
        (node.shape.gpu_model, node.shape.gpus, node.others.gpus, node.up) for node in survey.nodes
    ] == [
        ("A100", 2, 2, True),
        ("A100", 2, 0, False),
    ]
    assert [(job.name, job.nodes, job.gpus.number) for job in survey.jobs] == [("theirs-0", 2, 2)]
    assert (only.id, only.up) == ("home-b", True)


def test_an_adopted_job_can_be_held_and_released_elsewhere(cluster, connect):
    engine = connect()
    cluster.submit_held("exec sleep 1000", 1, "vision")
    (found,) = until(lambda: engine.survey([]).jobs)
    assert (found.team, found.state, found.keys) == ("vision", "held", {})
    for number, node in enumerate(HOME_NODES):
        released = order(f"held.0.{number}", adopted=found.id, team="vision", among=(node,))
        engine.start(released)
        engine.start(released)
        assert until(lambda started=released: first_member(engine, started.run).node) == node
        engine.stop(released.run, "moved", 1)
        until(lambda started=released: first_member(engine, started.run).state == "ended")
    until(lambda: engine.survey([]).jobs[0].state == "held")
    assert engine.release_held() == [found.id]
    until(lambda: [job.keys for job in engine.survey([]).jobs if job.state == "running"] == [None])
    (job,) = cluster.lab.get("jobs")
    assert "burstlane/" not in json.dumps(job["metadata"])
    assert not job["status"].get("failed")


def test_only_what_was_stray_twice_is_tidied_away(cluster, connect):
    engine, kept, stray = connect(), order("kept.0.1", gpus=3), order("stray.0.1", gpus=3)
    engine.start(kept)
    engine.start(stray)
    successor = connect()
    successor.tidy([kept.run])
    assert not any("deletionTimestamp" in job["metadata"] for job in cluster.lab.get("jobs"))
    successor.tidy([kept.run])
    until(lambda: set(engine.survey([kept.run, stray.run]).runs) == {"kept.0.1"})


def test_the_charts_rights_reach_no_further_than_they_must(cluster):
    lab = cluster.lab
    lab.create(cluster.job("theirs", "true", 0, "burstlane-vision", suspend=True))
    as_burstlane = partial(lab.kubectl, "--kubeconfig", lab.kubeconfig, expect=1)
    for words in (
        "get secrets -n burstlane-vision",
        "get secrets -n burstlane",
        "create job x --image=x -n kube-system",
        "run x --image=x -n burstlane-vision",
        "cordon home-a",
    ):
        assert "forbidden" in as_burstlane(*words.split()).lower()
    for words in ("delete node home-a", "delete job theirs -n burstlane-vision"):
        assert "may change only what it made" in as_burstlane(*words.split())
    intruder = cluster.job("intruder", "true", 0, "default")
    pod = intruder["spec"]["template"]["spec"]
    pod["tolerations"] = [{"key": "burstlane/rented", "operator": "Exists"}]
    alone = {"apiVersion": "v1", "kind": "Pod", "metadata": intruder["metadata"], "spec": pod}
    assert lab.create(intruder, alone, expect=1).count("Only burstlane places work") == 2
