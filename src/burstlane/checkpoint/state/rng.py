"""This module saves random number generators: the global ones, and those in the state."""

import random
import sys
from typing import Any

from burstlane.checkpoint.state.array_types import is_torch
from burstlane.checkpoint.state.optional_numpy import HAS_NUMPY, np, require_numpy

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def kind_of(value: Any) -> str | None:
    """Return the stored name of a generator's kind, or None if the value is no generator."""
    if isinstance(value, random.Random):
        return "python_rng"
    if HAS_NUMPY and isinstance(value, np.random.Generator):
        return "numpy_generator"
    if HAS_NUMPY and isinstance(value, np.random.RandomState):
        return "numpy_random_state"
    return "torch_generator" if is_torch(value, "Generator") else None


def state_of(generator: Any) -> Any:
    match kind_of(generator):
        case "python_rng":
            return generator.getstate()
        case "numpy_generator":
            seeds = _seeds_of(generator)  # `spawn` draws on these, not on the state.
            return {**generator.bit_generator.state, "seeds": getattr(seeds, "state", None)}
        case "numpy_random_state":
            return generator.get_state(legacy=False)
    return {"device": str(generator.device), "state": generator.get_state().numpy()}


def restore(kind: str, state: Any, generator: Any) -> Any:
    """Return `generator` set to the saved `state`, or a new generator if it is of another kind."""
    if kind_of(generator) != kind:
        generator = _new(kind, state)
    match kind:
        case "python_rng":
            generator.setstate(state)
        case "numpy_generator":
            generator.bit_generator.state = state
            _catch_up_spawns(_seeds_of(generator), state["seeds"])
        case "numpy_random_state":
            generator.set_state(state)
        case _:
            generator.set_state(sys.modules["torch"].from_numpy(state["state"]))
    return generator


def global_state() -> dict[str, Any]:
    """Return the states of the global generators of Python, NumPy and PyTorch."""
    state: dict[str, Any] = {"python": random.getstate()}
    if HAS_NUMPY:
        state["numpy"] = np.random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        require_numpy()
        state["torch"] = torch.get_rng_state().numpy()
        if torch.cuda.is_initialized():
            state["cuda"] = [
                device_state.numpy() for device_state in torch.cuda.get_rng_state_all()
            ]
            state["cuda_device"] = torch.cuda.current_device()
    return state


def restore_global(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    torch = sys.modules.get("torch")
    if torch and "torch" in state:
        torch.set_rng_state(torch.from_numpy(state["torch"]))
    if torch and "cuda" in state and torch.cuda.is_available():
        for device, saved in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(torch.from_numpy(saved), device)
        # This rank may sit on another of the node's GPUs than it did before.
        torch.cuda.set_rng_state(torch.from_numpy(state["cuda"][state["cuda_device"]]))


def _new(kind: str, state: Any) -> Any:
    match kind:
        case "python_rng":
            return random.Random()
        case "numpy_generator":
            seeds = state["seeds"] and np.random.SeedSequence(**state["seeds"])
            return np.random.Generator(_bit_generator(state["bit_generator"])(seeds))
        case "numpy_random_state":
            return np.random.RandomState(_bit_generator(state["bit_generator"])())
    import torch

    return torch.Generator(state["device"])


def _bit_generator(name: str) -> Any:
    if name not in _BIT_GENERATORS:
        raise LookupError(name)
    return getattr(np.random, name)


def _seeds_of(generator: Any) -> Any:
    """Return its seed sequence, which NumPy has made public only since 1.25."""
    bits = generator.bit_generator
    return bits.seed_seq if hasattr(bits, "seed_seq") else bits._seed_seq


def _catch_up_spawns(seeds: Any, saved: dict[str, Any] | None) -> None:
    """Spawn as many children as had been spawned at the save, so that the next is the same."""
    if saved and isinstance(seeds, np.random.SeedSequence):
        seeds.spawn(max(saved["n_children_spawned"] - seeds.n_children_spawned, 0))
