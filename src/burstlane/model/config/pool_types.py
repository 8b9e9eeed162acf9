"""This module reads one entry of `pools`: its `engine` or `cloud` decides which class of pool
it becomes.

A key that the class does not take is looked for in all the others, so that the error can say which
kind of pool it belongs to. No list of keys is kept by hand.
"""

from collections.abc import Mapping
from copy import copy
from functools import cache
from typing import Annotated, Any

from pydantic import GetJsonSchemaHandler, ValidationError, ValidationInfo, create_model
from pydantic_core import CoreSchema, ErrorDetails, PydanticCustomError, core_schema

from burstlane.model.config.kubernetes import KubernetesPool
from burstlane.model.config.pools import (
    BasePool,
    BurstPool,
    CloudPool,
    ClusterPool,
    LocalPool,
    OwnedPool,
    Pool,
)
from burstlane.model.config.slurm import SlurmPool
from burstlane.model.errors import InputError
from burstlane.model.providers.built_in import BUILT_IN_CLOUDS, CloudTypes
from burstlane.model.yaml.documents import KeyProblem, Section, unknown_key_problem
from burstlane.model.yaml.key_docs import description_of

_ENGINES: Mapping[str, type[OwnedPool]] = {
    "local": LocalPool,
    "slurm": SlurmPool,
    "kubernetes": KubernetesPool,
}
_FAMILIES: Mapping[str, type[Pool]] = {
    "an owned pool, with `engine`": OwnedPool,
    "a burst pool, with `cloud`": BurstPool,
    "a real cloud": CloudPool,
}


def clouds_in(info: ValidationInfo) -> CloudTypes:
    """Return the pool type of each cloud that the config being validated may use."""
    return {**BUILT_IN_CLOUDS, **(info.context or {}).get("clouds", {})}


def _read_pool(data: Any, info: ValidationInfo) -> BasePool:
    """Validate an entry of `pools` as the class that its `engine` or `cloud` asks for."""
    if isinstance(data, BasePool):
        return data
    clouds = clouds_in(info)
    model: type[Section] | None = None
    if isinstance(data, dict):
        # A key with no value counts as absent, whichever kind of pool it belongs to.
        data = {
            key: value
            for key, value in data.items()
            if value is not None or not _takers(key, clouds)
        }
        if "engine" in data and "cloud" not in data:
            model = _ENGINES.get(str(data["engine"]), ClusterPool)
        elif "cloud" in data and "engine" not in data:
            model = clouds.get(str(data["cloud"]), CloudPool)
    model = model or any_pool_model()
    try:
        pool = model.model_validate(data, context=info.context)
    except ValidationError as error:
        problems = [_explained(details, model, data, clouds) for details in error.errors()]
        raise ValidationError.from_exception_data(error.title, problems) from None
    if not isinstance(pool, BasePool):
        raise KeyProblem((), "give either `engine` (an owned pool) or `cloud` (a burst pool).")
    return pool


def _explained(details: ErrorDetails, model: type[Section], data: Any, clouds: CloudTypes) -> Any:
    """Return an error's details, with our own words if it is about a key that is not taken."""
    if details["type"] != "extra_forbidden":
        return details
    key, *deeper = details["loc"]
    if deeper or not (takers := _takers(key, clouds)):
        problem = unknown_key_problem(model, details["loc"])
    elif issubclass(model, ClusterPool) and key in LocalPool.model_fields:
        problem = f"{data['engine']} reports its nodes itself. Remove this key."
    else:
        problem = f"this key is only for {takers}. Remove it."
    error = PydanticCustomError("extra_forbidden", "{error}", {"error": InputError(problem)})
    return {"type": error, "loc": details["loc"], "input": details["input"]}


def _variants(clouds: CloudTypes) -> dict[str, type[Pool]]:
    """Return each class of pool that has a name, by the words that select it in the config."""
    return {
        **{f"`engine: {name}`": pool_type for name, pool_type in _ENGINES.items()},
        **{f"`cloud: {name}`": pool_type for name, pool_type in clouds.items()},
    }


def _takers(key: object, clouds: CloudTypes) -> str:
    """Return in words which pools take the key, or nothing if none does."""
    if key in BasePool.model_fields:
        return "any pool"
    for words, family in _FAMILIES.items():
        if key in family.model_fields:
            return words
    variants = _variants(clouds).items()
    return " or ".join(words for words, pool_type in variants if key in pool_type.model_fields)


@cache
def any_pool_model() -> type[Section]:
    """Return a model in which every key of every built-in kind of pool is optional.

    It gives the JSON Schema, and finds the misspelt keys of a pool whose kind can't be told.
    """
    fields: dict[str, Any] = {}
    for pool_type in _variants(BUILT_IN_CLOUDS).values():
        for key, declared in pool_type.model_fields.items():
            field = copy(declared)
            field.validate_default, field.description = False, description_of(pool_type, key)
            if field.is_required():
                field.default = None
            if key not in BasePool.model_fields:
                takers = _takers(key, BUILT_IN_CLOUDS).partition(", with")[0]
                field.description = f"{field.description} This key is for {takers}."
            fields.setdefault(key, (field.annotation, field))
    about = "An engine's own nodes (`engine`), or nodes that are rented in one region (`cloud`)."
    return create_model("Pool", __base__=Section, __doc__=about, **fields)


class _ReadAsItsOwnClass:
    """Makes pydantic validate a pool with `_read_pool`, and dump it as the class that it is."""

    @staticmethod
    def __get_pydantic_core_schema__(source: Any, handler: Any) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(_read_pool)

    @staticmethod
    def __get_pydantic_json_schema__(core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(any_pool_model().__pydantic_core_schema__)


AnyPool = Annotated[Pool, _ReadAsItsOwnClass]
