"""These functions check the messages between gateway and server against their declared shapes.

Unknown keys pass, so that the two sides can be upgraded one at a time.
"""

import re
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, cast
from urllib.parse import urlsplit

from burstlane.model.errors import InputError
from burstlane.model.wire.gateway import (
    LATENCY_BOUNDS_S,
    GatewayReply,
    GatewayReport,
    RouteTable,
    Usage,
)

MAX_USAGE_PER_REPORT = 20
_MAX_ITEMS = 100_000
_MAX_TEXT = 2_000
_MAX_NUMBER = 10**15

_Check = Callable[[Any], bool]


def checked_report(data: object) -> GatewayReport:
    report = cast(GatewayReport, _checked(GatewayReport, data, "The gateway's report"))
    pairs = (pair for load in report["loads"].values() for pair in load["latencies"])
    if any(len(pair) != 2 or pair[0] >= len(LATENCY_BOUNDS_S) for pair in pairs):
        raise _invalid_key("The gateway's report", "latencies")
    if len(report["usage"]) > MAX_USAGE_PER_REPORT:
        raise _invalid_key("The gateway's report", "usage")
    if not is_url(report["url"]):
        raise _invalid_key("The gateway's report", "url")
    return report


def checked_reply(data: object) -> GatewayReply:
    reply = cast(GatewayReply, _checked(GatewayReply, data, "The server's reply"))
    if reply["table"] is not None:
        _drop_bad_addresses(reply["table"])
    return reply


def checked_table(data: object) -> RouteTable:
    table = cast(RouteTable, _checked(RouteTable, data, "The route table"))
    _drop_bad_addresses(table)
    return table


def checked_usage(data: object) -> Usage:
    return cast(Usage, _checked(Usage, data, "The usage"))


def is_url(url: str) -> bool:
    if not re.fullmatch(r"https?://[\w.:\[\]-]{1,260}(/[!-~]*)?", url, re.ASCII):
        return False
    try:
        parts = urlsplit(url)
        return bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False


def _drop_bad_addresses(table: RouteTable) -> None:
    """Remove invalid URLs from the table, so that one team's can't freeze all other routes."""
    for route in table["routes"]:
        route["replicas"] = [replica for replica in route["replicas"] if is_url(replica["url"])]
        for replica in route["replicas"]:
            if not is_url(replica.get("metrics") or ""):
                replica.pop("metrics", None)


def _checked(shape: Any, data: object, what: str) -> object:
    if not isinstance(data, dict):
        raise InputError(f"{what} is not a JSON object.")
    for key, required, fits in _fields(shape):
        if not (fits(data[key]) if key in data else not required):
            raise _invalid_key(what, key)
    return data


def _invalid_key(what: str, key: str) -> InputError:
    return InputError(
        f"{what} lacks a valid `{key}`. Run the same version of burstlane on both sides."
    )


@cache
def _fields(shape: Any) -> list[tuple[str, bool, _Check]]:
    """Return each key of a TypedDict, whether it is required, and the check of its value."""
    hints = typing.get_type_hints(shape)
    return [(key, key in shape.__required_keys__, _check(hint)) for key, hint in hints.items()]


def _check(shape: Any) -> _Check:
    """Return a function that says whether a JSON value has this type and is within the limits."""
    origin, arguments = typing.get_origin(shape), typing.get_args(shape)
    if typing.is_typeddict(shape):
        fields = _fields(shape)
        return lambda value: (
            type(value) is dict
            and all(
                fits(value[key]) if key in value else not required for key, required, fits in fields
            )
        )
    if origin is Literal:
        return lambda value: value in arguments
    inner = [_check(argument) for argument in arguments]
    if origin in (types.UnionType, typing.Union):
        return lambda value: any(fits(value) for fits in inner)
    if origin is list:
        return lambda value: (
            type(value) is list and len(value) <= _MAX_ITEMS and all(map(inner[0], value))
        )
    if origin is dict:
        return lambda mapping: (
            type(mapping) is dict
            and len(mapping) <= _MAX_ITEMS
            and all(inner[0](key) and inner[1](value) for key, value in mapping.items())
        )
    if shape is str:
        return lambda value: type(value) is str and len(value) <= _MAX_TEXT
    if shape in (int, float):
        return lambda value: type(value) in (int, shape) and 0 <= value <= _MAX_NUMBER
    return lambda value: type(value) is shape
