"""Writes what is made from the code: the JSON Schemas, and the manual's reference pages."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from burstlane.cli.commands.work.files import schema_of
from burstlane.cli.completion import subcommands
from burstlane.cli.main import GROUPS, parser_of
from burstlane.model.units import format_duration, format_size

_MADE = "`make schemas` writes this page from {}.\n"
_TITLES = {"config": "Keys of `burstlane.yaml`", "workload": "Keys of a workload file"}
_SPELLINGS = "[Values](values.md) shows how to spell durations, sizes, money and GPUs.\n"
_PLAIN_TYPES = {"integer": "whole number", "number": "number", "boolean": "true or false"}

Schema = dict[str, Any]


def pages() -> dict[str, str]:
    """Return the text of each generated file, by its path in the repository."""
    made = {"docs/reference/commands.md": _commands_page()}
    for name, title in _TITLES.items():
        schema = schema_of(name)
        made[f"schemas/{name}.schema.json"] = json.dumps(schema, indent=2) + "\n"
        source = _MADE.format(f"the [JSON Schema](../../schemas/{name}.schema.json)")
        parts = [f"# {title}\n", source + _SPELLINGS, *_key_tables(schema)]
        made[f"docs/reference/{name}.md"] = "\n".join(parts)
    return made


def anchor_of(heading: str) -> str:
    """Return the fragment by which a link reaches a Markdown heading, as GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _commands_page() -> str:
    parts = [
        "# Commands\n",
        _MADE.format("the commands' own help")
        + "Every command takes `--json`. [Commands in scripts](interfaces.md#commands-in-scripts)\n"
        "has the exit codes.\n",
    ]
    for heading, commands in GROUPS.items():
        parts.append(f"## {heading}\n")
        for name, (_, summary) in commands.items():
            parts += _command(name, summary, parser_of(name))
    return "\n".join(parts)


def _command(name: str, summary: str | None, parser: argparse.ArgumentParser) -> Iterator[str]:
    """Yield a command's heading and table of arguments, and then those of its subcommands."""
    yield f"### {name}\n" + (f"\n{summary[0].upper()}{summary[1:]}.\n" if summary else "")
    rows, summaries = [], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            summaries = {choice.dest: choice.help for choice in action._choices_actions}
        elif action.dest not in ("help", "json") and action.help != argparse.SUPPRESS:
            value = (
                "|".join(map(str, action.choices or ())) or action.metavar or action.dest.upper()
            )
            words = [", ".join(action.option_strings), str(value) if action.nargs != 0 else ""]
            rows.append([f"`{' '.join(words).strip()}`", (action.help or "").replace("%%", "%")])
    if rows:
        yield _table(["Argument", "Meaning"], rows)
    for word, subparser in subcommands(parser).items():
        yield from _command(f"{name} {word}", summaries.get(word), subparser)


def _key_tables(schema: Schema) -> Iterator[str]:
    """Yield a table of keys for the file's top level, and one for each section inside it."""
    sections, tables = {"": schema}, {}
    # Describing one section adds to `sections` those that are nested in it.
    while undescribed := [path for path in sections if path not in tables]:
        for path in undescribed:
            tables[path] = _key_table(path, schema.get("$defs", {}), sections)
    for path in sorted(tables):
        if path:
            yield f"## `{path}`\n"
        if description := sections[path].get("description"):
            yield f"{description}\n"
        yield tables[path]


def _key_table(path: str, definitions: dict[str, Schema], sections: dict[str, Schema]) -> str:
    section, rows = sections[path], []
    for key, field in section["properties"].items():
        kind = _value_kind(field, f"{path}.{key}".lstrip("."), definitions, sections)
        required = key in section.get("required", ())
        default = "required" if required else _default(field.get("default"), kind)
        rows.append([f"`{key}`", kind, default, field.get("description", "")])
    return _table(["Key", "Value", "Default", "Meaning"], rows)


def _value_kind(
    field: Schema, path: str, definitions: dict[str, Schema], sections: dict[str, Schema]
) -> str:
    """Return in words what a key takes. If that is a section, add it to `sections` by its path."""

    def kind_of(inner: Schema, suffix: str = "") -> str:
        return _value_kind(inner, path + suffix, definitions, sections)

    if "$ref" in field:
        return kind_of(definitions[field["$ref"].rpartition("/")[2]])
    if "properties" in field:
        # A section that several keys share is described once, under the first one's path.
        path = next((known for known, section in sections.items() if section is field), path)
        sections[path] = field
        return f"[`{path}`](#{anchor_of(path)})"
    if options := [option for option in field.get("anyOf", ()) if option.get("type") != "null"]:
        return kind_of(options[0])
    if "items" in field:
        return f"list: {kind_of(field['items'], '[]')}"
    if isinstance(values := field.get("additionalProperties"), dict):
        return f"by name: {kind_of(values, '.NAME')}"
    if choices := field.get("enum"):
        return ", ".join(f"`{choice}`" for choice in choices)
    if field.get("examples") == ["vision"]:
        return "name"
    if examples := field.get("examples"):
        return "like " + ", ".join(f"`{example}`" for example in examples)
    return _PLAIN_TYPES.get(str(field.get("type")), "text")


def _default(value: object, kind: str) -> str:
    """Return a default as a user would write it. The examples in `kind` tell its unit."""
    if value in (None, [], "") or isinstance(value, dict) or "`A100:2`" in kind:
        return ""
    if isinstance(value, int | float) and "`90s`" in kind:
        value = format_duration(value)
    elif isinstance(value, int) and value and "`64GB`" in kind:
        value = format_size(value)
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        cells = (" ".join(cell.split()).replace("|", "\\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


if __name__ == "__main__":
    for path, text in pages().items():
        Path(path).write_text(text, encoding="utf-8")
