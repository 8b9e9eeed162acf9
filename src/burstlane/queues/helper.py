"""A user's worker runs this loop: take a message, handle it, and acknowledge it."""

from __future__ import annotations

import asyncio
import inspect
import json
import logging
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from burstlane.model.errors import InputError
from burstlane.model.workload.queue_address import QueueAddress
from burstlane.queues.adapters import open_queue
from burstlane.queues.queue import Mailbox, Message, QueueError

_log = logging.getLogger("burstlane.queues")
_TALLY_EVERY_S = 1
_RETRY_S = 1
_TRIES = 3
# A worker that can't reach its queue for this many tries in a row fails, so that it is seen.
_MAX_FAILED_TAKES = 60


def work(handler: Callable[[Message], object]) -> None:
    """Call `handler` for each message of this worker's queue, until SIGTERM.

    A message is acknowledged when `handler` returns, and delivered again if it raises.
    It may be `async`. Call this from the main thread.
    """
    if "BURSTLANE_QUEUE" not in os.environ:
        raise InputError("No queue is set. Run this as a workload with `kind: worker` and `queue`.")
    address = QueueAddress.from_json(os.environ["BURSTLANE_QUEUE"])
    stopping: list[int] = []
    own_pid = os.getpid()

    def on_sigterm(number: int, _: object) -> None:
        stopping.append(number)
        # A process that the handler forked inherits this, and has to die of `terminate()`.
        if os.getpid() != own_pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    with closing(open_queue(address, os.environ.get(address.secret or ""))) as queue:
        if not isinstance(queue, Mailbox):
            raise InputError(f"A {address.type} queue is only measured. Use its own client here.")
        before = signal.signal(signal.SIGTERM, on_sigterm)
        try:
            with closing(_Worker(queue, address, handler)) as worker:
                while not stopping:
                    worker.turn()
        finally:
            signal.signal(signal.SIGTERM, before)


class _Worker:
    """Handles one queue's messages in turn, and counts them for the supervisor."""

    def __init__(
        self, queue: Mailbox, address: QueueAddress, handler: Callable[[Message], object]
    ) -> None:
        self._queue, self._address, self._handler = queue, address, handler
        self._loop = asyncio.new_event_loop()  # One for all messages, so they can share clients.
        self._pid = os.getpid()
        self._failed_takes = 0
        self._tasks, self._seconds, self._written_at, self._written = 0, 0.0, 0.0, 0

    def turn(self) -> None:
        """Handle the next message if one comes, and write the counts when they are due."""
        asked_at = time.monotonic()
        if message := self._take():
            self._handle(message, time.monotonic() - asked_at)
        if time.monotonic() - self._written_at >= _TALLY_EVERY_S:
            self._write_tally()

    def close(self) -> None:
        self._write_tally()
        self._end_tasks(asyncio.all_tasks(self._loop))
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def _call_handler(self, message: Message) -> None:
        result = self._handler(message)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError("The handler yields, so none of it has run. Have it return instead.")
        if inspect.isawaitable(result):
            self._await(result)

    def _await(self, result: Awaitable[object]) -> None:
        asyncio.set_event_loop(self._loop)
        task = asyncio.ensure_future(result, loop=self._loop)
        try:
            self._loop.run_until_complete(task)
        finally:
            # An exit in a task that the handler started stops the loop with the handler unfinished.
            # It must not wake up during the next message.
            if not task.done():
                self._end_tasks({task})

    def _end_tasks(self, tasks: Collection[asyncio.Future[Any]]) -> None:
        for task in tasks:
            task.cancel()
        if tasks:
            with suppress(SystemExit):
                self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))

    def _take(self) -> Message | None:
        """Return the next message, if any. Raise only if the queue stays out of reach."""
        try:
            message = self._queue.take()
        except QueueError as error:
            self._failed_takes += 1
            if self._failed_takes >= _MAX_FAILED_TAKES:
                raise
            if self._failed_takes == 1:
                _log.warning("%s. Trying again.", error)
            time.sleep(_RETRY_S)
            return None
        self._failed_takes = 0
        return message

    def _handle(self, message: Message, take_s: float) -> None:
        """Call the handler, and then acknowledge the message, delay it or dead-letter it."""
        limit = self._address.max_deliveries
        # Past the limit, it has been killing its workers: it must not get another.
        if message.deliveries <= limit:
            began = time.monotonic()
            try:
                with self._kept_hidden(message), _marked_busy():
                    self._call_handler(message)
            except BaseException as error:
                # CancelledError and SystemExit are no Exceptions, yet they too are this message's
                # failure. Only Ctrl-C, or an exit in a forked child, ends the process.
                if isinstance(error, KeyboardInterrupt) or os.getpid() != self._pid:
                    raise
                _log.exception(
                    "Message %s failed, try %d of %d", message.id, message.deliveries, limit
                )
            else:
                handled = time.monotonic()
                _retry(lambda: self._queue.acknowledge(message))
                # The two round trips are most of a short task. Waiting for a message is no part.
                trip_s = time.monotonic() - handled
                self._tasks += 1
                self._seconds += min(take_s, trip_s) + handled - began + trip_s
                return
        if message.deliveries >= limit:
            _log.error("Message %s is set aside after %d tries", message.id, limit)
            _retry(lambda: self._queue.set_aside(message))
        else:
            pause_s = min(2 ** min(message.deliveries - 1, 16), self._address.visibility)
            _retry(lambda: self._queue.hide(message, pause_s))

    @contextmanager
    def _kept_hidden(self, message: Message) -> Iterator[None]:
        """Keep a message hidden from other workers for as long as the block runs."""
        done, visibility = threading.Event(), self._address.visibility

        def extend() -> None:
            while not done.wait(visibility / 3):
                try:
                    self._queue.hide(message, visibility)
                except QueueError as error:
                    _log.warning("%s. Message %s may be delivered twice.", error, message.id)

        thread = threading.Thread(target=extend, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _write_tally(self) -> None:
        """Write the counts that the supervisor reports, for scaling and the cost per task."""
        if self._tasks == self._written or not (name := os.environ.get("BURSTLANE_TASKS_FILE")):
            return
        self._written_at, self._written = time.monotonic(), self._tasks
        unfinished = Path(f"{name}.{os.getpid()}")
        with suppress(OSError):  # A full disk costs a measurement, not a task.
            unfinished.write_text(json.dumps({"tasks": self._tasks, "seconds": self._seconds}))
            unfinished.replace(name)


@contextmanager
def _marked_busy() -> Iterator[None]:
    """Tell the supervisor that this worker is busy, so that idle ones are stopped first."""
    name = os.environ.get("BURSTLANE_TASKS_FILE")
    mark = Path(f"{name}.busy") if name else None
    with suppress(OSError):
        if mark:
            mark.touch()
    try:
        yield
    finally:
        with suppress(OSError):
            if mark:
                mark.unlink()


def _retry(call: Callable[[], None]) -> None:
    """Try a call to the queue a few times, and only warn if it keeps failing."""
    for left in reversed(range(_TRIES)):
        try:
            return call()
        except QueueError as error:
            if not left:
                _log.warning("%s. The message will be delivered again.", error)
            time.sleep(_RETRY_S * bool(left))
    return None
