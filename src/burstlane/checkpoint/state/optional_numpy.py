"""NumPy is imported if the job has it. A state with no arrays in it can be saved without."""

from typing import TYPE_CHECKING, Any

from burstlane.checkpoint.errors import CheckpointError

__all__ = ["HAS_NUMPY", "np", "require_numpy"]


def require_numpy() -> None:
    if not HAS_NUMPY:
        raise CheckpointError(
            "Arrays, tensors and shuffled batches need NumPy. "
            "Add `numpy` to the workload's `requirements`."
        )


class _AbsentNumpy:
    """Stands in for NumPy, and says how to install it when anything of it is used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        require_numpy()


try:
    import numpy as np
except ModuleNotFoundError:
    if not TYPE_CHECKING:
        np = _AbsentNumpy()

HAS_NUMPY = not isinstance(np, _AbsentNumpy)
