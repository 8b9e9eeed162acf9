"""This module finds the docstring that is written under a model's key.

Pydantic can do so too, but it parses each model's source on import, which slows the start of every
command that reads a file. Only the schemas need the words.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise
from textwrap import dedent

from pydantic import BaseModel


def description_of(model: type[BaseModel], key: str) -> str | None:
    """Return the description that the key was given, or else its docstring, if it has either."""
    if description := model.model_fields[key].description:
        return description
    owner = next(base for base in model.__mro__ if key in inspect.get_annotations(base))
    return _docstrings(owner).get(key)


@cache
def _docstrings(owner: type) -> dict[str, str]:
    """Return the docstrings of the keys that this class itself declares."""
    try:
        (definition,) = ast.parse(dedent(inspect.getsource(owner))).body
    except (OSError, TypeError, SyntaxError):  # A class that was made at run time has no source.
        return {}
    found = {}
    for statements in pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                found[key] = inspect.cleandoc(text)
    return found
