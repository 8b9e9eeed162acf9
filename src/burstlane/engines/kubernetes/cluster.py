"""The cluster as last seen, from four watches."""

import time
from collections import defaultdict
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


@dataclass(frozen=True)
class KubernetesListing:
    nodes: dict[str, KubernetesNode]
    pods: list[Pod]
    # Ours, by their run's key.
    jobs: dict[str, KubernetesJob]
    pods_by_run: dict[str, list[Pod]]
    # Those marked for adoption, by id.
    marked: dict[str, KubernetesJob]
    # This pool's rented nodes, by burstlane's name for them.
    rented: dict[str, KubernetesNode]

    def our_name(self, node: str | None) -> str | None:
        return self.nodes[node].labels.get(marks.NODE, node) if node in self.nodes else node


class Cluster:
    def __init__(self, api: KubernetesApi, ours: marks.Marks, gpu_resource: str) -> None:
        self.api, self._marks = api, ours
        self._read_pod = partial(read_pod, gpu_resource=gpu_resource)
        jobs = path_of("jobs")
        self._nodes = Watch(api, path_of("nodes"), {}, lambda it: read_node(it, gpu_resource))
        self._pods = Watch(api, path_of("pods"), {}, self._read_pod)
        self._jobs = Watch(api, jobs, {"labelSelector": f"{marks.OWNER}={ours.owner}"}, read_job)
        self._marked = Watch(api, jobs, {"labelSelector": marks.ADOPT}, read_job)
        self._watches = (self._nodes, self._pods, self._jobs, self._marked)
        self._warnings: dict[str, tuple[float, str]] = {}

    def snapshot(self) -> KubernetesListing:
        for watch in self._watches:
            watch.start()
        jobs, marked, pods = self._jobs.items(), self._marked.items(), self._pods.items()
        nodes, owner, by_run = self._nodes.items(), self._marks.owner, defaultdict(list)
        for pod in pods:
            if pod.owner == owner and pod.run:
                by_run[pod.run].append(pod)
        return KubernetesListing(
            nodes={it.name: it for it in nodes},
            pods=pods,
            # A copy that somebody made of one of our Jobs has its labels, but not its name.
            jobs={
                key: it
                for it in jobs
                if it.name == self._marks.job_name(key := it.labels.get(marks.RUN, ""))
            },
            pods_by_run=dict(by_run),
            marked={it.id: it for it in marked},
            rented={
                it.labels[marks.NODE]: it
                for it in nodes
                if it.labels.get(marks.OWNER) == owner and marks.NODE in it.labels
            },
        )

    def job_now(self, namespace: str, name: str) -> KubernetesJob | None:
        """Past the watch, which may be a moment behind."""
        query = {"fieldSelector": f"metadata.name={name}"}
        return next(map(read_job, self.api.items(path_of("jobs", namespace), query)), None)

    def pods_now(self, namespace: str, key: str) -> list[Pod]:
        selector = ",".join(f"{name}={it}" for name, it in self._marks.of_run(key).items())
        found = self.api.items(path_of("pods", namespace), {"labelSelector": selector})
        return [self._read_pod(it) for it in found]

    def last_warning(self, about: KubernetesJob | Pod) -> str:
        """Why a Job has no pods, or a pod no volumes. Only events say so."""
        now = time.monotonic()
        self._warnings = {k: it for k, it in self._warnings.items() if now - it[0] < _EVENTS_KEPT_S}
        if about.uid not in self._warnings:
            query = {"fieldSelector": f"involvedObject.uid={about.uid},type=Warning"}
            try:
                events = self.api.items(path_of("events", about.namespace), query)
            except ApiError:
                events = []  # One namespace that is closed to us must not hide the whole pool.
            last = max(events, key=lambda it: it.get("lastTimestamp") or "", default={})
            self._warnings[about.uid] = now, last.get("message", "")
        return self._warnings[about.uid][1]

    def close(self) -> None:
        for watch in self._watches:
            watch.close()
        self.api.close()


class Stopwatches:
    """How long each trouble has lasted, counting only time in which the cluster was seen."""

    def __init__(self) -> None:
        self._before: dict[Hashable, float] = {}
        self._current: dict[Hashable, float] = {}

    def next_look(self) -> None:
        """A trouble that the last look did not see starts again from zero."""
        self._before, self._current = self._current, {}

    def lasted(self, *trouble: Hashable) -> float:
        now = time.monotonic()
        return now - self._current.setdefault(trouble, self._before.get(trouble, now))
