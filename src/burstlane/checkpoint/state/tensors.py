"""This module handles PyTorch's tensors, whether plain, on a GPU or distributed."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from burstlane.checkpoint.errors import logger
from burstlane.checkpoint.format.layout import ArrayRecord, Box, Node
from burstlane.checkpoint.state.array_types import Bytes, UnsupportedError, is_torch

_ORDINARY = (torch.Tensor, torch.nn.Parameter)  # Checked first: this work is part of the stall.
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device.
_NO_DATA = "a tensor with no data: lazy, on `meta` or freed. Materialise it first"
_NOT_PLAIN = "a compressed, quantised or nested tensor. Save the plain tensors that it is made of"


def dtype_named(name: str) -> Any:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"PyTorch has no dtype {name}")
    return dtype


PLAIN_DECODERS: dict[str, Callable[[Node], Any]] = {
    "torch_dtype": dtype_named,
    "torch_device": torch.device,
    "torch_size": torch.Size,
}


def encode_plain(value: Any) -> tuple[str, Node] | None:
    if isinstance(value, torch.dtype):
        return "torch_dtype", _dtype_name(value)
    if isinstance(value, torch.device):
        return "torch_device", str(value)
    return ("torch_size", list(value)) if isinstance(value, torch.Size) else None


def is_distributed(tensor: Any) -> bool:
    return type(tensor) not in _ORDINARY and is_torch(tensor, "DTensor", "torch.distributed.tensor")


def describe(tensor: Any) -> tuple[ArrayRecord, Any]:
    """Return the record of a tensor and this rank's block of it, or refuse the tensor."""
    if type(tensor) not in _ORDINARY:
        _check_subclass(tensor)
    local = _local(tensor)
    if local.layout != torch.strided or local.is_quantized or local.is_nested:
        raise UnsupportedError(_NOT_PLAIN)
    if local.is_meta or (local.numel() and not local.untyped_storage().nbytes()):
        raise UnsupportedError(_NO_DATA)
    shape = tuple(tensor.shape)
    record = ArrayRecord(
        "torch", _dtype_name(tensor.dtype), tensor.element_size(), shape, Box.whole(shape)
    )
    if is_distributed(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise UnsupportedError("a DTensor that is not yet reduced. Redistribute it first")
        members = np.sort(tensor.device_mesh.mesh.numpy(), axis=None)
        record.group = f"mesh-{zlib.crc32(members.tobytes()):08x}"
        record.box = _local_box(tensor)
    return record, local.detach() if local.requires_grad else local


def saves_replica(tensor: Any, name: str) -> bool:
    """Say whether this rank saves its block of a DTensor, which other ranks may hold too.

    The name picks the rank, so that the work is spread.
    """
    mesh, pick = tensor.device_mesh, zlib.crc32(name.encode())
    coordinates = mesh.get_coordinate()
    for axis, placement in enumerate(tensor.placements):
        if coordinates is not None and placement.is_replicate():
            pick, chosen = divmod(pick, mesh.size(axis))
            if coordinates[axis] != chosen:
                return False
    return True


def identity(tensor: Any) -> Hashable:
    local = _local(tensor)
    if not local.numel():
        return id(tensor)
    view = (local.dtype, local.shape, local.stride(), local.is_conj(), local.is_neg())
    return (local.device, local.data_ptr(), *view)


def is_writable(tensor: Any) -> bool:
    """Say whether a tensor can be filled. An expanded one cannot: its elements share memory."""
    local = _local(tensor)
    return all(stride or size < 2 for size, stride in zip(local.shape, local.stride(), strict=True))


def host_bytes(tensor: Any) -> Bytes | None:
    if not tensor.numel():
        return np.empty(0, np.uint8)
    if not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return None
    # Not `.numpy()`, which forbids ever resizing the storage again, as FSDP does.
    layout = {"version": 3, "typestr": "|u1", "shape": (tensor.nbytes,)}
    layout["data"] = (tensor.data_ptr(), False)
    return np.asarray(SimpleNamespace(__array_interface__=layout, keeps_alive=tensor))


def copy_out(tensor: Any, memory: Bytes) -> None:
    _view(memory, tensor).copy_(tensor, non_blocking=tensor.is_cuda)


def copy_in(tensor: Any, memory: Bytes) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.copy_(_view(memory, tensor))


def allocate(record: ArrayRecord, like: Any) -> Any:
    """Return an empty tensor on the CPU, or one that is spread over the ranks as `like` is."""
    if like is not None and is_distributed(like):
        return torch.empty_like(like, dtype=dtype_named(record.dtype), requires_grad=False)
    return torch.empty(record.shape, dtype=dtype_named(record.dtype), device="cpu")


def sparse(indices: Any, values: Any, shape: Any) -> Any:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()


def synchronize(devices: Iterable[Any]) -> None:
    for device in devices:
        torch.cuda.synchronize(device)


def pin(memory: Bytes) -> Callable[[], object] | None:
    """Let GPUs copy straight into `memory`, and return how to undo that.

    PyTorch's own pinned allocator would round the size up to a power of two.
    """
    runtime, address = torch.cuda.cudart(), memory.ctypes.data
    if code := int(runtime.cudaHostRegister(address, memory.nbytes, _PORTABLE)):
        logger.warning(
            "Could not pin the checkpoint buffer (CUDA error %d): saves are slower.", code
        )
        return None
    return lambda: runtime.cudaHostUnregister(address)


def _check_subclass(tensor: Any) -> None:
    if is_torch(tensor, "ShardedTensor", "torch.distributed._shard.sharded_tensor"):
        raise UnsupportedError("a ShardedTensor. Give FSDP a device_mesh, so that it uses DTensor")
    if torch.nn.parameter.is_lazy(tensor):
        raise UnsupportedError(_NO_DATA)
    if type(_local(tensor)).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise UnsupportedError(_NOT_PLAIN)


def _local(tensor: Any) -> Any:
    if not is_distributed(tensor):
        return tensor
    with torch.no_grad():
        local = tensor.to_local()
    return local.wait() if hasattr(local, "wait") else local


def _local_box(tensor: Any) -> Box | None:
    if tensor.device_mesh.get_coordinate() is None:
        return None
    blocks = tensor.__create_chunk_list__()  # As torch.distributed.checkpoint asks.
    if len(blocks) != 1:
        raise UnsupportedError("a DTensor with several blocks on a rank. Redistribute it first")
    return Box(tuple(blocks[0].offsets), tuple(blocks[0].sizes))


def _view(memory: Bytes, like: Any) -> Any:
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)


def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
