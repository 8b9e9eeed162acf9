"""The checkpoint library asks at a socket for the job's files to be stored.

The library sends `keep` and a newline when it saves, and commits its checkpoint only after the
answer `ok`. Any other line says why the files could not be stored. So a job's files are never older
than the checkpoint that it resumes from.
"""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

SOCKET_VARIABLE = "BURSTLANE_FILES_SOCKET"
_MAX_WAITING = 1024


@dataclass(frozen=True)
class CaptureRequest:
    """Stands for one save of the library that waits for a snapshot."""

    connection: socket.socket
    at: float

    def answer(self, problem: str | None) -> None:
        """Tell the library that the files are stored, or why they are not."""
        line = " ".join((problem or "ok").split())
        with suppress(OSError), self.connection:
            self.connection.sendall(f"{line}\n".encode(errors="replace"))
            # Closing with its request unread would reset the connection, and lose the answer.
            self.connection.settimeout(1)
            self.connection.recv(64)


def listen(path: Path, on_request: Callable[[CaptureRequest], None]) -> None:
    """Accept requests in the background, and pass each to `on_request`."""
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen(_MAX_WAITING)

    def accept() -> None:
        while True:
            try:
                on_request(CaptureRequest(listener.accept()[0], time.time()))
            except OSError:  # It is out of descriptors, until some requests are answered.
                time.sleep(0.1)

    threading.Thread(target=accept, daemon=True).start()
