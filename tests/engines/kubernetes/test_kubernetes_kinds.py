"""These tests cover the table of kinds, and what is read from an object by it."""

import pytest

from burstlane.engines.kubernetes.native.description import Describer
from burstlane.engines.kubernetes.native.objects import read_native
from burstlane.engines.kubernetes.objects import PodResources
from burstlane.engines.kubernetes.packing import as_like_nodes
from burstlane.engines.kubernetes.placement import HOSTNAME, REQUIRED
from burstlane.model.config.config import parse_config
from burstlane.model.errors import InputError
from tests.support.kuberay_schema import RAY_JOB_VALUES
from tests.support.kubernetes_objects import config, metadata, snapshot
from tests.support.kubernetes_operators import KINDS, NAMESPACE, marked, pod_template
from tests.support.kubernetes_schemas import field_at, schema_of

MPI_JOB = {
    "api": "kubeflow.org/v2beta1",
    "plural": "mpijobs",
    "suspend": "spec.runPolicy.suspend",
    "pods": [{"each": "spec.mpiReplicaSpecs.*"}],
    "pod_label": "training.kubeflow.org/job-name",
}


def read(body, kinds=KINDS):
    about = {"metadata": metadata("a") | body["metadata"]}
    return read_native(body["kind"], kinds[body["kind"]], body | about)


def describe(body, **settings):
    pool = config(**settings).pools["home"]
    native = read(body, pool.kubernetes.all_kinds)
    return Describer(pool, {NAMESPACE: ["vision"]}, True).describe(native, native, snapshot())


@pytest.mark.parametrize("name", KINDS)
def test_every_path_in_the_table_is_in_the_kinds_published_schema(name):
    kind, schema = KINDS[name], schema_of(name)
    assert field_at(schema, kind.suspend) == {"type": "boolean"}
    tests = (*kind.suspended, *kind.succeeded, *kind.failed, *kind.stays_home, *kind.refused)
    terms = [term.strip("!").partition("=")[0] for test in tests for term in test.split(" & ")]
    for path in filter(None, (*terms, kind.time_limit, kind.pod_label_value)):
        if not path.startswith("metadata."):
            assert field_at(schema, "status.conditions" if path[0].isupper() else path)
    for groups in kind.pods:
        group = field_at(schema, groups.each)
        assert field_at(group, groups.template)["type"] == "object"
        for path in filter(None, (*groups.count, groups.at_least, groups.at_most)):
            assert field_at(group, path)["type"] == "integer"


def test_every_state_of_a_ray_job_in_the_table_is_one_that_kuberay_writes():
    kind = KINDS["RayJob"]
    for test in (*kind.suspended, *kind.succeeded, *kind.failed):
        for path, value in (term.split("=") for term in test.split(" & ")):
            assert value in RAY_JOB_VALUES[path]


@pytest.mark.parametrize("name", ["JobSet", "PyTorchJob", "RayJob"])
def test_an_objects_gpu_pods_take_a_node_each_or_share_one(name):
    found = describe(marked(name, pod_template(gpus=4)))
    assert (found.state, found.nodes, found.gpus.number, found.keys) == ("held", 2, 4, {})
    assert [(one.nodes, one.gpus.number) for one in found.packings] == [(1, 8)]


@pytest.mark.parametrize(
    ("spec", "shares"),
    [
        ({"affinity": {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOSTNAME}]}}}, False),
        ({"topologySpreadConstraints": [{"whenUnsatisfiable": "DoNotSchedule"}]}, False),
        ({"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}, True),
        ({"hostNetwork": True}, False),
        ({"initContainers": [{"ports": [{"containerPort": 22, "hostPort": 2222}]}]}, False),
        ({"initContainers": [{"ports": [{"containerPort": 22}]}]}, True),
    ],
)
def test_pods_that_must_be_apart_share_no_node(spec, shares):
    assert bool(describe(marked("PyTorchJob", pod_template(**spec))).packings) == shares


def test_a_head_is_counted_once_however_many_workers_share_its_node():
    groups = [(1, PodResources(0, 4000, 8)), (8, PodResources(1, 1000, 10))]
    assert as_like_nodes(groups, together=8) == (1, (8, 12000, 88))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(1, (0, 2000, 4)), (4, (8, 1000, 10))], (4, (8, 3000, 14))),  # A head, and workers.
        ([(2, (8, 0, 0)), (8, (1, 1000, 0))], (3, (8, 8000, 0))),
        ([(1, (4, 0, 0)), (2, (3, 0, 0))], (3, (4, 0, 0))),
        ([(0, (8, 0, 0)), (3, (0, 500, 1))], (3, (0, 500, 1))),
    ],
)
def test_unlike_pods_are_packed_into_like_nodes(groups, expected):
    assert as_like_nodes([(count, PodResources(*each)) for count, each in groups]) == expected


@pytest.mark.parametrize(
    ("state", "job", "finished", "failed"),
    [
        ("Running", "FAILED", False, False),  # It may be tried again.
        ("Complete", "SUCCEEDED", True, False),
        ("Complete", "STOPPED", True, True),
        ("ValidationFailed", "", True, True),
    ],
)
def test_how_a_ray_job_ended_takes_two_fields(state, job, finished, failed):
    status = {"status": {"jobDeploymentStatus": state, "jobStatus": job}}
    found = read(marked("RayJob", pod_template()) | status)
    assert (found.finished, found.failed) == (finished, failed)


@pytest.mark.parametrize(
    ("kind", "pod", "words"),
    [
        ("JobSet", pod_template(tolerations=[{"operator": "Exists"}]), "Name a key"),
        ("PyTorchJob", {"spec": {"containers": 7}}, "can't be read"),
        ("PyTorchJob", {}, "no pod template"),
        ("RayJob", pod_template(resourceClaims=[{"resourceClaimTemplateName": "x"}]), "lacks"),
    ],
)
def test_what_could_not_be_placed_safely_is_refused(kind, pod, words):
    body = marked(kind, pod_template())
    for group in read(body).groups():
        group.template.clear()
        group.template.update(pod)
    with pytest.raises(InputError, match=words):
        describe(body)


def test_an_operator_can_add_a_kind():
    replicas = {"Launcher": {"template": pod_template(gpus=0)}}
    replicas["Worker"] = {"replicas": 3, "template": pod_template(gpus=4)}
    spec = {"runPolicy": {"suspend": True}, "mpiReplicaSpecs": replicas}
    body = {"kind": "MPIJob", "metadata": {"namespace": NAMESPACE}, "spec": spec}
    found = describe(body, kinds={"MPIJob": MPI_JOB})
    assert (found.state, found.nodes, found.gpus.number) == ("held", 3, 4)
    assert found.id.endswith("/MPIJob")


@pytest.mark.parametrize(
    ("kinds", "words"),
    [
        ({"Job": MPI_JOB}, "can't be replaced"),
        ({"MPIJob": MPI_JOB | {"pods": []}}, "where its pod templates are"),
        ({"MPIJob": MPI_JOB | {"plural": "../secrets"}}, "not a plural"),
        ({"MPIJob": MPI_JOB | {"failed": "state is bad"}}, "not a test"),
    ],
)
def test_a_wrong_row_is_refused_with_the_config(kinds, words):
    text = f"pools: {{home: {{engine: kubernetes, kubernetes: {{kinds: {kinds}}}}}}}"
    with pytest.raises(InputError, match=words):
        parse_config(text, "burstlane.yaml")
