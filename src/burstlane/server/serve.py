"""This module runs the server in the current process."""

import asyncio
import fcntl
import signal
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from burstlane.db.location import locate
from burstlane.model.app_folder import AppFolder
from burstlane.model.errors import BurstlaneError
from burstlane.operations.config_file import read_config
from burstlane.operations.logs import start_logging
from burstlane.server.addresses import ListenFlags, listen, with_own_certificate
from burstlane.server.app import create_app
from burstlane.server.connection_limits import ConnectionLimiter, allow_more_open_files
from burstlane.server.connections import (
    GradualServer,
    behind_tls,
    impatient_protocol,
    listener_settings,
)
from burstlane.server.health import HealthMiddleware
from burstlane.server.installation import Installation
from burstlane.server.node_listener import NodeListener
from burstlane.server.schedule_keeper import ScheduleKeeper
from burstlane.system.garbage import collect_as_usual


def serve(
    home: AppFolder,
    config_file: Path | None,
    listening: ListenFlags,
    on_ready: Callable[[str], None],
) -> None:
    """Serve until SIGTERM, SIGINT or `burstlane down`. Running work is left running."""
    start_logging("warning")
    allow_more_open_files()
    collect_as_usual()
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    with home.lock.open("a+") as lock:
        _hold(lock, home, alone=isinstance(locate(home), Path))
        if listening.tls_auto:
            config = read_config(config_file)
            urls = [section.url for section in (config.server, config.oidc) if section]
            listening = with_own_certificate(listening, home.path / "tls", urls)
        listener, address = listen(listening)

        def shut_down(*_: object) -> None:
            server.should_exit = True

        installation = Installation(home, address, config_file, shut_down)
        app = create_app(installation)
        limiter = ConnectionLimiter(lambda: installation.fleet.config.limits.connections)
        protocol = impatient_protocol(
            lambda: installation.fleet.config.limits.stall_timeout, limiter
        )
        node_listener = NodeListener(app, protocol, installation.node_socket)
        if listening.tls_cert:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(listening.tls_cert, listening.tls_key)
            protocol = behind_tls(protocol, limiter, context)
        settings = listener_settings(
            HealthMiddleware(app, installation),
            protocol,
            # uvloop reads from a paused connection, and so would lose a handshake's first message.
            loop="asyncio" if listening.tls_cert else "auto",
        )
        server = GradualServer(settings)
        # Uvicorn raises the signal again when it is done, which would skip handing over the lead.
        signal.signal(signal.SIGTERM, shut_down)
        installation.start()
        schedules = ScheduleKeeper(installation)
        schedules.start()
        try:
            on_ready(installation.url)
            with asyncio.Runner(loop_factory=settings.get_loop_factory()) as runner:
                runner.run(node_listener.serve_beside(server, listener))
        finally:
            schedules.stop()
            installation.stop()


def _hold(lock: IO[str], home: AppFolder, *, alone: bool) -> None:
    """Take the folder's lock: exclusively if `alone`, and shared for servers on PostgreSQL."""
    # A server that has just been killed, or a command that is only looking, lets go in a moment.
    for _ in range(20):
        try:
            fcntl.flock(lock, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.05)
        else:
            return home.address.unlink(missing_ok=True) if alone else None
    raise BurstlaneError(f"A server is already running in {home.path}. Run `burstlane down` first.")
