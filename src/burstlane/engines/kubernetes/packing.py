"""This module lays an object's pods out on like nodes, which is how burstlane sizes any work."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.objects import PodResources, total
from burstlane.engines.kubernetes.placement import REQUIRED
from burstlane.model.gpus import Gpus
from burstlane.model.survey import Packing

# By default a kubelet runs no more than 110 pods, and some of them are the system's.
_MAX_PODS_ON_A_NODE = 100

Groups = Sequence[tuple[int, PodResources]]


def packings(
    groups: Groups, gpus_of: Callable[[int], Gpus], apart: Collection[int]
) -> list[Packing]:
    """Return each way to hold these counts of pods, from the most nodes to the fewest.

    Pods with one of the numbers of GPUs in `apart` can't share a node with their like.
    """
    most = 1 if apart else min(sum(count for count, _ in groups), _MAX_PODS_ON_A_NODE)
    sizes: dict[int, PodResources] = {}
    for together in range(1, max(most, 1) + 1):
        sizes.setdefault(*as_like_nodes(groups, together, apart))
    return [
        Packing(nodes, gpus_of(each.gpus), each.millicpus or 1, each.memory)
        for nodes, each in sizes.items()
    ]


def as_like_nodes(
    groups: Groups, together: int = 1, apart: Collection[int] = ()
) -> tuple[int, PodResources]:
    """Return how many nodes of what one size hold these counts of pods.

    A node holds `together` of the largest pods. Smaller GPU pods share a node where they fill it
    evenly, and pods without GPUs, such as a Ray head, go beside the others.
    """
    groups = [group for group in groups if group[0]] or [(1, groups[0][1])]
    gpus = max(each.gpus for _, each in groups)
    nodes, sizes = 0, []
    for number, (pods, fit) in _pods_and_fit(groups, (gpus or 1) * together, apart).items():
        nodes += math.ceil(pods / fit)
        alike = [each for _, each in groups if each.gpus == number]
        sizes.append(_times(_largest(alike), min(pods, fit)))
    beside = [
        _times(each, math.ceil(count / nodes)) for count, each in groups if gpus and not each.gpus
    ]
    return nodes, total([_largest(sizes), *beside])


def divide(
    nodes: Sequence[str], gpus: int, groups: Groups, apart: Collection[int]
) -> dict[int, Sequence[str]]:
    """Return which of these nodes, with `gpus` each, are for the pods with each number of GPUs.

    Left to itself, the scheduler spreads small pods over all, and then a large one fits on none.
    The answer is empty if the pods are all alike, or if these nodes were not sized for them.
    """
    groups = [group for group in groups if group[0] and group[1].gpus]
    if not groups or any(each.gpus > gpus for _, each in groups):
        return {}
    parts, taken = {}, 0
    for number, (pods, fit) in _pods_and_fit(groups, gpus, apart).items():
        parts[number] = nodes[taken : (taken := taken + math.ceil(pods / fit))]
    return parts if len(parts) > 1 and taken == len(nodes) else {}


def kept_apart(pods: Iterable[tuple[Json, PodResources]]) -> set[int]:
    """Return the numbers of GPUs of the pods whose specs may keep them from sharing a node."""
    return {each.gpus for spec, each in pods if not _may_share_a_node(spec)}


def _pods_and_fit(groups: Groups, room: int, apart: Collection[int]) -> dict[int, tuple[int, int]]:
    """Return how many pods have each number of GPUs, and how many of them a node holds.

    A node has `room` for that many GPUs or, if no pod has any, for that many pods.
    """
    gpus, found = max(each.gpus for _, each in groups), {}
    for number in sorted({each.gpus for _, each in groups if bool(each.gpus) == bool(gpus)}):
        pods = sum(count for count, each in groups if each.gpus == number)
        found[number] = pods, 1 if number in apart else room // (number or 1)
    return found


def _may_share_a_node(pod_spec: Json) -> bool:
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
