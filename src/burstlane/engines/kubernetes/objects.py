"""This module reads the few fields that are kept of each node, pod and Job."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from lightkube.utils.quantity import parse_quantity

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json, path_of
from burstlane.formats.kubernetes_pods import requests_by_phase
from burstlane.model.gpus import Gpus

# NVIDIA's device plug-in offers whole GPUs, MIG slices, and turns on either.
_NVIDIA_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-.+?)(\.shared)?")
# This annotation names the container that `kubectl logs` and `kubectl exec` choose.
DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


class PodResources(NamedTuple):
    """These are amounts that a pod requests or a node has. Memory is in bytes."""

    gpus: int = 0
    millicpus: int = 0
    memory: int = 0


def total(parts: Iterable[PodResources]) -> PodResources:
    return PodResources(*map(sum, zip(*parts, strict=True)))


@dataclass(frozen=True, slots=True)
class KubernetesNode:
    """This holds what burstlane needs to know of a Node object."""

    name: str
    labels: dict[str, str]
    taints: list[Json]
    ready: bool
    cordoned: bool
    allocatable: PodResources
    # This includes the GPUs that the device plug-in finds unhealthy, unlike `allocatable`.
    gpus: int
    disk: int
    # If pods get its GPUs only through resource claims, this is their kind.
    claimable: Gpus | None = None


@dataclass(frozen=True, slots=True)
class Pod:
    """This holds what burstlane needs to know of a Pod object."""

    namespace: str
    name: str
    uid: str
    created_at: float
    node: str | None
    phase: str
    deleting: bool
    requests: PodResources
    selector: dict[str, str]
    # These are the kind, name and uid of what made it.
    controller: tuple[str, str, str] | None
    owner: str | None
    run: str | None
    rank: int
    # It is kept only for the pods that burstlane started or released.
    status: Json
    # This is the one that `kubectl logs` would show.
    container: str = ""
    # It holds its resources between these times. The second counts only once it is not `live`.
    started_at: float = 0
    ended_at: float = 0
    # The scheduler has tried it, and found no node.
    unschedulable: bool = False
    # These are the labels by which the kinds in the table know their pods.
    maker_labels: tuple[tuple[str, str], ...] = ()
    # These are its requests for GPUs, or parts of them, by resources other than the pool's.
    other_gpus: tuple[tuple[str, int], ...] = ()
    # Its resource claims hold this many whole GPUs.
    claimed_gpus: float = 0

    @property
    def live(self) -> bool:
        return self.phase not in ("Succeeded", "Failed")

    @property
    def in_a_job(self) -> bool:
        return self.controller is not None and self.controller[0] == "Job"

    @property
    def work_id(self) -> str:
        """Return the id of its Job or, if it has none, its own in the same form."""
        _, name, uid = (
            self.controller if self.controller and self.in_a_job else ("", self.name, self.uid)
        )
        return f"{self.namespace}/{name}/{uid}"

    @property
    def is_daemon(self) -> bool:
        """Return whether it is part of its node, like a DaemonSet's pod, and so never leaves."""
        return self.controller is not None and self.controller[0] in ("DaemonSet", "Node")


@dataclass(frozen=True, slots=True)
class KubernetesJob:
    """This holds what burstlane needs to know of a Job object."""

    namespace: str
    name: str
    uid: str
    created_at: float
    labels: dict[str, str]
    annotations: dict[str, str]
    deleting: bool
    spec: Json
    status: Json

    @property
    def id(self) -> str:
        return f"{self.namespace}/{self.name}/{self.uid}"

    @property
    def path(self) -> str:
        return path_of("jobs", self.namespace, self.name)

    @property
    def suspended(self) -> bool:
        return bool(self.spec.get("suspend"))

    @property
    def finished(self) -> bool:
        return bool(condition(self.status, "Complete") or condition(self.status, "Failed"))

    @property
    def pod_spec(self) -> Json:
        spec: Json = self.spec["template"]["spec"]
        return spec


def condition(status: Json, kind: str, value: str = "True") -> Json | None:
    """Return the status condition of this type, if it has this value."""
    found = (entry for entry in status.get("conditions") or () if entry.get("type") == kind)
    return next((entry for entry in found if entry.get("status") == value), None)


def read_node(node: Json, gpu_resource: str) -> KubernetesNode:
    spec, status = node.get("spec", {}), node.get("status", {})
    allocatable = status.get("allocatable", {})
    return KubernetesNode(
        name=node["metadata"]["name"],
        labels=node["metadata"].get("labels", {}),
        taints=spec.get("taints", []),
        ready=condition(status, "Ready") is not None,
        cordoned=spec.get("unschedulable", False),
        allocatable=_resources(allocatable, gpu_resource),
        gpus=_resources(status.get("capacity", {}), gpu_resource).gpus,
        disk=int(quantity(allocatable.get("ephemeral-storage"))),
    )


def read_pod(pod: Json, gpu_resource: str, maker_labels: Collection[str] = ()) -> Pod:
    metadata, spec, status = pod["metadata"], pod["spec"], pod.get("status", {})
    labels = metadata.get("labels", {})
    annotations, scheduled = (
        metadata.get("annotations", {}),
        condition(status, "PodScheduled") or {},
    )
    started = scheduled.get("lastTransitionTime") or status.get("startTime")
    chosen = annotations.get(DEFAULT_CONTAINER)
    index = annotations.get("batch.kubernetes.io/job-completion-index", "")
    return Pod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        created_at=_time(metadata["creationTimestamp"]),
        node=spec.get("nodeName"),
        phase=status.get("phase", "Pending"),
        deleting="deletionTimestamp" in metadata,
        requests=requests_of(spec, gpu_resource),
        selector=spec.get("nodeSelector", {}),
        controller=controller_of(metadata),
        owner=labels.get(marks.OWNER),
        run=labels.get(marks.RUN),
        rank=int(index) if index.isdecimal() and len(index) < 10 else 0,
        status=status if marks.OWNER in labels else {},
        container=chosen or spec["containers"][0].get("name", ""),
        started_at=_time(started or metadata["creationTimestamp"]),
        ended_at=_ended_at(status),
        unschedulable=(condition(status, "PodScheduled", "False") or {}).get("reason")
        == "Unschedulable",
        maker_labels=tuple((label, labels[label]) for label in maker_labels if label in labels),
        other_gpus=other_gpus_of(spec, gpu_resource),
    )


def controller_of(metadata: Json) -> tuple[str, str, str] | None:
    """Return the kind, name and uid of what made an object."""
    makers = (owner for owner in metadata.get("ownerReferences", ()) if owner.get("controller"))
    return next(((maker["kind"], maker["name"], maker["uid"]) for maker in makers), None)


def _ended_at(status: Json) -> float:
    """Return when a pod's last container ended or, failing that, when it last changed."""
    containers = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    ends = [each.get("state", {}).get("terminated", {}).get("finishedAt") for each in containers]
    changes = [entry.get("lastTransitionTime") for entry in status.get("conditions") or ()]
    last = max(filter(None, ends if ends and all(ends) else changes), default=None)
    return _time(last) if last else 0


def read_job(job: Json) -> KubernetesJob:
    metadata = job["metadata"]
    return KubernetesJob(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        created_at=_time(metadata["creationTimestamp"]),
        labels=metadata.get("labels", {}),
        annotations=metadata.get("annotations", {}),
        deleting="deletionTimestamp" in metadata,
        spec=job["spec"],
        status=job.get("status", {}),
    )


def requests_of(pod_spec: Json, gpu_resource: str) -> PodResources:
    """Return a pod's requests as the scheduler counts them.

    Init containers run in turn, each beside the sidecars that were started before it.
    """

    def of(part: Json) -> PodResources:
        asked = part.get("resources", {})
        return _resources(asked.get("limits", {}) | asked.get("requests", {}), gpu_resource)

    phases = requests_by_phase(
        pod_spec["containers"], pod_spec.get("initContainers", ()), of, total
    )
    whole_pod = _resources(pod_spec.get("resources", {}).get("requests", {}), gpu_resource)
    peak = PodResources(*map(max, zip(*phases, whole_pod, strict=True)))
    return total([peak, _resources(pod_spec.get("overhead", {}), gpu_resource)])


def other_gpus_of(pod_spec: Json, gpu_resource: str) -> tuple[tuple[str, int], ...]:
    """Return how many a pod asks for of each of NVIDIA's resources, other than the pool's own."""
    names = {
        name
        for container in (*pod_spec["containers"], *pod_spec.get("initContainers", ()))
        for name in container.get("resources", {}).get("limits", ())
        if name != gpu_resource and _NVIDIA_RESOURCE.fullmatch(name)
    }
    asked = ((name, requests_of(pod_spec, name).gpus) for name in sorted(names))
    return tuple((name, count) for name, count in asked if count)


def _resources(amounts: dict[str, Any], gpu_resource: str) -> PodResources:
    gpus, cpus, memory = (quantity(amounts.get(name)) for name in (gpu_resource, "cpu", "memory"))
    return PodResources(int(gpus), int(cpus * 1000), int(memory))


@lru_cache(maxsize=4096)
def quantity(text: str | int | None) -> Decimal:
    try:
        return parse_quantity(None if text is None else str(text)) or Decimal(0)
    except ValueError:
        # The API accepts `100n` and `1E3`. One odd pod must not hide the whole cluster.
        return Decimal(0)


def _time(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()
