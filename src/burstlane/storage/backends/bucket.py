"""This store lies in S3, Google Cloud Storage or Azure Blob Storage, and uses obstore.

Credentials, region and endpoint come from each cloud's usual environment variables, or else from
the machine's own identity.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, Literal, Protocol

from burstlane.model.errors import InputError
from burstlane.storage.outbox.permits import Form
from burstlane.storage.store import (
    Data,
    Entry,
    MissingObjectError,
    StorageError,
    check_key,
    check_prefix,
)

# Rides out a store that is away for a minute. The pauses are drawn at random, so it takes a steep
# `base` to bring nearly all of them to the longest.
RETRIES = 20
_SINGLE_REQUEST_BYTES = 64 * 2**20
_PART_BYTES = 32 * 2**20
_STREAM_BYTES = 2**20


Method = Literal["GET", "PUT"]


class LoginError(Exception):
    """The credentials for a bucket can't be had, or can't sign. It says how to mend that."""


class Signer(Protocol):
    """Signs what obstore can't. A path is a key with the store's prefix."""

    def urls(self, method: Method, paths: Sequence[str], life_s: float) -> Sequence[str] | None:
        """Return a URL for each path, or None to leave this to obstore."""

    def form(self, prefix: str, life_s: float) -> Form: ...


class BucketStore:
    """Keeps objects below a prefix of a bucket, and can sign requests for others to make."""

    def __init__(
        self, scheme: str, bucket: str, prefix: str, signer: Signer | None = None, **options: Any
    ) -> None:
        """`options` are obstore's, and outrank the environment."""
        self._signer = signer
        self.url = f"{scheme}://{bucket}/{prefix}".removesuffix("/")
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{1,221}", bucket):
            raise InputError(f"{self.url!r} names no bucket. Write it like {scheme}://bucket/path.")
        self._prefix = f"{check_key(prefix)}/" if prefix else ""
        try:
            from obstore import exceptions, store
        except ImportError:
            raise InputError(
                f"{self.url} needs obstore. Install burstlane with its `buckets` extra."
            ) from None
        self._errors = exceptions
        kinds: dict[str, Any] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
        backoff = {
            "init_backoff": timedelta(seconds=0.2),
            "max_backoff": timedelta(seconds=5),
            "base": 12,
        }
        provider = options.pop("credential_provider", None)
        with self._explained("open", ""):
            self._client = kinds[scheme](
                bucket,
                # Not in `client_options`, which would drop those that the environment sets.
                config={"timeout": "5m", **options},
                credential_provider=provider,
                retry_config={
                    "backoff": backoff,
                    "max_retries": RETRIES,
                    "retry_timeout": timedelta(minutes=5),
                },
            )

    def put(self, key: str, data: Data) -> None:
        with self._explained("write", key):
            self._client.put(
                self._path(key),
                data,
                use_multipart=len(data) > _SINGLE_REQUEST_BYTES,
                chunk_size=_PART_BYTES,
            )

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        self.put(key, parts[0] if len(parts) == 1 else b"".join(parts))

    def create(self, key: str, data: Data) -> bool:
        with self._explained("write", key):
            try:
                self._client.put(self._path(key), data, mode="create")
            except (self._errors.AlreadyExistsError, self._errors.PreconditionError):
                return False
        return True

    def get(self, key: str) -> bytes:
        with self._explained("read", key):
            return bytes(self._client.get(self._path(key)).bytes())

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        """Stream a range of an object into `targets`, with no copy of the whole in between."""
        end = offset + sum(map(len, targets))
        if end == offset:
            return
        try:
            with self._explained("read", key):
                reply = self._client.get(self._path(key), options={"range": (offset, end)})
                if reply.range[1] < end:
                    raise MissingObjectError(f"{self.url}/{key} is cut short.")
                _scatter(map(memoryview, reply.stream(_STREAM_BYTES)), targets)
        except StorageError as error:
            # A range that starts past the end is refused with no error type of its own.
            if "416" in str(error) and self._size(key) < end:
                raise MissingObjectError(f"{self.url}/{key} is cut short.") from None
            raise

    def exists(self, key: str) -> bool:
        try:
            self._size(key)
        except MissingObjectError:
            return False
        return True

    def list(self, prefix: str = "") -> list[Entry]:
        folder = (self._prefix + check_prefix(prefix)).removesuffix("/")
        with self._explained("list", prefix):
            found = self._client.list(folder or None).collect()
        entries = (
            Entry(
                item["path"][len(self._prefix) :], item["size"], item["last_modified"].timestamp()
            )
            for item in found
            if item["path"] != folder  # The empty marker that consoles make for a folder.
        )
        return sorted(entries, key=lambda entry: entry.key)

    def delete(self, key: str) -> None:
        with self._explained("delete", key), suppress(FileNotFoundError):
            self._client.delete(self._path(key))

    def discard_unfinished(self, prefix: str) -> None:
        """Do nothing: a single request leaves no remains, and parts are for a lifecycle rule."""

    def copy(self, source: str, key: str) -> None:
        """Copy inside the bucket, so that no byte leaves it, or raise MissingObjectError."""
        with self._explained("read", source):
            self._client.copy(self._path(source), self._path(key))

    def sign(self, method: Method, key: str, life_s: float) -> tuple[str, dict[str, str]]:
        """Return a URL that permits this on this object alone, and the headers to send with it."""
        (url,), headers = self.sign_all(method, [key], life_s)
        return url, headers

    def sign_all(
        self, method: Method, keys: Sequence[str], life_s: float
    ) -> tuple[Sequence[str], dict[str, str]]:
        """Sign for many objects at once. On Azure that takes one call to the cloud for all."""
        from obstore import sign

        paths = [self._path(key) for key in keys]
        with self._explained("sign for", keys[0]):
            urls = self._signer.urls(method, paths, life_s) if self._signer else None
            urls = urls or sign(self._client, method, paths, timedelta(seconds=life_s))
        is_blob = self.url.startswith("az:") and method == "PUT"
        return urls, {"x-ms-blob-type": "BlockBlob"} if is_blob else {}

    def sign_form(self, folder: str, life_s: float) -> Form | None:
        """Return a form that permits uploads below `folder`, if the bucket is known to take one."""
        with self._explained("sign for", folder):
            return self._signer.form(f"{self._path(folder)}/", life_s) if self._signer else None

    def _size(self, key: str) -> int:
        with self._explained("read", key):
            return int(self._client.head(self._path(key))["size"])

    def _path(self, key: str) -> str:
        return self._prefix + check_key(key)

    @contextmanager
    def _explained(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (self._errors.BaseError, OSError, LoginError) as error:
            if verb == "read" and isinstance(error, FileNotFoundError | self._errors.NotFoundError):
                raise MissingObjectError(f"There is no {key} in {self.url}.") from None
            cause = " ".join(str(error).partition("Debug source")[0].split())[:600]
            raise StorageError(
                f"Could not {verb} {self.url}/{key}: {cause}. "
                "Check that the bucket exists, and the credentials, region and endpoint."
            ) from error


def _scatter(blocks: Iterator[memoryview], targets: Sequence[memoryview]) -> None:
    """Copy a stream of blocks into the targets, whose boundaries need not match theirs."""
    block = memoryview(b"")
    for target in targets:
        while target:
            block = block or next(blocks)
            count = min(len(block), len(target))
            target[:count] = block[:count]
            target, block = target[count:], block[count:]
