"""This module names a rented node's GPUs as the cluster names its own, and reads constraints.

A job asks for GPUs by the cluster's GRES types and features. The same table gives a rented node its
labels and turns a request into the GPUs to rent, so a job can always start on what was rented.
"""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from burstlane.engines.slurm.nodes import SlurmNode
from burstlane.model.config.slurm import SlurmSettings
from burstlane.model.fleet import Shape
from burstlane.model.gpus import Gpus, named_gpus
from burstlane.model.native import GpuChoice, gigabytes, is_same_model

_MAX_CONSTRAINT_CHARS = 300


class NodeLabels(NamedTuple):
    """These are a rented node's GRES type and the features that jobs may ask for."""

    gres_type: str | None
    features: tuple[str, ...]


class _Name(NamedTuple):
    """This is a GRES type or a feature, with the GPU that it stands for."""

    name: str
    model: str
    size_gb: int


@dataclass(frozen=True)
class GpuNames:
    """These are the GRES types and the features by which a cluster names GPUs."""

    types: tuple[_Name, ...]
    features: tuple[_Name, ...]
    other_features: tuple[str, ...]

    @classmethod
    def of(cls, nodes: Iterable[SlurmNode], settings: SlurmSettings) -> Self:
        own = [node for node in nodes if settings.burst_partition not in node.features]

        def named(names: set[str], *, known_only: bool) -> Iterator[_Name]:
            for name in sorted(names):
                kind = named_gpus(settings.gpu_types.get(name, name), 1)
                is_known = kind.is_slice or Gpus(1, kind.model).memory or name in settings.gpu_types
                if kind.model and (is_known or not known_only):
                    yield _Name(name, kind.model, gigabytes(kind.memory))

        types = {name for node in own for name in node.gpu_types}
        features = {name for node in own if node.gpus for name in node.features}
        return cls(
            tuple(named(types, known_only=False)),
            tuple(named(features, known_only=True)),
            settings.burst_features,
        )

    def labels_for(self, shape: Shape) -> NodeLabels:
        """Return the labels of a rented node of this shape."""
        return self._labels((shape.gpus and shape.gpu_model) or "", gigabytes(shape.gpu_memory))

    def choices(self, gres_type: str | None, constraint: str) -> tuple[GpuChoice, ...] | None:
        """Return the GPUs whose nodes meet the request: () for any, and None if there are none."""
        if gres_type is None and meets(constraint, self.other_features):
            return ()
        names, found = (*self.types, *self.features), []
        for model in sorted({name.model for name in names}):
            sizes = sorted({name.size_gb for name in names if name.model == model})
            for size, next_size in zip(sizes, [*sizes[1:], None], strict=True):
                labels = self._labels(model, size)
                if gres_type in (None, labels.gres_type) and meets(constraint, labels.features):
                    found.append(GpuChoice(model, size, next_size))
        return tuple(found) or None

    def _labels(self, model: str, size_gb: int) -> NodeLabels:
        def fitting(names: Iterable[_Name]) -> list[_Name]:
            alike = (name for name in names if is_same_model(name.model, model))
            return [name for name in alike if name.size_gb <= size_gb]

        # A GPU has only one type, so it gets the one that is nearest to its size.
        nearest = max(fitting(self.types), key=lambda name: name.size_gb, default=None)
        features = (*(name.name for name in fitting(self.features)), *self.other_features)
        return NodeLabels(nearest and nearest.name, tuple(dict.fromkeys(features)))


def meets(constraint: str, features: Collection[str]) -> bool:
    """Return whether nodes that all have these features meet a `--constraint`.

    Slurm reads one from left to right, with no precedence. Counts such as `a100*2` ask nothing more
    of nodes that are all alike.
    """
    if len(constraint) > _MAX_CONSTRAINT_CHARS:
        return False
    outer: list[tuple[bool, str]] = []
    met, operator = True, "&"
    for token in re.findall(r"[&|,()\[\]]|[^&|,()\[\]]+", re.sub(r"\*\d+|\s", "", constraint)):
        if token in ("&", ",", "|"):
            operator = token
        elif token in ("(", "["):
            outer.append((met, operator))
            met, operator = True, "&"
        else:
            has = token in features
            if token in (")", "]") and outer:
                has, (met, operator) = met, outer.pop()
            met = (met or has) if operator == "|" else (met and has)
    return met
