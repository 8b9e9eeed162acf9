"""A save takes nested state apart into a JSON tree and the arrays that the tree names."""

import argparse
import dataclasses
import zlib
from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Mapping
from enum import Enum
from types import SimpleNamespace
from typing import Any

from burstlane.checkpoint.format.layout import ArrayRecord, Node, RankPart
from burstlane.checkpoint.state import arrays, rng, statefuls, values
from burstlane.checkpoint.state.array_types import UnsupportedError
from burstlane.checkpoint.state.optional_numpy import HAS_NUMPY, np
from burstlane.checkpoint.state.values import tagged
from burstlane.model.errors import InputError

MAX_DEPTH = 64
_MAX_INLINE_BYTES = 1024

Path = tuple[Any, ...]


def capture(state: Any, rank: int, ranks: int) -> tuple[RankPart, dict[str, Any]]:
    """Return this rank's part, without its chunks, and by name the live arrays that it saves."""
    walk = _Walk()
    part = RankPart(
        walk.encode(state, ()), walk.encode(rng.global_state(), ("<rng>",)), walk.records
    )
    if ranks > 1:
        same_everywhere = statefuls.replicated(walk.statefuls)
        for key, name in walk.names.items():
            record = part.arrays[name]
            if record.group is None and key in same_everywhere:
                record.group = "all"
                if zlib.crc32(name.encode()) % ranks != rank:
                    record.box = None
    return part, {name: block for name, block in walk.blocks.items() if part.arrays[name].box}


def show(path: Path) -> str:
    """Return a path into the state as the user would write it, such as `state['model']`."""
    return "state" + "".join(f"[{key!r:.80}]" for key in path)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the attributes of a dataclass or a namespace, or None for any other value."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value)) if isinstance(value, SimpleNamespace | argparse.Namespace) else None


def _is_long_bytes(value: Any) -> bool:
    return isinstance(value, bytearray) or (type(value) is bytes and len(value) > _MAX_INLINE_BYTES)


class _Walk:
    """Walks the state, and collects its arrays while it builds the JSON tree."""

    def __init__(self) -> None:
        self.records: dict[str, ArrayRecord] = {}
        self.blocks: dict[str, Any] = {}
        self.names: dict[Hashable, str] = {}
        self.statefuls: list[Any] = []
        self._alive: list[Any] = []  # Or a temporary's address could pass for a tie.

    def encode(self, value: Any, path: Path) -> Node:
        if len(path) > MAX_DEPTH:
            raise InputError(
                f"{show(path[:4])}... is nested over {MAX_DEPTH} deep, or contains itself. "
                "Flatten it, or leave it out of the state."
            )
        try:
            return self._encode(value, path)
        except UnsupportedError as error:
            raise InputError(f"Can't save {show(path)}, which is {error}.") from None

    def _encode(self, value: Any, path: Path) -> Node:
        """Return the node for a value of any kind that can be saved."""
        if arrays.is_array(value):
            if getattr(value, "is_sparse", False):
                value = value.detach().coalesce()
                pieces = [value.indices(), value.values(), list(value.shape)]
                return tagged("sparse", self._items(pieces, path))
            return tagged("array", self._array(value, path))
        if isinstance(value, Enum):
            return self.encode(value.value, path)
        if HAS_NUMPY and _is_long_bytes(value):
            return tagged(f"long_{type(value).__name__}", self._bytes(value, path))
        if (plain := values.encode(value)) is not values.NOT_PLAIN:
            return plain
        if statefuls.is_stateful(value):
            self.statefuls.append(value)
            return tagged("stateful", self.encode(statefuls.state_of(value), path))
        if kind := rng.kind_of(value):
            return tagged("rng", self.encode(rng.state_of(value), path), generator=kind)
        return self._container(value, path)

    def _container(self, value: Any, path: Path) -> Node:
        """Return the node for a collection, a dataclass or a namespace, or refuse the value."""
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list):
            return self._items(value, path)
        if isinstance(value, deque):
            return tagged("deque", self._items(value, path), maxlen=value.maxlen)
        for kind in (tuple, set, frozenset):
            if isinstance(value, kind):
                return tagged(kind.__name__, self._items(value, path))
        if (fields := fields_of(value)) is not None:
            return self._mapping(fields, path)
        raise UnsupportedError(
            f"a {type(value).__qualname__}. Nothing is pickled: give it state_dict and "
            "load_state_dict methods, or use dicts, lists, arrays and plain values"
        )

    def _items(self, items: Any, path: Path) -> list[Node]:
        items = list(items)
        if values.all_json(items):
            return list(items)
        return [self.encode(item, (*path, index)) for index, item in enumerate(items)]

    def _mapping(self, mapping: Mapping[Any, Any], path: Path) -> Node:
        pairs = [
            [self._key(key, path), self.encode(item, (*path, key))] for key, item in mapping.items()
        ]
        kind = {Counter: "counter", OrderedDict: "ordered_dict"}.get(type(mapping), "dict")
        node = tagged(kind, pairs)
        # A module's state dict has its layers' versions here.
        if versions := getattr(mapping, "__dict__", {}).get("_metadata"):
            node["metadata"] = self.encode(versions, (*path, "<metadata>"))
        return node

    def _key(self, key: Any, path: Path) -> Node:
        if type(key) is str:
            return key
        if arrays.is_array(key) or statefuls.is_stateful(key) or fields_of(key) is not None:
            raise UnsupportedError(
                f"a dict with a {type(key).__qualname__} as a key. Use names or numbers"
            )
        return self.encode(key, (*path, "<key>"))

    def _array(self, array: Any, path: Path) -> str:
        """Note an array for saving and return its name. Tied arrays get the same name."""
        record, block = arrays.describe(array)
        key = arrays.identity(array)
        if record.group and not block.numel():
            key = object()  # Nothing here tells a tie.
        if key not in self.names:
            name = self.names[key] = self._free_name(path)
            self._alive.append(array)
            if record.group and not arrays.tensors().saves_replica(array, name):
                record.box = None
            self.records[name], self.blocks[name] = record, block
        return self.names[key]

    def _bytes(self, data: bytes | bytearray, path: Path) -> str:
        name = self._free_name(path)
        self.records[name], self.blocks[name] = arrays.describe(np.frombuffer(data, np.uint8))
        return name

    def _free_name(self, path: Path) -> str:
        name = ".".join(map(str, path))
        while name in self.records:
            name += "~"
        return name
