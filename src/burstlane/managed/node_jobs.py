"""This module builds a rented node's two Jobs, which pass Pod Security's `restricted` level."""

import math
import time

from burstlane.engines.engine import WIND_DOWN_S, Mount
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.manifests import IN_IMAGE, IN_POD, MAIN, UNPRIVILEGED, confinement
from burstlane.engines.kubernetes.placement import HOSTNAME, REQUIRED, PodPlacement, narrowed
from burstlane.engines.kubernetes.volumes import Volumes
from burstlane.managed import claims
from burstlane.managed.claims import ClaimRecord
from burstlane.model.providers.cluster_presets import UNDISTURBED
from burstlane.model.providers.managed import ManagedPool
from burstlane.supervisor.network import link_pod

_LINK_REQUESTS = {"cpu": "10m", "memory": "64Mi"}
# A claim for a node without GPUs asks for more than half of its cores, so that it gets its own.
_SHARE_OF_CORES = 0.55


class NodeJobs:
    """This class builds claims and links from one pool's settings."""

    def __init__(self, pool: ManagedPool, ours: marks.Marks) -> None:
        self._pool, self._settings, self._marks = pool, pool.kubernetes, ours
        self._placement = PodPlacement(pool.kubernetes, ours)

    def claim(self, record: ClaimRecord, gang: tuple[str, ...]) -> Json:
        """Return the Job whose pod needs a whole node of the offer, and runs nothing."""
        node, (gpus, millicpus, *_) = marks.dns_label(record.node), record.size
        labels = {claims.CLAIM: node, claims.GANG: marks.dns_label(gang[0])}
        resources: Json = {"requests": {"cpu": f"{math.ceil(millicpus * _SHARE_OF_CORES)}m"}}
        if gpus:
            resources = {"requests": {"cpu": "10m"}, "limits": {self._settings.gpu_resource: gpus}}
        # If no server is there to use the node, the pod ends. Its Job then proves that one came.
        hold = f"trap exit TERM; sleep {claims.holds_node_s(self._pool)} & wait"
        pod = self._pod(["shell/sh", "-c", hold], resources)
        pod["nodeSelector"] = {label: value for label, value in record.pins.items() if value}
        # The kubelet has to confirm that the GPUs are free again, so the grace period is not 0.
        pod |= {"affinity": self._affinity(record, gang), "terminationGracePeriodSeconds": 1}
        job = self._job(claims.claim_name(record.node), record, labels, pod)
        job["metadata"]["annotations"] |= record.annotations
        return job

    def link(self, record: ClaimRecord, hostname: str) -> Json:
        """Return the Job that keeps the claim's node until its lease ends, and links it to home."""
        python = ["--library-path", f"{self._supervisor}/lib", f"{self._supervisor}/python"]
        pod = self._pod(
            ["lib/loader", *python, "-m", link_pod.__name__], {"requests": _LINK_REQUESTS}
        )
        address = {"fieldRef": {"fieldPath": "status.podIP"}}
        pod["containers"][0]["env"] = [
            {"name": "BURSTLANE_ADDRESS", "valueFrom": address},
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"},
        ]
        pod["nodeSelector"] = {HOSTNAME: hostname}
        # It has to outlast the work beside it, which saves through it.
        grace_s = max(self._pool.notice, record.drain_s) + WIND_DOWN_S
        pod["terminationGracePeriodSeconds"] = math.ceil(grace_s)
        labels = {claims.LINK: marks.dns_label(record.node)}
        return self._job(claims.link_name(record.node), record, labels, pod)

    @property
    def _supervisor(self) -> str:
        return IN_POD if self._settings.supervisor_path else IN_IMAGE

    def _affinity(self, record: ClaimRecord, gang: tuple[str, ...]) -> Json:
        """Keep a claim off the nodes that are ours already, and in the zone of its gang."""
        required: list[Json] = [
            {"key": label, "operator": "DoesNotExist"}
            for label, value in record.pins.items()
            if value is None
        ]
        required += [
            {"key": label, "operator": "In", "values": list(values)}
            for label, values in self._settings.node_selector.items()
        ]
        affinity = narrowed({}, required) if required else {}
        others = [
            {"key": claims.HOLDS, "operator": "Exists"},
            {"key": claims.HOLDS, "operator": "NotIn", "values": [marks.dns_label(record.node)]},
        ]
        apart = {"labelSelector": {"matchExpressions": others}, "namespaceSelector": {}}
        affinity["podAntiAffinity"] = {REQUIRED: [apart | {"topologyKey": HOSTNAME}]}
        zone = self._pool.node_labels.zone
        if len(gang) > 1 and zone not in record.pins:
            peers = {"matchLabels": {claims.GANG: marks.dns_label(gang[0])}}
            affinity["podAffinity"] = {REQUIRED: [{"labelSelector": peers, "topologyKey": zone}]}
        return affinity

    def _pod(self, command: list[str], resources: Json) -> Json:
        """Return a pod that runs one of the programs that are packed with the supervisor."""
        settings, volumes = self._settings, Volumes(self._settings, ())
        if settings.supervisor_path:
            volumes.add(Mount(settings.supervisor_path, writable=False), at=self._supervisor)
        container = {
            "name": MAIN,
            "image": settings.supervisor_image or settings.image,
            "command": [f"{self._supervisor}/{command[0]}", *command[1:]],
            "resources": resources,
            "securityContext": UNPRIVILEGED,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "volumeMounts": volumes.mounts,
        }
        return confinement(settings) | {
            "containers": [container],
            "volumes": volumes.sources,
            "tolerations": self._placement.tolerations(rented=False) + spot_tolerations(self._pool),
        }

    def _job(self, name: str, record: ClaimRecord, labels: dict[str, str], pod: Json) -> Json:
        settings = self._settings
        ours = {marks.OWNER: self._marks.owner, claims.HOLDS: marks.dns_label(record.node)}
        metadata = {
            "labels": settings.labels | ours | labels,
            "annotations": settings.annotations | UNDISTURBED,
        }
        return {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": metadata | {"name": name, "annotations": dict(metadata["annotations"])},
            "spec": {
                # Were its pod replaced, the autoscaler would rent a node that nobody has booked.
                "backoffLimit": 0,
                "activeDeadlineSeconds": claims.seconds_until(record.lease_end, time.time()),
                "template": {"metadata": metadata, "spec": pod},
            },
        }


def spot_tolerations(pool: ManagedPool) -> list[Json]:
    """Return the tolerations for the taints that the cluster's vendor puts on spot nodes."""
    return [{"key": taint, "operator": "Exists"} for taint in pool.facts.taints]
