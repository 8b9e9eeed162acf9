"""A commit is fenced: it adds to a log of manifests to which only the newest attempt can add.

    fences/<attempt>      an attempt has announced itself
    log/<sequence>.json   a manifest, or a claim

A writer finds the next free sequence number, checks that no higher fence is up, and creates that
entry only if it is absent. One that is paused between the check and the write could still land
late, so a new attempt also takes the next number itself, with a claim. Claims are never pruned:
the number that the paused writer is aiming at stays taken for good.

What a node committed while the server was away is added later, under the numbers that the node
chose, which may lie beyond such a claim. So readers also pass over any manifest that follows an
entry of a higher attempt.
"""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass
from typing import Any

from burstlane.model.errors import BurstlaneError, InputError
from burstlane.storage.store import MissingObjectError, StorageError, Store, check_prefix

MAX_ATTEMPT = 10**18 - 1
_MAX_LOST_RACES = 1000
_LOG_ENTRY = re.compile(r"(?:^|/)log/(\d{12})\.json$")


class SupersededError(BurstlaneError):
    """A later attempt has taken over, so this one may not commit."""


@dataclass(frozen=True)
class Manifest:
    """Holds one commit: its place in the log, the attempt that made it, and its content."""

    sequence: int
    attempt: int
    body: dict[str, Any]


class ManifestLog:
    """Reads and appends to the log under one prefix, and shuts out superseded attempts."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = f"{check_prefix(prefix)}/" if prefix else ""
        self._claimed: int | None = None
        self._known_claims: dict[int, int] = {}  # The attempt that made each, by its sequence.

    def claim(self, attempt: int) -> None:
        """Fence off every lower attempt: none can commit once this returns. May be repeated."""
        self.check(attempt)
        self._store.create(self._fence_key(attempt), b"")
        self._append(attempt, None)
        self._claimed = attempt

    def claim_next(self, lowest: int = 1, highest: int = MAX_ATTEMPT) -> int:
        """Claim the first unused number above all the others, within these limits."""
        for _ in range(_MAX_LOST_RACES):
            attempt = max(self.newest_attempt() + 1, lowest)
            if attempt > highest:
                raise self._superseded(attempt - 1, highest)
            if self._store.create(self._fence_key(attempt), b""):
                self.claim(attempt)
                return attempt
        raise self._contended()

    def attempts(self) -> list[int]:
        """Return every attempt that has claimed the log."""
        return self._numbers("fences", r"(\d{1,18})")

    def newest_attempt(self) -> int:
        """Return the highest attempt that has claimed the log, or 0."""
        return max(self.attempts(), default=0)

    def check(self, attempt: int) -> None:
        """Raise SupersededError if a higher attempt has claimed."""
        if not 0 <= attempt <= MAX_ATTEMPT:
            raise InputError(f"Attempt {attempt} is out of range: count from 1 to {MAX_ATTEMPT}.")
        newest = self.newest_attempt()
        if newest > attempt:
            raise self._superseded(newest, attempt)

    def commit(self, attempt: int, body: dict[str, Any]) -> int:
        """Add a manifest, claiming first if need be, and return its sequence number."""
        if self._claimed != attempt:
            self.claim(attempt)
        return self._append(attempt, body)

    def history(self) -> list[Manifest]:
        """Return the manifests, the newest first, without the damaged ones."""
        return self.survey()[0]

    def survey(self) -> tuple[list[Manifest], list[int]]:
        """Return the history, and the sequence numbers of the entries that are damaged."""
        for _ in range(_MAX_LOST_RACES):
            manifests, damaged = [], []
            try:
                for sequence in sorted(self._sequences() - self._known_claims.keys(), reverse=True):
                    entry = _decode(self._store.get(self._log_key(sequence)), sequence)
                    if entry is None:
                        damaged.append(sequence)
                    elif entry["body"] is None:
                        self._known_claims[sequence] = entry["attempt"]
                    else:
                        manifests.append(Manifest(sequence, entry["attempt"], entry["body"]))
            except MissingObjectError:
                continue  # Pruned since the listing, so there is a newer one to be found.
            return [found for found in manifests if not self._came_late(found)], damaged
        raise self._contended()

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep` manifests. Damaged entries stay: one may be a claim."""
        if keep < 1:
            raise InputError(f"Can't keep {keep} manifests. Keep at least 1.")
        for manifest in reversed(self.history()[keep:]):
            self.remove(manifest)

    def remove(self, manifest: Manifest) -> None:
        """Remove one manifest, which must not be the newest."""
        self._store.delete(self._log_key(manifest.sequence))

    def write_off(self, sequence: int) -> None:
        """Stop reporting a damaged entry. Its number stays taken, in case it was a claim."""
        self._store.put(self._log_key(sequence), _encode(sequence, 0, None))

    def _came_late(self, manifest: Manifest) -> bool:
        """Say whether a manifest landed after a higher attempt's claim, and so does not count."""
        return any(
            sequence < manifest.sequence and attempt > manifest.attempt
            for sequence, attempt in self._known_claims.items()
        )

    def _append(self, attempt: int, body: dict[str, Any] | None) -> int:
        """Add a manifest, or a claim if `body` is None, and return its sequence number."""
        for _ in range(_MAX_LOST_RACES):
            # In this order: if the last entry is a higher attempt's, its fence is seen too.
            sequence = max(self._sequences(), default=0) + 1
            self.check(attempt)
            if body is None and self._written_by(sequence - 1, attempt):
                return sequence - 1
            key, data = self._log_key(sequence), _encode(sequence, attempt, body)
            # A request that was sent again after a lost reply loses the race against itself.
            if self._store.create(key, data) or self._read(sequence) == data:
                return sequence
        raise self._contended()

    def _written_by(self, sequence: int, attempt: int) -> bool:
        entry = _decode(self._read(sequence), sequence) if sequence else None
        return entry is not None and entry["attempt"] == attempt

    def _read(self, sequence: int) -> bytes:
        try:
            return self._store.get(self._log_key(sequence))
        except MissingObjectError:
            return b""

    def _sequences(self) -> list[int]:
        return self._numbers("log", r"(\d{12})\.json")

    def _numbers(self, folder: str, pattern: str) -> list[int]:
        prefix = f"{self._prefix}{folder}/"
        names = (entry.key.removeprefix(prefix) for entry in self._store.list(prefix))
        return [int(found[1]) for name in names if (found := re.fullmatch(pattern, name))]

    def _fence_key(self, attempt: int) -> str:
        return f"{self._prefix}fences/{attempt}"

    def _log_key(self, sequence: int) -> str:
        return f"{self._prefix}log/{sequence:012d}.json"

    def _superseded(self, newest: int, attempt: int) -> SupersededError:
        return SupersededError(
            f"Attempt {newest} has taken over {self._store.url}, so attempt {attempt} may not "
            "write there. Stop this one, or give it a location of its own."
        )

    def _contended(self) -> StorageError:
        return StorageError(
            f"The log in {self._store.url} changed under {_MAX_LOST_RACES} tries in a row. "
            "Give each job a location of its own."
        )


def is_log_entry(key: str) -> bool:
    """Return whether the key names a manifest or a claim."""
    return _LOG_ENTRY.search(key) is not None


def author_of(key: str, data: bytes) -> int | None:
    """Return the attempt that wrote a log's entry, or None if this is not a sound entry."""
    entry = _entry_at(key, data)
    return entry["attempt"] if entry else None


def holds_manifest(key: str, data: bytes) -> bool:
    """Return whether a log's entry is more than a claim. A damaged one may have been."""
    entry = _entry_at(key, data)
    return entry is None or entry["body"] is not None


def relocated(key: str, data: bytes, old_prefix: str, new_prefix: str) -> bytes:
    """Return a log's entry for a copy of its objects. Only some formats name them by whole keys."""
    if (entry := _entry_at(key, data)) is None:
        return data
    body = json.dumps(entry["body"]).replace(f'"{old_prefix}', f'"{new_prefix}')
    return _encode(entry["sequence"], entry["attempt"], json.loads(body))


def _entry_at(key: str, data: bytes) -> dict[str, Any] | None:
    name = _LOG_ENTRY.search(key)
    return _decode(data, int(name[1])) if name else None


def _encode(sequence: int, attempt: int, body: dict[str, Any] | None) -> bytes:
    entry = {"sequence": sequence, "attempt": attempt, "body": body}
    return _with_checksum(json.dumps(entry, separators=(",", ":")).encode())


def _with_checksum(entry: bytes) -> bytes:
    return b'{"sha256":"%s","entry":%s}\n' % (hashlib.sha256(entry).hexdigest().encode(), entry)


def _decode(data: bytes, sequence: int) -> dict[str, Any] | None:
    """Return a log's entry, or None if it is damaged or belongs under another number."""
    text = data.partition(b',"entry":')[2].rstrip().removesuffix(b"}")
    if not text or _with_checksum(text).rstrip() != data.rstrip():
        return None
    try:
        entry: dict[str, Any] = json.loads(text)
    except (ValueError, RecursionError):
        return None
    match entry:
        case {"sequence": number, "attempt": int(), "body": dict() | None} if number == sequence:
            return entry
    return None
