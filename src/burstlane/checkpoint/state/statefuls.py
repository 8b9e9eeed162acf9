"""This module saves objects with `state_dict` and `load_state_dict`, past PyTorch's wrappers."""

import sys
from collections.abc import Hashable, Iterable
from typing import Any

from burstlane.checkpoint.state.array_types import is_torch
from burstlane.checkpoint.state.arrays import identity, is_tensor

# These put a prefix on every key, which would tie a checkpoint to how the model was launched.
_WRAPPED_AS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
_NEED_PYTORCH_HELP = {"DistributedDataParallel", "OptimizedModule", "FullyShardedDataParallel"}


def is_stateful(value: Any) -> bool:
    methods = (getattr(type(value), name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def is_module(value: Any) -> bool:
    return is_torch(value, "Module", "torch.nn")


def is_optimizer(value: Any) -> bool:
    return is_torch(value, "Optimizer", "torch.optim")


def state_of(stateful: Any) -> Any:
    stateful = unwrapped(stateful)
    if _has_wrappers_inside(stateful):
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        return get_model_state_dict(stateful)
    return stateful.state_dict()


def load(stateful: Any, state: Any) -> None:
    stateful = unwrapped(stateful)
    if _has_wrappers_inside(stateful):
        from torch.distributed.checkpoint.state_dict import set_model_state_dict

        set_model_state_dict(stateful, state)
    else:
        stateful.load_state_dict(state)


def parameters(optimizer: Any) -> list[Any]:
    """Return an optimiser's parameters in the order in which its state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def replicated(statefuls: Iterable[Any]) -> set[Hashable]:
    """Identify the tensors that DDP keeps equal on every rank, which only one rank need copy."""
    statefuls = list(statefuls)
    same = {
        id(parameter): parameter
        for stateful in statefuls
        if _spans_all_ranks(stateful)
        for name, parameter in stateful.module.named_parameters()
        if name not in stateful.parameters_to_ignore
    }
    found = list(same.values())
    for stateful in statefuls:
        # Others' optimisers may spread their state over the ranks.
        if same and is_optimizer(stateful) and type(stateful).__module__.startswith("torch.optim."):
            for parameter, state in stateful.state.items():
                if id(parameter) in same:
                    found += filter(is_tensor, state.values())
    return {identity(tensor) for tensor in found if not tensor.is_sparse}


def _spans_all_ranks(value: Any) -> bool:
    return (
        is_torch(value, "DistributedDataParallel", "torch.nn.parallel")
        and value.process_group.size() == sys.modules["torch.distributed"].get_world_size()
        and not getattr(value, "_comm_hooks", None)  # With local SGD, replicas drift apart.
    )


def unwrapped(stateful: Any) -> Any:
    """Return the model inside any DDP, DataParallel or `torch.compile` wrappers."""
    while is_module(stateful) and (inner := _WRAPPED_AS.get(type(stateful).__name__)):
        stateful = getattr(stateful, inner)
    return stateful


def _has_wrappers_inside(stateful: Any) -> bool:
    return is_module(stateful) and any(
        type(module).__name__ in _NEED_PYTORCH_HELP for module in stateful.modules()
    )
