"""The API's calls to stores, on threads of their own.

A bucket that is away holds each call for over a minute. On the API's own threads, a few dozen of
those would leave none for listings, reports and leases.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from burstlane.model.errors import BurstlaneError
from burstlane.storage.store import StorageError, Store

Answer = TypeVar("Answer")

PROMPT_S = 15
_PIECE_BYTES = 2**18

# Apart, so that a question does not queue behind uploads and downloads.
_questions = ThreadPoolExecutor(32, "store")
_transfers = ThreadPoolExecutor(32, "transfer")


class ReplyCutShortError(Exception):
    """The store failed when the reply's status had been sent, so only the log can say why."""


async def ask_store(store: Store, question: Callable[[], Answer]) -> Answer:
    """For what a working store answers at once, so that the caller soon hears what is wrong."""
    try:
        async with asyncio.timeout(PROMPT_S):
            return await asyncio.wrap_future(_questions.submit(question))
    except TimeoutError:
        raise StorageError(
            f"The store {store.url}, or a pool's own, has not answered in {PROMPT_S}s. Try again "
            "later; `burstlane doctor` tests each store."
        ) from None


async def transfer(call: Callable[[], Answer]) -> Answer:
    """It takes as long as it takes."""
    return await asyncio.wrap_future(_transfers.submit(call))


async def streamed(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """In pieces, so that a reader who stalls holds one chunk, and a slow one is seen to read."""
    try:
        while chunk := await transfer(lambda: next(chunks, b"")):
            for start in range(0, len(chunk), _PIECE_BYTES):
                yield chunk[start : start + _PIECE_BYTES]
                # Sending to a reader who has gone never waits, so give that time to be noticed.
                await asyncio.sleep(0)
    except BurstlaneError as error:
        raise ReplyCutShortError(error) from None
