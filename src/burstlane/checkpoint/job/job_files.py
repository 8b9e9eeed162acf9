"""A save asks the supervisor to store the job's files, so that they are never older than it."""

from __future__ import annotations

import os
import socket

from burstlane.checkpoint.errors import CheckpointError


class KeepRequest:
    """Asks the supervisor to store this node's folders. Outside a job it does nothing.

    The request is made while the job stands still, and the answer is awaited in the background.
    """

    def __init__(self) -> None:
        self._connection: socket.socket | None = None
        self._failure: str | None = None
        if path := os.environ.get("BURSTLANE_FILES_SOCKET"):
            self._connection = socket.socket(socket.AF_UNIX)
            try:
                self._connection.connect(path)
                self._connection.sendall(b"keep\n")
            except OSError as error:
                self._failure = f"the supervisor can't be reached at {path} ({error})"

    def wait(self) -> None:
        """Return once the files are stored, or raise why they are not."""
        if self._connection is None:
            return
        if self._failure is None:
            with self._connection.makefile(errors="replace") as replies:
                answer = replies.readline().strip()
            if answer == "ok":
                return
            self._failure = answer or "the supervisor has ended"
        raise CheckpointError(f"The job's files could not be stored with it: {self._failure}.")

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
