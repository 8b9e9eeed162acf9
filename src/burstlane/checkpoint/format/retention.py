"""Retention removes old checkpoints, and the objects that no checkpoint needs.

Only the location's current writer does this, between its own saves. It may be superseded meanwhile,
which is safe: it leaves later writers' objects alone, and they reuse nothing of its own but what
the newest manifest of some name refers to, which it keeps.
"""

from collections.abc import Collection

from burstlane.checkpoint.format.layout import DATA, Summary, fence_of
from burstlane.checkpoint.threads import for_each
from burstlane.storage.manifests import Manifest, ManifestLog
from burstlane.storage.store import Store

_DELETE_THREADS = 8


def prune(log: ManifestLog, keep: int, damaged: Collection[int]) -> None:
    """Remove old manifests, just after a commit. Those known to be damaged don't count as kept.

    Each name keeps `keep` checkpoints. A fit that has ended and been followed by another keeps only
    its last, which is all that a script that starts again needs of it.
    """
    history, unreadable = log.survey()
    by_name: dict[str | None, list[Manifest]] = {}
    for manifest in history:
        if manifest.sequence not in damaged:
            by_name.setdefault(Summary.of(manifest).name, []).append(manifest)
    current, *others = list(by_name.values()) or [[]]
    kept = {manifest.sequence for manifest in current[:keep]}
    for series in others:
        ended = (Summary.of(series[0]).fit or {}).get("finished")
        kept.update(manifest.sequence for manifest in series[: 1 if ended else keep])
    for manifest in reversed(history):
        if manifest.sequence not in kept:
            log.remove(manifest)
    for sequence in unreadable:
        if len(current) >= keep and sequence < current[keep - 1].sequence:
            log.write_off(sequence)


def sweep(store: Store, log: ManifestLog, fence: int) -> None:
    """Delete the objects of this writer and earlier ones that no manifest names."""
    # They are listed first, so that whatever is committed in between is seen to be in use.
    written = [(entry.key, fence_of(entry.key)) for entry in store.list(DATA)]
    in_use = {key for manifest in log.history() for key in Summary.of(manifest).objects}
    log.check(fence)  # Else the history may have been read while its new owner rewrote it.
    unused = [key for key, by in written if by is not None and by <= fence and key not in in_use]
    for_each(store.delete, unused, _DELETE_THREADS)


def clear_up_after_others(store: Store, log: ManifestLog, fence: int) -> None:
    """Delete what killed writers left, which might fill the store before this one's first save."""
    sweep(store, log, fence)
    for earlier in log.attempts():
        if earlier < fence:
            store.discard_unfinished(f"{DATA}/{earlier}")
