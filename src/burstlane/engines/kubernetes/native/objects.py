"""This module reads an object of any kind in the table: its state, and its groups of pods."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from burstlane.engines.kubernetes.api import Json
from burstlane.engines.kubernetes.objects import KubernetesJob, condition, controller_of, read_job
from burstlane.model.config.kubernetes_kinds import ObjectKind, PodGroups

_KUEUE = "kueue.x-k8s.io/"
_KUEUE_MARKS = (f"{_KUEUE}queue-name", f"{_KUEUE}prebuilt-workload-name")

Steps = tuple[str, ...]


class PodGroup(NamedTuple):
    """A group is so many pods that are made from one template."""

    name: str
    # These keys and indexes lead from the object to the template.
    steps: Steps
    template: Json
    pods: int

    @property
    def spec(self) -> Json:
        spec: Json = self.template["spec"]
        return spec


@dataclass(frozen=True)
class NativeObject(KubernetesJob):
    """This is a Job, or an object of another kind that runs pods until it ends."""

    kind_name: str
    kind: ObjectKind
    controller: tuple[str, str, str] | None
    # This is False while its spec is still as it was created.
    edited: bool

    @property
    def id(self) -> str:
        plain = f"{self.namespace}/{self.name}/{self.uid}"
        return plain if self.kind_name == "Job" else f"{plain}/{self.kind_name}"

    @property
    def path(self) -> str:
        return f"{collection_path(self.kind, self.namespace)}/{self.name}"

    @property
    def suspended(self) -> bool:
        return bool(self.value_at(self.kind.suspend))

    @property
    def failed(self) -> bool:
        return self.passes_any(self.kind.failed)

    @property
    def finished(self) -> bool:
        return self.failed or self.passes_any(self.kind.succeeded)

    @property
    def is_kueues(self) -> bool:
        """Return whether Kueue decides when it runs, and so owns its suspend flag."""
        managers = (self.value_at("spec.managedBy"), self.value_at("spec.runPolicy.managedBy"))
        is_marked = any(mark in self.labels or mark in self.annotations for mark in _KUEUE_MARKS)
        return is_marked or f"{_KUEUE}multikueue" in managers

    @property
    def pod_label(self) -> tuple[str, str]:
        """Return the label and the value that its controller gives its pods."""
        return self.kind.pod_label, str(self.value_at(self.kind.pod_label_value))

    def value_at(self, path: str) -> Any:
        metadata = {"name": self.name, "uid": self.uid}
        return _value_at({"metadata": metadata, "spec": self.spec, "status": self.status}, path)

    def passes_any(self, tests: Iterable[str]) -> bool:
        return any(all(map(self._holds, test.split(" & "))) for test in tests)

    def groups(self) -> list[PodGroup]:
        """Return its groups of pods, in an order that does not change while it lives."""
        return [
            PodGroup(
                str(group.get("name", steps[-1])),
                (*steps, *where.template.split(".")),
                template,
                _count(group, where),
            )
            for where in self.kind.pods
            for steps, group in _matches({"spec": self.spec}, where.each.split("."), ())
            if (template := _value_at(group, where.template))
        ]

    def _holds(self, term: str) -> bool:
        if term[0].isupper():
            return condition(self.status, term) is not None
        path, equals, wanted = term.removeprefix("!").partition("=")
        found = self.value_at(path)
        return str(found) == wanted if equals else bool(found) != term.startswith("!")


def collection_path(kind: ObjectKind, namespace: str | None = None) -> str:
    within = f"namespaces/{namespace}/" if namespace else ""
    return f"/apis/{kind.api}/{within}{kind.plural}"


def read_native(kind_name: str, kind: ObjectKind, body: Json) -> NativeObject:
    job = read_job({"spec": {}} | body)
    return NativeObject(
        **{field.name: getattr(job, field.name) for field in fields(job)},
        kind_name=kind_name,
        kind=kind,
        controller=controller_of(body["metadata"]),
        edited=body["metadata"].get("generation", 1) > 1,
    )


def _value_at(tree: Any, path: str) -> Any:
    for key in path.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _matches(tree: Any, keys: list[str], steps: Steps) -> Iterator[tuple[Steps, Json]]:
    """Yield each map that the keys lead to, with the way to it."""
    if not keys:
        yield from [(steps, tree)] if isinstance(tree, dict) else []
    elif isinstance(tree, list) and keys[0] == "*":
        for index, item in enumerate(tree):
            yield from _matches(item, keys[1:], (*steps, str(index)))
    elif isinstance(tree, dict):
        for key in sorted(tree) if keys[0] == "*" else keys[:1]:
            yield from _matches(tree.get(key), keys[1:], (*steps, key))


def _count(group: Json, where: PodGroups) -> int:
    def number(path: str | None, absent: int) -> int:
        found = _value_at(group, path) if path else None
        return absent if found is None else int(found)

    first, *factors = [number(path, 1) for path in where.count] or [1]
    count = max(first, number(where.at_least, 0))
    count = min(count, number(where.at_most, count))
    for factor in factors:
        count *= factor
    return max(count, 0)
