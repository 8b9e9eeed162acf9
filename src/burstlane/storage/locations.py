"""This module opens the store at a location, as people write it."""

import json
import os
import re
from pathlib import Path
from urllib.parse import unquote

from burstlane.model.errors import InputError
from burstlane.model.wire.nodes import STORE_ACCESS, StoreAccess
from burstlane.storage.backends.folder import FolderStore
from burstlane.storage.outbox import OUTBOX_VARIABLE
from burstlane.storage.store import Store, check_key

BUCKET_SCHEMES = ("s3", "gs", "az")
MAX_LOCATION_LENGTH = 2000


def open_store(location: str | os.PathLike[str]) -> Store:
    """Return the store at a folder's path or a `file://`, `s3://`, `gs://` or `az://` URL.

    Nothing is read or created until it is used. Append `/name` to a store's `url` for a store
    inside it: only `file://` URLs are percent-decoded, and a folder's `url` is its path.
    """
    text, access = os.fspath(location), store_access()
    if access is None or not f"{text}/".startswith(f"{access['root']}/"):
        return _open(text)
    from burstlane.storage.backends.layered import LayeredStore, Subfolder
    from burstlane.storage.backends.signed import SignedStore

    store: Store = SignedStore(access)
    if access["direct"]:
        store = LayeredStore(_open(access["root"]), [store])
    elif outbox := os.environ.get(OUTBOX_VARIABLE):
        from burstlane.storage.outbox.store import OutboxStore

        store = OutboxStore(access, Path(outbox))
    below = text.removeprefix(access["root"]).strip("/")
    return Subfolder(store, check_key(below)) if below else store


def store_access() -> StoreAccess | None:
    """Return how this attempt asks the server for files, or None if it does not have to."""
    access: StoreAccess | None = json.loads(os.environ.get(STORE_ACCESS) or "null")
    return access


def _open(text: str) -> Store:
    """Return the store that a path or a URL names, with no server in between."""
    if not text.strip() or "\0" in text or len(text) > MAX_LOCATION_LENGTH:
        raise InputError(
            f"{text[:60]!r} is not a location. Give a folder or a URL like s3://bucket/prefix, "
            f"in at most {MAX_LOCATION_LENGTH} characters."
        )
    # pathlib folds the two slashes of a URL into one, which must not become a folder named `s3:`.
    url = re.fullmatch(r"([A-Za-z][A-Za-z0-9+.-]*):(//?)(.*)", text.strip(), re.DOTALL)
    if not url:
        return FolderStore(Path(text).expanduser())
    scheme, slashes, rest = url[1].lower(), url[2], url[3]
    if scheme in BUCKET_SCHEMES:
        from burstlane.storage.backends.bucket import BucketStore

        bucket, _, prefix = rest.partition("/")
        return BucketStore(scheme, bucket, prefix.rstrip("/"))
    if scheme == "file":
        path = rest.removeprefix("localhost") if slashes == "//" else f"/{rest}"
        if path.startswith("/"):
            return FolderStore(unquote(path))
    raise InputError(
        f"{text!r} is not a kind of location that burstlane knows. "
        "Give a folder, file:///an/absolute/path, or an s3://, gs:// or az:// URL."
    )
