"""Copies, hashes and transfers all release the GIL, so this module spreads them over threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# Memory bandwidth is used up well before a large machine's cores are.
_MAX_CPU_THREADS = 8


def cpu_threads() -> int:
    """Return this process's share of the machine's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = (cores or 1) // (max(int(ranks), 1) if ranks.isdecimal() else 1)
    return max(1, min(share, _MAX_CPU_THREADS))


def for_each(work: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Do all the work, or stop at the first failure. No thread outlives the call.

    An executor would refuse work once the main thread has ended, and so lose a script's last save.
    """
    waiting = deque(items)
    failures: list[BaseException] = []

    def drain() -> None:
        while not failures:
            try:
                item = waiting.popleft()
            except IndexError:
                return
            try:
                work(item)
            except BaseException as failure:
                failures.append(failure)

    helpers = []
    with suppress(RuntimeError):  # No more threads to be had: go on with fewer.
        for _ in range(min(threads, len(waiting)) - 1):
            helper = threading.Thread(target=drain, name="burstlane-checkpoint")
            helper.start()
            helpers.append(helper)
    try:
        drain()
    finally:
        for helper in helpers:
            helper.join()
    if failures:
        raise failures[0]
