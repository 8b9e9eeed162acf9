"""This module keeps a copy of the cluster's nodes, pods and Jobs, from watches."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
from burstlane.engines.kubernetes.devices import DeviceWatches, with_devices
from burstlane.engines.kubernetes.native.objects import NativeObject
from burstlane.engines.kubernetes.native.watches import NativeWatches
from burstlane.engines.kubernetes.objects import (
    KubernetesJob,
    KubernetesNode,
    Pod,
    read_job,
    read_node,
    read_pod,
)
from burstlane.engines.kubernetes.watch import Watch

_EVENTS_KEPT_S = 5
_DELETED_PODS_KEPT = 2000


@dataclass(frozen=True)
class KubernetesListing:
    """A listing holds the cluster's nodes, pods and Jobs as they were last seen."""

    nodes: dict[str, KubernetesNode]
    pods: list[Pod]
    # These are our own Jobs, by their run's key.
    jobs: dict[str, KubernetesJob]
    pods_by_run: dict[str, list[Pod]]
    # These are the objects that are marked for adoption, by id.
    marked: dict[str, NativeObject]
    # These are the pool's rented nodes, by burstlane's name for them.
    rented: dict[str, KubernetesNode]
    # This says for how many GPUs each resource claim or template asks, by namespace and name.
    gpus_by_claim: dict[tuple[str, str], int] = field(default_factory=dict)

    def pods_labelled(self, native: NativeObject) -> list[Pod]:
        """Return the pods that an object's controller has made for it."""
        return self._pods_by_label.get((native.namespace, *native.pod_label), [])

    @cached_property
    def _pods_by_label(self) -> dict[tuple[str, str, str], list[Pod]]:
        pods = defaultdict(list)
        for pod in self.pods:
            for label, value in pod.maker_labels:
                pods[pod.namespace, label, value].append(pod)
        return pods

    def our_name(self, node: str | None) -> str | None:
        """Return burstlane's name for a node. The cluster may call a rented one otherwise."""
        return self.nodes[node].labels.get(marks.NODE, node) if node in self.nodes else node


class Cluster:
    """This class reads the cluster, from watches or, where they might lag, from the API."""

    def __init__(
        self,
        api: KubernetesApi,
        ours: marks.Marks,
        gpu_resource: str,
        native: NativeWatches | None = None,
        devices: DeviceWatches | None = None,
    ) -> None:
        self.api, self._marks, self._native, self._devices = api, ours, native, devices
        labels = {kind.pod_label for kind in native.kinds.values()} if native else ()
        self._read_pod = partial(read_pod, gpu_resource=gpu_resource, maker_labels=labels)
        jobs = path_of("jobs")
        self._nodes = Watch(api, path_of("nodes"), {}, lambda node: read_node(node, gpu_resource))
        self._deleted_pods: deque[Pod] = deque(maxlen=_DELETED_PODS_KEPT)
        self._pods = Watch(api, path_of("pods"), {}, self._read_pod, self._remember_deleted)
        self._jobs = Watch(api, jobs, {"labelSelector": f"{marks.OWNER}={ours.owner}"}, read_job)
        self._watches = (self._nodes, self._pods, self._jobs)
        self._warnings: dict[str, tuple[float, str]] = {}

    def snapshot(self) -> KubernetesListing:
        """Return what the watches show now. The first call starts them."""
        for watch in self._watches:
            watch.start()
        jobs, marked = self._jobs.items(), self._native.marked() if self._native else {}
        pods, nodes, owner = self._pods.items(), self._nodes.items(), self._marks.owner
        claims, by_run = self._devices.claims() if self._devices else [], defaultdict(list)
        if self._devices and (lists := self._devices.lists()):
            nodes, pods = with_devices(nodes, pods, lists, claims)
        for pod in pods:
            if pod.owner == owner and pod.run:
                by_run[pod.run].append(pod)
        return KubernetesListing(
            nodes={node.name: node for node in nodes},
            pods=pods,
            # A copy that somebody made of one of our Jobs has its labels, but not its name.
            jobs={
                key: job
                for job in jobs
                if job.name == self._marks.job_name(key := job.labels.get(marks.RUN, ""))
            },
            pods_by_run=dict(by_run),
            marked=marked,
            gpus_by_claim={(claim.namespace, claim.name): claim.wanted for claim in claims},
            rented={
                node.labels[marks.NODE]: node
                for node in nodes
                if node.labels.get(marks.OWNER) == owner and marks.NODE in node.labels
            },
        )

    def job_now(self, namespace: str, name: str) -> KubernetesJob | None:
        """Return a Job straight from the API server, since the watch may be a moment behind."""
        query = {"fieldSelector": f"metadata.name={name}"}
        return next(map(read_job, self.api.items(path_of("jobs", namespace), query)), None)

    def pods_now(self, namespace: str, key: str) -> list[Pod]:
        """Return a run's pods straight from the API server."""
        selector = ",".join(f"{name}={value}" for name, value in self._marks.of_run(key).items())
        found = self.api.items(path_of("pods", namespace), {"labelSelector": selector})
        return [self._read_pod(pod) for pod in found]

    def deleted_pods(self, key: str) -> list[Pod]:
        """Return the last state of the run's pods that were deleted lately, after they had ended.

        An evicted pod is deleted as soon as it has ended, which may be between two surveys.
        """
        # The watch's thread may append meanwhile, so a copy is read.
        return [pod for pod in self._deleted_pods.copy() if pod.run == key]

    def last_warning(self, about: KubernetesJob | Pod) -> str:
        """Return the message of the last warning event about a Job or a pod.

        Only events say why a Job has no pods, or a pod no volumes.
        """
        now = time.monotonic()
        self._warnings = {
            uid: warning
            for uid, warning in self._warnings.items()
            if now - warning[0] < _EVENTS_KEPT_S
        }
        if about.uid not in self._warnings:
            query = {"fieldSelector": f"involvedObject.uid={about.uid},type=Warning"}
            try:
                events = self.api.items(path_of("events", about.namespace), query)
            except ApiError:
                events = []  # One namespace that is closed to us must not hide the whole pool.
            events = [
                event
                for event in events
                if event.get("source", {}).get("component") != marks.EVENT_SOURCE
            ]
            last = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
            self._warnings[about.uid] = now, last.get("message", "")
        return self._warnings[about.uid][1]

    def close(self) -> None:
        for watch in (*self._watches, self._native, self._devices):
            if watch:
                watch.close()
        self.api.close()

    def _remember_deleted(self, pod: Pod) -> None:
        if pod.owner == self._marks.owner and not pod.live:
            self._deleted_pods.append(pod)


class Stopwatches:
    """Stopwatches measure how long each problem has been seen in consecutive surveys."""

    def __init__(self) -> None:
        self._before: dict[Hashable, float] = {}
        self._current: dict[Hashable, float] = {}

    def next_look(self) -> None:
        """Begin a survey. A problem that the previous one did not see starts again from zero."""
        self._before, self._current = self._current, {}

    def lasted(self, *problem: Hashable) -> float:
        """Note that a problem is still there, and return for how many seconds it has been."""
        now = time.monotonic()
        return now - self._current.setdefault(problem, self._before.get(problem, now))
