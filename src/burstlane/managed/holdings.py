"""This module reads and changes what one pool holds in its cluster: claims, links and their nodes.

Jobs and pods are asked for afresh, since each step of a launch depends on the one before.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from burstlane.clouds.cloud import ANY_INSTALLATION
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json, KubernetesApi, path_of
from burstlane.engines.kubernetes.credentials import sign_in
from burstlane.engines.kubernetes.objects import (
    KubernetesJob,
    KubernetesNode,
    Pod,
    condition,
    read_job,
    read_node,
    read_pod,
)
from burstlane.engines.kubernetes.watch import Watch
from burstlane.managed import claims
from burstlane.managed.claims import Claim
from burstlane.model.providers.managed import ManagedPool

_DELETIONS_KEPT = 2000


class ClusterNode(NamedTuple):
    """This is a Node object, with what tells it from an earlier one of the same name."""

    node: KubernetesNode
    uid: str
    created_at: float
    deleted_at: float | None = None


@dataclass(frozen=True)
class Holding:
    """This is all that is in the cluster for one rented node, other than its work."""

    claim: Claim
    claim_pod: Pod | None = None
    link: KubernetesJob | None = None
    link_pod: Pod | None = None


class Holdings:
    """This class is one pool's connection to its cluster, for renting."""

    def __init__(self, pool: ManagedPool, ours: marks.Marks) -> None:
        self._settings, self._marks = pool.kubernetes, ours
        self.api = KubernetesApi(
            partial(sign_in, self._settings.kubeconfig, self._settings.context)
        )
        # Only a watch sees when a node goes. These are the latest that it saw, by uid.
        self._deleted: dict[str, ClusterNode] = {}
        self._nodes = Watch(self.api, path_of("nodes"), {}, self._read_node, self._note_deletion)

    def read(self) -> dict[str, Holding]:
        """Return the pool's holdings, by burstlane's name for the node."""
        selector, installation = claims.HOLDS, self._marks.installation
        if installation != ANY_INSTALLATION:
            selector += f",{marks.OWNER}={self._marks.owner}"
        query = {"labelSelector": selector}
        jobs = [read_job(job) for job in self.api.items(path_of("jobs"), query)]
        by_name = {(job.namespace, job.name): job for job in jobs}
        pods: dict[str, Pod] = {}  # by the uid of their Job
        for pod in self._pods(None, query) if jobs else ():
            pods[pod.controller[2] if pod.controller else ""] = pod
        found = {}
        for claim in filter(None, map(claims.claim_in, jobs)):
            if claim.record.tags.get("pool") == self._marks.pool:
                link = by_name.get((claim.job.namespace, claims.link_name(claim.record.node)))
                link_pod = pods.get(link.uid) if link else None
                found[claim.record.node] = Holding(claim, pods.get(claim.job.uid), link, link_pod)
                if surplus := claims.claim_in(claim.job, claims.SURPLUS):
                    found[surplus.record.node] = Holding(surplus)
        return found

    def nodes(self) -> dict[str, ClusterNode]:
        """Return the cluster's nodes by name, as the watch last saw them."""
        return {found.node.name: found for found in self._nodes.items()}

    def deleted_nodes(self) -> list[ClusterNode]:
        return list(self._deleted.values())

    def deleted_at(self, uid: str) -> float | None:
        """Return when a node was deleted, or None if this server did not see that."""
        return self._deleted[uid].deleted_at if uid in self._deleted else None

    def node_now(self, name: str) -> ClusterNode | None:
        """Return a node straight from the API server, since the watch may be a moment behind."""
        found = self.api.items(path_of("nodes"), {"fieldSelector": f"metadata.name={name}"})
        return next(map(self._read_node, found), None)

    def events_about(self, uid: str, namespace: str | None = None) -> list[Json]:
        """Return the events about an object, oldest first."""
        query = {"fieldSelector": f"involvedObject.uid={uid}"}
        return sorted(self.api.items(path_of("events", namespace), query), key=time_of_event)

    def events_about_pods_of(self, job: KubernetesJob) -> list[Json]:
        """Return the events about a Job's pods, which outlast those pods."""
        query = {"fieldSelector": "involvedObject.kind=Pod"}
        return [
            event
            for event in self.api.items(path_of("events", job.namespace), query)
            if event["involvedObject"].get("name", "").rpartition("-")[0] == job.name
        ]

    def arrivals_on(self, host: str) -> dict[float, list[Pod]]:
        """Return the pods on a node, by when the scheduler put them there."""
        arrivals = defaultdict(list)
        for pod in self.api.items(path_of("pods"), {"fieldSelector": f"spec.nodeName={host}"}):
            read = read_pod(pod, self._settings.gpu_resource)
            arrivals[scheduled_at(pod.get("status", {})) or read.created_at].append(read)
        return arrivals

    def place(self, claim: Claim, pod: Pod, holdings: dict[str, Holding]) -> Claim:
        """Record the node that a claim's pod has got, and since when that costs us money.

        If that node was not brought for the claim, the one that was may still come.
        """
        assert pod.node
        host, bound_at = self.node_now(pod.node), scheduled_at(pod.status) or time.time()
        if host is None:
            return claim.note(self.api, host=pod.node, started_at=bound_at)
        earlier = [
            other.claim.record
            for other in holdings.values()
            if other.claim.record.host_uid == host.uid and other.claim.record.is_ours
        ]
        is_new = host.created_at >= claim.job.created_at and not earlier
        placed = replace(
            claim.record,
            host=pod.node,
            host_uid=host.uid,
            started_at=host.created_at if is_new else bound_at,
            # A node that the autoscaler has kept since our last use is still there because of us.
            is_ours=is_new or any(record.ended_at is None for record in earlier),
        )
        surplus = {} if is_new else claim.record.surplus(bound_at).annotations
        changes = {"metadata": {"annotations": placed.annotations | surplus}}
        claims.patch_job(self.api, claim.job, changes)
        return Claim(claim.job, placed)

    def suspend(self, claim: Claim) -> None:
        """End a claim's pod, which frees the node's GPUs, and keep its Job as the record."""
        if not (claim.job.suspended or claim.job.finished or claim.record.is_surplus):
            claims.patch_job(self.api, claim.job, {"spec": {"suspend": True}})

    def release(self, holding: Holding, **changes: object) -> Claim:
        """Take all that is ours off the node, so that the autoscaler removes it."""
        claim, record = holding.claim, holding.claim.record
        if record.released_at is None:
            emptied_at = claims.expired_at(holding.link or claim.job)
            if holding.link is None:
                emptied_at = emptied_at or claims.completed_at(claim.job)
            changes["is_awaited"] = record.host is None
            claim = claim.note(self.api, released_at=emptied_at or time.time(), **changes)
        self.suspend(claim)
        if holding.link is None:
            return claim
        ours = {
            "labelSelector": f"{marks.OWNER}={self._marks.owner},{marks.RUN}",
            "fieldSelector": f"spec.nodeName={record.host}",
        }
        # Without its link no work can save, so none is given time to.
        for pod in [*self._pods(claim.job.namespace, ours), holding.link_pod]:
            if pod and pod.live:
                self.api.delete(path_of("pods", pod.namespace, pod.name), gracePeriodSeconds=1)
        self.delete(holding.link)
        return claim

    def delete(self, job: KubernetesJob) -> None:
        self.api.delete(path_of("jobs", job.namespace, job.name), propagationPolicy="Background")

    def close(self) -> None:
        self._nodes.close()
        self.api.close()

    def _pods(self, namespace: str | None, query: dict[str, str]) -> list[Pod]:
        found = self.api.items(path_of("pods", namespace), query)
        return [read_pod(pod, self._settings.gpu_resource) for pod in found]

    def _read_node(self, node: Json) -> ClusterNode:
        metadata = node["metadata"]
        created_at = claims.moment_of(metadata["creationTimestamp"])
        read = read_node(node, self._settings.gpu_resource)
        return ClusterNode(read, metadata["uid"], created_at)

    def _note_deletion(self, node: ClusterNode) -> None:
        self._deleted[node.uid] = node._replace(deleted_at=time.time())
        if len(self._deleted) > _DELETIONS_KEPT:
            del self._deleted[next(iter(self._deleted))]


def scheduled_at(pod_status: Json) -> float | None:
    scheduled = condition(pod_status, "PodScheduled") or {}
    timestamp = scheduled.get("lastTransitionTime")
    return claims.moment_of(timestamp) if timestamp else None


def time_of_event(event: Json) -> float:
    """Return when an event last happened. The two versions of the API keep that in other fields."""
    series = (event.get("series") or {}).get("lastObservedTime")
    written = series or event.get("lastTimestamp") or event.get("eventTime")
    return claims.moment_of(written or event["metadata"]["creationTimestamp"])
