"""This module says which of the things that a task made are its outputs, and names them.

Names are those of a snapshot: they begin with `work/`, `outputs/` or `checkpoint/`.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from burstlane.storage.trees.snapshots import CHECKPOINT, OUTPUTS, WORK, is_inside
from burstlane.storage.trees.tree import Listing, StoredFile
from burstlane.storage.trees.uploads import digest_in

# Folders whose meaning Python, npm and the XDG specification fix, and the files with which caches,
# virtual environments and conda environments mark themselves.
_CACHE = re.compile(
    r"(work/(?:[^/]+/)*?(?:__pycache__|node_modules|\.cache))(?:/|\Z)"
    r"|(work/.+)/(?:CACHEDIR\.TAG|pyvenv\.cfg|conda-meta/history)\Z",
    re.DOTALL,
)


@dataclass
class OutputSelection:
    """Sorts the names of what a task made by whether they are to be kept."""

    # The output folder, the checkpoint folder, and what the workload's `outputs` names.
    declared: list[str] = field(default_factory=list)
    # The rest of the working folder, which is kept only if the workload has no `outputs`.
    undeclared: list[str] = field(default_factory=list)
    # What lies in each cache or environment, by its folder.
    caches: dict[str, list[str]] = field(default_factory=dict)
    # The patterns of `outputs` that match nothing.
    unmatched: list[str] = field(default_factory=list)
    narrowed: bool = False

    @property
    def kept_undeclared(self) -> list[str]:
        return [] if self.narrowed else self.undeclared


def select(
    names: Collection[str],
    wanted: Sequence[str] | None,
    checkpoint_folder: str,
    links: Collection[str] = (),
) -> OutputSelection:
    """Sort what a task made. If nothing in `wanted` matches, it narrows nothing."""
    patterns = {pattern: PurePosixPath(WORK, pattern).parts for pattern in wanted or ()}
    named = ["/".join(parts) for parts in patterns.values()]
    # A pattern that reaches into the checkpoint folder says which part of that to keep.
    whole = [OUTPUTS, CHECKPOINT]
    if checkpoint_folder != WORK and not any(is_inside(path, checkpoint_folder) for path in named):
        whole.append(checkpoint_folder)
    found = {match[1] or match[2] for name in names if (match := _CACHE.match(name))}
    caches = {cache for cache in found if not any(is_inside(path, cache) for path in named + whole)}
    selection, matched = OutputSelection(), set[str]()
    starts = tuple(f"{folder}/" for folder in whole)
    for name in names:
        if name.startswith(starts):
            selection.declared.append(name)
        elif caches and (cache := next((up for up in _lineage(name) if up in caches), None)):
            selection.caches.setdefault(cache, []).append(name)
        elif patterns and (matching := _patterns_matching(name, patterns, is_link=name in links)):
            matched.update(matching)
            selection.declared.append(name)
        else:
            selection.undeclared.append(name)
    selection.unmatched = [pattern for pattern in patterns if pattern not in matched]
    selection.narrowed = wanted is not None and (bool(matched) or not wanted)
    return selection


def _patterns_matching(
    name: str, patterns: Mapping[str, Sequence[str]], *, is_link: bool
) -> list[str]:
    """Return the patterns that select a name. `patterns` has each one's steps by its text."""
    parts = name.split("/")
    return [text for text, steps in patterns.items() if _matches(steps, parts, is_link=is_link)]


def _lineage(name: str) -> Iterator[str]:
    """Yield the folders above a name, outermost first, and then the name."""
    end = name.find("/")
    while end >= 0:
        yield name[:end]
        end = name.find("/", end + 1)
    yield name


def _matches(pattern: Sequence[str], parts: Sequence[str], *, is_link: bool) -> bool:
    """Say whether the path is one that the pattern names, lies in one, or is a link on the way."""
    reached = {0}
    for index, step in enumerate(pattern):
        if step == "**":
            reached = set(range(min(reached), len(parts) + 1))
            continue
        if is_link and len(parts) in reached and "**" not in pattern[:index]:
            return True
        reached = {
            depth + 1
            for depth in reached
            if depth < len(parts) and (parts[depth] == step or fnmatchcase(parts[depth], step))
        }
        if not reached:
            return False
    return True


def lay_out(files: Listing) -> Listing:
    """Return the files by the names under which they are fetched.

    The output folder and the working folder share the top. Where both have a name, the working
    folder's file goes below `work/`.
    """
    areas: dict[str, Listing] = {OUTPUTS: {}, WORK: {}, CHECKPOINT: {}}
    for name, stored in files.items():
        area, _, below = name.partition("/")
        areas[area][name if area == CHECKPOINT else below] = stored
    return merge((area, listing) for area, listing in areas.items())


def merge(layers: Iterable[tuple[str, Listing]]) -> Listing:
    """Join listings. What would hide an earlier one's file goes in a folder named by its label."""
    merged: Listing = {}
    for label, listing in layers:
        if not (merged and listing):
            merged |= listing
            continue
        folders = {above for name in merged for above in _lineage(name) if above != name}
        aside = label
        while (
            aside in merged or aside in folders or any(is_inside(name, aside) for name in listing)
        ):
            aside += "_"
        added = {}
        for name, stored in listing.items():
            if name in merged and _is_same(merged[name], stored):
                continue
            clashes = name in merged or (name in folders and not stored.get("folder"))
            clashes = clashes or any(
                above in merged and not merged[above].get("folder") for above in _lineage(name)
            )
            added[f"{aside}/{name}" if clashes else name] = stored
        merged |= added
    return merged


def _is_same(first: StoredFile, second: StoredFile) -> bool:
    """Say whether two entries are the same folder, link or content."""
    if first.get("folder") or second.get("folder"):
        return first.get("folder") == second.get("folder")
    return first["link"] == second["link"] and _content_of(first) == _content_of(second)


def _content_of(stored: StoredFile) -> list[str]:
    if "offset" in stored:
        return [stored.get("digest") or f"{stored['chunks']}{stored['offset']}"]
    return [digest_in(key) for key in stored["chunks"]]
