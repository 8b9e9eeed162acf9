"""This module tells what a node's GPUs are: whole ones, MIG slices, or shares of one's time.

The labels are those of NVIDIA's feature discovery, of AMD's labeller, and of GKE and EKS.
"""

from collections.abc import Mapping

from burstlane.engines.kubernetes.objects import KubernetesNode
from burstlane.model.config.kubernetes import KubernetesSettings
from burstlane.model.gpus import Gpus, memory_as_sold, named_gpus

_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
    "amd.com/gpu.product-name",
)
_MEMORY_LABEL = "nvidia.com/gpu.memory"  # MiB
_GKE_SLICE = "cloud.google.com/gke-gpu-partition-size"
_GKE_SHARERS = "cloud.google.com/gke-max-shared-clients-per-gpu"


def model_labels(settings: KubernetesSettings) -> tuple[str, ...]:
    """Return the node labels that may name a GPU's model."""
    return (settings.gpu_label,) if settings.gpu_label else _MODEL_LABELS


def gpus_named(number: int, labels: Mapping[str, str], settings: KubernetesSettings) -> Gpus:
    """Return that many GPUs, of the model that the labels name."""
    return named_gpus(_model_name(labels, settings) if number else "", number)


def gpus_of_node(
    number: int, node: KubernetesNode, settings: KubernetesSettings, resource: str | None = None
) -> Gpus:
    """Return that many of what the node hands out as `resource`, by default as the pool's GPUs."""
    if not number or (node.claimable and not resource):
        return (node.claimable or Gpus(0))._replace(number=number)
    labels, plain = node.labels, (resource or settings.gpu_resource).removesuffix(".shared")
    profile = plain.partition("/mig-")[2] or labels.get(_GKE_SLICE, "")
    gpus = named_gpus(f"{_model_name(labels, settings)} {profile}", number)
    if not profile and (mebibytes := _number(labels.get(_MEMORY_LABEL))):
        gpus = gpus._replace(memory_gb=memory_as_sold(mebibytes) // 2**30)
    return gpus.shared_by(_number(labels.get(f"{plain}.replicas") or labels.get(_GKE_SHARERS)))


def _model_name(labels: Mapping[str, str], settings: KubernetesSettings) -> str:
    return next((labels[label] for label in model_labels(settings) if label in labels), "")


def _number(text: str | None) -> int:
    return int(text) if text and text.isdecimal() else 0
