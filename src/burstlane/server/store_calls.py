"""The API calls stores through these functions, on threads of their own.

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

# The pools are separate, so that a question does not queue behind uploads and downloads.
_questions = ThreadPoolExecutor(32, "store")
_transfers = ThreadPoolExecutor(32, "transfer")


class ReplyCutShortError(Exception):
    """The store failed when the reply's status had been sent, so only the log can say why."""


async def ask_store(store: Store, question: Callable[[], Answer]) -> Answer:
    """Make a call that a working store answers at once, and give up on it after `PROMPT_S`."""
    try:
        async with asyncio.timeout(PROMPT_S):
            return await asyncio.wrap_future(_questions.submit(question))
    except TimeoutError:
        raise StorageError(
            f"The store {store.url}, or a pool's own, has not answered in {PROMPT_S}s. Try again "
            "later; `burstlane doctor` tests each store."
        ) from None


async def transfer(call: Callable[[], Answer]) -> Answer:
    """Make a call that moves data, with no time limit."""
    return await asyncio.wrap_future(_transfers.submit(call))


async def streamed(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Yield a store's chunks in small pieces.

    A reader who stalls then holds only one chunk, and a slow one is seen to be reading.
    """
    try:
        while chunk := await transfer(lambda: next(chunks, b"")):
            for start in range(0, len(chunk), _PIECE_BYTES):
                yield chunk[start : start + _PIECE_BYTES]
                # Sending to a reader who has gone never waits, so give that time to be noticed.
                await asyncio.sleep(0)
    except BurstlaneError as error:
        raise ReplyCutShortError(error) from None
