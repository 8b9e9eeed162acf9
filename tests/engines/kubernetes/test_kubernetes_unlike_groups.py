"""These tests cover adopted objects whose groups of pods ask for different things."""

from dataclasses import replace
from itertools import product
from unittest.mock import Mock

import pytest

from burstlane.control.observe.native_submissions import as_submission
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.native.adoption import Adoption
from burstlane.engines.kubernetes.native.steering import original_scheduling
from burstlane.engines.kubernetes.objects import PodResources
from burstlane.engines.kubernetes.packing import divide, packings
from burstlane.engines.kubernetes.placement import HOSTNAME, REQUIRED, PodPlacement
from burstlane.model.errors import InputError
from burstlane.model.events import Submitted
from burstlane.model.gpus import Gpus
from tests.engines.kubernetes.test_kubernetes_kinds import describe, read
from tests.support.kubernetes_objects import OURS, config, node, order, snapshot
from tests.support.kubernetes_operators import marked, pod_template
from tests.support.money import Accounts
from tests.support.policy import HOUR, home

MODEL = "nvidia.com/gpu.product"


def one_and_two(kind, first, second):
    """Return an object with one pod of the first template, and two of the second."""
    body = marked(kind, first)
    if kind == "JobSet":
        groups = [
            {"replicas": n, "template": {"spec": {"template": pod}}}
            for n, pod in enumerate((first, second), 1)
        ]
        body["spec"]["replicatedJobs"] = groups
    else:
        body["spec"]["rayClusterSpec"]["headGroupSpec"]["template"] = first
        body["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["template"] = second
    return body


def allowed_nodes(body, nodes, rented=(), **keys):
    """Release the object, and return the names of the nodes that each group may then go to."""
    native, settings, allowed = read(body), config().pools["home"].kubernetes, []
    labels = {one.name: one.labels | {HOSTNAME: one.name} for one in nodes}

    def label(path, changes):
        labels[path.rpartition("/")[2]] |= changes["metadata"]["labels"]

    def suits(fields, found):
        affinity = (fields["affinity"] or {}).get("nodeAffinity", {})
        (term,) = affinity.get(REQUIRED, {}).get("nodeSelectorTerms", [{"matchExpressions": []}])
        return (fields["nodeSelector"] or {}).items() <= found.items() and all(
            found.get(rule["key"]) in rule.get("values", [None])
            for rule in term["matchExpressions"]
        )

    steering = Mock(find=lambda _: native)
    adoption = Adoption(Mock(patch=label), settings, OURS, PodPlacement(settings, OURS), steering)
    adoption.release(order(adopted=native.id, nodes=rented, **keys), snapshot(nodes))
    place = steering.resume.call_args.args[1]
    for fields in place(native.groups(), original_scheduling(native, native.groups())):
        allowed.append({name for name, found in labels.items() if suits(fields, found)})
    return allowed


def test_the_model_that_only_a_smaller_group_names_is_the_objects():
    small = pod_template(gpus=1, nodeSelector={MODEL: "NVIDIA-H100"})
    found = describe(one_and_two("JobSet", pod_template(gpus=4), small))
    assert (found.gpus.number, found.gpus.model) == (4, "H100")


def test_groups_that_name_different_models_are_refused():
    pods = (pod_template(nodeSelector={MODEL: model}) for model in ("Tesla-T4", "NVIDIA-H100"))
    with pytest.raises(InputError, match=r"different GPUs \(H100, T4\)"):
        describe(one_and_two("RayJob", *pods))


@pytest.mark.parametrize(("large", "small", "nodes"), [(True, False, 2), (False, True, 3)])
def test_smaller_pods_that_must_be_apart_get_a_node_each(large, small, nodes):
    pods = pod_template(gpus=4, hostNetwork=large), pod_template(gpus=1, hostNetwork=small)
    assert describe(one_and_two("JobSet", *pods)).nodes == nodes


@pytest.mark.parametrize("kind", ["JobSet", "RayJob"])
@pytest.mark.parametrize(
    ("first", "expected"), [(8, [{"b"}, {"a"}]), (0, [{"a", "b"}] * 2)], ids=["large", "no GPU"]
)
def test_small_pods_are_kept_off_the_rented_node_that_a_large_one_needs(kind, first, expected):
    body = one_and_two(kind, pod_template(gpus=first), pod_template(gpus=4))
    nodes = [node(name, {marks.OWNER: OURS.owner, marks.NODE: name}) for name in "ab"]
    found = describe(body)
    keys = {"size": found.nodes, "gpus": found.gpus.number}
    assert allowed_nodes(body, nodes, **keys, rented=("a", "b")) == expected


def test_every_packing_of_unlike_pods_gives_each_size_nodes_that_hold_it():
    sizes = [(large, small) for large in range(2, 9) for small in range(1, large)]
    for (large, small), larges, smalls in product(sizes, (1, 2, 3), (1, 2, 4, 7)):
        groups = [(larges, PodResources(large)), (smalls, PodResources(small))]
        for nodes, gpus, *_ in packings(groups, Gpus, apart=()):
            parts = divide([f"n{index}" for index in range(nodes)], gpus.number, groups, apart=())
            for pods, each in groups:
                assert len(parts[each.gpus]) * (gpus.number // each.gpus) >= pods


def test_at_home_an_object_is_charged_for_its_pods_gpus_and_not_for_like_nodes():
    def pools(rate):
        return {"home": home(nodes=2, gpus="A100:8", gpu_hour_cost=rate)}

    found = describe(one_and_two("JobSet", pod_template(gpus=8), pod_template(gpus=1)))
    assert (found.nodes, found.gpus.number) == (2, 8)
    accounts = Accounts(pools=pools(1), teams={"vision": {}})
    job = as_submission("home", [replace(found, memory=2**30)], accounts.config, "a")
    accounts._takes["a"] = 3 * HOUR
    accounts.happen(Submitted, replace(job, adopted=None, submitted_at=accounts.world.now))
    accounts.advance(HOUR)
    accounts.configure(pools=pools(2))
    accounts.advance(5 * HOUR)
    assert accounts.parts() == {"work": 10 * 1 + 10 * 2 * 2}
    assert sum(row.gpu_s for row in accounts.ledger) == 10 * 3 * HOUR


def test_at_home_a_head_goes_to_the_nodes_that_it_chose():
    head = pod_template(gpus=0, nodeSelector={"pool": "cpu"})
    body = one_and_two("RayJob", head, pod_template(gpus=2))
    nodes = [node("cpu", {"pool": "cpu"}, gpus=0), node("a"), node("small", gpus=1)]
    assert allowed_nodes(body, nodes, size=2, gpus=2, among=("a",)) == [{"cpu"}, {"a"}]
