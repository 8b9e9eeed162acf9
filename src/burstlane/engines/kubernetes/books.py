"""This module lists what other people's pods have held of a pool, for the books."""

import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.gpu_kinds import gpus_of_node
from burstlane.engines.kubernetes.objects import KubernetesNode, Pod
from burstlane.model.config.kubernetes import KubernetesSettings
from burstlane.model.native import NativeUse


class PodBooks:
    """This class finds the use of every pod that is not paid for as part of an attempt."""

    def __init__(
        self, settings: KubernetesSettings, owner: str, teams: Mapping[str, list[str]]
    ) -> None:
        self._settings, self._owner, self._teams = settings, owner, teams
        self._disowned_at: dict[str, float] = {}  # by uid
        # A pod's claim goes when the pod ends, so what it held is remembered, by uid.
        self._last: dict[str, NativeUse] = {}

    def without_false_marks(
        self, seen: KubernetesListing, runs: Collection[str]
    ) -> KubernetesListing:
        """Return the listing, in which a pod that runs is ours only if it is of one of these runs.

        Anybody can write our label, and some controllers leave pods up after their job has ended.
        """
        now, before = time.time(), self._disowned_at
        self._disowned_at = {
            pod.uid: before.get(pod.uid, now)
            for pod in seen.pods
            if pod.owner and pod.node and pod.live and not pod.deleting
            if pod.owner != self._owner or pod.run not in runs
        }
        pods = [
            replace(pod, owner=None, started_at=self._disowned_at[pod.uid])
            if pod.uid in self._disowned_at
            else pod
            for pod in seen.pods
        ]
        return replace(seen, pods=pods)

    def uses(self, pods: Iterable[Pod], nodes: Iterable[KubernetesNode]) -> tuple[NativeUse, ...]:
        """Return what pods hold on these nodes now, and what those that have ended held."""
        by_name, before = {node.name: node for node in nodes}, self._last
        taken_ids, self._last = {use.id for use in before.values()}, {}
        for pod in pods:
            if (node := by_name.get(pod.node or "")) is None:
                continue
            last = before.get(pod.uid)
            gpus = self._gpus(pod, node) or (last.gpus if last else 0)
            if not (gpus or (pod.in_a_job and not pod.owner)):
                continue
            if last is None:
                # One pod stands for its Job, so that a report can say when that Job ran.
                use_id = pod.uid if pod.work_id in taken_ids else pod.work_id
                taken_ids.add(use_id)
                team = next(iter(self._teams.get(pod.namespace, ())), pod.namespace)
                last = NativeUse(use_id, team, None, gpus, pod.requests.millicpus, pod.started_at)
            end = None if pod.live else max(pod.ended_at, last.start)
            self._last[pod.uid] = replace(last, gpus=gpus, end=end)
        return tuple(self._last.values())

    def _gpus(self, pod: Pod, node: KubernetesNode) -> float:
        """Return how many whole GPUs the pod's share comes to, less what its attempt pays for."""
        settings = self._settings
        others = sum(
            count * gpus_of_node(1, node, settings, resource).share
            for resource, count in pod.other_gpus
        )
        if pod.owner:
            return others + (0 if pod.requests.gpus else pod.claimed_gpus)
        usual = pod.requests.gpus and pod.requests.gpus * gpus_of_node(1, node, settings).share
        return others + (pod.claimed_gpus or usual)
