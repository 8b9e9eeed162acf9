"""Reads a model or a dataset from Hugging Face, or from a mirror that has the same HTTP API.

The hub's own library is not used, because nodes have only the standard library, and because it
would find the token of whoever runs the server.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

from burstlane.model.errors import InputError
from burstlane.model.workload.remote import RemotePlace, parse_remote_url
from burstlane.storage.backends.servers import trusting
from burstlane.storage.remote.source import RemoteFile, RemoteListing, check_file_count
from burstlane.storage.store import StorageError
from burstlane.storage.trees.tree import check_name
from burstlane.system import http

_TIMEOUT_S = 30
_MAX_REDIRECTS = 5
_MAX_PAGE_BYTES = 64 * 2**20
_BLOCK_BYTES = 2**20
_REDIRECTS = (301, 302, 303, 307, 308)


class _NotOnHubError(InputError):
    """The hub has no such thing, or does not show it to this token."""


class HubRepository:
    """Lists and reads one revision of a repository, or a folder or a file in it."""

    def __init__(self, place: RemotePlace, keys: Mapping[str, str], commit: str | None) -> None:
        """Without a `commit`, `listing` finds the one that the URL's revision is at."""
        self._url, self._hub = parse_remote_url(place.url), place.endpoint or ""
        self._token, self._commit = keys.get("HF_TOKEN", "").strip(), commit
        if not re.fullmatch(r"[!-~]*", self._token):
            raise InputError("The secret HF_TOKEN is not a token. Set it again.")
        self._kind = "datasets/" if self._url.root.count("/") == 2 else ""
        self._api = f"{self._hub}/api/{'' if self._kind else 'models/'}{self._url.root}"

    def listing(self) -> RemoteListing:
        try:
            return self._listing()
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise StorageError(
                f"{self._hub} does not answer as a model hub does. Check the config's `hub`."
            ) from None

    def read(self, file: RemoteFile, start: int, end: int) -> Iterator[bytes]:
        is_part = end - start < file.size
        headers = {"Range": f"bytes={start}-{end - 1}"} if is_part else {}
        with self._open(self._address_of(file), headers) as reply:
            if is_part and reply.status != 206:
                raise InputError(f"{self._hub} can't send a part of a file. Use another mirror.")
            try:
                yield from iter(lambda: reply.read(_BLOCK_BYTES), b"")
            except http.REQUEST_ERRORS as error:
                raise StorageError(f"The download of {file.name} broke off: {error}") from None

    def _listing(self) -> RemoteListing:
        url, root = self._url, None
        if self._commit is None:
            revision = quote(unquote(url.revision or "main"), safe="")
            about, _ = self._page(f"{self._api}/revision/{revision}")
            if not re.fullmatch(r"[0-9a-f]{40}", about["sha"]):
                raise ValueError
            self._commit, root = about["sha"], self._kind + about["id"]
        try:
            files = self._files_in(url.path, recursive=True)
        except _NotOnHubError:
            if not url.path:
                raise
            files = []
        is_one_file = bool(url.path) and all(file.path == url.path for file in files)
        if is_one_file:
            beside = files or self._files_in(url.path.rpartition("/")[0], recursive=False)
            name = PurePosixPath(url.path).name
            files = [file._replace(name=name) for file in beside if file.path == url.path]
        if not files:
            raise InputError(f"{url} has no files. Check its path.")
        if root:  # A gated repository lists its files for anybody, and refuses only to send them.
            largest = max(files, key=lambda file: file.size)
            self._open(self._address_of(largest), {}, "HEAD").close()
        return RemoteListing(sorted(files), is_one_file, self._commit, root)

    def _files_in(self, folder: str, *, recursive: bool) -> list[RemoteFile]:
        """Return a folder's files, which the hub sends in pages."""
        tree = f"{self._api}/tree/{self._commit}/{quote(folder)}".removesuffix("/")
        address: str | None = f"{tree}?recursive={str(recursive).lower()}"
        files, seen = [], 0
        while address:
            entries, address = self._page(address)
            check_file_count(self._url, seen := seen + max(len(entries), 1))
            for entry in entries:
                if entry["type"] == "file":
                    path, large = check_name(entry["path"]), entry.get("lfs")
                    version = f"sha256:{large['oid']}" if large else f"git:{entry['oid']}"
                    name = path.removeprefix(f"{folder}/")
                    files.append(RemoteFile(name, path, int(entry["size"]), version))
        return files

    def _address_of(self, file: RemoteFile) -> str:
        return f"{self._hub}/{self._url.root}/resolve/{self._commit}/{quote(file.path)}"

    def _page(self, address: str) -> tuple[Any, str | None]:
        """Return a reply of the API, and the address of its next page if it has one."""
        with self._open(address, {}) as reply:
            try:
                body = reply.read(_MAX_PAGE_BYTES)
            except http.REQUEST_ERRORS as error:
                raise StorageError(f"{self._hub} broke off its reply: {error}") from None
            following = re.search(r'<([^>]+)>;\s*rel="next"', reply.headers.get("Link", ""))
        # A mirror may pass on the hub's own link, of which only the cursor is wanted.
        query = following and urlsplit(following[1]).query
        return json.loads(body), query and f"{address.partition('?')[0]}?{query}"

    def _open(self, address: str, headers: dict[str, str], method: str = "GET") -> http.Response:
        """Follow redirects to a reply. The token goes to the hub, and not to where it points."""
        for _ in range(_MAX_REDIRECTS + 1):
            at_hub = urlsplit(address)[:2] == urlsplit(self._hub)[:2]
            login = {"Authorization": f"Bearer {self._token}"} if self._token and at_hub else {}
            try:
                return http.open_url(
                    address,
                    headers | login,
                    timeout_s=_TIMEOUT_S,
                    method=method,
                    follow_redirects=False,
                    trust=trusting(None) if address.startswith("https:") else None,
                )
            except http.StatusError as error:
                if error.status not in _REDIRECTS:
                    raise self._refusal(error.status) from None
                address = urljoin(address, error.headers.get("Location", ""))
                if not address.startswith(("https://", "http://")):
                    break
            except http.REQUEST_ERRORS as error:
                raise StorageError(
                    f"{self._hub} can't be reached for {self._url}: {error}. If this machine has "
                    "no way out, name a mirror as the config's `hub`."
                ) from None
        raise StorageError(f"{self._hub} redirects {self._url} to no end.")

    def _refusal(self, status: int) -> InputError | StorageError:
        if status not in (401, 403, 404):
            return StorageError(f"{self._hub} answered with status {status} for {self._url}.")
        advice = (
            "that the owner of the team's HF_TOKEN has been given access to it"
            if self._token
            else "if it is private or gated, run `burstlane secret set HF_TOKEN`"
        )
        return _NotOnHubError(
            f"{self._url} is not on {self._hub}, or is closed to the team (status {status}). "
            f"Check its spelling, and {advice}."
        )
