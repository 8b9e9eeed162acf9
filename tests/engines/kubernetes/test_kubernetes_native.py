"""These tests cover people's own objects and pods, on a real API server with real pods."""

import json
from contextlib import closing, contextmanager
from decimal import Decimal

import pytest

from burstlane.engines.kubernetes.api import path_of
from burstlane.engines.kubernetes.engine import KubernetesEngine
from burstlane.model.config.config import Config
from tests.support.kubernetes_objects import OURS, order
from tests.support.kubernetes_operators import (
    KINDS,
    NAMESPACE,
    marked,
    pod_template,
    running_operators,
)
from tests.support.live import until

pytestmark = pytest.mark.kubernetes

TEAMS = {"default": {}, "vision": {}, "speech": {}}
MODEL = {"nvidia.com/gpu.product": "NVIDIA-A100-40GB"}


def engine_on(cluster):
    config = Config.model_validate(cluster.config | {"teams": TEAMS})
    return closing(KubernetesEngine("home", config, cluster.folder, OURS.installation))


@contextmanager
def as_if_rented(lab, name):
    """Give a node of home the labels and the taint with which a rented one registers."""
    path = path_of("nodes", name=name)
    labels = {"burstlane/owner": OURS.owner, "burstlane/node": "london-1"}
    taints = [{"key": "burstlane/rented", "value": OURS.owner, "effect": "NoSchedule"}]
    changed = labels | dict.fromkeys(MODEL)
    lab.admin.patch(path, {"metadata": {"labels": changed}, "spec": {"taints": taints}})
    try:
        yield
    finally:
        ours = [key for key in lab.admin.get(path)["metadata"]["labels"] if "burstlane/" in key]
        restored = {"labels": dict.fromkeys(ours) | MODEL}
        lab.admin.patch(path, {"metadata": restored, "spec": {"taints": None}})


def warnings(lab):
    events = lab.admin.items(path_of("events"), {"fieldSelector": "reason=NotAdopted"})
    return {event["involvedObject"]["name"]: event["message"] for event in events}


def test_each_kind_is_adopted_whole_runs_on_rented_nodes_and_ends_at_home(cluster):
    lab = cluster.lab
    # At home its pods end at once. Elsewhere they go on until they are suspended.
    command = '[ "$NODE" = home-a ] && echo at home || exec sleep 1000'
    pod = pod_template(command, gpus=0)
    node_name = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    pod["spec"]["containers"][0]["env"] = [node_name]
    choosy = {"spec": pod["spec"] | {"nodeSelector": MODEL}}

    def states(runs):
        return {
            (member.state, member.node if member.state == "running" else member.code)
            for members in engine.survey(runs).runs.values()
            for member in members
        }

    with (
        running_operators(lab, cluster.folder, pod),
        as_if_rented(lab, "home-b"),
        engine_on(cluster) as engine,
    ):
        lab.create(*(marked(kind, choosy) for kind in KINDS))
        jobs = until(lambda: len(found := engine.survey([]).jobs) == len(KINDS) and found)
        assert {job.name: (job.state, job.team, job.nodes, job.keys) for job in jobs} == {
            kind.lower(): ("held", "vision", 3 if kind == "RayJob" else 2, {}) for kind in KINDS
        }

        away, home = [], []
        for job in jobs:
            about = {"adopted": job.id, "team": "vision", "size": job.nodes}
            away.append(order(f"{job.name}.0.1", nodes=("london-1",), **about))
            home.append(order(f"{job.name}.0.2", among=("home-a",), **about))
        for released in away * 2:
            engine.start(released)
        runs = [released.run for released in away]
        until(lambda: [pod["spec"].get("nodeName") for pod in lab.get("pods")] == ["home-b"] * 9)
        until(lambda: states(runs) == {("running", "london-1")})
        survey = engine.survey(runs)
        assert (len(survey.jobs), survey.uses) == (len(KINDS), ())  # No child counts by itself.

        for run in runs:
            engine.stop(run, "moved", 0)
        until(lambda: states(runs) == {("ended", None)})
        for released in home:
            engine.start(released)
        runs = [released.run for released in home]
        until(lambda: states(runs) == {("ended", 0)})
        for run in runs:
            until(lambda run=run: engine.survey(runs) and engine.output_sources(run))
            source = engine.output_sources(run)[0]
            said, cursor, _ = engine.read_output(run, source, "")
            assert (said, engine.read_output(run, source, cursor).data) == (b"at home\n", b"")
        assert "burstlane/rented" not in json.dumps(lab.get("pods"))


def test_a_marked_object_that_cannot_be_taken_is_told_why_and_left_as_it_is(cluster):
    lab, pod = cluster.lab, pod_template()

    def job(name, namespace=NAMESPACE, mark="true", **spec):
        made = cluster.job(name, "true", 3, namespace, **{"suspend": True} | spec)
        made["metadata"]["labels"] = {"burstlane/adopt": mark}
        return made

    queued, shared_ray = job("queued"), marked("RayJob", pod, "shared-ray")
    queued["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "research"
    shared_ray["spec"]["clusterSelector"] = {"ray.io/cluster": "theirs"}
    parent, child = marked("JobSet", pod, "parent"), job("child")
    del parent["metadata"]["labels"]
    with running_operators(lab, cluster.folder, pod), engine_on(cluster) as engine:
        assert engine.examine() == []  # The chart grants all that is read.
        lab.create(parent)
        uid = lab.kubectl("get", "jobset", "parent", "-n", NAMESPACE, "-ojsonpath={.metadata.uid}")
        owner = {"apiVersion": parent["apiVersion"], "kind": "JobSet", "name": "parent", "uid": uid}
        child["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        others = job("homeless", "default"), job("typo", mark="ture"), job("eager", suspend=False)
        lab.create(queued, shared_ray, child, *others)
        expected = {
            "queued": "Kueue decides",
            "shared-ray": "not its own",
            "child": "part of JobSet parent",
            "homeless": "is no team's",
            "typo": "true",
            "eager": "not suspended",
        }

        def told():
            jobs = engine.survey([]).jobs
            engine.tidy([])
            return expected.keys() <= warnings(lab).keys() and jobs

        assert [(found.name, found.state) for found in until(told)] == [("eager", "queued")]
        for name, words in expected.items():
            assert words in warnings(lab)[name]
        assert engine.release_held() == ["/".join((NAMESPACE, "shared-ray", _uid(lab), "RayJob"))]
        held = {job["metadata"]["name"] for job in lab.get("jobs") if job["spec"]["suspend"]}
        assert held >= {"queued", "child", "homeless", "typo"}


def _uid(lab):
    return lab.kubectl("get", "rayjob", "shared-ray", "-n", NAMESPACE, "-ojsonpath={.metadata.uid}")


def test_gpus_that_only_claims_get_are_counted_asked_for_and_charged(cluster):
    lab, driver, api = cluster.lab, "gpu.nvidia.com", {"apiVersion": "resource.k8s.io/v1"}
    about = {"type": {"string": "gpu"}, "productName": {"string": "NVIDIA H100 80GB HBM3"}}
    gpu = {"attributes": about, "capacity": {"memory": {"value": "81559Mi"}}}
    listed = {"driver": driver, "nodeName": "home-b"}
    listed["pool"] = {"name": "home-b", "generation": 1, "resourceSliceCount": 1}
    listed["devices"] = [gpu | {"name": f"gpu-{number}"} for number in range(3)]
    lab.script("add-gpus", "home-b", 0)
    try:
        lab.create(
            api | {"kind": "DeviceClass", "metadata": {"name": driver}, "spec": {}},
            api | {"kind": "ResourceSlice", "metadata": {"name": "home-b"}, "spec": listed},
        )
        with engine_on(cluster) as engine:
            shape = engine.survey([]).nodes[1].shape
            assert (shape.gpus, shape.gpu_model, shape.gpu_memory) == (3, "H100", 80 * 2**30)
            ours = order(gpus=2, team="vision", among=("home-b",))
            engine.start(ours)
            until(lambda: engine.survey([ours.run]).runs[ours.run.key][0].node == "home-b")

            theirs = cluster.job("theirs", "true", 0, NAMESPACE)
            pod = theirs["spec"]["template"]["spec"]
            pod["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "one"}]
            request = {"name": "gpu", "exactly": {"deviceClassName": driver}}
            template = {"kind": "ResourceClaimTemplate"}
            template["metadata"] = {"name": "one", "namespace": NAMESPACE}
            template["spec"] = {"spec": {"devices": {"requests": [request]}}}
            lab.create(api | template, theirs)
            until(lambda: [use.gpus for use in engine.survey([ours.run]).uses] == [1])
            survey = engine.survey([ours.run])
            assert (survey.uses[0].team, survey.nodes[1].others.gpus) == ("vision", 1)
    finally:
        kinds = "resourceslices,deviceclasses,resourceclaimtemplates"
        lab.kubectl("delete", kinds, "--all", "--all-namespaces")
        lab.script("add-gpus", "home-b", 2)


def test_an_enforced_namespace_is_charged_adopted_and_fits_kubectl(cluster):
    lab, live = cluster.lab, cluster.live
    cluster.home["gpu_hour_cost"] = 3600
    server = {"selector": {"matchLabels": {"app": "llm"}}, "template": pod_template()}
    server["template"]["metadata"] = {"labels": {"app": "llm"}}
    server["template"]["spec"]["restartPolicy"] = "Always"
    metadata = {"name": "llm", "namespace": "burstlane-speech"}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata}
    # It waits until the Deployment has given back the GPUs.
    waiting = cluster.job("waiting", "echo heard", 1, NAMESPACE)
    kueues = cluster.job("kueues", "true", 1, NAMESPACE, suspend=True)
    kueues["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "research"}
    wrong = cluster.job("wrong", "true", 1, NAMESPACE, suspend=True)
    wrong["metadata"]["annotations"] = {"burstlane/datasets": "no-such-set"}
    lab.create(deployment | {"spec": server | {"replicas": 4}})
    lab.kubectl("label", "namespace", NAMESPACE, "burstlane/adopt=true")
    try:
        live.up(**cluster.config, teams=TEAMS)
        until(lambda: sum(node["gpus_in_use"] for node in live.client.nodes(owned_too=True)) == 4)
        lab.create(waiting, kueues, wrong)
        live.submit("broken", "echo no such file; exit 3", team="vision", cpus=0.1, memory="300MB")
        until(lambda: "waiting" in [workload["name"] for workload in live.client.workloads()])
    finally:
        lab.kubectl("delete", "deployment", "llm", "-n", "burstlane-speech")
        lab.kubectl("label", "namespace", NAMESPACE, "burstlane/adopt-")

    live.wait("waiting")
    assert live.log("waiting") == "heard\n"
    (attempt,) = live.wait("broken", "failed")["attempts"]
    assert attempt["exit_code"] == 3
    assert attempt["pods"][0] in live.command("ps", "--all").stdout
    until(lambda: '"ttlSecondsAfterFinished": 3600' in json.dumps(lab.get("jobs")))
    namespace, name = attempt["pods"][0].split("/")
    assert "no such file\n" in lab.kubectl("logs", name, "-n", namespace)

    until(lambda: Decimal(live.client.cost()["by_team"].get("speech", 0)) > 0)
    assert "no-such-set" in until(lambda: warnings(lab).get("wrong"))
    untouched = lab.admin.get(path_of("jobs", NAMESPACE, "kueues"))
    assert untouched["spec"]["suspend"] and "burstlane" not in str(untouched["metadata"]["labels"])
