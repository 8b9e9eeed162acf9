"""The server keeps one SSH connection to each direct node, and reopens it whenever it drops."""

import hashlib
import logging
import secrets
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from burstlane.direct import layout
from burstlane.direct.boot_log import BootLog
from burstlane.direct.ssh import GREETING, private_folder, ssh_command
from burstlane.model.errors import BurstlaneError
from burstlane.model.wire.gateway import Destination

_RETRY_S = 1
# A booting machine answers with its image's own host key until its user data has run. Each such
# handshake takes its CPU from the boot, so the slower it is, the longer it is left alone.
_WRONG_KEY, _PAUSE_PER_HANDSHAKE_S, _LONGEST_PAUSE_S = "Host key verification failed", 5, 5
_FORWARD_WITHIN_S = 60

log = logging.getLogger(__name__)


def agent_socket(node: str) -> Path:
    """Return the socket on this machine that leads to the node's agent while its link is up."""
    return private_folder() / hashlib.sha256(node.encode()).hexdigest()[:16] / "agent"


class HomeSocket:
    """Opens the socket at which the server takes nodes' calls, when the first link needs it.

    So a server with no direct node makes no private folder, and leaves none behind if it is killed.
    """

    def __init__(self) -> None:
        # The server waits on this for the listening socket, and cancels it when it shuts down.
        self.listener: Future[socket.socket] = Future()
        self._path: Path | None = None
        self._lock = threading.Lock()

    def open(self) -> Path:
        """Listen, unless that has been done, and return the path."""
        with self._lock:
            return self._listen()

    def _listen(self) -> Path:
        if self._path is None:
            path = private_folder() / f"home-{secrets.token_hex(4)}"
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(path))
            listener.listen()
            self._path = path
            if self.listener.set_running_or_notify_cancel():
                self.listener.set_result(listener)
            else:
                listener.close()
        return self._path


class SshLink:
    """Carries the node's calls to `home_socket`, our calls to its agent, and its log to us.

    `locate` is called before each try. It raises BurstlaneError while the node has no address.
    """

    def __init__(
        self, node: str, locate: Callable[[], Destination], home_socket: Path, boot_log: BootLog
    ) -> None:
        self._node, self._locate, self._home_socket = node, locate, home_socket
        self._boot_log = boot_log
        self._folder = agent_socket(node).parent
        self._closed = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self.up = self.was_up = False
        self.problem = "no connection has been tried"
        self._thread = threading.Thread(target=self._keep_open, name=f"link {node}", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if process := self._process:
            process.terminate()

    def _keep_open(self) -> None:
        """Connect again and again until the link is closed, and note why each try ended."""
        while not self._closed.is_set():
            began = time.monotonic()
            try:
                problem = self._hold_connection()
            except (BurstlaneError, OSError, subprocess.SubprocessError) as error:
                problem = str(error)
            if self._closed.is_set():
                break
            if self.up:
                log.warning("The link to node %s is down: %s", self._node, problem)
            if problem != self.problem:
                self._boot_log.note(f"SSH: {problem}")
            self.up, self.problem = False, problem
            handshake_s = time.monotonic() - began if _WRONG_KEY in problem else 0
            pause_s = min(handshake_s * _PAUSE_PER_HANDSHAKE_S, _LONGEST_PAUSE_S)
            self._closed.wait(max(pause_s, _RETRY_S))
        self.up = False

    def _hold_connection(self) -> str:
        """Connect, and return why the connection ended."""
        control = self._folder / "control"
        command = ssh_command(self._folder, self._locate(), "-M", "-S", str(control))
        errors = self._folder / "errors"
        try:
            # Its input is a pipe that we never write to, so that it ends with this process.
            with (
                errors.open("wb") as stderr,
                subprocess.Popen(
                    [*command, f"exec sh {layout.NODE_SCRIPT} link"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    start_new_session=True,
                ) as process,
            ):
                self._process = process
                try:
                    self._follow(process, control)
                finally:
                    process.terminate()
            said = errors.read_text(errors="replace").strip().splitlines()
            return said[-1][:300] if said else "the connection timed out or was closed"
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _follow(self, process: subprocess.Popen[bytes], control: Path) -> None:
        """Wait for the node's greeting, forward the sockets, and copy its log until the end."""
        assert process.stdout is not None
        # A shell's start-up files may print something before the greeting.
        if self._closed.is_set() or GREETING not in process.stdout:
            return
        # Only now: the node's command has ended any dead connection that still held the port.
        self._forward(control)
        self.up = self.was_up = True
        self._boot_log.copy_from(process.stdout)

    def _forward(self, control: Path) -> None:
        words = ["ssh", "-F", "none", "-S", str(control), "-O", "forward"]
        words += ["-R", f"127.0.0.1:{layout.HOME_PORT}:{self._home_socket}"]
        words += ["-L", f"{agent_socket(self._node)}:{layout.AGENT_SOCKET}", "node"]
        done = subprocess.run(
            words, capture_output=True, errors="replace", timeout=_FORWARD_WITHIN_S
        )
        if done.returncode:
            raise BurstlaneError(" ".join(done.stderr.split())[-300:])
