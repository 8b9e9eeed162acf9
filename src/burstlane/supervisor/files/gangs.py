"""A gang's members take their own snapshots, and this module keeps them in step.

If a member is lost with work unsaved, the others must not resume from a checkpoint that counts on
that work: one whose other shard never arrived, for instance. So each member notes in the store
since when it has had something unsaved, and a restore goes back to before any later checkpoint.
"""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from burstlane.model.errors import BurstlaneError
from burstlane.storage.manifests import Manifest
from burstlane.storage.store import MissingObjectError, Store
from burstlane.storage.trees.snapshots import member_prefix

Histories = dict[int, list[Manifest]]


class Timeline:
    """Tracks when one member's folders last equalled what the store has."""

    def __init__(self, store: Store, prefix: str, attempt: int, last: Mapping[str, Any]) -> None:
        """`last` is the body of the manifest that it resumes from."""
        self._store, self._key = store, _marker_key(prefix, attempt)
        self._save = {name: number_in(last, name) for name in ("saves", "saved_at", "before_until")}
        self._stored_at = self._current_at = time.time()
        self._unsaved_since: float | None = None
        self._published: float | None = None

    def note(self, at: float, *, has_unsaved: bool) -> None:
        """Note whether the folders had unsaved changes at the time `at`."""
        self._current_at = self._current_at if has_unsaved else max(at, self._current_at)
        self._unsaved_since = self._current_at if has_unsaved else None

    def publish(self) -> None:
        """Tell the other members, through the store, since when this one has unsaved changes."""
        since = self._unsaved_since
        # A snapshot from after the marker's time says by itself that the marker is out of date.
        if self._published is not None and self._published < self._stored_at:
            self._published = None
        if since != self._published:
            with suppress(BurstlaneError):
                self._store.put(self._key, json.dumps({"since": since}).encode())
                self._published = since

    def describe(self, at: float, saved_at: float) -> dict[str, float]:
        """Return the manifest's fields for a snapshot. `saved_at` is 0 if it has no new save."""
        if not saved_at:
            return self._save | {"at": at}
        saves, before_until = self._save["saves"] + 1, self._current_at
        return {"at": at, "saves": saves, "saved_at": saved_at, "before_until": before_until}

    def committed(self, fields: Mapping[str, float]) -> None:
        self._save = {name: fields[name] for name in self._save}
        self._stored_at = self._current_at = fields["at"]
        self._unsaved_since = None


def in_step(store: Store, checkpoints: str, histories: Histories) -> Histories:
    """Return the histories without the snapshots that are ahead of another member's.

    If the snapshots that are kept allow no such choice, the members save far more often than they
    upload, and not in step. Each then has its newest.
    """
    manifests = [manifest for history in histories.values() for manifest in history]
    # The library commits only what all members have stored, and files may not be older than that.
    if not manifests or any(number_in(manifest.body, "library_saves") for manifest in manifests):
        return histories
    attempt = max(manifest.attempt for manifest in manifests)
    current_until = _markers(store, checkpoints, attempt)
    for rank, history in histories.items():
        if history and number_in(history[0].body, "at") > current_until.get(rank, math.inf):
            del current_until[rank]
    chosen = {rank: list(history) for rank, history in histories.items()}
    while (ahead := _rank_that_is_ahead(chosen, attempt, current_until)) is not None:
        # It goes back to before its last save, which may put another member ahead in turn.
        rank, body = ahead, chosen[ahead][0].body
        saves = number_in(body, "saves")
        chosen[rank] = [
            manifest for manifest in chosen[rank] if number_in(manifest.body, "saves") < saves
        ]
        if not chosen[rank] and saves > 1:
            return histories
        current_until[rank] = number_in(body, "before_until")
    return chosen


def _rank_that_is_ahead(
    histories: Histories, attempt: int, current_until: Mapping[int, float]
) -> int | None:
    """Return a rank that saved after another member's stored files had gone out of date."""
    for rank, history in histories.items():
        if history and history[0].attempt == attempt:
            others = (other for other in current_until if other != rank)
            if any(
                _is_ahead(history[0], histories.get(other, []), current_until[other])
                for other in others
            ):
                return rank
    return None


def _is_ahead(newest: Manifest, other_history: list[Manifest], current_until: float) -> bool:
    """Return whether this save belongs with the one that another member did not get stored."""
    other = other_history[0].body if other_history else {}
    if number_in(newest.body, "saves") > number_in(other, "saves") > 0:
        # A slow member may begin a save only after a quick one has finished it. The quick one's
        # save then belongs with whichever of the slow one's two it is nearer to.
        current_until = min(current_until, (number_in(other, "saved_at") + current_until) / 2)
    return number_in(newest.body, "saved_at") > current_until


def number_in(body: Mapping[str, Any], name: str) -> float:
    """Return a number from a manifest's body, or 0 if it is missing or out of range."""
    value = body.get(name)
    return value if isinstance(value, int | float) and 0 <= value < 2**62 else 0


def _marker_key(prefix: str, attempt: int) -> str:
    return f"{prefix}/unsaved/{attempt}.json"


def _markers(store: Store, checkpoints: str, attempt: int) -> dict[int, float]:
    """Return, by rank, since when a member of this attempt has had something unsaved."""
    root, found = f"{checkpoints}/snapshots/", {}
    for entry in store.list(root):
        rank = entry.key.removeprefix(root).partition("/")[0]
        if rank.isdecimal() and entry.key == _marker_key(
            member_prefix(checkpoints, int(rank)), attempt
        ):
            with suppress(MissingObjectError, ValueError, AttributeError):
                if since := number_in(json.loads(store.get(entry.key)), "since"):
                    found[int(rank)] = since
    return found
