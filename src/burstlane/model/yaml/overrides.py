"""Options on the command line override the keys of a workload file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from burstlane.model.errors import InputError
from burstlane.model.yaml.tree import KeyPath, Tree

# An option adds to these lists, so that naming one more dataset never drops a tier.
_EXTENDED = ("datasets", "secrets")


@dataclass(frozen=True)
class _OverriddenTree(Tree):
    """Its errors blame the option, and not the file, for a value that an option gave."""

    overrides: Mapping[str, Any] = field(default_factory=dict)

    def error(self, path: KeyPath, problem: str) -> str:
        if not path or path[0] not in self.overrides:
            return super().error(path, problem)
        given = self.overrides[str(path[0])]
        if isinstance(given, dict) and len(path) > 1 and path[1] not in given:
            return super().error(path, problem)
        key = ".".join(part[:80] for part in path if isinstance(part, str))
        return f"the option for `{key}`: {problem}"


def with_overrides(trees: list[Tree], overrides: Mapping[str, Any] | None) -> list[Tree]:
    """Return the documents with these keys set in each. Mappings are merged, and None removes."""
    if not overrides:
        return trees
    if len(trees) > 1 and (single := {"name", "run", "after"} & overrides.keys()):
        raise InputError(
            f"{trees[0].filename} has several workloads, and they can't share one `{min(single)}`. "
            "Change it in the file."
        )
    return [
        _OverriddenTree(tree.filename, _merged(tree.data, overrides), tree.lines, overrides)
        if isinstance(tree.data, dict)
        else tree
        for tree in trees
    ]


def _merged(data: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(data)
    for key, value in overrides.items():
        old = merged.get(key)
        if isinstance(old, dict) and isinstance(value, dict):
            value = {name: entry for name, entry in (old | value).items() if entry is not None}
        elif key in _EXTENDED and old is not None and value is not None:
            kept = _as_list(old)
            value = [*kept, *(entry for entry in _as_list(value) if entry not in kept)]
        merged[key] = value
    return merged


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
