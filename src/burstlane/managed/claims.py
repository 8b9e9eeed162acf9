"""A claim is the Job that asks for one node. Its annotations are all that is known of that node.

They are kept in the cluster, so a server that restarts, or has lost its database, finds them.
"""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from typing import Any

from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json, KubernetesApi, path_of
from burstlane.engines.kubernetes.objects import KubernetesJob, KubernetesNode, Pod, condition
from burstlane.model.config.kubernetes import PREFIX
from burstlane.model.events import NodeEnd, RefusalCause
from burstlane.model.providers.cluster_presets import LEAVING_TAINTS
from burstlane.model.providers.managed import ManagedPool, Pins

# The value of these labels is burstlane's name for the node. The first is on both of its Jobs.
HOLDS, CLAIM, LINK = (f"{PREFIX}{name}" for name in ("holds", "claim", "link"))
GANG = f"{PREFIX}gang"
# The second is for the node that the autoscaler ordered, if the claim then got another.
RECORD, SURPLUS = f"{PREFIX}record", f"{PREFIX}surplus"
_HOLD_MARGIN_S = 120


@dataclass(frozen=True)
class ClaimRecord:
    """This is what was asked for, and what became of it. Times are seconds since the epoch."""

    node: str
    tags: dict[str, str]
    market: str
    price: int
    pins: Pins
    # The offer's GPUs, thousandths of a core, and bytes of memory and of disk.
    size: list[int]
    lease_end: float
    drain_s: float
    # These are known once the claim has a node: the cluster's name for it, and its uid.
    host: str | None = None
    host_uid: str = ""
    started_at: float | None = None
    # Whether the autoscaler brought the node for us, so that we pay until it has gone.
    is_ours: bool = False
    released_at: float | None = None
    ended_at: float | None = None
    end_reason: NodeEnd | None = None
    # Why its launch was given up. It is kept so that a repeat gets the same answer.
    refusal: tuple[RefusalCause, str] | None = None
    # Whether the claim needs no node any more, and one may still come for it.
    is_awaited: bool = False
    # Whether its node came after that. The controller then has no record of the node.
    came_late: bool = False
    disk_price: int = 0
    # The uids of the nodes that looked like its late one, and had come for somebody else's pod.
    passed_over: list[str] = field(default_factory=list)
    # Whether this is a claim's second record, which shares the first one's Job.
    is_surplus: bool = False

    @property
    def annotations(self) -> dict[str, str]:
        return {SURPLUS if self.is_surplus else RECORD: json.dumps(asdict(self))}

    def surplus(self, since: float) -> "ClaimRecord":
        """Return the record that awaits the node which this claim has not needed since then."""
        withdrawn = replace(self, released_at=since, ended_at=since, is_awaited=True)
        return replace(withdrawn, node=f"{self.node}-surplus", is_surplus=True)


@dataclass(frozen=True)
class Claim:
    """This is a claim's Job, with its record."""

    job: KubernetesJob
    record: ClaimRecord

    def note(self, api: KubernetesApi, **changes: Any) -> "Claim":
        """Write these changes to the record, and return the claim as it then is."""
        record = replace(self.record, **changes)
        patch_job(api, self.job, {"metadata": {"annotations": record.annotations}})
        return Claim(self.job, record)


def claim_in(job: KubernetesJob, annotation: str = RECORD) -> Claim | None:
    """Return the claim that a Job is, or None if it is none or somebody has mangled its record."""
    try:
        record = ClaimRecord(**json.loads(job.annotations[annotation]))
        is_original = record.is_surplus or job.name == claim_name(record.node)
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    return Claim(job, record) if is_original else None


def claim_name(node: str) -> str:
    return marks.dns_label(f"claim-{node}", 52)


def link_name(node: str) -> str:
    return marks.dns_label(f"link-{node}", 52)


def patch_job(api: KubernetesApi, job: KubernetesJob, changes: Json) -> None:
    api.patch(path_of("jobs", job.namespace, job.name), changes)


def set_deadline(api: KubernetesApi, job: KubernetesJob, deadline: float) -> None:
    """Make a running Job end at this time. Kubernetes counts its deadline from the Job's start."""
    if job.finished or job.deleting or job.suspended or "startTime" not in job.status:
        return
    seconds = seconds_until(deadline, moment_of(job.status["startTime"]))
    if seconds != job.spec.get("activeDeadlineSeconds"):
        patch_job(api, job, {"spec": {"activeDeadlineSeconds": seconds}})


def seconds_until(deadline: float, start: float) -> int:
    return max(math.floor(deadline - start), 1)


def expired_at(job: KubernetesJob | None) -> float | None:
    """Return when the Job reached its deadline, or None if it has not."""
    for kind in ("FailureTarget", "Failed") if job else ():
        if job and (failed := condition(job.status, kind)):
            is_deadline = failed.get("reason") == "DeadlineExceeded"
            return moment_of(failed["lastTransitionTime"]) if is_deadline else None
    return None


def holds_node_s(pool: ManagedPool) -> int:
    """Return how long a claim's pod runs. That is longer than any launch that a server attends."""
    return math.ceil(pool.gang_wait + pool.kubernetes.pull_timeout + _HOLD_MARGIN_S)


def completed_at(job: KubernetesJob) -> float | None:
    """Return when a claim's pod ran to its end, or None if it has not."""
    complete = condition(job.status, "Complete")
    return moment_of(complete["lastTransitionTime"]) if complete else None


def mismatch(pool: ManagedPool, pins: Pins, node: KubernetesNode) -> str | None:
    """Return how a node differs from the one that was priced, or None if it is that one.

    The scheduler honours the pins, but a webhook, another scheduler or a changed label may not.
    """
    for label, wanted in (pins | {pool.node_labels.region: pool.region}).items():
        if (found := node.labels.get(label)) != wanted:
            return f"node {node.name} has {label}={found or '(none)'}, not {wanted or '(none)'}"
    if not pool.has_zone(zone := node.labels.get(pool.node_labels.zone, "")):
        return f"node {node.name} is in zone {zone!r}, which may be outside {pool.country}"
    return None


def is_being_taken(node: KubernetesNode | None, link: Pod | None) -> bool:
    """Return whether the cluster has given notice that it is taking a working node away."""
    if node and any(taint["key"] in LEAVING_TAINTS for taint in node.taints):
        return True
    evicted = condition(link.status, "DisruptionTarget") if link else None
    # These two reasons follow a node's death, and announce nothing.
    too_late = ("DeletionByTaintManager", "DeletionByPodGC")
    return evicted is not None and evicted.get("reason") not in too_late


def moment_of(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
