"""The store keeps a record of what was revoked, so that restoring a backup does not undo it.

Under `revoked/INSTALLATION/`, the key `since` says when the record was begun. Each revoked token
has its SHA-256 as a key, and `secrets/DIGEST` says when the secret with that team and name was last
deleted or given another value.
"""

import hashlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from burstlane.control.vault import Vault
from burstlane.db import queries, tokens
from burstlane.db.books import audit_log
from burstlane.db.database import Database
from burstlane.model.errors import BurstlaneError, NotFoundError
from burstlane.policy.state import topics
from burstlane.storage.store import MissingObjectError, Store

log = logging.getLogger(__name__)

_WAIT_S = 5
_RETRY_S = 5
_KEPT_S = 367 * 86400  # No token lasts longer.
_OUT_OF_DATE = "it was changed or deleted after the backup. Set it again if it is still needed"


class Revocations:
    """This writes the record, and after a restore applies it to the database."""

    def __init__(self, database: Database, vault: Vault, store: Callable[[], Store]) -> None:
        self._database, self._vault, self._store = database, vault, store
        self._folder = f"revoked/{database.installation}"
        self._lock = threading.Lock()
        self._recorded: set[str] = set()
        self._withdrawals: deque[tuple[str, float]] = deque()  # Those that are not recorded yet.
        self._compared_with: str | None = None
        # After a restore no token is honoured until the record has been read.
        self.is_unchecked = self._restored() is not None

    def update(self) -> None:
        """Bring the record up to date. If the store is slow or away, that goes on by itself."""
        updating = threading.Thread(target=self._keep_trying, daemon=True)
        updating.start()
        updating.join(_WAIT_S)

    def note_withdrawn_secret(self, team: str, name: str, at: float) -> None:
        """Record that no value which the secret was given before `at` may be used again."""
        self._withdrawals.append((self._key_of_secret(team, name), at))
        self.update()

    def _keep_trying(self) -> None:
        with self._lock:
            while True:
                try:
                    return self._update(self._store())
                except (BurstlaneError, OSError) as error:
                    log.warning("The store's record of revoked tokens is behind: %s", error)
                time.sleep(_RETRY_S)

    def _update(self, store: Store) -> None:
        """Compare with a store that is new to this server, and then write what it does not yet
        have.
        """
        if self._compared_with != store.url:
            self._compare(store)
            self._compare_secrets(store)
            self._compared_with, self.is_unchecked = store.url, False
        with self._database.reading() as connection:
            revoked = tokens.revoked(connection, time.time())
        for digest in sorted(revoked - self._recorded):
            store.put(f"{self._folder}/{digest}", b"")
            self._recorded.add(digest)
        while self._withdrawals:
            key, withdrawn_at = self._withdrawals[0]
            store.put(key, str(withdrawn_at).encode())
            self._withdrawals.popleft()

    def _compare_secrets(self, store: Store) -> None:
        """Delete the restored secrets that had been deleted or changed since the backup."""
        if not (restored := self._restored()):
            return
        recorded = {entry.key for entry in store.list(f"{self._folder}/secrets")}
        for secret in self._vault.listing():
            key = self._key_of_secret(secret.team, secret.name)
            if key in recorded and secret.set_at < restored["restored_at"]:
                with suppress(MissingObjectError, NotFoundError, ValueError):
                    if secret.set_at < float(store.get(key)):
                        self._vault.remove(secret.team, secret.name, "restore", _OUT_OF_DATE)

    def _key_of_secret(self, team: str, name: str) -> str:
        return f"{self._folder}/secrets/{hashlib.sha256(f'{team}/{name}'.encode()).hexdigest()}"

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
        """Return the facts about the restore if the installation is paused after one, or None."""
        with self._database.reading() as connection:
            paused: dict[str, Any] | None = queries.facts_on(connection, topics.RECOVERY).get(
                "paused"
            )
        return paused
