"""The writer turns a copy of the state into a committed checkpoint, while training goes on."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from burstlane.checkpoint.errors import DamagedCheckpointError, logger
from burstlane.checkpoint.format import retention
from burstlane.checkpoint.format.fence import Fence
from burstlane.checkpoint.format.layout import (
    CHUNK_BYTES,
    DATA,
    PACK_BYTES,
    Chunk,
    RankPart,
    Summary,
    checksum,
    object_key,
)
from burstlane.checkpoint.format.packs import PackingPlan, plan_packs
from burstlane.checkpoint.job.job_files import KeepRequest
from burstlane.checkpoint.job.ranks import Ranks
from burstlane.checkpoint.job.settings import Settings
from burstlane.checkpoint.readers.reader import Reader
from burstlane.checkpoint.threads import cpu_threads, for_each
from burstlane.model.errors import BurstlaneError
from burstlane.storage.manifests import ManifestLog, SupersededError
from burstlane.storage.store import StorageError, Store

_MIN_UPLOADS, _MAX_UPLOADS = 4, 32


@dataclass(frozen=True)
class Saved:
    """Describes a durable save. Bytes are summed over the ranks, and the stall is the longest."""

    step: int
    stall_s: float
    upload_s: float
    stored_bytes: int  # All that the checkpoint needs, old and new.
    written_bytes: int


@dataclass(frozen=True)
class CapturedState:
    """Holds one rank's copy of the state at one step, ready to be written."""

    step: int
    part: RankPart
    memory: memoryview
    spans: dict[str, range]  # Where each array lies in `memory`.
    stall_s: float
    name: str | None
    fit: dict[str, Any] | None
    files: KeepRequest


class Writer:
    """Stores the chunks that a location lacks, commits the manifest and removes old saves."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._log = ManifestLog(store, "")
        self.fence = Fence(store, self._log, settings)
        # Only chunks that this process wrote or read back are reused, so damage is not inherited.
        self._trusted: dict[str, Chunk] | None = None
        self._damaged: set[int] = set()
        self._saves = 0

    def restored(self, verified: Iterable[Chunk], damaged: Iterable[int]) -> None:
        """Note which chunks a restore has verified, and which manifests it found damaged."""
        self._trusted = {chunk.checksum: chunk for chunk in verified}
        self._damaged.update(damaged)

    def write(self, captured: CapturedState, ranks: Ranks) -> Saved:
        """Store and commit one checkpoint. Every rank calls this with its own copy."""
        started = time.monotonic()
        self._saves += 1
        fence, reusable = ranks.from_leader(partial(self._begin, captured))
        hashed = _Hashed(captured)
        inventories = ranks.gather(lambda: self._inventory(hashed, reusable))
        key = partial(object_key, fence, self._saves)
        stored = [Chunk(*chunk) for inventory in inventories for chunk in inventory["stored"]]
        plan = plan_packs([inventory["held"] for inventory in inventories], stored, reusable, key)
        try:
            parts = ranks.gather(lambda: self._upload(hashed, plan, ranks.rank, key(ranks.rank)))
            ranks.gather(captured.files.wait)
        except BurstlaneError:
            # Nothing is deleted once the commit is under way: one that seems to fail may have
            # landed.
            with suppress(StorageError):
                for written in [key(ranks.rank), *plan.writes[ranks.rank]]:
                    self._store.delete(written)
            raise
        part_sizes = {key: size for key, _, size in parts}
        new_packs = [plan.packs[pack] for packs in plan.writes for pack in packs]
        summary = Summary(
            step=captured.step,
            time=time.time(),
            attempt=self._settings.attempt,
            state_bytes=sum(inventory["bytes"] for inventory in inventories),
            written_bytes=sum(new_packs) + sum(part_sizes.values()),
            parts=[(key, digest) for key, digest, _ in parts],
            objects=plan.packs | part_sizes,
            name=captured.name,
            fit=captured.fit,
        )
        with self.fence.explained():
            ranks.from_leader(lambda: self._log.commit(fence, summary.body()))
        self._trusted = {digest: plan.chunks[digest] for digest in hashed.spans}
        upload_s = time.monotonic() - started
        stored_bytes = sum(summary.objects.values())
        return Saved(captured.step, captured.stall_s, upload_s, stored_bytes, summary.written_bytes)

    def tidy(self) -> None:
        """Remove the checkpoints that are not kept. Only the leader calls this, after a commit."""
        try:
            fence = self.fence.take()
            retention.prune(self._log, self._settings.keep, self._damaged)
            retention.sweep(self._store, self._log, fence)
        except SupersededError:
            pass  # It is the new writer's job now.
        except BurstlaneError as error:
            logger.warning("The checkpoint is saved, but old ones could not be removed: %s", error)

    def _begin(self, captured: CapturedState) -> tuple[int, dict[str, int]]:
        """Take the fence. Return its number, and the sizes of the packs that may be reused."""
        fence = self.fence.take()
        if self._saves == 1:
            with self.fence.explained(), suppress(StorageError):  # `tidy` tries again, and warns.
                retention.clear_up_after_others(self._store, self._log, fence)
        newest, step = self._newest(captured.name), captured.step
        if newest and newest.name == captured.name and newest.step > step and self._trusted is None:
            logger.warning(
                "%s already holds step %d, which this run did not restore. Saving from step %d on "
                "will replace it. Call restore() first, or use another location.",
                *(self._store.url, newest.step, step),
            )
        named = newest.objects if newest else {}
        present = self._store.list(DATA) if named else []
        return fence, {
            entry.key: entry.size for entry in present if named.get(entry.key) == entry.size
        }

    def _newest(self, name: str | None) -> Summary | None:
        """Return the newest checkpoint of this name, or else of any: they may share weights."""
        history = self._log.history()
        candidates = [
            manifest for manifest in history if manifest.body.get("name") == name
        ] or history
        return Summary.of(candidates[0]) if candidates else None

    def _inventory(self, hashed: "_Hashed", reusable: dict[str, int]) -> dict[str, Any]:
        """Hash this rank's chunks, and say which it holds and which are already stored."""
        hashed.compute()
        if self._trusted is None:
            self._trusted = self._read_back(hashed) if reusable else {}
        return {
            "held": {digest: len(span) for digest, span in hashed.spans.items()},
            "stored": [self._trusted[digest] for digest in hashed.spans if digest in self._trusted],
            "bytes": sum(map(len, hashed.captured.spans.values())),
        }

    def _read_back(self, hashed: "_Hashed") -> dict[str, Chunk]:
        """Verify the stored chunks that this save could reuse, for a writer that did not restore.

        Reading a chunk is cheaper than writing it again.
        """
        newest = self._newest(hashed.captured.name)
        if newest is None:
            return {}
        reader = Reader(self._store, newest)
        with suppress(DamagedCheckpointError):
            reader.check(chunk for chunk in reader.chunks() if chunk.checksum in hashed.spans)
        return {chunk.checksum: chunk for chunk in reader.verified}

    def _upload(
        self, hashed: "_Hashed", plan: PackingPlan, rank: int, key: str
    ) -> tuple[str, str, int]:
        """Store this rank's packs and its part. Return the part's key, checksum and size."""
        captured = hashed.captured
        for name, digests in hashed.by_array.items():
            captured.part.arrays[name].chunks = [plan.chunks[digest] for digest in digests]
        part = captured.part.encode()
        objects = [(key, [memoryview(part)])]
        objects += [(pack, hashed.views(chunks)) for pack, chunks in plan.writes[rank].items()]
        # A store may copy what is in flight, which is therefore kept to a sixteenth of the state.
        uploads = min(max(len(captured.memory) // (16 * PACK_BYTES), _MIN_UPLOADS), _MAX_UPLOADS)
        try:
            for_each(lambda pair: self._store.put_parts(*pair), objects, uploads)
        except StorageError:
            with suppress(StorageError):
                self.fence.take()  # A successor's clearing up may be the real cause.
            raise
        return key, checksum(part), len(part)


class _Hashed:
    """Cuts a copy of the state into chunks, and finds each by its checksum."""

    def __init__(self, captured: CapturedState) -> None:
        self.captured = captured
        self.spans: dict[str, range] = {}  # By checksum.
        self.by_array: dict[str, list[str]] = {}

    def compute(self) -> None:
        """Hash every chunk, on several threads."""
        pieces = [
            (name, span[offset : offset + CHUNK_BYTES])
            for name, span in self.captured.spans.items()
            for offset in range(0, len(span), CHUNK_BYTES)
        ]
        digests: dict[int, str] = {}

        def digest(span: range) -> None:
            digests[span.start] = checksum(self.captured.memory[span.start : span.stop])

        for_each(digest, (span for _, span in pieces), cpu_threads())
        for name, span in pieces:
            self.by_array.setdefault(name, []).append(digests[span.start])
            self.spans.setdefault(digests[span.start], span)

    def views(self, chunks: list[Chunk]) -> list[memoryview]:
        """Return the chunks' bytes with neighbours joined, so that a pack is often one view."""
        runs: list[range] = []
        for span in (self.spans[chunk.checksum] for chunk in chunks):
            if runs and runs[-1].stop == span.start:
                span = range(runs.pop().start, span.stop)
            runs.append(span)
        return [self.captured.memory[run.start : run.stop] for run in runs]
