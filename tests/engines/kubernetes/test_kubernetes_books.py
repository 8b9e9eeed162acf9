"""These tests cover what GPUs are taken for, whom pods are charged to, and their logs."""

import pytest

from burstlane.engines.kubernetes.books import PodBooks
from burstlane.engines.kubernetes.devices import DeviceClaim, DeviceList, with_devices
from burstlane.engines.kubernetes.gpu_kinds import gpus_of_node
from burstlane.engines.kubernetes.objects import read_pod
from burstlane.engines.kubernetes.pod_logs import new_lines
from burstlane.model.gpus import named_gpus, parse_gpus
from tests.support.kubernetes_objects import GPU, OURS, config, metadata, node, pod, snapshot

SETTINGS = config().pools["home"].kubernetes
PRODUCT, A100 = "nvidia.com/gpu.product", "NVIDIA-A100-SXM4-40GB"
GKE = "cloud.google.com/gke-"
NEW_YEAR = 1767225600


def uses(pods, nodes=None, runs=("ours",)):
    books = PodBooks(SETTINGS, OURS.owner, {"burstlane-default": ["default"]})
    seen = books.without_false_marks(snapshot(nodes or [node("a")], pods), runs)
    return books.uses(seen.pods, seen.nodes.values())


@pytest.mark.parametrize(
    ("labels", "name", "share"),
    [
        ({PRODUCT: A100, "nvidia.com/gpu.replicas": "1"}, "A100-40GB:1", 1),
        ({PRODUCT: f"{A100}-SHARED", "nvidia.com/gpu.replicas": "4"}, "A100SHARED4-10GB:1", 1 / 4),
        ({PRODUCT: f"{A100}-MIG-3g.20gb"}, "A100MIG3G-20GB:1", 3 / 7),
        ({PRODUCT: "NVIDIA-A30-MIG-1g.6gb"}, "A30MIG1G-6GB:1", 1 / 4),
        (
            {
                f"{GKE}accelerator": "nvidia-tesla-a100",
                f"{GKE}gpu-partition-size": "2g.10gb",
                f"{GKE}max-shared-clients-per-gpu": "2",
            },
            "A100MIG2GSHARED2-5GB:1",
            1 / 7,
        ),
    ],
)
def test_a_part_of_a_gpu_has_a_name_of_its_own_and_is_charged_as_that_part(labels, name, share):
    kind = gpus_of_node(1, node("a", labels), SETTINGS)
    assert (str(kind), parse_gpus(name)) == (name, kind)
    assert uses([pod(gpu="2")], [node("a", labels)])[0].gpus == pytest.approx(2 * share)


def test_slices_that_have_resources_of_their_own_are_charged_too():
    limits = {"nvidia.com/mig-1g.5gb": "2", "nvidia.com/gpu.shared": "1", "example.org/fpga": "1"}
    spec = {"nodeName": "a", "containers": [{"resources": {"limits": limits}}]}
    sliced = read_pod({"metadata": metadata("p"), "spec": spec}, GPU)
    (use,) = uses([sliced], [node("a", {PRODUCT: A100, "nvidia.com/gpu.replicas": "2"})])
    assert use.gpus == pytest.approx(2 / 7 + 1 / 2)


def test_every_gpu_pod_on_the_pools_nodes_is_charged_unless_an_attempt_pays_for_it():
    ended = {"state": {"terminated": {"finishedAt": "2026-01-01T00:10:00Z"}}}
    found = uses(
        [
            pod("server", made_by="ReplicaSet/llm", gpu="1"),
            pod("daemon", made_by="DaemonSet/warm", gpu="2"),
            pod("done", gpu="3", status={"phase": "Succeeded", "containerStatuses": [ended]}),
            pod("forged", run="made-up", gpu="4"),
            pod("attempt", run="ours", gpu="5"),
            pod("waiting", gpu="6", on=None),
            pod("elsewhere", gpu="7", on="z"),
            pod("web", made_by="ReplicaSet/web", cpu="1"),
        ]
    )
    assert [(use.team, use.gpus) for use in found] == [("default", gpus) for gpus in (1, 2, 3, 4)]
    assert [(use.start, use.end) for use in found[1:3]] == [
        (NEW_YEAR, None),
        (NEW_YEAR, NEW_YEAR + 600),
    ]


def test_a_device_counts_once_however_many_lists_or_pods_have_it():
    whole, piece = named_gpus("H100", 1), named_gpus("H100 1g.10gb", 1)
    lists = [
        DeviceList("a", "a", 1, dict.fromkeys("xyz", whole)),
        DeviceList("a", "a", 2, {"x": whole, "y": whole, "m": piece}),
    ]
    claims = [
        DeviceClaim("", "shared", 1, (("a", "x"),), ("uid-p", "uid-q")),
        DeviceClaim("", "mapped", 1, (("a", "y"),), ("uid-r",)),
        DeviceClaim("", "sliced", 0, (("a", "m"),), ("uid-s",)),
    ]
    pods = [pod("p"), pod("q"), pod("r", gpu="1"), pod("s")]
    nodes, pods = with_devices([node("a", gpus=0)], pods, lists, claims)
    assert (nodes[0].gpus, sum(each.requests.gpus for each in pods)) == (2, 2)
    assert [use.gpus for use in uses(pods, nodes)] == pytest.approx([0.5, 0.5, 1, 1 / 7])


def test_a_log_is_read_on_from_its_cursor_with_no_line_twice_and_none_cut():
    def line(nanoseconds, words):
        return b"2026-01-01T01:00:05.%09d+01:00 %s\n" % (nanoseconds, words)

    text = line(1, b"one") + line(2, b"") + line(3, b"three")
    first = new_lines(text[:-2], "", cut=True, ended=True)
    assert (first.data, first.more) == (b"one\n\n", True)
    second = new_lines(text[:-1], first.cursor, cut=False, ended=True)
    assert (second.data, second.more) == (b"three\n", False)
    assert new_lines(text, second.cursor, cut=False, ended=True).data == b""
    flooded = new_lines(text, second.cursor, cut=True, ended=False)
    assert b"left out" in flooded.data and "01:00:06" in flooded.cursor
