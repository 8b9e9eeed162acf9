"""These patches run our code around a trainer's private methods, where it offers no callback."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any
from unittest.mock import patch


def replaced(owner: Any, attribute: str, value: Any) -> AbstractContextManager[Any]:
    """Give one object another value for an attribute, for the length of a block."""
    return patch.object(owner, attribute, value)


def around(owner: Any, method: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Have calls of a method go to `wrapper`, which gets the method as its first argument."""
    return replaced(owner, method, partial(wrapper, getattr(owner, method)))


def skipped(owner: Any, method: str, result: Any = None) -> AbstractContextManager[Any]:
    """Have a method do nothing but return `result`."""
    return replaced(owner, method, lambda *_, **__: result)
