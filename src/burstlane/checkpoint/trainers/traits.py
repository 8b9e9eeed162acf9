"""Traits tell one fit from another, so that a script that starts again finds each fit's own."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

_SAMPLED_ITEMS = 64
_SAMPLED_ELEMENTS = 4096
_MAX_DEPTH = 6
_MAX_WORDS = 50_000
# PyTorch picks a seed of 64 bits for a script that gives none. People pick smaller ones.
_CHOSEN_SEEDS = 2**32


def traits_of(model: Any, data: Any, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a digest of each thing in which two fits of one script may differ."""
    numbers = {key: value for key, value in settings.items() if isinstance(value, (int, float))}
    layers = re.sub(r"0x[0-9a-f]+", "", repr(model))
    seed = torch.initial_seed()
    return {
        "model": type(model).__qualname__.removeprefix("FSDP"),
        "numbers": _digest(numbers),
        "settings": _digest([settings, hashlib.sha256(layers.encode()).hexdigest()]),
        "data": _digest(data),
        "seed": str(seed if seed < _CHOSEN_SEEDS else None),
    }


def _digest(value: Any) -> str:
    text = "\0".join(islice(_words(value, 0), _MAX_WORDS))
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _words(value: Any, depth: int) -> Iterator[str]:
    """Yield a sample of what a value holds, as text.

    It reads a dataset's attributes and never its items: a dataset may open files at the first item,
    which the loader's workers would then share.
    """
    if value is None or isinstance(value, (int, float, np.generic, range)):
        yield repr(value)
    elif isinstance(value, (str, PurePath)):
        yield str(value).rpartition("/")[2][:200]  # A dataset's folder differs from pool to pool.
    elif isinstance(value, np.ndarray) or type(value) is torch.Tensor:
        yield str(tuple(value.shape))
        yield from _words_of_array(value, depth)
    elif depth < _MAX_DEPTH:
        for part in _parts(value):
            yield from _words(part, depth + 1)


def _words_of_array(array: Any, depth: int) -> Iterator[str]:
    if isinstance(array, torch.Tensor):
        if array.layout == torch.strided and not array.is_meta:
            positions = _spread(array.numel(), _SAMPLED_ELEMENTS)
            yield repr(
                array.take(torch.tensor(positions, dtype=torch.long, device=array.device)).tolist()
            )
    elif array.dtype.kind in "biufc":
        yield repr(array.flat[_spread(array.size, _SAMPLED_ELEMENTS)].tolist())
    else:
        yield from _words(array.flat[_spread(array.size, _SAMPLED_ITEMS)].tolist(), depth + 1)


def _parts(value: Any) -> list[Any]:
    """Return a sample of a container's items, or an object's class name and attributes."""
    if isinstance(value, (list, tuple)):
        return [len(value), *(value[at] for at in _spread(len(value), _SAMPLED_ITEMS))]
    if isinstance(value, dict):
        return [len(value), *islice(value.items(), 16 * _SAMPLED_ITEMS)]
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "iloc"):
        return [len(value), value.iloc[_spread(len(value), _SAMPLED_ITEMS)].to_numpy()]
    if library == "datasets" and hasattr(value, "_indices"):
        return [len(value), value.with_format(None)[_spread(len(value), _SAMPLED_ITEMS)]]
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return [type(value).__qualname__, *attributes.values()]


def _spread(length: int, most: int) -> list[int]:
    """Return at most `most` positions below `length`, evenly spaced."""
    count = min(length, most)
    return [number * length // count for number in range(count)]
