"""A member's supervisor and its job's processes share one outbox through a local folder."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from burstlane.storage.outbox.contents import Contents
from burstlane.storage.outbox.mirror import Mirror
from burstlane.storage.outbox.permits import OutboxClosedError, Permit


class OutboxFolder:
    """Keeps an outbox's permit, contents and locks in files that several processes share."""

    def __init__(self, path: Path) -> None:
        self.path, self.mirror = path, Mirror(path)
        self._permit: tuple[int, Permit] | None = None

    @property
    def is_away(self) -> bool:
        """Say whether a call has found no server. All then use the outbox until it is handed in."""
        return (self.path / "away").exists()

    def mark_away(self) -> None:
        (self.path / "away").touch()

    def mark_back(self) -> None:
        (self.path / "away").unlink(missing_ok=True)

    def prefixes(self) -> tuple[str, ...]:
        """Return the beginnings of the keys that the mirror knows all about."""
        # A command that runs as another user can't take part, and waits for a server instead.
        return tuple(self._read("prefixes") or ()) if os.access(self.path, os.W_OK) else ()

    def set_prefixes(self, prefixes: list[str]) -> None:
        with self.handing_over():  # Which makes the locks now, in case the disk fills up later.
            self._write("prefixes", prefixes)

    def permit(self) -> Permit:
        try:
            changed = (self.path / "permit").stat().st_mtime_ns
        except FileNotFoundError:
            raise OutboxClosedError("it has no permit") from None
        if self._permit is None or self._permit[0] != changed:
            self._permit = changed, self._read("permit")
        return self._permit[1]

    def set_permit(self, permit: Permit) -> None:
        self._write("permit", permit)

    def contents(self) -> Contents:
        return Contents(**(self._read("contents") or {}))

    @contextmanager
    def changing(self) -> Iterator[Contents]:
        """Yield the contents, and keep what is done to them unless an error is raised."""
        with self.locked("contents"):
            contents = self.contents()
            yield contents
            self._write("contents", vars(contents))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold off a hand-over. Any number of calls may do so at once."""
        with ExitStack() as held:
            with self.locked("queue"):
                held.enter_context(self.locked("use", fcntl.LOCK_SH))
            yield

    @contextmanager
    def handing_over(self) -> Iterator[None]:
        """Wait for the calls under way. Holding the queue keeps new ones from overtaking."""
        with self.locked("queue"), self.locked("use"):
            yield

    @contextmanager
    def locked(self, name: str, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
        with (self.path / f"{name}.lock").open("ab") as file:
            fcntl.flock(file, kind)
            try:
                yield
            finally:  # Closing is not enough if a data loader has been forked meanwhile.
                fcntl.flock(file, fcntl.LOCK_UN)

    def _read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except FileNotFoundError:
            return None

    def _write(self, name: str, value: object) -> None:
        unfinished = self.path / os.urandom(8).hex()
        unfinished.write_text(json.dumps(value))
        unfinished.replace(self.path / name)
