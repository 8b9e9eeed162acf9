"""This module lays an object's pods out on like nodes, which is how burstlane sizes any work."""

import math
from collections.abc import Callable, Sequence

from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.objects import PodResources, total
from burstlane.engines.kubernetes.placement import REQUIRED
from burstlane.model.gpus import Gpus
from burstlane.model.survey import Packing

# By default a kubelet runs no more than 110 pods, and some of them are the system's.
_MAX_PODS_ON_A_NODE = 100

Groups = Sequence[tuple[int, PodResources]]


def packings(groups: Groups, gpus_of: Callable[[int], Gpus], *, may_share: bool) -> list[Packing]:
    """Return each way to hold these counts of pods, from the most nodes to the fewest."""
    most = min(sum(count for count, _ in groups), _MAX_PODS_ON_A_NODE) if may_share else 1
    sizes: dict[int, PodResources] = {}
    for together in range(1, max(most, 1) + 1):
        sizes.setdefault(*as_like_nodes(groups, together))
    return [
        Packing(nodes, gpus_of(each.gpus), each.millicpus or 1, each.memory)
        for nodes, each in sizes.items()
    ]


def as_like_nodes(groups: Groups, together: int = 1) -> tuple[int, PodResources]:
    """Return how many nodes of what one size hold these counts of pods.

    A node holds `together` of the largest pods. Smaller GPU pods share a node where they fill it
    evenly, and pods without GPUs, such as a Ray head, go beside the others.
    """
    groups = [group for group in groups if group[0]] or [(1, groups[0][1])]
    gpus = max(each.gpus for _, each in groups)
    nodes, sizes = 0, []
    for number in {each.gpus for _, each in groups if bool(each.gpus) == bool(gpus)}:
        alike = [(count, each) for count, each in groups if each.gpus == number]
        pods = sum(count for count, _ in alike)
        fit = gpus * together // number if gpus else together
        nodes += math.ceil(pods / fit)
        sizes.append(_times(_largest([each for _, each in alike]), min(pods, fit)))
    beside = [
        _times(each, math.ceil(count / nodes)) for count, each in groups if gpus and not each.gpus
    ]
    return nodes, total([_largest(sizes), *beside])


def may_share_a_node(pod_spec: Json) -> bool:
    """Return whether nothing in a pod's spec could keep it off a node that has another like it."""
    apart = (pod_spec.get("affinity") or {}).get("podAntiAffinity") or {}
    spreads = pod_spec.get("topologySpreadConstraints") or ()
    containers = (*pod_spec["containers"], *(pod_spec.get("initContainers") or ()))
    return not (
        apart.get(REQUIRED)
        or any(spread.get("whenUnsatisfiable") != "ScheduleAnyway" for spread in spreads)
        or pod_spec.get("hostNetwork")
        or any(port.get("hostPort") for one in containers for port in one.get("ports") or ())
    )


def _largest(sizes: Sequence[PodResources]) -> PodResources:
    return PodResources(*map(max, zip(*sizes, strict=True)))


def _times(each: PodResources, count: int) -> PodResources:
    return PodResources(*(amount * count for amount in each))
