"""This module runs the objects that people create suspended, with our label.

They run as written, on the nodes that we choose.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from burstlane.engines.engine import Order, OrderRefusedError, Run
from burstlane.engines.kubernetes import marks
from burstlane.engines.kubernetes.api import Json, KubernetesApi, path_of
from burstlane.engines.kubernetes.cluster import KubernetesListing
from burstlane.engines.kubernetes.native.intake import has_begun
from burstlane.engines.kubernetes.native.objects import NativeObject, PodGroup
from burstlane.engines.kubernetes.native.steering import GONE, Steering, tolerates_rented_nodes
from burstlane.engines.kubernetes.objects import (
    KubernetesNode,
    PodResources,
    condition,
    requests_of,
)
from burstlane.engines.kubernetes.outcomes import Outcomes
from burstlane.engines.kubernetes.packing import divide, kept_apart
from burstlane.engines.kubernetes.placement import REQUIRED, PodPlacement, narrowed
from burstlane.model.config.kubernetes import PREFIX, KubernetesSettings
from burstlane.model.survey import MemberState


class Adoption:
    """This class releases one pool's marked objects, and follows their runs."""

    def __init__(
        self,
        api: KubernetesApi,
        settings: KubernetesSettings,
        ours: marks.Marks,
        placement: PodPlacement,
        steering: Steering,
    ) -> None:
        self._api, self._settings, self._marks = api, settings, ours
        self._placement, self._steering = placement, steering

    def states(self, run: Run, outcomes: Outcomes) -> tuple[MemberState, ...] | None:
        """Return the state of each member of an adopted run, or None if its object is not this run.

        The object keeps its own retries, so the run lasts as long as the object and its nodes do.
        """
        assert run.adopted
        native = outcomes.seen.marked.get(run.adopted)
        if native is None or not self.is_released_as(native, run.key):
            native = self._steering.find(run.adopted)
        pods = outcomes.seen.pods_by_run.get(run.key, [])
        pods = sorted(pods, key=lambda pod: (-pod.requests.gpus, pod.node or "", pod.name))
        live = [outcomes.of_pod(pod) for pod in pods if pod.live]
        running = [member for member in live if member.state == "running"]
        # Where several pods make up a member, one of them stands for it.
        main = sum(bool(pod.live and pod.node and pod.requests.gpus) for pod in pods)
        running = running[:: max(math.ceil((main or len(running)) / run.size), 1)]
        if native is None or native.deleting:
            whole = MemberState("ended", error="it was deleted in the cluster")
        elif not self.is_released_as(native, run.key):
            return None
        elif native.finished:
            failures = [outcomes.of_pod(pod) for pod in pods if pod.phase == "Failed"]
            whole = _result(native, failures)
            if native.kind_name != "Job":
                running = []  # Other controllers may leave pods up for a while, as KubeRay does.
        elif native.suspended:
            whole = MemberState("ended", stopped="preempted")
        elif outcomes.lost_a_rented_node(run) or any(member.stopped == "lost" for member in live):
            return (MemberState("ended", stopped="lost"),) * run.size
        elif error := next((member for member in live if member.error), None):
            return (error,) * run.size
        elif has_begun(pods):
            # Several pods may share a member's node, and a helper may be all that runs just now.
            whole = MemberState("running", running[0].node if running else None)
        else:
            queued = (member for member in live if member.state == "queued")
            return (next(queued, None) or outcomes.without_pod(native),) * run.size
        return (*running, *[whole] * run.size)[: run.size]

    def is_released_as(self, native: NativeObject, key: str) -> bool:
        return self._marks.of_run(key).items() <= native.annotations.items()

    def is_on_rented_nodes(self, native: NativeObject) -> bool:
        holder = self._steering.with_templates(native)
        return (
            any(tolerates_rented_nodes(group.spec) for group in holder.groups())
            if holder
            else False
        )

    def release(self, order: Order, seen: KubernetesListing) -> None:
        """Resume the object on the nodes that the order allows. Repeating it does nothing."""
        run = order.run
        assert run.adopted
        native = self._steering.find(run.adopted)
        if native and self.is_released_as(native, run.key):
            return
        if native is None or native.finished or native.deleting:
            raise OrderRefusedError(GONE)
        if not native.suspended and marks.RUN not in native.annotations:
            raise OrderRefusedError("It was resumed by hand, and runs without burstlane.")
        place = self._on_rented_nodes if run.nodes else self._on_own_nodes
        self._steering.resume(
            native, partial(place, native, order, seen), self._marks.of_run(run.key)
        )

    def let_go(self, native: NativeObject, seen: KubernetesListing) -> None:
        """Resume the object on the pool's own nodes, and remove our marks from it for good."""

        def place(original: Json) -> Json:
            wanted = self._tolerating(original, rented=False)
            if not native.kind.affinity:
                own = self._placement.own_nodes(seen)
                return wanted | {"nodeSelector": self._home_selector(original, own)}
            at_home = narrowed(original["affinity"] or {}, self._placement.at_home())
            return wanted | {"affinity": at_home}

        self._steering.resume(native, lambda _, originals: [*map(place, originals)], {})

    def _on_own_nodes(
        self,
        native: NativeObject,
        order: Order,
        seen: KubernetesListing,
        groups: Sequence[PodGroup],
        originals: Sequence[Json],
    ) -> list[Json]:
        """Return each group's scheduling fields for a run at home."""
        own, needs, placed = self._placement.own_nodes(seen), self._needs(groups), []
        largest = max(each.gpus for each in needs)
        for original, each in zip(originals, needs, strict=True):
            # The order's nodes suit the largest pods. Others may have chosen nodes unlike those.
            has_chosen = each.gpus < largest and _chooses_nodes(original)
            wanted = self._tolerating(original, rented=False)
            if native.kind.affinity:
                allowed = replace(order, among=()) if has_chosen else order
                requirements = self._placement.requirements(allowed, seen)
                wanted["affinity"] = narrowed(original["affinity"] or {}, requirements)
            else:
                nodes = [node for node in own if has_chosen or node.name in order.among]
                wanted["nodeSelector"] = self._home_selector(original, nodes)
            placed.append(wanted)
        return placed

    def _on_rented_nodes(
        self,
        native: NativeObject,
        order: Order,
        seen: KubernetesListing,
        groups: Sequence[PodGroup],
        originals: Sequence[Json],
    ) -> list[Json]:
        """Return each group's scheduling fields for a run on rented nodes."""
        run, needs, placed = order.run, self._needs(groups), []
        counts = [(group.pods, each) for group, each in zip(groups, needs, strict=True)]
        apart = kept_apart(zip((group.spec for group in groups), needs, strict=True))
        parts = divide(run.nodes, order.needs.gpus, counts, apart)
        selectors = {} if native.kind.affinity else self._label_nodes(native, run, parts, seen)
        for original, each in zip(originals, needs, strict=True):
            # What picked out nodes at home would rule out the rented ones.
            wanted = self._tolerating(original, rented=True)
            wanted["nodeSelector"] = selectors.get(each.gpus, selectors.get(0))
            if native.kind.affinity:
                its_run = run._replace(nodes=tuple(parts.get(each.gpus, run.nodes)))
                requirements = self._placement.requirements(replace(order, run=its_run), seen)
                rules = (original["affinity"] or {}).items()
                about_pods = {key: rule for key, rule in rules if "pod" in key}
                wanted["affinity"] = narrowed(about_pods, requirements)
            placed.append(wanted)
        return placed

    def _needs(self, groups: Sequence[PodGroup]) -> list[PodResources]:
        return [requests_of(group.spec, self._settings.gpu_resource) for group in groups]

    def _tolerating(self, original: Json, *, rented: bool) -> Json:
        theirs = original["tolerations"] or []
        added = [
            entry for entry in self._placement.tolerations(rented=rented) if entry not in theirs
        ]
        return original | {"tolerations": theirs + added}

    def _label_nodes(
        self,
        native: NativeObject,
        run: Run,
        parts: Mapping[int, Sequence[str]],
        seen: KubernetesListing,
    ) -> dict[int, dict[str, str]]:
        """Label the run's rented nodes, since a selector can't list them.

        Returns the selector of each part by its pods' number of GPUs, and under 0 that of them all.
        """
        selectors = {0: {f"{PREFIX}for-{native.uid}": run.key}}
        for gpus in parts:
            selectors[gpus] = selectors[0] | {f"{PREFIX}gpus-for-{native.uid}": str(gpus)}
        for gpus, names in (parts or {0: run.nodes}).items():
            for node in (seen.rented[name] for name in names if name in seen.rented):
                changes = {"metadata": {"labels": selectors[gpus]}}
                self._api.patch(path_of("nodes", name=node.name), changes)
        return selectors

    def _home_selector(self, original: Json, nodes: Sequence[KubernetesNode]) -> Json | None:
        """Return the owner's node selector, narrowed to the pool.

        Where the pool allows several values, it takes the one that most of these GPUs have.
        """
        selector = dict(original["nodeSelector"] or {})
        for key, values in self._settings.node_selector.items():
            sizes = Counter[str | None]()
            for node in nodes:
                if selector.items() <= node.labels.items():
                    sizes[node.labels.get(key)] += node.gpus + 1
            if selector.get(key) not in values:
                selector[key] = max(values, key=sizes.__getitem__)
        return selector or None


def _chooses_nodes(scheduling: Json) -> bool:
    affinity = scheduling["affinity"] or {}
    return bool(scheduling["nodeSelector"] or REQUIRED in affinity.get("nodeAffinity", {}))


def _result(native: NativeObject, failures: list[MemberState]) -> MemberState:
    """Return how a finished object ended, preferring a pod's own failure to the object's words."""
    if not native.failed:
        return MemberState("ended", code=0)
    failed = condition(native.status, "Failed") or native.status
    if failed.get("reason") == "DeadlineExceeded":
        return MemberState("ended", stopped="timeout")
    if own := next((member for member in failures if not member.stopped), None):
        return own
    words = str(failed.get("message", ""))[:500]
    return MemberState("ended", error=f"its {native.kind_name} failed: {words}")
