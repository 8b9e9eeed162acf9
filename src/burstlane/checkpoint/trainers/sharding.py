"""A sharded model and its optimisers are wrapped here, to be saved and filled in place."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from burstlane.checkpoint.state import tensors
from burstlane.checkpoint.state.array_types import is_torch


def is_sharded(model: Any) -> bool:
    # After a forward pass `fully_shard` may leave a module's parameters whole for a while.
    return (
        any(is_torch(module, "FSDPModule", "torch.distributed.fsdp") for module in model.modules())
        or any(map(tensors.is_distributed, model.parameters()))
        or _has_older_fsdp(model)
    )


def model_state(model: Any) -> Any:
    if not _has_older_fsdp(model):
        return model
    from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

    return _OlderFsdpState(
        partial(get_model_state_dict, model), partial(set_model_state_dict, model)
    )


def optimizer_state(model: Any, optimizer: Any) -> Any:
    if not _has_older_fsdp(model):
        return optimizer
    from torch.distributed.checkpoint import state_dict as torch_state

    return _OlderFsdpState(
        partial(torch_state.get_optimizer_state_dict, model, optimizer),
        partial(torch_state.set_optimizer_state_dict, model, optimizer),
    )


def _has_older_fsdp(model: Any) -> bool:
    return any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules())


class _OlderFsdpState:
    """Presents FullyShardedDataParallel's state with a DTensor for each ShardedTensor.

    Both cut a tensor's rows among the ranks in the same way, so the two can share their memory.
    """

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self._read, self._write = read, write
        self._meshes: dict[Any, Any] = {}
        self._native: Any = None

    def state_dict(self) -> Any:
        self._native = self._read()
        return self._with_dtensors(self._native)

    def load_state_dict(self, state: Any) -> None:
        """Load the state. The library has just called `state_dict`, to see where to read to."""
        self._write(self._filled(self._native, state))

    def _with_dtensors(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._with_dtensors(item) for key, item in value.items()}
        return self._dtensor(value) if _is_sharded_tensor(value) else value

    def _filled(self, native: Any, restored: Any) -> Any:
        if isinstance(native, dict) and isinstance(restored, dict):
            return {key: self._filled(native.get(key), item) for key, item in restored.items()}
        if not (_is_sharded_tensor(native) and tensors.is_distributed(restored)):
            return restored
        for shard in native.local_shards():
            shard.tensor.detach().copy_(restored.to_local())
        return native

    def _dtensor(self, sharded: Any) -> Any:
        """Return a DTensor that shares its memory with this rank's shard."""
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        device = sharded.metadata().shards_metadata[0].placement.device().type
        group, shape = sharded._process_group, sharded.size()
        if (group, device) not in self._meshes:
            self._meshes[group, device] = DeviceMesh.from_group(group, device)
        if shards := sharded.local_shards():
            local = shards[0].tensor.detach()
        else:
            local = torch.empty(0, *shape[1:], dtype=sharded.dtype, device=device)
        stride = torch.empty(shape, device="meta").stride()
        mesh = self._meshes[group, device]
        return DTensor.from_local(local, mesh, [Shard(0)], shape=shape, stride=stride)


def _is_sharded_tensor(value: Any) -> bool:
    return is_torch(value, "ShardedTensor", "torch.distributed._shard.sharded_tensor")
