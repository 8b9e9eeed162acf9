"""This module counts the bytes that rented nodes send to the server's store, for the ledger."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from burstlane.model.events import BytesSentHome, Event, SentPart
from burstlane.model.fleet import Market
from burstlane.storage.backends.layered import is_bulk

# A server that is killed forgets at most this much for each attempt: less than a cent's worth.
_MAX_UNTOLD_BYTES = 64 * 2**20
_MAX_UNTOLD_S = 600
_PARTS: dict[str, SentPart] = {"checkpoints": "checkpoint", "outputs": "outputs"}


def _least_for(key: str) -> int:
    """Return how many bytes have to gather before a write to this key gets them booked.

    Small checkpoints are booked several at a time, so that they do not fill the ledger.
    """
    return 0 if key.startswith("results/") else 2**20


class Sender(NamedTuple):
    """A sender is the attempt that pays, with what a ledger row says of it."""

    attempt: str
    team: str
    type: str
    pool: str
    market: Market


class ByteCounter:
    """The counter adds up each sender's bytes in memory, and reports them in batches."""

    def __init__(self, tell: Callable[[Sequence[Event]], object]) -> None:
        self._tell, self._lock = tell, threading.Lock()
        self._untold: dict[Sender, tuple[float, Counter[SentPart]]] = {}

    def count(self, sender: Sender, key: str, size: int) -> None:
        with self._lock:
            _, sizes = self._untold.setdefault(sender, (time.monotonic(), Counter()))
            sizes[_PARTS.get(key.partition("/")[0], "logs")] += size
            # A manifest ends a checkpoint, and a result ends an attempt.
            is_due = sizes.total() >= (_MAX_UNTOLD_BYTES if is_bulk(key) else _least_for(key))
        if is_due:
            self._report(sender)

    def report_the_rest(self, *, older_than_s: float = _MAX_UNTOLD_S) -> None:
        """Report the bytes that have waited for longer than `older_than_s`."""
        before = time.monotonic() - older_than_s
        with self._lock:
            due = [sender for sender, (since, _) in self._untold.items() if since <= before]
        for sender in due:
            self._report(sender)

    def _report(self, sender: Sender) -> None:
        with self._lock:
            _, sizes = self._untold.pop(sender, (0, Counter[SentPart]()))
        now = time.time()
        self._tell(
            [BytesSentHome(now, *sender, part, size) for part, size in sizes.items() if size]
        )
