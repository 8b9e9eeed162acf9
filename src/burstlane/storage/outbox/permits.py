"""A permit is the right to upload to one outbox's slots until a given time, and nothing else."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import TypedDict

from burstlane.storage.backends.connections import UnreachableError
from burstlane.storage.backends.signed import to_bucket
from burstlane.storage.store import Data


class Form(TypedDict):
    """Holds a signed policy for uploads by POST, to any name that starts with `prefix`."""

    url: str
    fields: dict[str, str]
    prefix: str


class Urls(TypedDict):
    """Holds a signed URL for each slot, as `start`, the slot's number, `middle` and its end."""

    start: str
    middle: str
    ends: list[str]
    headers: dict[str, str]


class Permit(TypedDict):
    """Lets a member upload to its slots until a time, either by a form or by URLs."""

    until: float
    slots: int
    form: Form | None
    urls: Urls | None


class OutboxClosedError(Exception):
    """The outbox takes nothing now: it is full, has no permit, or its bucket is out of reach."""


def pack_urls(urls: Sequence[str], headers: dict[str, str]) -> Urls:
    """Leave out what the URLs of the slots from 0 on have in common, which is most of each."""
    queries = [url.partition("?")[2] for url in urls]
    common = os.path.commonprefix(queries)  # noqa: RUF071 (these are not paths)
    start = urls[0].partition("?")[0].removesuffix("0")
    ends = [query[len(common) :] for query in queries]
    return Urls(start=start, middle=f"?{common}", ends=ends, headers=headers)


def upload(permit: Permit, slot: int, parts: Sequence[Data]) -> None:
    """Try once to upload to a slot, and raise OutboxClosedError if that fails."""
    if permit["until"] < time.time() or slot >= permit["slots"]:
        raise OutboxClosedError("its permit has run out")
    form, urls = permit["form"], permit["urls"]
    try:
        if form:
            reply = to_bucket("POST", form["url"], *_filled_in(form, slot, parts))
        else:
            assert urls is not None
            url = f"{urls['start']}{slot}{urls['middle']}{urls['ends'][slot]}"
            reply = to_bucket("PUT", url, urls["headers"], parts)
    except UnreachableError as error:
        raise OutboxClosedError(str(error)) from None
    if reply.status >= 300:
        raise OutboxClosedError(f"the bucket answered {reply.status}")


def _filled_in(form: Form, slot: int, parts: Sequence[Data]) -> tuple[dict[str, str], list[Data]]:
    """Return the headers and the body of a multipart form, without copying the file's bytes."""
    boundary = os.urandom(16).hex()
    opening = f"--{boundary}\r\nContent-Disposition: form-data; name="
    fields = {"key": f"{form['prefix']}{slot}", **form["fields"]}
    head = "".join(f'{opening}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
    # The file has to come last.
    head += f'{opening}"file"; filename="slot"\r\nContent-Type: application/octet-stream\r\n\r\n'
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return headers, [head.encode(), *parts, f"\r\n--{boundary}--\r\n".encode()]
