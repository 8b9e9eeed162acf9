"""Turns a SkyPilot or dstack file into the text of a workload file."""

import textwrap
from dataclasses import dataclass
from typing import Any

import yaml

from burstlane.formats.importers import dstack, skypilot
from burstlane.formats.importers.source import ImportedFile
from burstlane.model.errors import InputError
from burstlane.model.workload.spec import WorkloadSpec, plain_name
from burstlane.model.yaml.documents import validate
from burstlane.model.yaml.tree import Tree, read_trees

_MAX_TASKS = 100


@dataclass(frozen=True)
class Imported:
    """A converted file: the tool that it was for, the new text, and notes on what changed."""

    tool: str
    text: str
    notes: list[str]


def convert(content: str, filename: str) -> Imported:
    """Convert a file of either tool. Several SkyPilot tasks in one file become a pipeline."""
    trees = read_trees(content, filename)
    if (
        not trees
        or len(trees) > _MAX_TASKS
        or not all(isinstance(tree.data, dict) for tree in trees)
    ):
        raise InputError(f"{filename} is not a file of 1 to {_MAX_TASKS} SkyPilot or dstack tasks.")
    from_dstack = not {"type", "commands"}.isdisjoint(trees[0].data)
    in_turn = True
    if len(trees) > 1 and trees[0].data.keys() <= {"name", "execution"}:
        in_turn = trees.pop(0).data.get("execution") != "parallel"
    documents, notes, before, names = [], [], None, set()
    for number, tree in enumerate(trees, 1):
        source = ImportedFile(tree)
        spec = (dstack if from_dstack else skypilot).convert(source)
        if len(trees) > 1:
            if not spec["name"] or spec["name"] in names:
                spec["name"] = plain_name(f"{(spec['name'] or 'stage')[:50]}-{number}")
            names.add(spec["name"])
            spec["after"], before = before if in_turn else None, spec["name"]
        if len(spec.get("gpus", ())) == 1:
            spec["gpus"] = spec["gpus"][0]
        spec = {key: spec[key] for key in _in_order() if spec.get(key) not in (None, [], {})}
        _check(spec, tree)
        remarks = source.notes()
        notes += remarks
        text = yaml.dump(spec, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)
        documents.append("".join(map(_comment, remarks)) + text)
    return Imported("dstack" if from_dstack else "SkyPilot", "---\n".join(documents), notes)


def _in_order() -> list[str]:
    """Return a workload's keys in the order in which they are written, with `run` last."""
    return [*(key for key in WorkloadSpec.model_fields if key != "run"), "run"]


def _check(spec: dict[str, Any], tree: Tree) -> None:
    """Raise InputError unless the converted keys make a valid workload."""
    try:
        validate(WorkloadSpec, Tree(tree.filename, spec, {(): tree.lines[()]}))
    except InputError as error:
        raise InputError(f"As a workload it is not valid. Mend this first:\n{error}") from None


def _comment(remark: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in remark)
    return "".join(f"# {line}\n" for line in textwrap.wrap(printable, 98, subsequent_indent="  "))


class _Dumper(yaml.SafeDumper):
    """Writes commands of several lines as blocks."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
