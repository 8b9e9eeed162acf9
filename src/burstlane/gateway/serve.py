"""Runs a gateway: it listens, syncs with the server, and leaves without cutting a reply."""

import asyncio
import logging
import signal
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass

from burstlane.gateway.cache import Cache
from burstlane.gateway.health_checks import Prober
from burstlane.gateway.proxy import MAX_CLIENTS, Proxy
from burstlane.gateway.server_sync import Call, GatewayLocation, Syncer
from burstlane.system.garbage import collect_as_usual
from burstlane.system.open_files import allow_open_files

_CHECK_EVERY_S = 0.25
_SPARE_FILES = 200

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class GatewaySettings:
    """What the operator has chosen for a gateway."""

    url: str
    place: GatewayLocation
    tls: ssl.SSLContext | None = None
    domain: str | None = None
    grace_s: float = 60.0


class Gateway:
    """A whole gateway. Make it inside the event loop, call `start`, and then `run`."""

    def __init__(
        self, listener: socket.socket, settings: GatewaySettings, call: Call, cache: Cache
    ):
        self.proxy = Proxy(secure=settings.url.startswith("https:"), domain=settings.domain)
        self.syncer = Syncer(self.proxy, call, cache, settings.place, settings.url)
        self._listener, self._settings = listener, settings
        self._stopping = asyncio.Event()
        self._leave_by = 0.0

    async def start(self) -> None:
        # With saved routes, a server that has frozen must not delay the first request.
        if self.proxy.version is None:
            await self.syncer.sync()
        self.proxy.news_wanted.set()
        self._server = await asyncio.get_running_loop().create_server(
            self.proxy.connection, sock=self._listener, ssl=self._settings.tls, backlog=4096
        )

    def stop(self) -> None:
        """Make `run` return once requests have finished or the grace period is over.

        A second call ends the grace period at once.
        """
        grace_s = 0.0 if self._stopping.is_set() else self._settings.grace_s
        self._leave_by = time.monotonic() + grace_s
        self._stopping.set()

    async def run(self, watch: Callable[["Gateway"], None] | None = None) -> None:
        """Serve until `stop` is called, then drain and send the server a last report."""
        async with asyncio.TaskGroup() as group:
            chores = [group.create_task(chore) for chore in (self.syncer.run(), self._check(watch))]
            await self._stopping.wait()
            await self._drain()
            for chore in chores:
                chore.cancel()
        await self.syncer.sync(leaving=True)

    async def _check(self, watch: Callable[["Gateway"], None] | None) -> None:
        """Enforce time limits, start health checks and call `watch`, several times a second."""
        prober = Prober()
        while True:
            try:
                self.proxy.check()
            except Exception as error:  # A fault over one request must not cut all the others.
                problem = {"message": "Checking the time limits failed.", "exception": error}
                asyncio.get_running_loop().call_exception_handler(problem)
            prober.start_due(list(self.proxy.services.values()))
            if watch and not self._stopping.is_set():
                watch(self)
            await asyncio.sleep(_CHECK_EVERY_S)

    async def _drain(self) -> None:
        """Stop listening, wait for the open requests, and cut off those that take too long."""
        self.proxy.leaving = True
        self._server.close()
        clients = self.proxy.clients
        for client in [client for client in clients if not client.exchange]:
            client.close()
        while time.monotonic() < self._leave_by:
            if not any(
                client.exchange or client.transport.get_write_buffer_size() for client in clients
            ):
                break
            await asyncio.sleep(0.05)
        if cut := sum(bool(client.exchange) for client in clients):
            log.warning("Cutting off %d requests that did not finish in time.", cut)
        for client in list(clients):
            (client.reset if client.exchange else client.transport.abort)()
        for service in self.proxy.services.values():
            for backend in service.backends.values():
                backend.close_idle()
        await asyncio.sleep(0)


def serve(
    listener: socket.socket,
    settings: GatewaySettings,
    call: Call,
    cache: Cache,
    started: Callable[[Gateway], None],
    watch: Callable[[Gateway], None] | None = None,
) -> None:
    """Run a gateway as this process's only job, until SIGTERM or SIGINT."""

    async def main() -> None:
        gateway = Gateway(listener, settings, call, cache)
        gateway.proxy.max_clients = _client_capacity()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, gateway.stop)
        await gateway.start()
        started(gateway)
        collect_as_usual()
        await gateway.run(watch)

    with asyncio.Runner(loop_factory=_new_loop) as runner:
        runner.run(main())


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def _client_capacity() -> int:
    """Raise the limit on open files if possible, and return how many clients it allows.

    A request takes two files: the client's connection and the replica's.
    """
    files = allow_open_files(2 * MAX_CLIENTS + _SPARE_FILES)
    return max((files - _SPARE_FILES) // 2, 10)
