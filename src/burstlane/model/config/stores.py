"""This module defines a pool's own bucket, and what is known of where buckets are."""

import re
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from burstlane.model.config.cloud_keys import Address
from burstlane.model.errors import InputError
from burstlane.model.yaml.documents import KeyProblem, ShortSection
from burstlane.model.yaml.fields import Country, Name

_URL = r"(s3|gs|az)://[A-Za-z0-9][A-Za-z0-9._-]{1,221}(/[\w-][\w.-]{0,99}){0,10}"


def _bucket(url: str) -> str:
    if not re.fullmatch(_URL, url := url.rstrip("/")):
        raise InputError(f"{url[:80]!r} is not a bucket's URL. Write one like s3://bucket/prefix.")
    return url


class PoolStore(ShortSection):
    """This describes a bucket: a pool's `store`, or one of `buckets`. A bare URL will do."""

    bare_keys = ("url",)

    url: Annotated[str, AfterValidator(_bucket)]
    """The bucket and an optional prefix, like `s3://bucket/prefix`, `gs://...` or `az://...`."""
    account: Name | None = None
    """The storage account that holds the container of an `az://` store."""
    signer: Annotated[str, Field(pattern=r"^[\w.@+-]{1,200}$")] | None = None
    """Who signs for the nodes, if not the server's own login. On Google Cloud it is a service
    account's address, which a person's login needs. On AWS it is a profile whose keys outlast the
    longest lease."""
    endpoint: Address | None = None
    """Where the server and the nodes reach it, if not at the cloud's usual address."""
    country: Country | None = None
    """The country of a storage server of your own, at `endpoint`. A cloud is asked instead."""
    on_prem: bool = False
    """Whether a storage server of your own, at `endpoint`, is on your premises."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.country or self.on_prem) and not self.endpoint:
            problem = "a cloud says itself where its bucket is. Remove `country` and `on_prem`."
            raise KeyProblem((), problem)
        if self.url.startswith("az:") != (self.account is not None):
            raise KeyProblem(("account",), "an az:// store needs this key, and no other takes it.")
        if self.signer and self.url.startswith("az:"):
            raise KeyProblem(("signer",), "any login can sign for an az:// store. Remove this key.")
        return self

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0]

    @property
    def bucket(self) -> str:
        return self.url.split("/")[2]

    @property
    def is_own_server(self) -> bool:
        """Return whether it is on a server of the operator's own, where a cloud's login means
        nothing.
        """
        return bool(self.country or self.on_prem)

    @property
    def key(self) -> str:
        """Return what tells it from every other store, as bucket names repeat across servers."""
        return " ".join(filter(None, (self.url, self.account, self.endpoint)))


class BucketLocation(NamedTuple):
    """Where a bucket is. With no country it lies inside no tier that lists countries."""

    region: str = ""
    country: str | None = None
    on_prem: bool = False
    problem: str = ""  # This says why the place is not known.

    def __str__(self) -> str:
        if self.problem:
            return f"in an unknown place ({self.problem.rstrip('.')})"
        country = self.country or "no single country"
        return f"in {self.region} ({country})" if self.region else f"in {country}"
