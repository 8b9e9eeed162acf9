"""`exec --ssh` is an SSH server on this machine, whose sessions and forwards run in an attempt.

So an editor's remote mode needs no sshd in the image. It talks only to the `ssh` that started it,
through standard input and output, and the API has checked the user. So it asks for no key.
"""

import logging
import os
import re
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import paramiko
from paramiko import common

from burstlane.client import BurstlaneError
from burstlane.client._inside import Entrance, carry
from burstlane.model.wire.inside import CommandRequest, PortRequest, Terminal
from burstlane.system.frames import CHUNK_BYTES, Frame, FramedSocket, FrameKind

_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CUT_SHORT = 255
_SCRIPT = 'command -v bash >/dev/null && exec bash -c "$0"; eval "$0"'
_SFTP = """
for folder in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
    [ -x $folder/sftp-server ] && exec $folder/sftp-server
done
echo "The attempt has no sftp-server. Use rsync, or scp -O." >&2
exit 127
"""


def serve_ssh(entrance: Entrance) -> None:
    """Serve one SSH connection on standard input and output, until it ends."""
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    ours, theirs = socket.socketpair()

    def copy_input() -> None:
        with suppress(OSError):
            while data := os.read(0, CHUNK_BYTES):
                ours.sendall(data)
        ours.shutdown(socket.SHUT_WR)

    transport, server = paramiko.Transport(theirs), _AttemptServer(entrance)
    transport.add_server_key(paramiko.ECDSAKey.generate())
    transport.start_server(threading.Event(), server)
    threading.Thread(target=copy_input, daemon=True).start()
    threading.Thread(target=server.accept_channels, args=[transport], daemon=True).start()
    with suppress(OSError), os.fdopen(1, "wb", closefd=False) as output:
        while data := ours.recv(CHUNK_BYTES):
            output.write(data)
            output.flush()


class _AttemptServer(paramiko.ServerInterface):
    """Opens a tunnel for each SSH channel."""

    def __init__(self, entrance: Entrance) -> None:
        self._entrance = entrance
        # All of these are by the channel's number.
        self._terminals: dict[int, Terminal] = {}
        self._commands: dict[int, FramedSocket] = {}
        self._forwards: dict[int, FramedSocket] = {}
        # Paramiko closes a channel that nothing refers to.
        self._sessions: set[paramiko.Channel] = set()

    def accept_channels(self, transport: paramiko.Transport) -> None:
        while channel := transport.accept(None):
            if tunnel := self._forwards.pop(channel.get_id(), None):
                threading.Thread(target=_forward, args=[channel, tunnel], daemon=True).start()
            else:
                self._sessions = {channel, *(other for other in self._sessions if not other.closed)}

    def get_allowed_auths(self, username: str) -> str:
        return "none"

    def check_auth_none(self, username: str) -> int:
        return common.AUTH_SUCCESSFUL

    def check_channel_request(self, kind: str, chanid: int) -> int:
        return (
            common.OPEN_SUCCEEDED if kind == "session" else common.OPEN_FAILED_UNKNOWN_CHANNEL_TYPE
        )

    def check_channel_direct_tcpip_request(
        self, chanid: int, origin: tuple[str, int], destination: tuple[str, int]
    ) -> int:
        if destination[0] not in _LOOPBACK:
            return common.OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
        try:
            self._forwards[chanid] = self._entrance.open(PortRequest(port=destination[1]))
        except BurstlaneError:
            return common.OPEN_FAILED_CONNECT_FAILED
        return common.OPEN_SUCCEEDED

    def check_channel_pty_request(
        self, channel: paramiko.Channel, term: bytes, width: int, height: int, *_: object
    ) -> bool:
        kind = term.decode() if re.fullmatch(rb"[\w.+-]{1,100}", term) else "xterm"
        self._terminals[channel.get_id()] = Terminal(kind=kind, rows=height, columns=width)
        return True

    def check_channel_window_change_request(
        self, channel: paramiko.Channel, width: int, height: int, *_: object
    ) -> bool:
        if tunnel := self._commands.get(channel.get_id()):
            with suppress(OSError):
                tunnel.send(Frame.of(FrameKind.RESIZE, (height, width)))
        return True

    def check_channel_shell_request(self, channel: paramiko.Channel) -> bool:
        return self._start(channel, [])

    def check_channel_exec_request(self, channel: paramiko.Channel, command: bytes) -> bool:
        return self._start(channel, ["sh", "-c", _SCRIPT, command.decode(errors="replace")])

    def check_channel_subsystem_request(self, channel: paramiko.Channel, name: str) -> bool:
        return name == "sftp" and self._start(channel, ["sh", "-c", _SFTP])

    def _start(self, channel: paramiko.Channel, command: list[str]) -> bool:
        request = CommandRequest(
            command=command, terminal=self._terminals.pop(channel.get_id(), None)
        )
        threading.Thread(target=self._run, args=[channel, request], daemon=True).start()
        return True

    def _run(self, channel: paramiko.Channel, request: CommandRequest) -> None:
        outputs: dict[int, Callable[[bytes], object]] = {
            FrameKind.DATA: channel.sendall,
            FrameKind.ERRORS: channel.sendall_stderr,
        }
        with suppress(OSError, EOFError), channel:
            try:
                self._commands[channel.get_id()] = tunnel = self._entrance.open(request)
                code = carry(tunnel, partial(_read, channel, tunnel), outputs)
            except BurstlaneError as error:
                channel.sendall_stderr(f"burstlane: {error}\r\n".encode())
                code = _CUT_SHORT
            finally:
                self._commands.pop(channel.get_id(), None)
            channel.send_exit_status(code)


def _forward(channel: paramiko.Channel, tunnel: FramedSocket) -> None:
    outputs: dict[int, Callable[[bytes], object]] = {
        FrameKind.DATA: channel.sendall,
        FrameKind.END: lambda _: channel.shutdown_write(),
    }
    with suppress(OSError, EOFError, BurstlaneError), channel:
        carry(tunnel, partial(_read, channel, tunnel), outputs)


def _read(channel: paramiko.Channel, tunnel: FramedSocket) -> bytes:
    """Return the channel's next data. Once it has none, its closing hangs up the tunnel."""

    def hang_up() -> None:
        channel.status_event.wait()  # Paramiko sets this when a channel closes.
        tunnel.close()

    if not (data := channel.recv(CHUNK_BYTES)):
        threading.Thread(target=hang_up, daemon=True).start()
    return data
