"""Reads JSON documents, one or several to a file, and turns lists of records into tables."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from burstlane.formats.tabular.tables import MAX_COLUMNS, Table
from burstlane.model.errors import InputError

_OPENING = re.compile(r'\s*(?://.*\s*)*(?=\{\s*["}/]|\[\s*[\[{\]])')
_BETWEEN = re.compile(r"[\s,]*(?://.*[\s,]*)*")
_STRING_OR_SLIP = re.compile(r'("(?:[^"\\\n]|\\.)*")|//.*|,(?=\s*[\]}])')
_LIST_KEYS = ("items", "jobs", "data", "records", "rows", "results", "requests", "samples")


def is_json(text: str) -> bool:
    return _OPENING.match(text) is not None


def read_documents(text: str, name: str) -> list[Any]:
    """Return every JSON document in the text, forgiving comments and trailing commas."""
    try:
        try:
            return _documents(text)
        except json.JSONDecodeError:
            # Comments and commas before a bracket, which editing by hand leaves behind.
            return _documents(_STRING_OR_SLIP.sub(lambda found: found[1] or "", text))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {error.lineno}, is not valid JSON: {error.msg}. "
            "If the file was cut short, export it again."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{name} nests too deeply or has a huge number. Export it again."
        ) from None


def _documents(text: str) -> list[Any]:
    decoder = json.JSONDecoder(strict=False)
    documents, position = [], 0
    while (gap := _BETWEEN.match(text, position)) and gap.end() < len(text):
        document, position = decoder.raw_decode(text, gap.end())
        documents.append(document)
    return documents


def records_in(document: Any) -> list[Any]:
    """Return a document's list of records, in an envelope or not, or else the document itself."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        return [document]
    if isinstance(columns := document.get("columns"), list) and isinstance(
        document.get("data"), list
    ):
        rows = (row for row in document["data"] if isinstance(row, list))
        return [dict(zip(map(str, columns), row, strict=False)) for row in rows]
    lists = [key for key, value in document.items() if _is_list_of_records(value)]
    named = [key for key in _LIST_KEYS if key in lists or document.get(key) == []]
    if named or (len(lists) == 1 and len(document) <= 2):
        return list(document[(named or lists)[0]])
    if len(document) > 1 and all(isinstance(value, list) and value for value in document.values()):
        return [
            dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=False)
        ]
    return [document]


def _is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def table_of_records(
    name: str, records: Sequence[Mapping[str, Any]], line_word: str = "record"
) -> Table:
    """Return a table with a column for each key, and for each key one level down.

    Those are named as in `usage.prompt_tokens`.
    """
    flat = [_flat(record) for record in records]
    header = list(dict.fromkeys(key for record in flat for key in record))
    if len(header) > MAX_COLUMNS:
        raise InputError(f"{name} has over {MAX_COLUMNS:,} keys. Export only those needed.")
    rows = [tuple([record.get(key, "") for key in header]) for record in flat]
    return Table(name, header, rows, list(range(1, len(rows) + 1)), line_word)


def _flat(record: Mapping[str, Any]) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": text_of(item) for inner, item in value.items()}
        else:
            flat[key] = text_of(value)
    return flat


def text_of(value: Any) -> str:
    """Return a JSON value as a cell's text. A list, an object or null gives an empty one."""
    if isinstance(value, str):
        # A lone surrogate is valid in JSON, but can't be printed.
        return value.strip() if value.isascii() else value.encode(errors="replace").decode().strip()
    return "" if value is None or isinstance(value, list | dict) else str(value)


def dig(value: Any, *keys: str) -> Any:
    """Return `value[a][b]`, or None where the path ends early."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def objects_at(value: Any, *keys: str) -> list[dict[str, Any]]:
    """Return the objects in the list at that path, or an empty list if there is none."""
    items = dig(value, *keys)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
