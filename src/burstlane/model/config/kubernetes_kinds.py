"""This module has the table of the kinds of Kubernetes object that burstlane can adopt.

The rows follow each project's API: JobSet's v1alpha2, Kubeflow's Training Operator 1.9 and
Trainer 2.3, and KubeRay's v1.
"""

from typing import Annotated, Self

from pydantic import Field, model_validator

from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import Several, Text, matching

_PATH = r"[A-Za-z]\w*(\.\w+){0,15}"
_TERM = r"([A-Z]\w*|!?[a-z]\w*(\.\w+){1,15}|[a-z]\w*(\.\w+){1,15}=[\w./-]+)"

KindName = Annotated[str, matching(r"[A-Z][A-Za-z0-9]{0,62}", "a kind", "Write it like MPIJob.")]
FieldPath = Annotated[Text, matching(_PATH, "a field's path", "Write it like spec.suspend.")]
GroupPath = Annotated[
    Text, matching(r"spec(\.(\w+|\*)){0,15}", "a path", "Write it like spec.replicaSpecs.*.")
]
FieldTest = Annotated[
    Text,
    matching(
        rf"{_TERM}( & {_TERM}){{0,7}}",
        "a test",
        "Write a condition's type, a path, !path or path=value, and join several with ` & `.",
    ),
]


class PodGroups(Section):
    """Where a kind has groups of like pods."""

    each: GroupPath
    """The path to each group. A `*` stands for every item of a list or a map."""
    template: FieldPath = "template"
    """The path, within a group, to its pod template."""
    count: Several[FieldPath] = Field(default=("replicas",), max_length=10)
    """The paths, within a group, to numbers whose product is its count of pods. One that is absent
    counts as 1."""
    at_least: FieldPath | None = None
    """The path to a lower bound on the first of those numbers."""
    at_most: FieldPath | None = None
    """The path to an upper bound on the first of those numbers."""


class ObjectKind(Section):
    """How to read and steer one kind of object. A *test* is the type of a true condition, a path
    that is set, `!path` or `path=value`. Several that are joined with ` & ` all have to hold."""

    api: Annotated[
        Text, matching(r"[a-z0-9.-]{1,253}/v\w{1,20}", "an API", "Write it like kubeflow.org/v1.")
    ]
    """Its `apiVersion`."""
    plural: Annotated[Text, matching(r"[a-z0-9]{1,63}", "a plural", "Write it like mpijobs.")]
    """Its name in the API's paths."""
    suspend: FieldPath = "spec.suspend"
    """The path to the flag that suspends it."""
    pods: tuple[PodGroups, ...] = Field(default=(), max_length=20)
    """Where its pod templates are."""
    pod_label: Text
    """The label by which its controller marks its pods."""
    pod_label_value: FieldPath = "metadata.name"
    """The path to that label's value."""
    suspended: Several[FieldTest] = Field(default=("Suspended",), min_length=1, max_length=20)
    """Its controller has suspended it once any of these tests holds."""
    succeeded: Several[FieldTest] = Field(default=("Succeeded",), min_length=1, max_length=20)
    """It has succeeded once any of these tests holds, and none of `failed`."""
    failed: Several[FieldTest] = Field(default=("Failed",), min_length=1, max_length=20)
    """It has failed once any of these tests holds."""
    time_limit: FieldPath | None = None
    """The path to its time limit in seconds."""
    affinity: bool = True
    """Whether its templates' affinity may change while it is suspended. If not, it is placed by
    node selectors alone."""
    runtime_patches: bool = False
    """Whether, like a TrainJob, it makes a JobSet of its own name, which is changed through its
    `runtimePatches`. It then needs no `pods`."""
    stays_home: Several[FieldTest] = Field(default=(), max_length=20)
    """It is kept off rented nodes if any of these tests holds."""
    refused: dict[FieldTest, Text] = Field(default_factory=dict, max_length=20)
    """It is not adopted if one of these tests holds. Each has the words that its owner is told."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.pods or self.runtime_patches):
            raise KeyProblem(("pods",), "say where its pod templates are.")
        return self


_RAY_STATE = "status.jobDeploymentStatus"
_JOBSET_LABEL = "jobset.sigs.k8s.io/jobset-name"

BUILT_IN_KINDS = {
    "Job": ObjectKind(
        api="batch/v1",
        plural="jobs",
        pods=(PodGroups(each="spec", count=("parallelism",), at_most="completions"),),
        pod_label="batch.kubernetes.io/controller-uid",
        pod_label_value="metadata.uid",
        suspended=("Suspended & !status.active",),
        succeeded=("Complete",),
        time_limit="spec.activeDeadlineSeconds",
    ),
    "JobSet": ObjectKind(
        api="jobset.x-k8s.io/v1alpha2",
        plural="jobsets",
        pods=(
            PodGroups(
                each="spec.replicatedJobs.*",
                template="template.spec.template",
                count=("template.spec.parallelism", "replicas"),
                at_most="template.spec.completions",
            ),
        ),
        pod_label=_JOBSET_LABEL,
        succeeded=("Completed",),
        affinity=False,
        stays_home=("spec.volumeClaimPolicies",),
    ),
    "PyTorchJob": ObjectKind(
        api="kubeflow.org/v1",
        plural="pytorchjobs",
        suspend="spec.runPolicy.suspend",
        pods=(PodGroups(each="spec.pytorchReplicaSpecs.*"),),
        pod_label="training.kubeflow.org/job-name",
        time_limit="spec.runPolicy.activeDeadlineSeconds",
        refused={
            "spec.elasticPolicy.metrics": "It scales itself, so its size is unknown. "
            "Remove `elasticPolicy.metrics`."
        },
    ),
    "TrainJob": ObjectKind(
        api="trainer.kubeflow.org/v1alpha1",
        plural="trainjobs",
        pod_label=_JOBSET_LABEL,
        succeeded=("Complete",),
        time_limit="spec.activeDeadlineSeconds",
        affinity=False,
        runtime_patches=True,
    ),
    "RayJob": ObjectKind(
        api="ray.io/v1",
        plural="rayjobs",
        pods=(
            PodGroups(each="spec.rayClusterSpec.headGroupSpec", count=()),
            PodGroups(
                each="spec.rayClusterSpec.workerGroupSpecs.*",
                count=("replicas", "numOfHosts"),
                at_least="minReplicas",
                at_most="maxReplicas",
            ),
            PodGroups(each="spec", template="submitterPodTemplate", count=()),
        ),
        pod_label="ray.io/cluster",
        pod_label_value="status.rayClusterName",
        suspended=(f"{_RAY_STATE}=Suspended",),
        succeeded=(f"{_RAY_STATE}=Complete",),
        failed=(
            f"{_RAY_STATE}=Failed",
            f"{_RAY_STATE}=ValidationFailed",
            f"{_RAY_STATE}=Complete & status.jobStatus=FAILED",
            f"{_RAY_STATE}=Complete & status.jobStatus=STOPPED",
        ),
        time_limit="spec.activeDeadlineSeconds",
        refused={
            "spec.clusterSelector": "It runs in a Ray cluster that is not its own. "
            "Give it a `rayClusterSpec`.",
            "!spec.shutdownAfterJobFinishes": "KubeRay can't suspend it. "
            "Set `shutdownAfterJobFinishes: true`.",
            "spec.rayClusterSpec.enableInTreeAutoscaling": "It scales itself, so its size is "
            "unknown. Turn `enableInTreeAutoscaling` off.",
        },
    ),
}
