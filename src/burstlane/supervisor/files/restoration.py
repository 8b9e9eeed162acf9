"""What earlier attempts made is laid over the code, as a reboot would have left it.

A member gets back its own folders, and the other members' files in the checkpoint folder. If the
gang has shrunk, it also takes over all that some of the missing members had made.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.manifests import Manifest, ManifestLog
from burstlane.storage.store import MissingObjectError, Store
from burstlane.storage.trees import snapshots
from burstlane.storage.trees.output_selection import merge
from burstlane.storage.trees.snapshots import (
    AREAS,
    WORK,
    FolderSnapshot,
    is_inside,
    member_prefix,
    read_snapshot,
)
from burstlane.storage.trees.tree import DamagedError, Listing, chunks_of, remove, restore, scan
from burstlane.supervisor.files.gangs import Histories, in_step, number_in
from burstlane.supervisor.files.inventory import Inventory, outwait_tick, version_of
from burstlane.supervisor.files.size_limit import some_of
from burstlane.supervisor.files.snapshots import InheritedFiles

_MAX_ROOTS = 20


class FolderRestoration:
    """Restores one member's folders from the snapshots of earlier attempts."""

    def __init__(
        self, store: Store, spec: MemberSpec, inventory: Inventory, warn: Callable[[str], None]
    ) -> None:
        self._store, self._spec, self._inventory, self._warn = store, spec, inventory, warn
        self._rank, self._size = spec["rank"], int(spec["env"].get("BURSTLANE_NODES", 1))
        self._prefix = member_prefix(spec["checkpoints"], self._rank)
        self._past = InheritedFiles(FolderSnapshot(sent_ns=time.time_ns()))
        self._adopted_files: Listing = {}
        self._snapshots: dict[tuple[int, int], FolderSnapshot] = {}

    def run(self) -> InheritedFiles:
        """Write the files, and return what this attempt's snapshots can build on."""
        histories = {}
        if self._spec["number"] > 1:
            histories = self._choose_histories()
            chunks = self._store.list(f"{self._prefix}/chunks")
            self._past.stored = {entry.key: entry.size for entry in chunks}
        own = histories.pop(self._rank, [])
        self._date_the_code(own)
        self._inventory.mark_as_sent()
        missing = [rank for rank in histories if rank >= self._size]
        adopted = {rank: histories.pop(rank) for rank in missing if rank % self._size == self._rank}
        for rank in sorted(histories, reverse=True):
            self._with_fallback(rank, histories[rank], self._borrow)
        self._with_fallback(self._rank, own, self._take_back)
        self._inherit_from(own)
        for rank, history in adopted.items():
            self._with_fallback(rank, history, self._adopt)
            marks = [snapshots.adoption_mark(rank, history[0]), *snapshots.adopted_by(history[0])]
            self._past.adopted += marks
        snapshot, root = self._past.snapshot, str(self._inventory.workspace.root)
        snapshot.roots = [*dict.fromkeys([root, *snapshot.roots])][:_MAX_ROOTS]
        snapshot.checkpoint_folder = self._inventory.checkpoint_folder
        if snapshot.code != self._spec["code"]:
            snapshot.code, snapshot.sent_ns = self._spec["code"], time.time_ns()
        return self._past

    def _choose_histories(self) -> Histories:
        """Shut out earlier attempts, and return each member's snapshots that are in step."""
        checkpoints, attempt = self._spec["checkpoints"], self._spec["number"]
        log = ManifestLog(self._store, self._prefix)
        log.claim(attempt)
        # Members that have started already do not count, so that all of them choose alike.
        found = {
            rank: [manifest for manifest in history if manifest.attempt < attempt] or history
            for rank, history in snapshots.member_histories(self._store, checkpoints).items()
        }
        chosen = in_step(self._store, checkpoints, found)
        own = chosen.get(self._rank, [])
        if ahead := found.get(self._rank, [])[: -len(own) or None]:
            self._warn(
                "A member of the gang lost what went with the last save, so the one before stands."
            )
            self._past.passed_over = {manifest.sequence for manifest in ahead}
            # Once the others have saved again, nothing else would show that it was ahead.
            log.commit(attempt, own[0].body if own else {"format": 1, "files": {}})
        return {rank: history for rank, history in chosen.items() if history}

    def _read(self, rank: int, manifest: Manifest) -> FolderSnapshot:
        if (rank, manifest.sequence) not in self._snapshots:
            prefix = member_prefix(self._spec["checkpoints"], rank)
            snapshot = read_snapshot(
                self._store, prefix, manifest, self._inventory.checkpoint_folder
            )
            self._snapshots[rank, manifest.sequence] = snapshot
        return self._snapshots[rank, manifest.sequence]

    def _date_the_code(self, history: list[Manifest]) -> None:
        """Give unchanged code its first time again, or `make` would take its work for stale."""
        with suppress(DamagedError, MissingObjectError):
            if history and (last := self._read(self._rank, history[0])).code == self._spec["code"]:
                work, times = self._inventory.workspace.work, (last.sent_ns, last.sent_ns)
                for name in scan(work) if last.sent_ns else ():
                    os.utime(work / name, ns=times, follow_symlinks=False)

    def _with_fallback(
        self, rank: int, history: list[Manifest], apply: Callable[[int, FolderSnapshot], None]
    ) -> None:
        """Apply a member's newest snapshot, or an older one if that proves damaged."""
        for index, manifest in enumerate(history):
            try:
                return apply(rank, self._read(rank, manifest))
            # A store that fails is not damage: falling back then would throw good work away.
            except (DamagedError, MissingObjectError) as error:
                earlier = history[index + 1 : index + 2]
                # Files may not be older than the checkpoint that the library will restore.
                if not earlier or _library_saves(earlier[0]) < _library_saves(manifest):
                    raise
                self._warn(f"A saved checkpoint can't be read, so the one before is tried: {error}")
        return None

    def _borrow(self, rank: int, snapshot: FolderSnapshot) -> None:
        """Write another member's files that lie in the checkpoint folder."""
        shared = {
            name: stored
            for name, stored in snapshot.files.items()
            if is_inside(name, snapshot.checkpoint_folder)
        }
        self._write(shared)
        self._inventory.mark_as_borrowed(shared)

    def _take_back(self, rank: int, snapshot: FolderSnapshot) -> None:
        """Restore this member's own snapshot, with its deletions."""
        root = self._inventory.workspace.root.resolve()
        if snapshot.code != self._spec["code"]:
            self._warn_of_hidden_code(snapshot)
        for path in (Path(self._inventory.path(name)) for name in snapshot.deleted):
            if path.parent.resolve().is_relative_to(root):
                remove(path)
        self._write(snapshot.files)
        statuses = {name: os.lstat(self._inventory.path(name)) for name in snapshot.files}
        outwait_tick(statuses.values())
        self._past.snapshot = replace(snapshot)
        self._past.versions = {name: version_of(status) for name, status in statuses.items()}

    def _warn_of_hidden_code(self, snapshot: FolderSnapshot) -> None:
        """Name the files that were sent anew, and that the earlier job had changed or removed."""
        sent = {f"{WORK}/{name}" for name in scan(self._inventory.workspace.work)}
        made = {name for name, stored in snapshot.files.items() if not stored.get("folder")}
        if hidden := sorted(sent & {*made, *snapshot.deleted}):
            self._warn(
                f"The job had changed {some_of(hidden)}, so that is as it left it, and not as it "
                "was sent. To use what was sent, give it another name, or start afresh."
            )

    def _adopt(self, rank: int, snapshot: FolderSnapshot) -> None:
        """Take over the files of a member that the gang has lost.

        What would hide one of this member's files goes in a folder named after the rank.
        """
        held = self._past.snapshot.files | self._adopted_files
        taken: Listing = {}
        for area in AREAS:
            own = _within(held, area)
            merged = merge([("", own), (f"rank-{rank}", _within(snapshot.files, area))])
            taken |= {f"{area}/{name}": merged[name] for name in merged.keys() - own.keys()}
        self._write(taken)
        self._adopted_files |= taken

    def _write(self, files: Listing) -> None:
        try:
            for area, folder in self._inventory.areas.items():
                restore(self._store, _within(files, area), folder)
        except (DamagedError, MissingObjectError):
            for name in sorted(files, reverse=True):
                path = Path(self._inventory.path(name))
                with suppress(OSError):
                    (path.rmdir if files[name].get("folder") else path.unlink)()
            raise

    def _inherit_from(self, history: list[Manifest]) -> None:
        """Note which stored chunks each of this member's manifests needs."""
        for manifest in reversed(history):
            needed = {f"{self._prefix}/{manifest.body.get('listing')}"}
            with suppress(DamagedError, MissingObjectError):
                needed |= chunks_of(self._read(self._rank, manifest).files)
            self._past.needed[manifest.sequence], self._past.body = needed, manifest.body
            self._past.adopted = snapshots.adopted_by(manifest)
            self._past.library_saves = _library_saves(manifest)


def _library_saves(manifest: Manifest) -> int:
    return int(number_in(manifest.body, "library_saves"))


def _within(files: Listing, area: str) -> Listing:
    start = f"{area}/"
    return {name[len(start) :]: stored for name, stored in files.items() if name.startswith(start)}
