"""Runs the gateway's own health checks, so that it follows replicas while the server is away."""

import asyncio
from contextlib import suppress
from time import monotonic

import httptools

from burstlane.gateway.addresses import Address, quoted
from burstlane.gateway.backends import Backend
from burstlane.gateway.services import Service
from burstlane.model.wire.readings import MAX_METRICS_BYTES

_HEALTHY_EVERY_S, _DOUBTFUL_EVERY_S, _SCRAPE_EVERY_S = 5.0, 0.5, 5.0
_TIMEOUT_S = 5.0
_STRIKES = 3
_SILENT = "its health check failed: timed out"


class Prober:
    """Keeps at most one health check running for each replica."""

    def __init__(self) -> None:
        self._running: dict[Backend, asyncio.Task[None]] = {}

    def start_due(self, services: list[Service]) -> None:
        now = monotonic()
        for service in services:
            for backend in service.backends.values():
                due = now >= backend.probe_at and backend not in self._running
                if due and not backend.leaving:
                    self._running[backend] = asyncio.create_task(self._probe(service, backend))

    async def _probe(self, service: Service, backend: Backend) -> None:
        """Check one replica's health, read its metrics if they are due, and set the next check."""
        try:
            had_requests = backend.has_requests
            problem = await _problem(backend, service.health)
            backend.reached |= not problem
            # A server that takes one request at a time answers nothing else meanwhile.
            is_called = had_requests or backend.has_requests
            is_busy = problem == _SILENT and is_called and backend.reached
            service.set_stalled(backend, is_busy)
            if is_busy:
                return
            backend.strikes = backend.strikes + 1 if problem else 0
            # An update must hear of a new replica that is out of reach before it counts as stable.
            if not problem or backend.strikes >= _STRIKES or not backend.reached:
                service.set_health(backend, not problem, problem)
            if backend.metrics and not problem and monotonic() >= backend.scrape_at:
                backend.scrape_at = monotonic() + _SCRAPE_EVERY_S
                await _scrape(backend, Address(backend.metrics))
        finally:
            is_doubtful = backend.strikes or backend.stalled or not backend.healthy
            backend.probe_at = monotonic() + (
                _DOUBTFUL_EVERY_S if is_doubtful else _HEALTHY_EVERY_S
            )
            del self._running[backend]


async def _problem(backend: Backend, health: str | None) -> str:
    """Return what is wrong with the replica, or an empty string if it is healthy."""
    path = backend.base_path + b"/" + quoted(health).lstrip(b"/") if health else None
    try:
        status, _ = await _get(backend.address, path)
    except TimeoutError:
        return _SILENT
    except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
        return f"its health check failed: {error}"
    return "" if path is None or 200 <= status < 400 else f"{health} answers {status}"


async def _scrape(backend: Backend, address: Address) -> None:
    """Read the replica's own metrics for the next report. A failure is ignored."""
    with suppress(OSError, httptools.HttpParserError, httptools.HttpParserUpgrade):
        status, body = await _get(address, (address.path or b"/") + address.query)
        if status == 200:
            backend.reading = backend.reader.read(body.decode(errors="replace"))


class _Page:
    """Collects a reply's body from the parser."""

    def __init__(self) -> None:
        self.body = bytearray()
        self.complete = False

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.complete = True


async def _get(to: Address, path: bytes | None) -> tuple[int, bytes]:
    """Return the status and body of a GET. Without a path, only connect."""
    page, size = _Page(), 0
    parser = httptools.HttpResponseParser(page)
    async with asyncio.timeout(_TIMEOUT_S):
        reader, writer = await to.open(asyncio.open_connection)
        try:
            if path is not None:
                head = b"GET %b HTTP/1.1\r\nHost: %b\r\nConnection: close\r\n\r\n"
                writer.write(head % (path, to.host_header))
                while not page.complete and (data := await reader.read(65_536)):
                    if (size := size + len(data)) > MAX_METRICS_BYTES:
                        return parser.get_status_code(), b""
                    parser.feed_data(data)
        finally:
            writer.close()
    return parser.get_status_code(), bytes(page.body)
