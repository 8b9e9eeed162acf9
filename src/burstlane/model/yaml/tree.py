"""This module reads YAML as plain data, and remembers the line of each key.

Every scalar but null stays text, as in YAML 1.2's failsafe schema, and the field that receives it
says what it means. So `NO` is Norway, `4090:2` is two GPUs and `1e-4` reaches a sweep as written.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from burstlane.model.errors import InputError
from burstlane.model.limits import MAX_FILE_BYTES
from burstlane.model.yaml.file_text import decode

MAX_VALUES = 50_000
MAX_DEPTH = 20

KeyPath = tuple[str | int, ...]
_NULLS = ("", "~", "null", "Null", "NULL")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


@dataclass(frozen=True)
class Tree:
    """A tree is one document of a file, with the line on which each of its keys stands."""

    filename: str
    data: Any
    lines: dict[KeyPath, int]

    def error(self, path: KeyPath, problem: str) -> str:
        """Return a message that starts with the file, the line and the key."""
        known = path
        while known not in self.lines:
            known = known[:-1]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in path)
        return f"{self.filename}:{self.lines[known]}: {key[1:] + ': ' if path else ''}{problem}"


def read_trees(content: bytes | str, filename: str) -> list[Tree]:
    """Return the file's documents, leaving out empty ones."""
    text = decode(content, filename)
    reader = _TreeReader(filename, yaml.parse(text, Loader=_LOADER))
    try:
        return list(reader.documents())
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        where = f" ({error.context}, from line {marks[-1]})" if error.context else ""
        problem = f"this is not valid YAML: {error.problem}{where}. {_likely_fix(text)}"
        raise InputError(f"{filename}:{marks[0]}: {problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{filename} holds control characters. Save it as UTF-8 text.") from None


def _likely_fix(text: str) -> str:
    if text.lstrip().startswith("```"):
        return "Remove the ``` lines around it."
    if pasted := re.search(r"(?m)(^ *|:)\u00a0", text):
        line = text.count("\n", 0, pasted.end()) + 1
        return f"Line {line} has a no-break space, as pasted text may. Type a plain space there."
    return "Indent with spaces, not tabs, and quote a value that holds `: ` or ` #`."


@dataclass
class _TreeReader:
    """A reader builds trees from PyYAML's events, within the limits on size and depth."""

    filename: str
    events: Iterator[Any]
    # Values and characters so far, with aliases counted at their expanded size.
    values: int = 0
    characters: int = 0
    anchors: dict[str, tuple[Any, int, int]] = field(default_factory=dict)
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def documents(self) -> Iterator[Tree]:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                first = next(self.events)
                self.lines = {(): _line(first)}
                if (data := self._value(first, ())) is not None:
                    yield Tree(self.filename, data, self.lines)

    def _value(self, event: Any, path: KeyPath) -> Any:
        """Read the value that begins with `event`, resolving an alias or recording an anchor."""
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self._error(event, f"*{event.anchor} names no finished anchor above it.")
            value, values, characters = self.anchors[event.anchor]
            self._count(event, values, characters)
            return value
        if len(path) > MAX_DEPTH:
            raise self._error(event, f"this is nested more than {MAX_DEPTH} levels deep.")
        if (event.tag and not event.tag.startswith("tag:yaml.org,2002:")) or "python" in (
            event.tag or ""
        ):
            raise self._error(event, f"the tag {event.tag} is not supported. Quote the value.")
        before = self.values, self.characters
        if isinstance(event, yaml.ScalarEvent):
            self._count(event, 1, len(event.value))
            value = None if event.implicit[0] and event.value in _NULLS else event.value
        else:
            self._count(event, 1, 0)
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = self._list(path) if is_list else self._mapping(path)
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - before[0], self.characters - before[1]
        return value

    def _list(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            self.lines[*path, len(items)] = _line(event)
            items.append(self._value(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        """Read a mapping up to its end, refusing duplicate keys and applying `<<` merges."""
        mapping: dict[str, Any] = {}
        last_value: Any = None  # This is the event of the last value, or of its last digits.
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key has to be a plain word. Quote text with { or [.")
            key, value = event.value, next(self.events)
            if _is_thousands_group(last_value, event, value):
                self._count(event, 1, len(key))
                mapping[next(reversed(mapping))] += f",{key}"
                last_value = event
                continue
            if key in mapping:
                first = self.lines[*path, key]
                raise self._error(event, f"{key}: duplicate key, first on line {first}. Keep one.")
            self._count(event, 0, len(key))
            self.lines[*path, key] = _line(event)
            mapping[key] = self._value(value, (*path, key))
            last_value = value
        merged = mapping.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise self._error(event, "`<<` merges mappings only.")
            mapping = source | mapping
        return mapping

    def _count(self, event: Any, values: int, characters: int) -> None:
        self.values += values
        self.characters += characters
        if self.values > MAX_VALUES or self.characters > MAX_FILE_BYTES:
            raise self._error(
                event,
                f"with its aliases expanded, the file is over the limit of 1 MB or {MAX_VALUES:,} "
                "values. Use fewer aliases, or split it.",
            )

    def _error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self.filename}:{_line(event)}: {problem}")


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _is_thousands_group(last_value: Any, key: Any, value: Any) -> bool:
    """Return whether a key is really the rest of the number before it.

    To YAML, `{budget: £5,000}` is a budget of £5 and a key `000` with no value. That can only be
    one amount if neither part is quoted, and nothing but the comma lies between them.
    """
    if not (isinstance(last_value, yaml.ScalarEvent) and isinstance(value, yaml.ScalarEvent)):
        return False
    if last_value.style or key.style or value.style or value.value:
        return False
    end: Any = last_value.end_mark
    is_adjacent = (key.start_mark.line, key.start_mark.column) == (end.line, end.column + 1)
    has_digits = last_value.value[-1:].isdigit() and re.fullmatch(r"\d{3}(\D.*)?", key.value)
    return is_adjacent and bool(has_digits)
