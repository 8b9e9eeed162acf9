"""An attempt that holds no key to a bucket reaches its own files through these routes."""

import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request
from fastapi.responses import Response
from pydantic import BaseModel, Field

from burstlane.control.outboxes.outbox import Outbox, OutboxIndex
from burstlane.control.outboxes.permits import permit_for
from burstlane.control.stores.grants import StoreGrant, grant_for
from burstlane.control.stores.pool_stores import Stores
from burstlane.db.books import dataset_locations
from burstlane.model.errors import NotFoundError
from burstlane.model.roles import ForbiddenError
from burstlane.server.installation import CurrentInstallation, Installation
from burstlane.server.rules import machine
from burstlane.server.store_calls import transfer
from burstlane.storage.backends.bucket import BucketStore
from burstlane.storage.backends.signed import MAX_KEYS_PER_REQUEST, STORE_FAILED, URL_LIFE_S
from burstlane.storage.store import MAX_KEY_BYTES, MissingObjectError, StorageError, Store


async def _blaming_the_store() -> AsyncIterator[None]:
    """Give a store's failure its own status. An attempt would wait out a 503 for ever."""
    try:
        yield
    except StorageError as error:
        raise HTTPException(STORE_FAILED, str(error)) from None


router = APIRouter(
    prefix="/files/{pool}/{attempt}/{run}",
    dependencies=[machine("files/{pool}/{attempt}/{run}"), Depends(_blaming_the_store)],
)

Key = Annotated[str, Query(max_length=MAX_KEY_BYTES)]
Rank = Annotated[int, Path(ge=0, lt=2**20)]
_MAX_RANGE_BYTES = 2**30
# A checkpoint is many calls. This is also how long access outlasts its attempt.
_GRANT_LIFE_S = 2
_MAX_GRANTS = 10_000

_grants: WeakKeyDictionary[Stores, dict[str, tuple[float, StoreGrant]]] = WeakKeyDictionary()
_lock = threading.Lock()


class FileRequest(BaseModel):
    """This asks for one operation on the attempt's part of the store."""

    verb: Literal["read", "write", "exists", "list", "delete", "stage"]
    key: str = Field(max_length=MAX_KEY_BYTES, description="For `stage`, a dataset's name.")
    others: list[Annotated[str, Field(max_length=MAX_KEY_BYTES)]] = Field(
        [], max_length=MAX_KEYS_PER_REQUEST, description="More keys to `read` or `write`."
    )


class PermitRequest(BaseModel):
    """This asks for a new permit to write to the outbox, unless the one that is held will do."""

    held: tuple[float, float] | None = Field(None, description="As the last permit came with.")


def _grant(installation: CurrentInstallation, pool: str, attempt: str, run: str) -> StoreGrant:
    """Return what the attempt may read and write, reusing the answer for a moment.

    The first grant that lets it write also records where its datasets now are.
    """
    stores, now, name = installation.stores, time.monotonic(), f"{pool}/{attempt}/{run}"
    with _lock:
        kept = _grants.setdefault(stores, {})
        until, grant = kept.get(name, (0.0, None))
    if grant is not None and now < until:
        return grant
    with installation.database.reading() as connection:
        fresh = grant_for(connection, installation.fleet, stores, pool, attempt, run)
    if fresh.dataset_locations and not fresh.no_writing and (grant is None or grant.no_writing):
        with installation.database.writing() as connection:
            seen = [
                (location, time.time(), fresh.workload, True)
                for location in fresh.dataset_locations
            ]
            dataset_locations.note(connection, seen)
    with _lock:
        if name not in kept and len(kept) >= _MAX_GRANTS:
            del kept[next(iter(kept))]
        kept[name] = now + _GRANT_LIFE_S, fresh
    return fresh


Granted = Annotated[StoreGrant, Depends(_grant)]


@router.post("")
async def ask(
    installation: CurrentInstallation, grant: Granted, pool: str, attempt: str, body: FileRequest
) -> dict[str, Any]:
    """Act on the store. `read` and `write` give a signed URL, or none to go through the server."""
    return await transfer(lambda: _answer(installation, grant, pool, attempt, body))


def _answer(
    installation: Installation, grant: StoreGrant, pool: str, attempt: str, body: FileRequest
) -> dict[str, Any]:
    """Carry out a request, if the grant allows it."""
    verb, key, store = body.verb, body.key, grant.store
    if verb == "stage":
        if key not in grant.datasets or grant.no_writing:
            why = grant.no_writing or "it is not among this job's"
            raise ForbiddenError(f"The dataset {key[:80]!r} is not copied: {why}.")
        return {"ready": installation.copier.is_ready(installation.stores, pool, key, attempt)}
    if verb in ("read", "write"):
        return _signed(grant, body)
    (grant.require_write if verb == "delete" else grant.require_read)(key)
    if verb == "exists":
        return {"exists": store.exists(key)}
    if verb == "list":
        return {"entries": [(entry.key, entry.size, entry.modified) for entry in store.list(key)]}
    store.delete(key)
    return {}


def _signed(grant: StoreGrant, body: FileRequest) -> dict[str, Any]:
    """Check each key against the grant, and sign a URL for those that lie in a bucket."""
    store, writes = grant.store, body.verb == "write"
    by_holder: defaultdict[Store, list[str]] = defaultdict(list)
    wanted = [body.key, *body.others]
    for key in wanted:
        (grant.require_write if writes else grant.require_read)(key)
        by_holder[store.target(key) if writes else store.holder(key)].append(key)
    urls: dict[str, tuple[str | None, dict[str, str]]] = dict.fromkeys(wanted, (None, {}))
    for holder, keys in by_holder.items():
        if isinstance(holder, BucketStore):
            signed, headers = holder.sign_all("PUT" if writes else "GET", keys, URL_LIFE_S)
            urls |= {key: (url, headers) for key, url in zip(keys, signed, strict=True)}
    has_buckets = any(isinstance(layer, BucketStore) for layer in store.layers)
    url, headers = urls.pop(body.key)
    return {"url": url, "headers": headers, "others": urls, "has_buckets": has_buckets}


@router.post("/outbox/{rank}/permit")
async def renew_permit(
    installation: CurrentInstallation, grant: Granted, attempt: str, rank: Rank, body: PermitRequest
) -> dict[str, Any]:
    """Return a permit to store files while the server is away, unless the held one will do."""
    return await transfer(
        lambda: permit_for(installation.database, grant, attempt, rank, body.held)
    )


@router.post("/outbox/{rank}")
async def hand_in_outbox(
    installation: CurrentInstallation,
    grant: Granted,
    attempt: str,
    run: str,
    rank: Rank,
    index: OutboxIndex,
) -> dict[str, bool]:
    """Return whether the outbox has been taken in. Until it has, the member asks again."""
    outbox = Outbox(grant, attempt, run, rank)
    return {"taken": await transfer(lambda: installation.outboxes.hand_in(outbox, index))}


@router.get("/object")
async def read_object(
    grant: Granted,
    key: Key,
    offset: Annotated[int, Query(ge=0, lt=2**62)] = 0,
    size: Annotated[int | None, Query(ge=1, le=_MAX_RANGE_BYTES)] = None,
) -> Response:
    """Return an object, or `size` bytes of it from `offset`."""
    grant.require_read(key)
    try:
        if size is None:
            whole = await transfer(lambda: grant.store.get(key))
            return Response(whole, media_type="application/octet-stream")
        part = memoryview(bytearray(size))
        await transfer(lambda: grant.store.read_into(key, offset, [part]))
    except MissingObjectError:
        raise NotFoundError(f"There is no {key}, or it is cut short.") from None
    return Response(part, media_type="application/octet-stream")


@router.put("/object")
async def write_object(
    installation: CurrentInstallation,
    grant: Granted,
    key: Key,
    request: Request,
    if_absent: bool = False,
) -> bool:
    """Write an object, and return whether it was written."""
    grant.require_write(key)
    data = await request.body()
    return await transfer(lambda: _write(installation, grant, key, data, if_absent))


def _write(
    installation: Installation, grant: StoreGrant, key: str, data: bytes, if_absent: bool
) -> bool:
    if grant.sender:
        installation.counter.count(grant.sender, key, len(data))
    if if_absent:
        return grant.store.create(key, data)
    grant.store.put(key, data)
    return True
