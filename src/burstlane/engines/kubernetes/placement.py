"""This module says which nodes are a pool's own, and holds a pod to them or to its rented ones."""

from burstlane.engines.engine import Order
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.objects import KubernetesNode
from burstlane.model.config.kubernetes import KubernetesSettings

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

_CONTROL_PLANE = {"node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"}


class PodPlacement:
    """This class gives one pool's pods their node affinity and tolerations."""

    def __init__(self, settings: KubernetesSettings, ours: marks.Marks) -> None:
        self._settings, self._marks = settings, ours
        self._tolerated: list[Json] = [
            {"key": settings.gpu_resource, "operator": "Exists"},
            *(
                toleration.model_dump(exclude_none=True)
                | {"operator": "Exists" if toleration.value is None else "Equal"}
                for toleration in settings.tolerations
            ),
        ]

    def own_nodes(self, seen: KubernetesListing) -> list[KubernetesNode]:
        """Return the nodes that match the pool's selector, other than rented and control nodes."""
        selector = self._settings.node_selector.items()
        return [
            node
            for _, node in sorted(seen.nodes.items())
            if marks.NODE not in node.labels
            and all(node.labels.get(key) in values for key, values in selector)
            and not _CONTROL_PLANE & _barring_taints(node, self._tolerated)
        ]

    def is_open(self, node: KubernetesNode) -> bool:
        """Return whether our pods could be scheduled on the node now."""
        barred = _barring_taints(node, self.tolerations(rented=marks.NODE in node.labels))
        return node.ready and not node.cordoned and not barred

    def tolerations(self, *, rented: bool) -> list[Json]:
        ours = {"key": marks.RENTED_TAINT, "operator": "Equal", "value": self._marks.owner}
        return [*self._tolerated, *([ours] if rented else [])]

    def requirements(self, order: Order, seen: KubernetesListing) -> list[Json]:
        """Return the `matchExpressions` that keep an order's pods on the nodes that it may use."""
        if order.run.nodes:
            return [_one_of(marks.OWNER, self._marks.owner), _one_of(marks.NODE, *order.run.nodes)]
        required = self.at_home()
        own = self.own_nodes(seen)
        # With every node allowed, none is named, so one that joins later can take it too.
        if order.among and {node.name for node in own} - set(order.among):
            hosts = {node.name: node.labels.get(HOSTNAME, node.name) for node in own}
            required.append(_one_of(HOSTNAME, *(hosts.get(name, name) for name in order.among)))
        return required

    def at_home(self) -> list[Json]:
        """Return the `matchExpressions` that select the pool's own nodes."""
        selector = [_one_of(key, *values) for key, values in self._settings.node_selector.items()]
        return [*selector, {"key": marks.NODE, "operator": "DoesNotExist"}]


def narrowed(affinity: Json, requirements: list[Json]) -> Json:
    """Return `affinity` with `requirements` added to each of its terms, which are alternatives."""
    nodes = affinity.get("nodeAffinity", {})
    terms = [
        term | {"matchExpressions": [*term.get("matchExpressions", ()), *requirements]}
        for term in nodes.get(REQUIRED, {}).get("nodeSelectorTerms") or [{}]
    ]
    return affinity | {"nodeAffinity": nodes | {REQUIRED: {"nodeSelectorTerms": terms}}}


def _one_of(key: str, *values: str) -> Json:
    return {"key": key, "operator": "In", "values": sorted(set(values))}


def _barring_taints(node: KubernetesNode, tolerations: list[Json]) -> set[str]:
    return {
        taint["key"]
        for taint in node.taints
        if taint["effect"] != "PreferNoSchedule"
        and not any(_tolerates(toleration, taint) for toleration in tolerations)
    }


def _tolerates(toleration: Json, taint: Json) -> bool:
    return bool(
        toleration["key"] == taint["key"]
        and toleration.get("effect") in (None, taint["effect"])
        and toleration.get("value") in (None, taint.get("value", ""))
    )
