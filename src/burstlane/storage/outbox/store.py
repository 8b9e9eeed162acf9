"""This store goes on taking an attempt's own files while no server answers."""

from __future__ import annotations

import json
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from burstlane.model.wire.nodes import StoreAccess
from burstlane.storage.backends.layered import is_raced_for
from burstlane.storage.backends.signed import PATIENCE_S, NoServerError, SignedStore
from burstlane.storage.outbox import INDEX_SLOTS
from burstlane.storage.outbox.folder import OutboxFolder
from burstlane.storage.outbox.mirror import is_mirrored_whole
from burstlane.storage.outbox.permits import OutboxClosedError, upload
from burstlane.storage.store import Data, Entry, MissingObjectError, check_key, check_prefix

log = logging.getLogger(__name__)

Answer = TypeVar("Answer")

# A sleeping server's connections stay open, so only silence shows that it is away.
ANSWER_WITHIN_S = 5
_RETRY_S = 0.5


class OutboxStore:
    """Writes through the server while one answers, and otherwise to the outbox.

    Reading anything but the member's own manifests and listings still waits for a server.
    """

    def __init__(self, access: StoreAccess, folder: Path) -> None:
        self.url = access["root"]
        self._patient = SignedStore(access)
        self._prompt = SignedStore(access, answer_within_s=ANSWER_WITHIN_S)
        self._folder = OutboxFolder(folder)
        self._mirror = self._folder.mirror
        self._prefixes: tuple[str, ...] = ()

    def put(self, key: str, data: Data) -> None:
        self.put_parts(key, [memoryview(data)])

    def put_parts(self, key: str, parts: Sequence[memoryview]) -> None:
        if not self._covers(check_key(key)):
            return self._patient.put_parts(key, parts)

        def with_server() -> None:
            self._prompt.put_parts(key, parts)
            self._remember(key, parts)

        self._either(key, with_server, lambda: self._add(key, parts, replace=True))
        return self._secure_index(key)

    def create(self, key: str, data: Data) -> bool:
        if not (self._covers(check_key(key)) and is_raced_for(key)):
            return self._patient.create(key, data)

        def with_server() -> bool:
            if created := self._prompt.create(key, data):
                self._remember(key, [data])
            return created

        created = self._either(key, with_server, lambda: self._add(key, [data], replace=False))
        self._secure_index(key)
        return created

    def delete(self, key: str) -> None:
        """Delete an object, or note in the outbox that it is to be deleted."""
        if not self._covers(check_key(key)):
            return self._patient.delete(key)

        def with_server() -> None:
            self._mirror.forget(key)  # First, since a call that gets no answer may still be done.
            self._prompt.delete(key)

        def without_server() -> None:
            # The next write's index carries this. If none follows, only some garbage is left.
            with self._folder.changing() as contents:
                self._mirror.forget(key)
                contents.delete(key)

        return self._either(key, with_server, without_server)

    def exists(self, key: str) -> bool:
        if not self._covers(check_key(key)):
            return self._patient.exists(key)
        return self._either(key, lambda: self._prompt.exists(key), lambda: self._mirror.exists(key))

    def list(self, prefix: str = "") -> list[Entry]:
        """List a folder through the server, or from the mirror while that is away."""
        if not self._covers(f"{check_prefix(prefix)}/"):
            return self._patient.list(prefix)

        def with_server() -> list[Entry]:
            entries = self._prompt.list(prefix)
            # Another node of the gang may have added to a log, and so taken a number in it.
            for key in (entry.key for entry in entries if is_raced_for(entry.key)):
                if not self._mirror.exists(key):
                    with suppress(MissingObjectError):
                        self._remember(key, [self._prompt.get(key)])
            return entries

        return self._either(prefix, with_server, lambda: self._mirror.list(prefix))

    def get(self, key: str) -> bytes:
        if not (self._covers(check_key(key)) and is_mirrored_whole(key)):
            self._wait_until_handed_in(key)
            return self._patient.get(key)
        return self._either(key, lambda: self._prompt.get(key), lambda: self._mirror.get(key))

    def read_into(self, key: str, offset: int, targets: Sequence[memoryview]) -> None:
        self._wait_until_handed_in(key)
        self._patient.read_into(key, offset, targets)

    def expect_reads(self, keys: Iterable[str]) -> None:
        self._patient.expect_reads(keys)

    def discard_unfinished(self, prefix: str) -> None:
        """Do nothing: each write is a single request, which leaves nothing if it breaks off."""

    def _covers(self, key: str) -> bool:
        """Say whether a key is one of the member's own, which the outbox can take."""
        self._prefixes = self._prefixes or self._folder.prefixes()
        return key.startswith(self._prefixes)

    def _remember(self, key: str, parts: Sequence[Data]) -> None:
        with suppress(OSError):  # A full disk must not fail a write that has been made.
            self._mirror.note(key, parts)

    def _either(
        self, key: str, with_server: Callable[[], Answer], without_server: Callable[[], Answer]
    ) -> Answer:
        """Do a thing with the server or, once that is found to be away, without it."""

        def one_try() -> Answer:
            with self._folder.in_use():
                if not self._folder.is_away:
                    try:
                        return with_server()
                    except NoServerError:
                        self._folder.mark_away()
                return without_server()

        return _once_open(key, one_try)

    def _add(self, key: str, parts: Sequence[Data], *, replace: bool) -> bool:
        """Upload to a slot and record its key. Return False if the key may not be replaced."""
        permit = self._folder.permit()
        if key.startswith("logs/"):
            # A log's last segment grows several times a second, and has only one writer.
            contents = self._folder.contents()
            if key in contents.written and contents.written[key] not in contents.offered:
                upload(permit, contents.written[key], parts)
                self._mirror.note(key, parts)
                return True
        with self._folder.changing() as contents:
            slot = contents.reserve(permit["slots"])
        try:
            upload(permit, slot, parts)
        except OutboxClosedError:
            with self._folder.changing() as contents:
                contents.give_back(slot)
            raise
        with self._folder.changing() as contents:
            was_known = self._mirror.exists(key)
            if was_known and not replace:
                contents.give_back(slot)
                return False
            self._mirror.note(key, parts)
            contents.write(key, slot, was_known=was_known)
        return True

    def _secure_index(self, key: str) -> None:
        """Return once all that has been written would be found if the node vanished."""
        if not self._folder.is_away:
            return
        version = self._folder.contents().version

        def one_try() -> None:
            # Writers that queue here are all served by the first one's upload.
            with self._folder.locked("index"):
                contents = self._folder.contents()
                if contents.safe_version >= version:
                    return
                packed = zlib.compress(json.dumps(contents.index()).encode(), 1)
                upload(self._folder.permit(), contents.index_uploads % INDEX_SLOTS, [packed])
                with self._folder.changing() as latest:
                    latest.safe_version = max(latest.safe_version, contents.version)
                    latest.index_uploads += 1

        _once_open(key, one_try)

    def _wait_until_handed_in(self, key: str) -> None:
        def one_try() -> None:
            if self._covers(key) and self._folder.is_away:
                raise OutboxClosedError("nothing can be read from it")

        _once_open(key, one_try)


def _once_open(key: str, one_try: Callable[[], Answer]) -> Answer:
    """Repeat until the outbox serves, or the server is back. An outage never fails a job."""
    warn_at: float | None = time.monotonic() + PATIENCE_S
    while True:
        try:
            return one_try()
        except (OutboxClosedError, OSError) as error:
            if warn_at and time.monotonic() > warn_at:
                log.warning("%s waits for a server. The outbox is no help: %s.", key, error)
                warn_at = None
        time.sleep(_RETRY_S)
