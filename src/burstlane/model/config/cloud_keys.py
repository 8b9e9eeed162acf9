"""This module defines the types of the values in a real cloud's pool, each with the check that
it must pass.
"""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from burstlane.model.errors import InputError
from burstlane.model.yaml.fields import Text, choice

_OUR_TAGS = ("environment", "workload_type", "team", "job", "name")


def _reference(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9/][A-Za-z0-9_.,:/@+=()-]{0,999}", value):
        raise InputError(
            f"{value[:80]!r} is not the id or name of anything in a cloud. "
            "Copy it from the cloud's console, with no spaces."
        )
    return value


def _address(value: str) -> str:
    if not re.fullmatch(r"https?://[A-Za-z0-9.:\[\]_-]{1,300}(/[A-Za-z0-9._~/-]{0,300})?", value):
        raise InputError(f"{value[:80]!r} is not a URL. Write one like https://host:443.")
    return value.rstrip("/")


def _type_pattern(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9*?][A-Za-z0-9*?._-]{0,62}", value):
        raise InputError(
            f"{value[:80]!r} is not an instance type. Write one like g5.xlarge or g5.*."
        )
    return value


def _tag_key(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.:-]{0,62}", value):
        raise InputError(
            f"{value[:80]!r} is not a tag's key. Use up to 63 letters, digits, `_.:-`."
        )
    if value.lower() in _OUR_TAGS or value.lower().startswith("burstlane"):
        raise InputError(reserved_tag_problem(value))
    return value


def reserved_tag_problem(key: str) -> str:
    """Return the words that refuse a tag which the operator may not set."""
    return f"burstlane or the cloud sets the tag {key!r}. Choose another key."


def _tag_value(value: str) -> str:
    if len(value) > 255 or not value.isprintable():
        raise InputError("a tag's value is one line of at most 255 characters. Shorten it.")
    return value


Reference = Annotated[Text, AfterValidator(_reference)]
Address = Annotated[str, AfterValidator(_address)]
TypePattern = Annotated[str, AfterValidator(_type_pattern)]
TagKey = Annotated[str, AfterValidator(_tag_key)]
TagValue = Annotated[Text, AfterValidator(_tag_value)]
RentedMarket = Annotated[Literal["spot", "on-demand"], choice("spot", "on-demand")]
