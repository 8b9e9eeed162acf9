"""This module defines the `prices` section of the config."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import ShortSection
from burstlane.model.yaml.fields import Money, Name, PositiveDuration, Text


def _endpoint(url: str) -> str:
    parts = urlsplit(url)
    is_local = parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost")
    if len(url) > 500 or not parts.hostname or not (parts.scheme == "https" or is_local):
        raise InputError(f"{url[:80]!r} is not an endpoint. Write it like https://host.")
    return url.rstrip("/")


# Credentials are sent there, so plain HTTP is for this machine only.
Endpoint = Annotated[str, AfterValidator(_endpoint)]


class PriceSettings(ShortSection):
    """Where the clouds' prices come from. A bare path will do for `file`."""

    bare_keys = ("file",)

    file: Text | None = None
    """A CSV file of negotiated prices, which beat all others."""
    api: bool = True
    """Whether the price API is asked, for the regions of the cloud pools."""
    max_age: PositiveDuration = Field(default=3600, json_schema_extra={"default": "1h"})
    """How long the API's answer is used before it is asked again."""
    disks: dict[Name, Money] = Field(default_factory=dict)
    """The price of a GB of a node's disk for a month, by cloud and in `currency`. By default it is
    the list price."""
    endpoints: dict[Name, Endpoint] = Field(default_factory=dict)
    """Other addresses for the price APIs, such as a mirror's, by cloud."""
