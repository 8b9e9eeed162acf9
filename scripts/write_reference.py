"""Writes what is made from the code: the JSON Schemas, and the manual's reference pages."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burstlane.cli.commands.work.files import schema_of
from burstlane.cli.completion import subcommands
from burstlane.cli.main import COMMANDS, parser_of
from burstlane.model.units import format_duration, format_size

_MADE = "`make schemas` writes this page from {}.\n"
_TITLES = {"config": "Keys of `burstlane.yaml`", "workload": "Keys of a workload file"}


def pages() -> dict[str, str]:
    """The text of each, by its path in the repository."""
    made = {"docs/reference/commands.md": _commands_page()}
    for name, title in _TITLES.items():
        schema = schema_of(name)
        made[f"schemas/{name}.schema.json"] = json.dumps(schema, indent=2) + "\n"
        source = _MADE.format(f"the [JSON Schema](../../schemas/{name}.schema.json)")
        made[f"docs/reference/{name}.md"] = "\n".join([f"# {title}\n", source, *_keys(schema)])
    return made


def _commands_page() -> str:
    parts = ["# Commands\n", _MADE.format("the commands' own help"), "Each takes `--json`.\n"]
    for name, (_, summary) in COMMANDS.items():
        parts += _command(name, summary, parser_of(name))
    return "\n".join(parts)


def _command(name: str, summary: str | None, parser: argparse.ArgumentParser) -> Iterator[str]:
    yield f"## {name}\n" + (f"\n{summary[0].upper()}{summary[1:]}.\n" if summary else "")
    rows, summaries = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            summaries = {it.dest: it.help for it in action._choices_actions}
        elif action.dest not in ("help", "json") and action.help != argparse.SUPPRESS:
            value = (
                "|".join(map(str, action.choices or ())) or action.metavar or action.dest.upper()
            )
            words = [", ".join(action.option_strings), str(value) if action.nargs != 0 else ""]
            rows.append([f"`{' '.join(words).strip()}`", (action.help or "").replace("%%", "%")])
    if rows:
        yield _table(["Argument", ""], rows)
    for word, below in subcommands(parser).items():
        yield from _command(f"{name} {word}", summaries.get(word), below)


def _keys(schema: dict[str, Any]) -> Iterator[str]:
    sections = [("", schema)]
    for path, section in sections:
        rows = []
        for key, field in section["properties"].items():
            kind = _kind(field, f"{path}.{key}".lstrip("."), schema.get("$defs", {}), sections)
            required = key in section.get("required", ())
            default = "required" if required else _default(field.get("default"), kind)
            rows.append([f"`{key}`", kind, default, field.get("description", "")])
        if path:
            yield f"## `{path}`\n"
        if about := section.get("description"):
            yield f"{about}\n"
        yield _table(["Key", "Value", "Default", ""], rows)


def _kind(field: Any, path: str, known: dict[str, Any], sections: list[Any]) -> str:
    """In words. A section that it refers to is added to `sections`."""
    if "$ref" in field:
        target = known[field["$ref"].rpartition("/")[2]]
        if "properties" not in target:
            return _kind(target, path, known, sections)
        first = next((at for at, it in sections if it is target), None)
        if first is None:
            sections.append((path, target))
        return f"see `{first or path}`"
    if options := [it for it in field.get("anyOf", ()) if it.get("type") != "null"]:
        return _kind(options[0], path, known, sections)
    if "items" in field:
        return f"list: {_kind(field['items'], f'{path}[]', known, sections)}"
    if isinstance(values := field.get("additionalProperties"), dict):
        return f"by name: {_kind(values, f'{path}.NAME', known, sections)}"
    if choices := field.get("enum"):
        return ", ".join(f"`{it}`" for it in choices)
    if field.get("examples") == ["vision"]:
        return "name"
    if examples := field.get("examples"):
        return "like " + ", ".join(f"`{it}`" for it in examples)
    return {"integer": "whole number", "number": "number", "boolean": "true or false"}.get(
        str(field.get("type")), "text"
    )


def _default(value: object, kind: str) -> str:
    if value in (None, [], "") or isinstance(value, dict) or "`A100:2`" in kind:
        return ""
    if isinstance(value, int | float) and "`90s`" in kind:
        value = format_duration(value)
    elif isinstance(value, int) and value and "`64GB`" in kind:
        value = format_size(value)
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _table(header: list[str], rows: list[list[str]]) -> str:
    cells = [header, ["---"] * len(header), *rows]
    lines = (" | ".join(" ".join(it.split()).replace("|", "\\|") for it in row) for row in cells)
    return "".join(f"| {line} |\n" for line in lines)


if __name__ == "__main__":
    for path, text in pages().items():
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")
