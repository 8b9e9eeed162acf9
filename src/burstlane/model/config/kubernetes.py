"""This module defines the pool type for `engine: kubernetes`, and its `kubernetes` section."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.config.kubernetes_kinds import BUILT_IN_KINDS, KindName, ObjectKind
from burstlane.model.config.pools import ClusterPool
from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import KeyProblem, Section
from burstlane.model.yaml.fields import (
    Duration,
    Name,
    PositiveDuration,
    Several,
    Size,
    Text,
    matching,
)

# Every label, annotation and taint of ours starts with this.
PREFIX = "burstlane/"
# Where a pod keeps the supervisor, its orders and the job's working folder.
POD_ROOT = "/burstlane"

_DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_LABEL_WORD = r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?"
_DNS_NAME = rf"(?=[^/]{{1,253}}(/|$)){_DNS_LABEL}(\.{_DNS_LABEL})*"


def _not_ours(key: str) -> str:
    if key.startswith(PREFIX):
        raise InputError(f"keys that start with `{PREFIX}` are burstlane's own. Use another.")
    return key


def _folder(path: str) -> str:
    if not path.startswith("/") or ".." in path.split("/"):
        raise InputError(f"{path[:80]!r} is not an absolute path. Write it like /data.")
    return str(PurePosixPath("/", path.lstrip("/")))


def _mount_point(path: str) -> str:
    if path in ("/", "/dev/shm") or PurePosixPath(path).is_relative_to(POD_ROOT):
        raise InputError(f"a pod needs {path} for itself. Mount the volume elsewhere.")
    return path


_LOWER_CASE = "Use lower-case letters, digits and `-`."
Namespace = Annotated[Text, matching(_DNS_LABEL, "a namespace's name", _LOWER_CASE)]
ObjectName = Annotated[Text, matching(_DNS_NAME, "a Kubernetes name", _LOWER_CASE)]
Key = Annotated[
    str,
    matching(rf"({_DNS_NAME}/)?{_LABEL_WORD}", "a label's key", "Write it like example.org/name."),
    AfterValidator(_not_ours),
]
LabelValue = Annotated[
    Text,
    matching(f"({_LABEL_WORD})?", "a label's value", "Use up to 63 letters, digits, `._-`."),
]
Folder = Annotated[Text, AfterValidator(_folder)]


class Toleration(Section):
    """A taint that the pool's work may ignore."""

    key: Key
    """The taint's key."""
    value: LabelValue | None = None
    """The taint's value. By default any value matches."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect. By default any effect matches."""


class Volume(Section):
    """What lies at a path in the pool's pods. Give one of `claim`, `nfs` and `host_path`."""

    claim: ObjectName | None = None
    """A PersistentVolumeClaim of this name in each team's namespace."""
    nfs: Annotated[Text, matching(r"\S+:/.*", "an NFS export", "Write server:/path.")] | None = None
    """An NFS export, written as `server:/path`."""
    host_path: Folder | None = None
    """A folder on the node itself."""
    read_only: bool = False
    """Whether pods may only read it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if [self.claim, self.nfs, self.host_path].count(None) != 2:
            raise KeyProblem((), "give exactly one of `claim`, `nfs` and `host_path`.")
        return self


class Kubeadm(Section):
    """How stock Debian or Ubuntu machines join a cluster that kubeadm made."""

    command_file: Text
    """A file on the server with the output of `kubeadm token create --print-join-command`. It is
    read for each node, so the token can be renewed at any time."""
    downloads: Annotated[Text, matching(r"https?://\S+", "a URL", "Begin it with https://.")] = (
        "https://dl.k8s.io/release"
    )
    """Nodes fetch kubeadm and the kubelet from here. A mirror needs the same layout."""
    pause_image: Annotated[
        Text, matching(r"[\w][\w./:@-]*", "an image's name", "Write it like host/pause:3.10.")
    ] = "registry.k8s.io/pause:3.10"
    """The image that holds each pod's namespaces open."""


class KubernetesSettings(Section):
    """How a pool uses its Kubernetes cluster."""

    kubeconfig: Text | None = None
    """The kubeconfig file. By default it is $KUBECONFIG, else the pod's own service account, else
    ~/.kube/config."""
    context: Text | None = None
    """The context to use in the kubeconfig. By default it is the current one."""
    namespaces: dict[Name, Namespace] = Field(default_factory=dict, max_length=1000)
    """Each team's namespace. A team that is not listed uses `burstlane-<team>`."""

    image: Text = "python:3.12-slim"
    """The image for workloads that name none."""
    supervisor_image: Text | None = None
    """burstlane's own image, from which each pod copies the supervisor. The Helm chart sets it."""
    supervisor_path: Folder | None = None
    """A folder that holds the supervisor, on each node or on one of `volumes`. It takes the place
    of `supervisor_image`."""
    image_pull_secrets: Several[ObjectName] = ()
    """The Secrets, in each team's namespace, with which images are pulled."""

    node_selector: dict[Key, Several[LabelValue]] = Field(default_factory=dict, max_length=100)
    """The labels of the pool's nodes. A list allows any of its values. By default every node is in
    the pool."""
    tolerations: tuple[Toleration, ...] = Field(default=(), max_length=100)
    """The taints that the pool's work may ignore, beside the one named like `gpu_resource`. A node
    with any other taint counts as down."""
    gpu_resource: Key = "nvidia.com/gpu"
    """The extended resource by which pods request GPUs."""
    gpu_label: Key | None = None
    """The node label that names the GPU model. By default NVIDIA's, AMD's, GKE's and EKS's are
    tried."""
    gpu_driver: ObjectName = "gpu.nvidia.com"
    """The driver that gives out GPUs by dynamic resource allocation, which is also the name of the
    DeviceClass of whole GPUs."""
    kinds: dict[KindName, ObjectKind] = Field(default_factory=dict, max_length=20)
    """More kinds of object to adopt, beside Job, JobSet, PyTorchJob, TrainJob and RayJob. One with
    the name of any of the last four replaces it."""

    volumes: dict[Annotated[Folder, AfterValidator(_mount_point)], Volume] = Field(
        default_factory=dict, max_length=100
    )
    """What lies at the pool's `mounts`, by path. By default it is the node's own folder."""
    shm: Size | None = None
    """The size of /dev/shm, which counts as the pod's memory. By default as much as that."""
    user: int = Field(default=65532, ge=1, lt=2**31)
    """The user id with which pods run."""
    group: int = Field(default=65532, ge=1, lt=2**31)
    """The group id with which pods run."""
    service_account: ObjectName | None = None
    """The pods' service account, for a cloud's workload identity. Its Kubernetes token is not
    mounted."""
    priority_class: ObjectName | None = None
    """The PriorityClass of the pool's pods."""
    runtime_class: ObjectName | None = None
    """The RuntimeClass of the pool's pods."""
    labels: dict[Key, LabelValue] = Field(default_factory=dict, max_length=100)
    """Labels that are put on the pool's Jobs and pods, beside burstlane's own."""
    annotations: dict[Key, Text] = Field(default_factory=dict, max_length=100)
    """Annotations that are put on the pool's Jobs and pods, beside burstlane's own."""

    node_timeout: PositiveDuration = 60
    """How long a node may be not ready before its attempts count as lost."""
    pull_timeout: PositiveDuration = 300
    """How long an image may fail to download, or a volume to mount, before the attempt fails."""
    gang_timeout: PositiveDuration = 900
    """How long part of a gang holds its nodes while it waits for the rest."""
    keep_failed: Annotated[Duration, Field(le=30 * 24 * 3600)] = 3600
    """How long a pod stays after its command has failed, so that it can be looked at."""
    pod_logs: Literal["unrestricted", "all", "none"] = "unrestricted"
    """Which work's output is also its pod's log. `unrestricted` leaves out work that a tier binds,
    because a cluster's log collector may send it anywhere."""

    kubeadm: Kubeadm | None = None
    """Rented nodes install the kubelet and join with kubeadm, by burstlane's own script."""
    join: Text | None = None
    """A shell script of your own that joins a rented node to the cluster, in place of `kubeadm`."""

    @property
    def all_kinds(self) -> dict[str, ObjectKind]:
        return BUILT_IN_KINDS | self.kinds

    def namespace_of(self, team: str) -> str:
        """Return the namespace in which the team's work runs."""
        plain = re.sub(r"[^a-z0-9]+", "-", f"burstlane-{team}".lower())[:63].rstrip("-")
        return self.namespaces.get(team, plain)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.supervisor_image and self.supervisor_path:
            raise KeyProblem((), "give either `supervisor_image` or `supervisor_path`, not both.")
        if "Job" in self.kinds:
            raise KeyProblem(("kinds", "Job"), "Kubernetes' own kind can't be replaced.")
        if self.kubeadm and self.join:
            problem = "give either `kubeadm` or `join`. Other steps can go in `bridge.setup`."
            raise KeyProblem((), problem)
        for key, values in self.node_selector.items():
            if not values:
                raise KeyProblem(("node_selector", key), "no node can match this. List a value.")
        return self


class KubernetesPool(ClusterPool):
    """A Kubernetes cluster that the operator runs."""

    runs_in_pods = True

    kubernetes: KubernetesSettings = KubernetesSettings()
    """How the pool uses its Kubernetes cluster."""
