"""Lists of pods are read as a history."""

import json

import pytest

from tests.support.histories import remarks, size


def at(hour):
    return f"2025-01-01T{hour:02}:00:00Z"


def container(name="main", amount="1", resource="nvidia.com/gpu", **more):
    wanted = {resource: amount, "nvidia.com/gpumem": "4000"}
    return {"name": name, "resources": {"limits": wanted, "requests": wanted}, **more}


ENDED = {"state": {"terminated": {"startedAt": at(1), "finishedAt": at(3)}}}
RUNNING = {"state": {"running": {"startedAt": at(1)}}}


def pod(name="a", containers=None, inits=(), status=ENDED, **metadata):
    containers = containers or [container()]
    return {
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "vision", "creationTimestamp": at(0), **metadata},
        "spec": {"containers": containers, "initContainers": list(inits)},
        "status": {"containerStatuses": [{"name": each["name"], **status} for each in containers]},
    }


@pytest.mark.parametrize(
    ("containers", "inits", "gpus"),
    [
        ([container("a", "2"), container("b", 1)], [], 3),
        ([container()], [container("i", "4"), container("j", "2")], 4),
        ([container(amount="2")], [container("i", "1")], 2),
        ([container(amount="2")], [container("i", "1", restartPolicy="Always")], 3),
        ([container(resource="amd.com/gpu")], [], 1),
        ([container(resource="alpha.kubernetes.io/nvidia-gpu")], [], 1),
        ([container(amount="7", resource="nvidia.com/mig-2g.10gb")], [], 2),
    ],
)
def test_gpus_as_the_scheduler_counts_them(read, containers, inits, gpus):
    assert size(read(pod("a", containers, inits))) == (1, 2 * gpus, gpus)


def test_a_running_pod_lasts_until_the_export(read):
    pods = {
        "kind": "List",
        "items": [pod(), pod("b", status=RUNNING), {"kind": "Service", "metadata": {}}],
    }
    summary = read(pods)
    assert (summary["running_gpu_hours"], summary["pods"]) == (2, 2)
    assert "--until" in remarks(summary) and "Service" in remarks(summary)
    assert read(pods, "--until", at(11))["running_gpu_hours"] == 10


def test_snapshots_in_a_row_count_a_pod_once(read):
    later = pod("b", status={"state": {"terminated": {"startedAt": at(8), "finishedAt": at(9)}}})
    snapshots = [{"items": [pod(status=RUNNING)]}, {"items": [pod(), later]}]
    assert size(read("\n".join(json.dumps(each, indent=2) for each in snapshots))) == (2, 3, 1)


def test_a_container_waiting_to_restart_has_its_last_run(read):
    status = {"state": {"waiting": {}}, "lastState": ENDED["state"], "restartCount": 3}
    summary = read(pod(status=status))
    assert size(summary) == (1, 2, 1)
    assert "restarted" in remarks(summary)


def test_team_type_and_model(read):
    served = pod(
        "b", labels={"team": "search", "gpuType": "L4"}, ownerReferences=[{"kind": "ReplicaSet"}]
    )
    jobs = read.history([pod(), served]).jobs
    assert jobs.team.tolist() == ["vision", "search"]
    assert (jobs.workload_type[1], jobs.gpu_model[1]) == ("service", "L4")


def test_other_output_of_kubectl_says_how_to_export(read):
    assert "-o json" in read.refusal("apiVersion: v1\nitems: []\n")
    assert "-o json" in read.refusal("NAME   READY   STATUS\na   1/1   Running\n")
    assert "no pods" in read.refusal({"items": [{**pod(), "kind": "Node"}]})
    assert "vision/a" in read.refusal(pod(containers=[container(amount="many")]))
