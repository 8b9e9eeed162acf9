"""This module validates parsed YAML against a model. Errors name the file, line and key."""

import typing
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from burstlane.model.errors import InputError, near_miss
from burstlane.model.yaml.key_docs import description_of
from burstlane.model.yaml.tree import KeyPath, Tree, read_trees

_MAX_ERRORS_SHOWN = 10
_PLAIN_WORDS = {
    "string_type": "this has to be one value, not a list or a mapping.",
    "int_parsing": "{input!r} is not a whole number.",
    "float_parsing": "{input!r} is not a number. Use a point for decimals.",
    "bool_parsing": "{input!r} is neither true nor false.",
    "tuple_type": "this has to be a list, like [a, b].",
    "dict_type": "this has to be a mapping of `key: value` lines.",
    "model_type": "this has to be a mapping of `key: value` lines.",
    "too_short": "this can't be empty. Fill it in, or remove it.",
    "missing": "this key is required. Add it.",
}


class Section(BaseModel):
    """A section is a mapping in a file. An unknown key is an error, and an empty one is absent."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        if data is None:
            return {}
        if isinstance(data, dict):
            fields = cls.model_fields
            return {
                key: value for key, value in data.items() if value is not None or key not in fields
            }
        return data

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> dict[str, Any]:
        schema = handler(core)
        keys = handler.resolve_ref_schema(schema)["properties"]
        for name, field in cls.model_fields.items():
            key = field.alias or name
            if key in keys and (description := description_of(cls, name)):
                keys[key]["description"] = description
        return dict(schema)


class ShortSection(Section):
    """Such a section may also be written as one bare value, which stands for its `bare_keys`."""

    bare_keys: ClassVar[tuple[str, ...]]
    bare_types: ClassVar[tuple[type, ...]] = (str,)
    bare_schema_types: ClassVar[tuple[str, ...]] = ("string",)

    @model_validator(mode="before")
    @classmethod
    def _from_bare_value(cls, data: Any) -> Any:
        return dict.fromkeys(cls.bare_keys, data) if isinstance(data, cls.bare_types) else data

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: Any) -> dict[str, Any]:
        schema = super().__get_pydantic_json_schema__(core, handler)
        handler.resolve_ref_schema(schema)["type"] = ["object", *cls.bare_schema_types]
        return schema


class KeyProblem(InputError):
    """A check across keys raises this to point at one key below the section that it checks."""

    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(problem)
        self.path = path


Model = TypeVar("Model", bound=BaseModel)


def only_tree(content: bytes | str, filename: str) -> Tree:
    """Parse a file that has to hold exactly one YAML document."""
    trees = read_trees(content, filename)
    if not trees:
        raise InputError(f"{filename}:1: the file is empty.")
    if len(trees) > 1:
        raise InputError(trees[1].error((), "a second document starts here. Remove the `---`."))
    return trees[0]


def validate(model: type[Model], tree: Tree, currency: str | None = None, **context: Any) -> Model:
    """Build a model from a document, or raise an `InputError` that lists its first problems.

    The model's validators find `currency` and any other keywords in their context.
    """
    try:
        return model.model_validate(tree.data, context={"currency": currency, **context})
    except ValidationError as error:
        found = error.errors(include_url=False)
        # An unknown key comes first: it is often why a required one is missing.
        found.sort(key=lambda details: details["type"] != "extra_forbidden")
        messages = [_describe(model, tree, details) for details in found[:_MAX_ERRORS_SHOWN]]
        raise InputError("\n".join(messages)) from None


def _describe(model: type[BaseModel], tree: Tree, details: ErrorDetails) -> str:
    """Reword one of pydantic's errors as a plain message with the file, line and key."""
    path: KeyPath = tuple(part for part in details["loc"] if part != "[key]")
    kind, cause = details["type"], details.get("ctx", {}).get("error")
    if cause is not None:
        path, problem = (*path, *getattr(cause, "path", ())), str(cause)
    elif kind == "extra_forbidden":
        problem = unknown_key_problem(model, path)
    elif kind in _PLAIN_WORDS:
        problem = _PLAIN_WORDS[kind].format(input=str(details["input"])[:60])
    else:
        problem = details["msg"].replace("Input should", "this should").replace("Tuple", "The list")
        problem = problem.replace(" after validation", "") + "."
    return tree.error(path, problem)


def unknown_key_problem(model: type[BaseModel], path: KeyPath) -> str:
    """Return the words for an unknown key at `path` in the model, with the nearest valid key."""
    return f"unknown key. {near_miss(str(path[-1]), _keys_beside(model, path))}"


def _keys_beside(model: type[BaseModel], path: KeyPath) -> list[str]:
    """Return the valid keys of the section in which `path` ends."""
    current: Any = model
    for part in path[:-1]:
        if isinstance(current, type) and issubclass(current, BaseModel):
            current = current.model_fields[str(part)].annotation
        else:
            arguments = typing.get_args(current)
            current = arguments[0 if isinstance(part, int) else 1]
        while type(None) in typing.get_args(current) or hasattr(current, "__metadata__"):
            current = typing.get_args(current)[0]
    return list(current.model_fields)
