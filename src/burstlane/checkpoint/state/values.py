"""Values that hold no arrays are stored as JSON. Only the types listed here are built on load.

JSON's own scalars and lists stand for themselves. Anything else is `{"type": ..., "value": ...}`.
"""

import base64
import math
import sys
from collections.abc import Callable, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from burstlane.checkpoint.format.layout import Node
from burstlane.checkpoint.state.arrays import numpy_dtype, tensors
from burstlane.checkpoint.state.optional_numpy import HAS_NUMPY, np

NOT_PLAIN = object()
_SCALARS = {type(None), bool, str}
_MAX_JSON_INT = 2**1024

# Subclasses come before their bases.
_CODECS: dict[str, tuple[type | tuple[()], Callable[[Any], Node], Callable[[Node], Any]]] = {
    "numpy_scalar": (
        np.generic if HAS_NUMPY else (),
        lambda scalar: [repr(scalar.dtype.str), np.asarray(scalar).tobytes().hex()],
        lambda pair: np.ndarray((), numpy_dtype(pair[0]), bytes.fromhex(pair[1]))[()],
    ),
    "int": (int, hex, lambda text: int(text, 16)),
    "float": (float, float.__repr__, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "bytearray": (
        bytearray,
        lambda data: base64.b64encode(data).decode(),
        lambda text: bytearray(base64.b64decode(text)),
    ),
    "path": (PurePath, str, Path),
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "timedelta": (
        timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda fields: timedelta(*fields),
    ),
    "decimal": (Decimal, str, Decimal),
    "fraction": (Fraction, str, Fraction),
    "uuid": (UUID, str, UUID),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda fields: range(*fields)),
}


def tagged(kind: str, value: Node, **more: Node) -> Node:
    return {"type": kind, "value": value, **more}


def encode(value: Any) -> Any:
    """Return the value's node, or NOT_PLAIN if it is of no type that is listed here."""
    if _is_json(value):
        return value
    for kind, (python_type, to_json, _) in _CODECS.items():
        if isinstance(value, python_type):
            return tagged(kind, to_json(value))
    if isinstance(value, str):
        return str.__str__(value)
    if "torch" in sys.modules and (found := tensors().encode_plain(value)):
        return tagged(*found)
    return NOT_PLAIN


def decode(kind: str, value: Node) -> Any:
    if kind in _CODECS:
        return _CODECS[kind][2](value)
    return tensors().PLAIN_DECODERS[kind](value)


def all_json(items: Sequence[Any]) -> bool:
    """Say whether every item is a JSON scalar, a shortcut for long lists such as of losses."""
    return all(map(_is_json, items))


def _is_json(value: Any) -> bool:
    kind = type(value)
    if kind is float:
        return math.isfinite(value)
    return kind in _SCALARS or (kind is int and abs(value) < _MAX_JSON_INT)
