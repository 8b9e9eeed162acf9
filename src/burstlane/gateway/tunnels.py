"""Reaches a replica on a direct node through SSH.

The gateway has its own SSH connection, so that the replica goes on serving while the server is
away.
"""

import asyncio
import secrets
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from socket import AF_UNIX, socket
from typing import TypeVar

from burstlane.direct.ssh import GREETING, private_folder, ssh_command
from burstlane.gateway.addresses import Address
from burstlane.model.wire.gateway import Destination

T = TypeVar("T")

# Health checks come much more often, so one that is unused for this long has left the table.
_UNUSED_S = 120
_RETRY_S = 1


class TunnelAddress(Address):
    """A replica's port on its node's loopback. The tunnel is opened at its first use."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.destination: Destination | None = None
        self._tunnel: asyncio.Task[None] | None = None
        # This gives the path of the tunnel's socket, or the reason why there is none.
        self._socket: asyncio.Future[Path | str] | None = None
        self._used_at = 0.0

    async def open(self, connect: Callable[..., Awaitable[T]]) -> T:
        """Call `connect` with a socket that leads through the tunnel, opening that if need be."""
        loop = asyncio.get_running_loop()
        self._used_at = loop.time()
        if self.destination is None:
            raise OSError("the server has yet to say where its node is")
        if self._tunnel is None or self._socket is None or self._tunnel.done():
            self._socket = loop.create_future()
            self._tunnel = loop.create_task(self._hold(self.destination, self._socket))
        # A caller that gives up must not end the connection that the next one waits for.
        path = await asyncio.shield(self._socket)
        if isinstance(path, str):
            raise OSError(f"SSH to its node failed: {path}")
        connection = socket(AF_UNIX)
        try:
            connection.setblocking(False)
            await loop.sock_connect(connection, str(path))
        except BaseException:
            connection.close()
            raise
        return await connect(sock=connection)

    async def _hold(self, destination: Destination, ready: "asyncio.Future[Path | str]") -> None:
        """Run SSH for as long as it is used. `ready` gets its socket's path, or why it failed."""
        folder, problem = private_folder() / secrets.token_hex(8), "the node closed the connection"
        path, pipe = folder / "replica", asyncio.subprocess.PIPE
        try:
            command = ssh_command(folder, destination, "-L", f"{path}:127.0.0.1:{self.port}")
            with (folder / "errors").open("wb") as errors:
                ssh = await asyncio.create_subprocess_exec(
                    *command, stdin=pipe, stdout=pipe, stderr=errors, start_new_session=True
                )
            assert ssh.stdin is not None and ssh.stdout is not None
            try:
                async for line in ssh.stdout:
                    if line == GREETING:
                        ready.set_result(path)
                        await self._until_ended_or_unused(ssh)
                        return
                await ssh.wait()
                problem = " ".join((folder / "errors").read_text().split())[-300:] or problem
            finally:
                ssh.stdin.close()  # It ends once the requests that are under way have.
        except (OSError, ValueError) as error:
            problem = str(error)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            if not ready.done():
                ready.set_result(problem)
        await asyncio.sleep(_RETRY_S)

    async def _until_ended_or_unused(self, ssh: asyncio.subprocess.Process) -> None:
        loop = asyncio.get_running_loop()
        while ssh.returncode is None and loop.time() - self._used_at < _UNUSED_S:
            with suppress(TimeoutError):
                await asyncio.wait_for(ssh.wait(), _UNUSED_S)
