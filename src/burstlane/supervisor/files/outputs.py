"""Once a member's commands have ended, what it made is stored as its outputs."""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from burstlane.model import limits
from burstlane.model.wire.nodes import MemberSpec
from burstlane.storage.store import StorageError, Store
from burstlane.storage.trees.output_selection import lay_out, select
from burstlane.storage.trees.outputs import write_outputs
from burstlane.storage.trees.snapshots import AREAS, is_inside
from burstlane.storage.trees.tree import Listing, TreeWriter, entry_for, scan
from burstlane.storage.trees.uploads import Uploads, digest_in
from burstlane.supervisor.files import size_limit
from burstlane.supervisor.files.cutoff import OutOfTimeError
from burstlane.supervisor.files.inventory import Inventory, born_at, size_of
from burstlane.supervisor.files.snapshots import add_file

_LAST_CHUNKS_S = 1
_MAX_LINKS_DEEP = 40
# Files' times lag the clock by up to a tick.
_TICK_S = 0.01


@dataclass(frozen=True, slots=True)
class _Source:
    """Says where the content of one output is read from."""

    path: str
    status: os.stat_result
    link: str | None = None  # Set for one that stays a link.


@dataclass
class KeptOutputs:
    """Says what became of the files, by the names that a snapshot gives them."""

    files: int = 0
    uploaded_bytes: int = 0
    over_the_limit: list[str] = field(default_factory=list)
    out_of_time: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    # Links to places outside the job's folders that have changed, and that it did not make.
    linked_out: list[str] = field(default_factory=list)
    caches: list[str] = field(default_factory=list)
    unmatched: list[str] = field(default_factory=list)
    has_output_folder: bool = False


class OutputSaver:
    """Chooses a member's outputs, follows their links, and uploads them."""

    def __init__(
        self, store: Store, spec: MemberSpec, inventory: Inventory, read_only: Iterable[str]
    ) -> None:
        """`read_only` has the datasets, inputs and mounts. A link into one stays a link."""
        self._store, self._spec, self._inventory = store, spec, inventory
        self._read_only = [os.path.realpath(path) for path in read_only]
        self._own = [os.path.realpath(inventory.workspace.root / area) for area in AREAS]
        self._stored: dict[str, int] = {}
        self._sources: dict[str, _Source] = {}
        self._listing: Listing = {}
        self._followed = 0
        self._began_at = time.time() - _TICK_S
        self.kept = KeptOutputs()

    def save(self, check: Callable[[], None], lost: Iterable[str], *, even_if_empty: bool) -> None:
        """Store as much as `check` leaves time for, smallest first. It may be called again.

        `lost` names what an earlier attempt made past the limit, and which did not come back.
        """
        sources = self._sources = self._choose(lost)
        known = {digest_in(key): key for key in self._stored}
        uploads = Uploads(self._store, f"{self._spec['outputs']}/chunks/", known, check=check)
        writer = TreeWriter(uploads)
        try:
            with suppress(OutOfTimeError):
                self._read(sources, writer)
                uploads.wait()
        finally:
            uploads.abandon(_LAST_CHUNKS_S)
            self._stored |= uploads.stored.copy()
            self.kept.uploaded_bytes = sum(self._stored.values())
        listing: Listing = {
            name: stored
            for name, stored in writer.listing.items()
            if all(map(self._stored.__contains__, stored["chunks"]))
        }
        kept, self._listing = self.kept, listing
        kept.out_of_time = sorted(sources.keys() - listing.keys() - {*kept.unreadable})
        kept.files = sum(not stored.get("folder") for stored in listing.values())
        left = [*kept.out_of_time, *kept.unreadable, *kept.over_the_limit]
        if listing or left or even_if_empty:
            key, rank = self._spec["outputs"], self._spec["rank"]
            write_outputs(self._store, key, rank, lay_out(listing), left)

    def paths(self) -> dict[str, Path]:
        """Return where the plain files that `save` stored lie, by their names in a download."""
        sources = {id(stored): self._sources[name] for name, stored in self._listing.items()}
        return {
            name: Path(sources[id(stored)].path)
            for name, stored in lay_out(self._listing).items()
            if not stored.get("folder") and stored["link"] is None
        }

    def has_output_folder(self) -> bool:
        return bool(scan(self._inventory.workspace.outputs))

    def take_back(self) -> None:
        """Remove the part that did fit, which would keep the store full for everybody."""
        with suppress(StorageError):
            for key in self._stored:
                self._store.delete(key)

    def _read(self, sources: dict[str, _Source], writer: TreeWriter) -> None:
        """Hand the files to the writer, the smallest first, and note those that can't be read."""

        def order(name: str) -> int:
            # By rough size only, so that the files of a folder stay together.
            return size_of(sources[name].status) >> 20

        for name in sorted(sources, key=order):
            source = sources[name]
            if source.link is not None:
                writer.listing[name] = entry_for(source.status, source.link)
                continue
            if order(name):
                writer.flush()  # Small files must not wait behind a large one.
            try:
                add_file(writer, name, source.path, source.status)
            except OSError:
                self.kept.unreadable.append(name)
        writer.flush()

    def _choose(self, lost: Iterable[str]) -> dict[str, _Source]:
        """Return the outputs by name, with links followed and the size limit applied."""
        inventory, self._followed = self._inventory, 0
        made = inventory.list_folders().made
        links = {name for name, status in made.items() if stat.S_ISLNK(status.st_mode)}
        selection = select(made, self._spec.get("kept"), inventory.checkpoint_folder, links)
        kept = self.kept = KeptOutputs(unmatched=selection.unmatched)
        kept.caches = [name for name in selection.caches if not name.endswith("/__pycache__")]

        def sources_of(names: list[str], *, declared: bool) -> dict[str, _Source]:
            found = {name: _Source(inventory.path(name), made[name]) for name in names}
            for name in links.intersection(names):
                found.update(self._follow(name, found[name], (), declared=declared))
            return found

        sources = sources_of(selection.declared, declared=True)
        undeclared = sources_of(selection.kept_undeclared, declared=False)
        # A file that links lead to counts once.
        sizes, counted = {}, set()
        for name, source in undeclared.items():
            identity = source.status.st_dev, source.status.st_ino
            sizes[name] = 0 if identity in counted else size_of(source.status)
            counted.add(identity)
        kept.over_the_limit = size_limit.beyond_the_limit(sizes)
        too_large = {undeclared[name].status.st_ino for name in kept.over_the_limit}
        for name, source in undeclared.items():
            if source.status.st_ino not in too_large:
                sources[name] = source
        if not selection.narrowed:
            kept.over_the_limit += [name for name in lost if name not in made]
        kept.has_output_folder = self.has_output_folder()
        return sources

    def _has_changed(self, path: str) -> bool:
        with suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
                return status.st_mtime >= self._began_at and not _is_generated(path)
        return False

    def _is_new(self, path: str) -> bool:
        """Say whether it was made while the command ran, and is no cache or environment."""
        return not _is_generated(path) and (born_at(path) or 0) >= self._began_at

    def _follow(
        self, name: str, source: _Source, above: tuple[str, ...], *, declared: bool
    ) -> Iterator[tuple[str, _Source]]:
        """Yield what a link leads to, which will not exist where the outputs are read."""
        real = os.path.realpath(source.path)
        is_link = stat.S_ISLNK(source.status.st_mode)
        is_own = any(is_inside(real, folder) for folder in self._own)
        self._followed += 1
        is_read_only = any(is_inside(real, top) for top in self._read_only)
        if not is_own and (is_read_only or (is_link and not declared and not self._is_new(real))):
            if not is_read_only and self._has_changed(real):
                self.kept.linked_out.append(name)
            yield name, _Source(source.path, source.status, real)
            return
        parents = (*above, os.path.realpath(Path(source.path).parent))
        is_endless = any(is_inside(parent, real) for parent in parents) or real == "/"
        is_endless |= len(above) > _MAX_LINKS_DEEP or self._followed > limits.MAX_LINKED_FILES
        if is_link and (is_endless or not Path(real).exists()):
            yield name, _Source(source.path, source.status, str(Path(source.path).readlink()))
            return
        try:
            status = os.lstat(real)
            children = [*os.scandir(real)] if stat.S_ISDIR(status.st_mode) else []
            below = [(child, child.stat(follow_symlinks=False)) for child in children]
        except OSError:
            self.kept.unreadable.append(name)
            return
        if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode):
            yield name, _Source(real, status)
        elif is_link:
            yield name, _Source(source.path, source.status, real)
        for child, child_status in below:
            inside = _Source(child.path, child_status)
            trail = parents if is_link else above
            yield from self._follow(f"{name}/{child.name}", inside, trail, declared=declared)


def _is_generated(path: str) -> bool:
    marks = ("pyvenv.cfg", "CACHEDIR.TAG", "conda-meta/history")
    return ".cache" in path.split("/") or any(os.path.lexists(f"{path}/{mark}") for mark in marks)


def messages(kept: KeptOutputs) -> Iterator[str]:
    """Yield a warning for each reason for which something is not among the outputs."""
    if kept.over_the_limit:
        yield (
            f"Not kept, for being past {size_limit.the_limit()}: "
            f"{size_limit.some_of(kept.over_the_limit)}."
        )
    if kept.out_of_time:
        yield (
            "Not kept, since it was stopped before they were uploaded: "
            f"{size_limit.some_of(kept.out_of_time)}. A longer `grace` leaves more time."
        )
    if kept.unreadable:
        yield f"Not kept, since they can't be read: {size_limit.some_of(kept.unreadable)}."
    if kept.linked_out:
        yield (
            "Kept only as links, since they lead out of its folders: "
            f"{size_limit.some_of(kept.linked_out)}. To keep what is there, name them in `outputs`."
        )
    if kept.unmatched:
        yield f"It made nothing that matches {', '.join(kept.unmatched)[:500]} in `outputs`."


def failure(kept: KeptOutputs) -> str | None:
    """Return why a command that ended well has not succeeded, if so."""
    if kept.unreadable:
        return f"left outputs that can't be read: {size_limit.some_of(kept.unreadable)}"
    if kept.over_the_limit and not kept.has_output_folder:
        return (
            f"passed {size_limit.the_limit()}, so {size_limit.some_of(kept.over_the_limit)} could "
            "not be kept. Write results to $BURSTLANE_OUTPUT_DIR, or name them in `outputs`"
        )
    return None
