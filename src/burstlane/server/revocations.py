"""A record of revoked tokens in the store, so that restoring a backup does not bring them back.

revoked/INSTALLATION/since    when this record was begun
revoked/INSTALLATION/DIGEST   a revoked token's SHA-256
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from burstlane.db import audit_log, queries, tokens
from burstlane.db.database import Database
from burstlane.model.errors import BurstlaneError
from burstlane.policy import topics
from burstlane.storage.store import MissingObjectError, Store

log = logging.getLogger(__name__)

_WAIT_S = 5
_RETRY_S = 5
_KEPT_S = 367 * 86400  # No token lasts longer.


class Revocations:
    def __init__(self, database: Database, store: Callable[[], Store]) -> None:
        self._database, self._store = database, store
        self._folder = f"revoked/{database.installation}"
        self._lock = threading.Lock()
        self._recorded: set[str] = set()
        self._compared_with: str | None = None
        # After a restore no token is honoured until the record has been read.
        self.is_unchecked = self._restored() is not None

    def update(self) -> None:
        """Bring the record up to date. If the store is slow or away, that goes on by itself."""
        updating = threading.Thread(target=self._keep_trying, daemon=True)
        updating.start()
        updating.join(_WAIT_S)

    def _keep_trying(self) -> None:
        with self._lock:
            while True:
                try:
                    return self._update(self._store())
                except (BurstlaneError, OSError) as error:
                    log.warning("The store's record of revoked tokens is behind: %s", error)
                time.sleep(_RETRY_S)

    def _update(self, store: Store) -> None:
        if self._compared_with != store.url:
            self._compare(store)
            self._compared_with, self.is_unchecked = store.url, False
        with self._database.reading() as connection:
            revoked = tokens.revoked(connection, time.time())
        for digest in sorted(revoked - self._recorded):
            store.put(f"{self._folder}/{digest}", b"")
            self._recorded.add(digest)

    def _compare(self, store: Store) -> None:
        """Revoke in the database whatever the record names, or everything if it has a gap."""
        now, restored, since_key = time.time(), self._restored(), f"{self._folder}/since"
        entries = [entry for entry in store.list(self._folder) if entry.key != since_key]
        self._recorded = {entry.key.rpartition("/")[2] for entry in entries}
        try:
            since = float(store.get(since_key))
        except (MissingObjectError, ValueError):
            since = None
        with self._database.reading() as connection:
            live = tokens.live(connection, tokens.KINDS, now)
        ended = [token for token in live if token.digest in self._recorded]
        why = "they had been revoked since the backup"
        if restored and restored.get("expects_record") and (since or now) > restored["taken_at"]:
            ended += [token for token in live if token.created_at < restored["restored_at"]]
            why = "this store can't say which had been revoked since the backup"
        if digests := {token.digest for token in ended}:
            with self._database.writing() as connection:
                for digest in digests:
                    tokens.revoke(connection, digest, now)
                message = f"{len(digests):,} restored tokens and sign-ins are revoked: {why}"
                audit_log.record(connection, "token", message, at=now)
            log.warning("%s.", message)
        if since is None:
            store.put(since_key, str(now).encode())
        for entry in entries:
            if entry.modified < now - _KEPT_S:
                store.delete(entry.key)

    def _restored(self) -> dict[str, Any] | None:
        with self._database.reading() as connection:
            paused: dict[str, Any] | None = queries.facts_on(connection, topics.RECOVERY).get(
                "paused"
            )
        return paused
