"""A team's own bucket is opened with that team's keys, or else with none.

Left to itself, obstore would fall back on the environment and on the machine's identity, which are
the server's or the node's. So the address and the login are always given here.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path, PurePosixPath
from typing import Any

from burstlane.model.errors import InputError
from burstlane.model.workload.remote import KEY_NAMES, RemotePlace, parse_remote_url
from burstlane.storage.remote.source import (
    RemoteFile,
    RemoteListing,
    check_file_count,
    without_keys,
)
from burstlane.storage.store import StorageError

_STREAM_BYTES = 2**20
_PART_BYTES = 16 * 2**20
_MAX_PARTS = 9000
_PAGE = 1000


class TeamBucket:
    """Lists, reads and writes below one prefix of a bucket."""

    def __init__(self, place: RemotePlace, keys: Mapping[str, str], *, patient: bool) -> None:
        """One that is `patient` rides out a bucket that is away for a minute."""
        self._url = url = parse_remote_url(place.url)
        self._keys = {name: keys[name].strip() for name in KEY_NAMES[url.scheme] if name in keys}
        try:
            from obstore import exceptions, store
        except ImportError:
            raise InputError(
                f"{url} needs obstore. Install burstlane with its `buckets` extra."
            ) from None
        self._errors = exceptions
        kinds: dict[str, Any] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
        config, login = _OPTIONS[url.scheme](place, self._keys)
        config |= {
            "skip_signature": not self._keys,
            "allow_http": (place.endpoint or "").startswith("http:"),
            "timeout": "10m" if patient else "20s",
        }
        backoff = {
            "init_backoff": timedelta(seconds=0.2),
            "max_backoff": timedelta(seconds=5),
            "base": 12 if patient else 2,
        }
        with self._explained("open"):
            self._client = kinds[url.scheme](
                url.root,
                config=config,
                credential_provider=login and (lambda: {**login, "expires_at": None}),
                retry_config={
                    "backoff": backoff,
                    "max_retries": 20 if patient else 2,
                    "retry_timeout": timedelta(seconds=120 if patient else 20),
                },
            )

    def listing(self) -> RemoteListing:
        """Return the objects below the prefix or, if there are none, the object of that name."""
        url, found = self._url, list[Any]()
        with self._explained("list"):
            for page in self._client.list(url.path or None, chunk_size=_PAGE):
                found += (item for item in page if item["path"] != url.path)
                check_file_count(url, len(found))
        files = [_file(item, item["path"][len(url.path) :].lstrip("/")) for item in found]
        # Consoles make an empty object for each folder.
        parents = {file.name.rpartition("/")[0] for file in files}
        folders = parents | {str(up) for parent in parents for up in PurePosixPath(parent).parents}
        if clash := next((file for file in files if file.size and file.name in folders), None):
            raise InputError(f"{url}/{clash.name} is both a file and a folder. Rename one.")
        if files := sorted(file for file in files if file.name not in folders):
            return RemoteListing(files, is_one_file=False)
        with self._explained("read"), suppress(FileNotFoundError, self._errors.NotFoundError):
            if url.path and (item := self._client.head(url.path))["size"]:
                return RemoteListing([_file(item, PurePosixPath(url.path).name)], is_one_file=True)
        raise InputError(f"{url} has no files. Check its spelling.")

    def read(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        with self._explained("read"):
            reply = self._client.get(file.path, options={"range": (start, end)})
            now = _file(reply.meta, file.name)
            # One kind of reply may spell the tag otherwise than another, but not the size.
            if now.size != file.size or (self._url.scheme == "s3" and now.version != file.version):
                raise InputError(
                    f"{file.name} in {self._url} changed while it was fetched. Run the job again "
                    "once it is written."
                )
            yield from map(bytes, reply.stream(_STREAM_BYTES))

    def put(self, name: str, content: Path | bytes) -> None:
        """Write an object below the prefix."""
        size = content.stat().st_size if isinstance(content, Path) else 0
        part_bytes = max(_PART_BYTES, size // _MAX_PARTS)
        with self._explained("write to"):
            self._client.put(self._path(name), content, chunk_size=part_bytes, max_concurrency=4)

    def delete(self, name: str) -> None:
        with self._explained("delete from"):
            self._client.delete(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._url.path}/{name}".lstrip("/")

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (self._errors.BaseError, OSError, ValueError) as error:
            cause = without_keys(str(error).partition("Debug source")[0], self._keys)
            names = ", ".join(self._keys or KEY_NAMES[self._url.scheme][:2])
            advice = (
                f"Check its name, and the team's secrets {names}."
                if self._keys
                else f"Unless it is public, store the team's keys to it with `burstlane secret "
                f"set`: {names}."
            )
            raise StorageError(f"Could not {verb} {self._url}: {cause}. {advice}") from None


def _file(item: Mapping[str, Any], name: str) -> RemoteFile:
    version = (item["e_tag"] or "").strip('"') or item["last_modified"].isoformat()
    return RemoteFile(name, item["path"], item["size"], version)


# Each of these returns obstore's config for one kind of bucket, and the login that outranks it.
_Options = tuple[dict[str, Any], dict[str, Any] | None]


def _for_s3(place: RemotePlace, keys: Mapping[str, str]) -> _Options:
    config = {"region": place.region or "us-east-1", "endpoint": place.address}
    key_id, secret, token = map(keys.get, KEY_NAMES["s3"])
    if keys and not (key_id and secret):
        raise InputError(
            f"{place.url} needs both of the secrets AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "and the team has only one. Set the other."
        )
    login = {"access_key_id": key_id, "secret_access_key": secret, "token": token}
    return config | {"virtual_hosted_style_request": False}, login if keys else None


def _for_google(place: RemotePlace, keys: Mapping[str, str]) -> _Options:
    config = {"base_url": place.address}
    if not keys:
        return config, None
    try:
        key = json.loads(keys["GOOGLE_SERVICE_ACCOUNT_KEY"])
        # A key file may also name an endpoint, which is for the config alone to do.
        kept = {name: key[name] for name in ("private_key", "private_key_id", "client_email")}
    except (ValueError, LookupError, TypeError, RecursionError):
        raise InputError(
            "The secret GOOGLE_SERVICE_ACCOUNT_KEY is not a service account's key. Set it to the "
            "whole text of the key's JSON file."
        ) from None
    return config | {"service_account_key": json.dumps(kept)}, None


def _for_azure(place: RemotePlace, keys: Mapping[str, str]) -> _Options:
    config = {"account_name": place.account, "endpoint": place.address, "use_emulator": False}
    account_key, sas = map(keys.get, KEY_NAMES["az"])
    login = {"sas_token": sas.removeprefix("?")} if sas else {"access_key": account_key}
    return config, login if keys else None


_OPTIONS = {"s3": _for_s3, "gs": _for_google, "az": _for_azure}
