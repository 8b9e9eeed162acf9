"""The code for arrays and the code for tensors both build on these definitions."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Bytes = NDArray[np.uint8]
else:
    Bytes = Any


class UnsupportedError(Exception):
    """Says what kind of value can't be saved, and what to do. The caller adds where it is."""


def is_torch(value: Any, class_name: str, module: str = "torch") -> bool:
    """Say whether a value is of a PyTorch class, without importing that class's module."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))
