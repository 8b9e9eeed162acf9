"""This module defines the value types of the file formats: how each is read, stored and
described.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetJsonSchemaHandler,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
)

from burstlane.model.countries import parse_country
from burstlane.model.errors import InputError, near_miss
from burstlane.model.gpus import Gpus, parse_gpus
from burstlane.model.money import parse_money
from burstlane.model.units import parse_duration, parse_size, parse_speed

MAX_TEXT = 100_000  # Linux refuses a longer argument or variable at 128 KiB.

Item = TypeVar("Item")


def matching(pattern: str, noun: str, fix: str) -> AfterValidator:
    """Return a validator that refuses text which does not match the pattern."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise InputError(f"{value[:80]!r} is not {noun}. {fix}")
        return value

    return AfterValidator(check)


def _scalar(parse: Callable[[Any], Any]) -> PlainValidator:
    """Return a validator that refuses lists and mappings, and hands any other value to `parse`."""

    def read(value: Any) -> Any:
        if isinstance(value, dict | list) or value is None:
            raise InputError("this has to be one value.")
        return parse(value)

    return PlainValidator(read)


def _amount(parse: Callable[[Any], Any]) -> PlainValidator:
    """Return a validator like `_scalar` that remembers what short texts parsed to.

    A restart reads the same few amounts, such as the defaults, for each of thousands of workloads.
    """
    remembered = lru_cache(maxsize=256)(parse)
    return _scalar(
        lambda value: (remembered if isinstance(value, str) and len(value) < 30 else parse)(value)
    )


def _schema(*examples: object, types: tuple[str, ...] = ("string", "number")) -> WithJsonSchema:
    return WithJsonSchema({"type": list(types), "examples": list(examples)})


def _money(value: Any, info: ValidationInfo) -> Decimal:
    return parse_money(value, (info.context or {}).get("currency"))


def checked_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", value):
        raise InputError(
            f"{value[:80]!r} is not a valid name. Use up to 63 letters, digits, `.`, `_` and `-`, "
            "starting with a letter or a digit."
        )
    return value


def _variable(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,127}", value):
        raise InputError(f"{value[:80]!r} is not a variable's name. Use letters, digits and `_`.")
    return value


def _text(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if "\0" in text or len(text.encode(errors="replace")) > MAX_TEXT:
        raise InputError(f"this has to be text of at most {MAX_TEXT:,} bytes, with no NUL.")
    return text


def _absolute_path(value: object) -> str:
    text = _text(value)
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if not text.startswith("/") or ".." in parts or len(text) > 1000 or not text.isprintable():
        raise InputError(f"{text[:80]!r} is not a full path. Write one like /data, with no `..`.")
    return "/" + "/".join(parts)


def _positive(value: float) -> float:
    if value <= 0:
        raise InputError("this has to be more than zero.")
    return value


def choice(*words: str) -> BeforeValidator:
    """Return a validator for a Literal of `words` that accepts `On_Demand` and suggests fixes."""

    def read(value: object) -> str:
        if isinstance(value, str) and value in words:
            return value
        word = re.sub(r"[ _]", "-", str(value).strip().lower())
        if word not in words:
            raise InputError(f"{word[:60]!r} is not a choice here. {near_miss(word, words)}")
        return word

    return BeforeValidator(read)


class _OrOneItem:
    """This marker makes a list's JSON Schema also accept one bare item."""

    @staticmethod
    def __get_pydantic_json_schema__(core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core)
        return {"anyOf": [schema, schema["items"]]}


def _as_list(value: object) -> object:
    return value if type(value) in (list, tuple) else [value]


_SCALARS = ("string", "number", "boolean")

Several = Annotated[tuple[Item, ...], BeforeValidator(_as_list), _OrOneItem]
Name = Annotated[str, _scalar(lambda value: checked_name(str(value))), _schema("vision")]
Variable = Annotated[str, AfterValidator(_variable)]
Text = Annotated[str, _scalar(_text), WithJsonSchema({"type": list(_SCALARS)})]
AbsolutePath = Annotated[str, _scalar(_absolute_path), _schema("/data", types=("string",))]
Country = Annotated[str, AfterValidator(parse_country)]
Cpus = Annotated[float, Field(ge=0.001, le=100_000)]
Duration = Annotated[float, _scalar(parse_duration), _schema("90s", "1h30m")]
PositiveDuration = Annotated[Duration, AfterValidator(_positive)]
Size = Annotated[
    int, _amount(parse_size), PlainSerializer(lambda size: f"{size}B"), _schema("64GB", "2 TB")
]
Speed = Annotated[
    float,
    _scalar(parse_speed),
    PlainSerializer(lambda speed: f"{speed:f}B/s"),
    _schema("1Gbit/s", "500MB/s"),
]
Money = Annotated[
    Decimal,
    PlainValidator(_money),
    PlainSerializer(lambda amount: str(amount)),
    _schema(0.9, "£5,000"),
]
GpuSet = Annotated[
    Gpus,
    _amount(parse_gpus),
    PlainSerializer(lambda gpus: str(gpus)),
    _schema(1, "A100:2", types=("string", "integer")),
]
