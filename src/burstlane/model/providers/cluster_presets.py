"""A preset holds all that differs between the vendors of managed Kubernetes, as data.

The labels, taints and events are those that Karpenter, Cluster Autoscaler and GKE document.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from burstlane.model.providers.aws import AWS
from burstlane.model.providers.azure import AZURE
from burstlane.model.providers.gcp import GCP
from burstlane.model.providers.provider import Provider

TYPE_LABEL = "node.kubernetes.io/instance-type"
REGION_LABEL = "topology.kubernetes.io/region"
ZONE_LABEL = "topology.kubernetes.io/zone"

# An autoscaler neither repacks nor removes the node of a pod that has these annotations.
UNDISTURBED = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# A node gets one of these taints when it is about to be taken away. Karpenter evicts no pod that
# has the annotation above, so there the taint is the only notice of a reclaim.
LEAVING_TAINTS = frozenset(
    {
        "karpenter.sh/disrupted",
        "karpenter.sh/disruption",
        "cloud.google.com/impending-node-termination",
        "aws-node-termination-handler/spot-itn",
        "ToBeDeletedByClusterAutoscaler",
    }
)


@dataclass(frozen=True)
class AutoscalerEvents:
    """What an autoscaler says about a pod that has no node.

    Each entry is how an event's `REASON: MESSAGE` begins.
    """

    accepts: tuple[str, ...]
    refuses: tuple[str, ...]


# The scheduler uses the reason FailedScheduling too, but for every pod that has to wait.
_KARPENTER = AutoscalerEvents(("Nominated:",), ("FailedScheduling: Failed to schedule pod",))
_CLUSTER_AUTOSCALER = AutoscalerEvents(
    ("TriggeredScaleUp:",), ("NotTriggerScaleUp:", "FailedScaleUp:")
)


@dataclass(frozen=True, kw_only=True)
class ClusterPreset:
    """The facts about one vendor's clusters."""

    provider: Provider
    """The cloud whose machines the nodes are. It gives regions, types, prices and egress."""
    events: AutoscalerEvents
    markets: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)
    """The labels of a node on each market. None stands for a label that it must not have."""
    labels_by_type: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Further labels that the autoscaler has to be asked for, by a pattern of instance types."""
    taints: tuple[str, ...] = ()
    """The taints that the vendor puts on spot nodes."""
    zone_pattern: str = ".*"
    """A regular expression for the zone labels that are certain to be in `{region}`'s country."""
    zone_example: str = ""
    disk_type: str = ""
    disk_size: str = "100GB"
    """The size of a node's disk, unless the cluster's operator has chosen another."""
    keeps_empty_node_s: float = 600
    """How long the autoscaler keeps an empty node, unless the operator has chosen otherwise."""


def _under_kubernetes(provider: Provider) -> Provider:
    """Return a cloud's descriptor, less what holds only where burstlane launches the machines."""
    # The shortest billed time runs from a launch that we don't see, and only once for a node that
    # several claims use in turn.
    return replace(
        provider, caps_spot_price=False, zone_pattern=".+", gang_variables={}, least_billed_s=0
    )


_CAPACITY_TYPES = {
    market: {"karpenter.sh/capacity-type": market} for market in ("spot", "on-demand")
}
_GKE_SPOT = "cloud.google.com/gke-spot"
_GKE_ACCELERATORS = {
    "a2-highgpu-*": "nvidia-tesla-a100",
    "a2-megagpu-*": "nvidia-tesla-a100",
    "a2-ultragpu-*": "nvidia-a100-80gb",
    "a3-highgpu-*": "nvidia-h100-80gb",
    "a3-megagpu-*": "nvidia-h100-mega-80gb",
    "a3-ultragpu-*": "nvidia-h200-141gb",
    "a4-highgpu-*": "nvidia-b200",
    "g2-*": "nvidia-l4",
    "g4-*": "nvidia-rtx-pro-6000",
}
# burstlane names a machine with attached T4s `n1-standard-8-t4x1`, and its node's label does not.
_GKE_ATTACHED_T4S = {
    f"n1-standard-{cpus}-t4x*": {
        TYPE_LABEL: f"n1-standard-{cpus}",
        "cloud.google.com/gke-accelerator": "nvidia-tesla-t4",
    }
    for cpus in (4, 8, 16, 32)
}

CUSTOM = "custom"
PRESETS: Mapping[str, ClusterPreset] = {
    "eks": ClusterPreset(
        provider=_under_kubernetes(AWS),
        events=_KARPENTER,
        markets=_CAPACITY_TYPES,
        zone_pattern=AWS.zone_pattern,
        zone_example=AWS.zone_example,
        disk_type="gp3",
        disk_size="20GB",
        keeps_empty_node_s=60,
    ),
    "aks": ClusterPreset(
        provider=_under_kubernetes(AZURE),
        events=_KARPENTER,
        markets=_CAPACITY_TYPES,
        disk_type="Premium_LRS",
        taints=("kubernetes.azure.com/scalesetpriority",),
        # A node that is in no availability zone has a number for a zone, or no such label.
        zone_pattern="{region}-[1-9]|[0-9]?",
        zone_example="{region}-1",
        disk_size="128GB",
        keeps_empty_node_s=60,
    ),
    "gke": ClusterPreset(
        provider=_under_kubernetes(GCP),
        events=_CLUSTER_AUTOSCALER,
        markets={
            "spot": {_GKE_SPOT: "true"},
            "on-demand": {_GKE_SPOT: None, "cloud.google.com/gke-preemptible": None},
        },
        labels_by_type={
            pattern: {"cloud.google.com/gke-accelerator": name}
            for pattern, name in _GKE_ACCELERATORS.items()
        }
        | _GKE_ATTACHED_T4S,
        taints=(_GKE_SPOT,),
        zone_pattern=GCP.zone_pattern,
        zone_example=GCP.zone_example,
        disk_type="pd-balanced",
    ),
    CUSTOM: ClusterPreset(
        provider=Provider(name="kubernetes", sweeps_unused_pools=False),
        events=AutoscalerEvents(
            _KARPENTER.accepts + _CLUSTER_AUTOSCALER.accepts,
            _KARPENTER.refuses + _CLUSTER_AUTOSCALER.refuses,
        ),
    ),
}
