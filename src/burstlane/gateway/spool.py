"""A large body that can't be passed on yet waits in a file with no name, and not in memory."""

import os
import tempfile

MAX_SPOOLED_BYTES = 2_000_000_000
_BLOCK_BYTES = 262_144


class SpoolSpace:
    """Counts what all of a gateway's spools hold."""

    def __init__(self) -> None:
        self.used = 0


class Spool:
    """Holds the start of one request's body, and knows how much of it a replica has been sent."""

    def __init__(self, space: SpoolSpace) -> None:
        self._space, self._file = space, tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._size = self._sent = 0

    @property
    def has_unsent(self) -> bool:
        return self._sent < self._size

    def add(self, data: bytes) -> bool:
        """Keep the data, and return whether there was room. Raises OSError if the disk fails."""
        if self._space.used + len(data) > MAX_SPOOLED_BYTES:
            return False
        if os.pwrite(self._file.fileno(), data, self._size) < len(data):
            return False
        self._size += len(data)
        self._space.used += len(data)
        return True

    def next_block(self) -> bytes:
        block = os.pread(
            self._file.fileno(), min(_BLOCK_BYTES, self._size - self._sent), self._sent
        )
        self._sent += len(block)
        return block

    def rewind(self) -> None:
        self._sent = 0

    def close(self) -> None:
        self._space.used -= self._size
        self._file.close()
