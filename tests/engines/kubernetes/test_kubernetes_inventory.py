"""These tests cover how a cluster's nodes and other people's work are described."""

import pytest

from burstlane.engines.kubernetes.inventory import others_work, owned_nodes
from burstlane.engines.kubernetes.native.description import Describer
from burstlane.engines.kubernetes.native.intake import Intake
from burstlane.engines.kubernetes.objects import requests_of
from burstlane.engines.kubernetes.placement import PodPlacement
from burstlane.model.fleet import Held
from tests.support.kubernetes_objects import GPU, OURS, config, container, job, node, pod, snapshot

TEAMS = {"burstlane-default": ["default", "interns"]}


def pool_of(seen, **keys):
    settings = config(**keys).pools["home"].kubernetes
    placement = PodPlacement(settings, OURS)
    own = placement.own_nodes(seen)
    nodes = owned_nodes(seen, own, settings, placement.is_open, OURS.owner)
    return list(nodes), list(others_work(seen, own, settings, TEAMS, {"uid-m0"}))


def describe(marked, **settings):
    pool = config({"mounts": ["/data"]}, **settings).pools["home"]
    return Describer(pool, TEAMS, False).describe(marked, marked, snapshot())


def taint(key, effect="NoSchedule"):
    return [{"key": key, "effect": effect}]


def test_requests_are_counted_as_the_scheduler_counts_them():
    spec = {
        "initContainers": [container(cpu="1") | {"restartPolicy": "Always"}, container(cpu="4")],
        "containers": [container(cpu="500m", memory="1Gi"), {"resources": {"limits": {GPU: "2"}}}],
        "overhead": {"memory": "1e3"},
    }
    assert requests_of(spec, GPU) == (2, 5000, 2**30 + 1000)


def test_daemons_shrink_a_node_and_other_peoples_pods_and_sick_gpus_fill_it():
    labels = {"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3", "nvidia.com/gpu.memory": "81559"}
    pods = [
        pod(made_by="DaemonSet/exporter", cpu="1"),
        pod(gpu="2", cpu="2"),
        pod(run="ours", gpu="1"),
        pod(status={"phase": "Succeeded"}, gpu="4"),
    ]
    (found,), _ = pool_of(snapshot([node("a", labels, gpus=8, healthy=7)], pods))
    shape = found.shape
    assert (shape.gpus, shape.gpu_model, shape.gpu_memory) == (8, "H100", 80 * 2**30)
    assert (shape.millicpus, found.others) == (7000, Held(3, 2000, 0))


def test_which_nodes_are_the_pools_and_which_are_up():
    nodes = [
        node("control", taints=taint("node-role.kubernetes.io/control-plane")),
        node("rented", {"burstlane/node": "london-1"}),
        node("cordoned", unschedulable=True),
        node("down", ready=False),
        node("gpu", taints=taint(GPU)),
        node("reserved", taints=taint("team")),
        node("shunned", taints=taint("old", "PreferNoSchedule")),
    ]
    up = {owned.id: owned.up for owned in pool_of(snapshot(nodes))[0]}
    assert up == {"cordoned": False, "down": False, "gpu": True, "reserved": False, "shunned": True}


def test_other_peoples_work_is_their_jobs_and_gpu_pods_that_concern_this_pool():
    pods = [
        pod("t0", made_by="Job/train", gpu="2"),
        pod("t1", made_by="Job/train", gpu="2", on=None),
        pod("notebook", gpu="1", on=None),
        pod("web", made_by="ReplicaSet/web", cpu="1"),
        pod("elsewhere", gpu="1", on="z"),
        pod("picky", gpu="1", on=None, selector={"zone": "mars"}),
        pod("m0", made_by="Job/marked", gpu="1"),
    ]
    _, jobs = pool_of(snapshot([node("a")], pods))
    assert [
        (native.name, native.state, native.nodes, native.gpus.number, native.team)
        for native in jobs
    ] == [
        ("train", "running", 2, 2, "default"),
        ("notebook", "queued", 1, 1, "default"),
    ]


def test_a_marked_job_is_described_by_its_spec_and_annotations():
    marked = job(
        suspend=True,
        parallelism=8,
        completions=4,
        pod_spec={"nodeSelector": {"nvidia.com/gpu.product": "Tesla-T4"}},
        annotations={"burstlane/datasets": "claims", "burstlane/original": "[1]", "other": "x"},
    )
    found = describe(marked)
    assert (found.state, found.nodes, str(found.gpus)) == ("held", 4, "T4:1")
    assert found.keys == {"datasets": "claims"}


@pytest.mark.parametrize(("named", "team"), [("interns", "interns"), ("vision", "default")])
def test_an_annotation_cannot_spend_another_namespaces_budget(named, team):
    assert describe(job(annotations={"burstlane/team": named})).team == team


def test_only_jobs_addressed_to_this_pool_are_adopted():
    marked = [job(label, label=label) for label in ("true", "home", "other-pool", "false")]
    intake = Intake(config(), "home", TEAMS, None, None, None)
    assert [found.name for found in intake.marked(snapshot(marked=marked))] == ["true", "home"]


@pytest.mark.parametrize(
    ("pod_spec", "keys"),
    [
        ({"volumes": [{"name": "v", "emptyDir": {}}]}, {}),
        ({"volumes": [{"persistentVolumeClaim": {"claimName": "data"}}]}, {"paths": "/data"}),
        ({"volumes": [{"hostPath": {"path": "/data/x"}}]}, {"paths": "/data/x"}),
        ({"volumes": [{"hostPath": {"path": "/database"}}]}, {"latency": "critical"}),
        ({"volumes": [{"persistentVolumeClaim": {"claimName": "own"}}]}, {"latency": "critical"}),
        ({"nodeSelector": {"kubernetes.io/os": "linux"}}, {}),
        ({"nodeSelector": {"rack": "7"}}, {"latency": "critical"}),
    ],
)
def test_a_job_is_kept_from_where_its_volumes_and_nodes_are_not(pod_spec, keys):
    assert describe(job(pod_spec=pod_spec), volumes={"/data": {"claim": "data"}}).keys == keys
