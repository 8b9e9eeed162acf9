"""A checkpoint is exported as one safetensors file, with no PyTorch and little memory."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from burstlane.checkpoint.format.layout import ArrayRecord, Box, Node
from burstlane.checkpoint.readers.reader import Reader
from burstlane.checkpoint.readers.rebuilder import MAPPINGS
from burstlane.checkpoint.state.array_types import Bytes
from burstlane.checkpoint.state.arrays import numpy_dtype
from burstlane.model.errors import InputError, NotFoundError, near_miss

_MAX_METADATA_BYTES = 50 * 10**6  # Readers refuse a header over 100 MB.
_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def export(reader: Reader, output: Path, key: str | None = None, rank: int = 0) -> list[str]:
    """Write the arrays under `key` (dotted), with shards joined, and return their names.

    The rest of the state goes into the file's metadata, as the JSON tree that was stored.
    """
    ranks = len(reader.summary.parts)
    if not 0 <= rank < ranks:
        raise InputError(f"There is no rank {rank}. Choose from 0 to {ranks - 1}.")
    part = reader.part(rank)
    tree = _select(part.state, key) if key else part.state
    names: dict[str, str] = {}
    for exported, stored in _arrays(tree, ()):
        exported = exported or key or "state"
        while exported in names or exported == "__metadata__":
            exported += "~"
        names[exported] = stored
    # The widest elements first, which keeps each array aligned with no gaps.
    order = sorted(names, key=lambda name: -part.arrays[names[name]].itemsize)
    metadata = {"format": "pt", "step": str(reader.summary.step)}
    if len(text := json.dumps(tree, separators=(",", ":"))) <= _MAX_METADATA_BYTES:
        metadata["burstlane.state"] = text
    header = _header({name: part.arrays[names[name]] for name in order}, metadata)

    unfinished = output.with_name(f".{output.name}.{os.getpid()}.unfinished")
    try:
        with unfinished.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for stored in map(names.__getitem__, order):
                record = part.arrays[stored]
                whole = Box.whole(record.shape)
                memory = reader.scratch(whole.elements * record.itemsize)
                reader.queue(rank, stored, whole, memory)
                reader.afterwards(partial(_write, file, record, memory))
            reader.flush()
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(output)
    finally:
        unfinished.unlink(missing_ok=True)
    return list(names)


def _header(records: dict[str, ArrayRecord], metadata: dict[str, str]) -> bytes:
    """Return the safetensors header for arrays that are written in this order."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, record in records.items():
        dtype = record.dtype if record.library == "torch" else numpy_dtype(record.dtype).name
        if dtype not in _DTYPES:
            raise InputError(
                f"{name} is of type {dtype}, which safetensors can't hold. "
                "Choose a part of the state without it, with --key."
            )
        start, end = end, end + Box.whole(record.shape).elements * record.itemsize
        header[name] = {
            "dtype": _DTYPES[dtype],
            "shape": record.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)


def _write(file: BinaryIO, record: ArrayRecord, memory: Bytes) -> None:
    if record.library == "numpy" and (dtype := numpy_dtype(record.dtype)).str.startswith(">"):
        memory = memory.view(dtype).byteswap().view(np.uint8)
    file.write(memory.data)


def _children(node: Node) -> list[tuple[str, Node]]:
    """Return the named children of a node of the saved tree. A leaf has none."""
    if isinstance(node, list):
        return [(str(index), item) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return []
    if node["type"] in MAPPINGS:
        return [
            (str(key["value"] if isinstance(key, dict) else key), item)
            for key, item in node["value"]
        ]
    if node["type"] in ("stateful", "rng", "tuple", "deque", "set", "frozenset", "sparse"):
        return _children(node["value"])
    return []


def _arrays(node: Node, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the stored name of each array below a node."""
    while isinstance(node, dict) and node["type"] == "stateful":
        node = node["value"]
    if isinstance(node, dict) and node["type"] in ("array", "long_bytes", "long_bytearray"):
        yield ".".join(path), node["value"]
    for name, child in _children(node):
        yield from _arrays(child, (*path, name))


def _select(node: Node, key: str) -> Node:
    """Return the part of the saved tree that a dotted key names."""
    children = dict(_children(node))
    if key in children:
        return children[key]
    for name, child in children.items():
        if key.startswith(f"{name}."):
            return _select(child, key.removeprefix(f"{name}."))
    # A state dict's keys have dots of their own, so `model.encoder` is a prefix of several.
    below = [
        [name.removeprefix(f"{key}."), child]
        for name, child in children.items()
        if name.startswith(f"{key}.")
    ]
    if not below:
        raise NotFoundError(f"The state has no key {key!r:.80}. {near_miss(key, children)}")
    return {"type": "dict", "value": below}
