"""These functions treat NumPy arrays and PyTorch tensors alike, as raw bytes.

PyTorch is imported only if it is in use.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Hashable
from functools import cache
from types import ModuleType
from typing import Any

from burstlane.checkpoint.errors import CheckpointError
from burstlane.checkpoint.format.layout import ArrayRecord, Box
from burstlane.checkpoint.state.array_types import Bytes, UnsupportedError
from burstlane.checkpoint.state.optional_numpy import HAS_NUMPY, np, require_numpy


@cache
def tensors() -> ModuleType:
    """Import the module for PyTorch's tensors, or explain that PyTorch is missing."""
    require_numpy()
    try:
        from burstlane.checkpoint.state import tensors
    except ImportError as error:
        raise CheckpointError(
            "This checkpoint holds PyTorch values. Install torch to restore it, or convert it "
            "with `burstlane checkpoints export`."
        ) from error
    return tensors


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    return (HAS_NUMPY and isinstance(value, np.ndarray)) or is_tensor(value)


def describe(array: Any) -> tuple[ArrayRecord, Any]:
    """Return the record of an array, and the block of it that this process holds."""
    if is_tensor(array):
        described: tuple[ArrayRecord, Any] = tensors().describe(array)
        return described
    dtype = array.dtype
    if isinstance(array, np.ma.MaskedArray):
        raise UnsupportedError("a masked array. Save its data and its mask")
    if dtype.hasobject or (dtype.kind not in "biufcmMSU" and not dtype.names):
        raise UnsupportedError(f"an array of {dtype}. Convert it to a list or to numbers")
    descriptor = repr(np.lib.format.dtype_to_descr(dtype))
    record = ArrayRecord("numpy", descriptor, dtype.itemsize, array.shape, Box.whole(array.shape))
    return record, np.asarray(array)


def identity(array: Any) -> Hashable:
    """Return a key that is equal for tied arrays, which are two names for the same elements.

    The key is valid for as long as the array lives.
    """
    if is_tensor(array):
        key: Hashable = tensors().identity(array)
        return key
    address = array.__array_interface__["data"][0]
    return (address, array.dtype, array.shape, array.strides) if array.size else id(array)


def host_bytes(array: Any) -> Bytes | None:
    """Return the array's own memory, if its elements lie in order in the host's memory."""
    if is_tensor(array):
        memory: Bytes | None = tensors().host_bytes(array)
        return memory
    if not array.size:
        return np.empty(0, np.uint8)
    return np.asarray(array).reshape(-1).view(np.uint8) if array.flags.c_contiguous else None


def copy_out(array: Any, memory: Bytes) -> None:
    """Copy an array that has no `host_bytes`. A copy from a GPU may still run on return."""
    if is_tensor(array):
        tensors().copy_out(array, memory)
    else:
        np.copyto(memory.view(array.dtype).reshape(array.shape), array)


def copy_in(array: Any, memory: Bytes) -> None:
    if is_tensor(array):
        tensors().copy_in(array, memory)
    else:
        np.copyto(array, memory.view(array.dtype).reshape(array.shape))


def numpy_dtype(descriptor: str) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.lib.format.descr_to_dtype(ast.literal_eval(descriptor))
    if dtype.hasobject:
        raise ValueError("stored bytes can't stand for Python objects")
    return dtype
