"""This module describes a pool's nodes, and other people's work on them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.gpu_kinds import gpus_named, gpus_of_node
from burstlane.engines.kubernetes.objects import KubernetesNode, Pod, PodResources, total
from burstlane.engines.kubernetes.packing import packings
from burstlane.model.config.kubernetes import KubernetesSettings
from burstlane.model.fleet import Held, OwnedNode, Shape
from burstlane.model.survey import NativeJob


def daemon_requests(seen: KubernetesListing) -> defaultdict[str, PodResources]:
    """Return what DaemonSets and static pods request on each node."""
    return _by_node(pod for pod in seen.pods if pod.is_daemon)


def owned_nodes(
    seen: KubernetesListing,
    nodes: Iterable[KubernetesNode],
    settings: KubernetesSettings,
    is_open: Callable[[KubernetesNode], bool],
    owner: str,
) -> Iterator[OwnedNode]:
    """Yield each node with what is left after its daemons, and what other people's pods hold."""
    daemons = daemon_requests(seen)
    others = _by_node(pod for pod in seen.pods if not pod.is_daemon and pod.owner != owner)
    for node in nodes:
        kept, held, has = daemons[node.name], others[node.name], node.allocatable
        gpus = gpus_of_node(max(node.gpus, has.gpus), node, settings)
        shape = Shape(
            gpus.number,
            gpus.model,
            gpus.memory,
            max(has.millicpus - kept.millicpus, 0),
            max(has.memory - kept.memory, 0),
            node.disk,
        )
        unusable = gpus.number - has.gpus + kept.gpus
        taken = Held(min(held.gpus + unusable, gpus.number), held.millicpus, held.memory)
        yield OwnedNode(node.name, shape, tuple(range(gpus.number)), taken, is_open(node))


def others_work(
    seen: KubernetesListing,
    nodes: Collection[KubernetesNode],
    settings: KubernetesSettings,
    teams: Mapping[str, list[str]],
    skipped_pods: Collection[str],
) -> Iterator[NativeJob]:
    """Yield each Job, and each other pod with a GPU, that runs on these nodes or waits for one."""
    names, groups = {node.name for node in nodes}, defaultdict(list)
    for pod in seen.pods:
        if not pod.live or pod.owner or pod.is_daemon or pod.uid in skipped_pods:
            continue
        is_here = pod.node in names if pod.node else _may_land(pod, nodes)
        if is_here and (pod.in_a_job or pod.requests.gpus):
            groups[pod.work_id].append(pod)
    for work_id, pods in groups.items():
        namespace, name, _ = work_id.split("/")
        gpus_of = partial(gpus_named, labels=pods[0].selector, settings=settings)
        is_running = any(pod.node for pod in pods)
        each = pods[0].requests
        _, *tighter = packings([(len(pods), each)], gpus_of, {each.gpus} if is_running else ())
        yield NativeJob(
            id=work_id,
            name=name,
            state="running" if is_running else "queued",
            submitted_at=min(pod.created_at for pod in pods),
            team=next(iter(teams.get(namespace, ())), None),
            nodes=len(pods),
            gpus=gpus_of(each.gpus),
            millicpus=each.millicpus,
            memory=each.memory,
            packings=tuple(tighter),
        )


def _may_land(pod: Pod, nodes: Iterable[KubernetesNode]) -> bool:
    return any(pod.selector.items() <= node.labels.items() for node in nodes)


def _by_node(pods: Iterable[Pod]) -> defaultdict[str, PodResources]:
    """Sum the live pods' requests for each node."""
    parts = defaultdict(list)
    for pod in pods:
        if pod.node and pod.live:
            parts[pod.node].append(pod.requests)
    return defaultdict(PodResources, {node: total(requests) for node, requests in parts.items()})
