"""Sends reports to the server, and takes route tables from its answers.

No request for a known service ever waits on the server.
"""

import asyncio
import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue

from burstlane.gateway.cache import Cache
from burstlane.gateway.proxy import Proxy
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.gateway import GatewayReply, GatewayReport, Usage
from burstlane.model.wire.gateway_checks import MAX_USAGE_PER_REPORT, checked_reply

Call = Callable[[GatewayReport], object]

SYNC_EVERY_S = 1.0
_SOONEST_S = 0.1
_TIMEOUT_S = 5.0
_MAX_HUNG_CALLS = 30
_USAGE_EVERY_S, _USAGE_EVERY_IN_OUTAGE_S = 5.0, 60.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GatewayLocation:
    """Where a gateway runs. The server holds it against each service's tier."""

    country: str | None = None
    pool: str | None = None
    embedded: bool = False


class Syncer:
    """Reports to the server about once a second, and sooner when the proxy wants news."""

    def __init__(
        self, proxy: Proxy, call: Call, cache: Cache, location: GatewayLocation, url: str
    ) -> None:
        self.problem: Exception | None = None
        self._proxy, self._cache, self._location, self._url = proxy, cache, location, url
        self._caller = _Caller(call)
        self._id = secrets.token_hex(8)
        self._unsent: list[Usage] = cache.unsent()
        self._reported_at, self._cut_at = time.monotonic(), 0.0
        if table := cache.table():
            proxy.use(table)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_SOONEST_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(SYNC_EVERY_S - _SOONEST_S):
                    await self._proxy.news_wanted.wait()
            await self.sync()

    async def sync(self, *, leaving: bool = False) -> None:
        """Send one report and take in the answer. Usage is kept until the server has had it."""
        self._proxy.news_wanted.clear()
        await self._cut_usage(force=leaving)
        report = self._report(leaving)
        asked_at = self._reported_at
        reply: GatewayReply | None = None
        try:
            reply = checked_reply(await self._caller.call(report))
        except (BurstlaneError, OSError, ValueError) as error:
            if self.problem is None:
                cause = str(error) or "The server does not answer."
                log.warning("%s Serving on from the last routes, if there are any.", cause)
            self.problem = error
        self._proxy.hear(reply, asked_at)
        if reply is None:
            return
        if self.problem:
            log.info("The server answers again.")
        self.problem = None
        del self._unsent[: len(report["usage"])]
        for usage in report["usage"]:
            await asyncio.to_thread(self._cache.forget_usage, usage)
        if reply["table"]:
            await asyncio.to_thread(self._cache.save_table, reply["table"])

    async def _cut_usage(self, *, force: bool) -> None:
        """Close a batch of usage if one is due, and save it to disk until it has been sent."""
        backed_up = len(self._unsent) >= MAX_USAGE_PER_REPORT
        every_s = _USAGE_EVERY_IN_OUTAGE_S if backed_up else _USAGE_EVERY_S
        due = force or time.monotonic() - self._cut_at >= every_s
        if due and (usage := self._proxy.usage.cut(time.time())):
            self._cut_at = time.monotonic()
            self._unsent.append(usage)
            await asyncio.to_thread(self._cache.save_usage, usage)

    def _report(self, leaving: bool) -> GatewayReport:
        """Return the load since the last report, with the oldest batches of unsent usage."""
        now, proxy = time.monotonic(), self._proxy
        seconds, self._reported_at = now - self._reported_at, now
        return GatewayReport(
            gateway=self._id,
            url=self._url,
            country=self._location.country,
            pool=self._location.pool,
            embedded=self._location.embedded,
            table=proxy.version,
            seconds=seconds,
            loads={
                service.id: service.take_load(now)
                for service in (*proxy.retired, *proxy.services.values())
            },
            usage=self._unsent[:MAX_USAGE_PER_REPORT],
            leaving=leaving,
        )


class _Caller:
    """Makes the blocking call on a thread that can be left behind if the server has frozen."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._spare_threads = threading.BoundedSemaphore(_MAX_HUNG_CALLS)
        self._jobs: SimpleQueue[tuple[GatewayReport, Future[object]] | None] | None = None

    async def call(self, report: GatewayReport) -> object:
        """Return the server's answer. After a timeout, the next call gets a new thread."""
        if self._jobs is None:
            if not self._spare_threads.acquire(blocking=False):
                raise TimeoutError
            self._jobs = SimpleQueue()
            threading.Thread(target=self._work, args=(self._jobs,), daemon=True).start()
        answer: Future[object] = Future()
        self._jobs.put((report, answer))
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                return await asyncio.wrap_future(answer)
        except (TimeoutError, asyncio.CancelledError):
            self._jobs.put(None)
            self._jobs = None
            raise

    def _work(self, jobs: "SimpleQueue[tuple[GatewayReport, Future[object]] | None]") -> None:
        while job := jobs.get():
            report, answer = job
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(self._call(report))
                except Exception as error:
                    answer.set_exception(error)
        self._spare_threads.release()
