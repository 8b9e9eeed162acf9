"""This module keeps a copy of the cluster's nodes, pods and Jobs, from four watches."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import ApiError, KubernetesApi, path_of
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
    # These are the Jobs that are marked for adoption, by id.
    marked: dict[str, KubernetesJob]
    # These are the pool's rented nodes, by burstlane's name for them.
    rented: dict[str, KubernetesNode]

    def our_name(self, node: str | None) -> str | None:
        """Return burstlane's name for a node. The cluster may call a rented one otherwise."""
        return self.nodes[node].labels.get(marks.NODE, node) if node in self.nodes else node


class Cluster:
    """This class reads the cluster, from watches or, where they might lag, from the API."""

    def __init__(self, api: KubernetesApi, ours: marks.Marks, gpu_resource: str) -> None:
        self.api, self._marks = api, ours
        self._read_pod = partial(read_pod, gpu_resource=gpu_resource)
        jobs = path_of("jobs")
        self._nodes = Watch(api, path_of("nodes"), {}, lambda node: read_node(node, gpu_resource))
        self._deleted_pods: deque[Pod] = deque(maxlen=_DELETED_PODS_KEPT)
        self._pods = Watch(api, path_of("pods"), {}, self._read_pod, self._remember_deleted)
        self._jobs = Watch(api, jobs, {"labelSelector": f"{marks.OWNER}={ours.owner}"}, read_job)
        self._marked = Watch(api, jobs, {"labelSelector": marks.ADOPT}, read_job)
        self._watches = (self._nodes, self._pods, self._jobs, self._marked)
        self._warnings: dict[str, tuple[float, str]] = {}

    def snapshot(self) -> KubernetesListing:
        """Return what the watches show now. The first call starts them."""
        for watch in self._watches:
            watch.start()
        jobs, marked, pods = self._jobs.items(), self._marked.items(), self._pods.items()
        nodes, owner, by_run = self._nodes.items(), self._marks.owner, defaultdict(list)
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
            marked={job.id: job for job in marked},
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
            last = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
            self._warnings[about.uid] = now, last.get("message", "")
        return self._warnings[about.uid][1]

    def close(self) -> None:
        for watch in self._watches:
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
