"""The catalog lists and verifies a location's checkpoints, without writing to it."""

from dataclasses import dataclass

from burstlane.checkpoint.errors import DamagedCheckpointError
from burstlane.checkpoint.format.layout import Chunk, Summary
from burstlane.checkpoint.readers.reader import Reader
from burstlane.storage.manifests import ManifestLog
from burstlane.storage.store import Store


@dataclass(frozen=True)
class Listed:
    """Describes one checkpoint in a listing, with what is wrong with it, if anything."""

    sequence: int
    summary: Summary | None  # None if the manifest itself is damaged.
    problem: str | None = None


def list_checkpoints(store: Store) -> list[Listed]:
    """Return a location's checkpoints, the newest first, with the damaged ones among them."""
    history, damaged = ManifestLog(store, "").survey()
    listed = [Listed(manifest.sequence, Summary.of(manifest)) for manifest in history]
    listed += [Listed(sequence, None, "The manifest fails its checksum.") for sequence in damaged]
    return sorted(listed, key=lambda checkpoint: -checkpoint.sequence)


def verify(store: Store, checkpoints: list[Listed]) -> list[Listed]:
    """Read every byte. A chunk that several checkpoints share is read once."""
    good: set[Chunk] = set()
    results = []
    for listed in checkpoints:
        if listed.summary:
            reader = Reader(store, listed.summary)
            try:
                reader.check(reader.chunks() - good)
            except DamagedCheckpointError as error:
                listed = Listed(listed.sequence, listed.summary, str(error))
            good.update(reader.verified)
        results.append(listed)
    # One that a running job removed in the meantime is not damaged.
    kept = {listed.sequence for listed in list_checkpoints(store)}
    return [listed for listed in results if not listed.problem or listed.sequence in kept]
