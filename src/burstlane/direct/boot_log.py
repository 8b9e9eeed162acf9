"""The server keeps a copy of a direct node's log, in case the node fails to start."""

import time
from contextlib import suppress
from pathlib import Path
from typing import IO

MAX_BYTES = 1_000_000
MAX_KEPT = 100
_MAX_LINE_BYTES = 10_000


class BootLog:
    """Writes one node's log at home. It never raises: a full disk must not cost a link."""

    def __init__(self, folder: Path, node: str) -> None:
        self.path = folder / f"{node}.log"

    def note(self, message: str) -> None:
        """Add a line of the server's own."""
        self._append(f"{time.strftime('%FT%TZ', time.gmtime())} home: {message}\n".encode())

    def copy_from(self, stream: IO[bytes]) -> None:
        """Add what the node writes, until the stream ends."""
        while line := stream.readline(_MAX_LINE_BYTES):
            self._append(line)

    def keep(self, console: str) -> None:
        """Add the cloud's serial log, and delete the oldest logs beyond the limit."""
        if console:
            self.note(f"the cloud's serial log ends with:\n{console[-MAX_BYTES // 10 :]}")
        with suppress(OSError):
            logs = sorted(self.path.parent.glob("*.log"), key=lambda log: log.stat().st_mtime)
            for old in logs[:-MAX_KEPT]:
                old.unlink()

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _append(self, data: bytes) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            with self.path.open("ab") as file:
                if file.tell() < MAX_BYTES:
                    file.write(data)
