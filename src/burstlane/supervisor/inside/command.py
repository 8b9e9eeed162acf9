"""This module runs one command for `exec`, and joins its streams to a tunnel."""

import fcntl
import os
import select
import shlex
import signal
import struct
import subprocess
import termios
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from burstlane.model.wire.inside import CommandRequest
from burstlane.supervisor.inside.activity import Activity
from burstlane.supervisor.inside.streams import Streams
from burstlane.supervisor.preparation.commands import SPARE_BASH
from burstlane.supervisor.processes import SIDECAR_VARIABLE
from burstlane.system.frames import CHUNK_BYTES, Frame, FramedSocket, FrameKind

# Starts a script as the task's own are started, with these variables added.
StartAttached = Callable[[str, dict[str, str], Streams], subprocess.Popen[bytes]]

# It is no login shell, since a profile would replace the job's PATH.
_SHELL = f'command -v bash >/dev/null && exec bash; eval exec "${{{SPARE_BASH}:-sh}}"'
_LOOK_EVERY_MS = 1000
# No pipe holds more. What comes after it is from a process that the command has left behind.
_LEFT_IN_A_PIPE_BYTES = 2**20


class AttachedCommand:
    """A command that a person has started in the member, with pipes or a terminal."""

    def __init__(self, request: CommandRequest, start: StartAttached, activity: Activity) -> None:
        self._activity, self._terminal = activity, request["terminal"]
        # As a sidecar it holds up no stop, and it ends with the attempt.
        variables = {SIDECAR_VARIABLE: "exec"}
        with ExitStack() as theirs, ExitStack() as ours:
            if terminal := self._terminal:
                self._input, other_side = os.openpty()
                self._outputs = {os.dup(self._input): FrameKind.DATA}
                streams = Streams(other_side, other_side, other_side, is_terminal=True)
                variables["TERM"] = terminal["kind"]
                self._resize(terminal["rows"], terminal["columns"])
            else:
                (stdin, self._input), (output, stdout), (errors, stderr) = (
                    os.pipe() for _ in range(3)
                )
                self._outputs = {output: FrameKind.DATA, errors: FrameKind.ERRORS}
                streams = Streams(stdin, stdout, stderr)
            for descriptor in set(streams[:3]):
                theirs.callback(os.close, descriptor)
            for descriptor in (self._input, *self._outputs):
                ours.callback(os.close, descriptor)
            self._child = start(shlex.join(request["command"]) or _SHELL, variables, streams)
            ours.pop_all()
        self._done = threading.Event()

    def take_input(self, tunnel: FramedSocket) -> None:
        """Pass the person's input on until the tunnel closes."""
        os.set_blocking(self._input, False)
        with ExitStack() as still_open, suppress(OSError, ValueError, TypeError, struct.error):
            still_open.callback(os.close, self._input)
            is_open = True
            while True:
                frame = tunnel.receive()
                if frame.kind == FrameKind.DATA and is_open:
                    self._activity.note()
                    self._write(frame.payload, tunnel)
                elif frame.kind == FrameKind.RESIZE and self._terminal:
                    self._resize(*frame.value)
                elif frame.kind == FrameKind.END and self._terminal:
                    self._write(termios.tcgetattr(self._input)[6][termios.VEOF], tunnel)
                elif frame.kind == FrameKind.END:
                    still_open.close()
                    is_open = False

    def send_output(self, tunnel: FramedSocket) -> int:
        """Pass on what the command prints, and return its exit code."""
        exited, tell_exit = os.pipe()

        def wait() -> None:
            self._child.wait()
            os.close(tell_exit)

        threading.Thread(target=wait, daemon=True).start()
        waiting = select.poll()
        for descriptor in (exited, *self._outputs):
            waiting.register(descriptor, select.POLLIN)
        try:
            while self._child.returncode is None:
                if tunnel.closed.is_set():
                    raise ConnectionError("the connection was closed")
                for descriptor, _ in waiting.poll(_LOOK_EVERY_MS):
                    if descriptor != exited and self._pass_on(descriptor, tunnel) is None:
                        waiting.unregister(descriptor)
            for descriptor in self._outputs:
                os.set_blocking(descriptor, False)
                left = _LEFT_IN_A_PIPE_BYTES
                while left > 0 and (size := self._pass_on(descriptor, tunnel)):
                    left -= size
        finally:
            self._done.set()
            for descriptor in (exited, *self._outputs):
                os.close(descriptor)
        code = self._child.returncode
        return 128 - code if code < 0 else code

    def hang_up(self) -> None:
        """Tell a command that still runs that its person has gone."""
        if self._child.returncode is None:
            with suppress(OSError):
                os.killpg(self._child.pid, signal.SIGHUP)

    def _pass_on(self, descriptor: int, tunnel: FramedSocket) -> int | None:
        """Send what one output has, and return its size, or None if the output has ended."""
        try:
            data = os.read(descriptor, CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # This is how a terminal ends.
            return None
        if data:
            self._activity.note()
            tunnel.send(Frame(self._outputs[descriptor], data))
        return len(data) or None

    def _write(self, data: bytes, tunnel: FramedSocket) -> None:
        """Give the command some input. What it will never read is dropped."""
        waiting, rest = select.poll(), memoryview(data)
        waiting.register(self._input, select.POLLOUT)
        while rest and not (self._done.is_set() or tunnel.closed.is_set()):
            try:
                rest = rest[os.write(self._input, rest) :]
            except BlockingIOError:
                waiting.poll(_LOOK_EVERY_MS)
            except OSError:
                return

    def _resize(self, rows: int, columns: int) -> None:
        fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
