"""Each attempt stores its outputs under its own key, so an old one can overwrite nothing.

chunks/<digest>         the content
listings/<rank>.json    the files of one member of the gang
left/<rank>.json        the names of those that it could not keep, if any
"""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from burstlane.storage.store import MissingObjectError, Store
from burstlane.storage.trees.output_selection import lay_out, merge, select
from burstlane.storage.trees.snapshots import (
    FolderSnapshot,
    checkpoint_folder_name,
    is_inside,
    member_histories,
    member_prefix,
    read_snapshot,
)
from burstlane.storage.trees.tree import DamagedError, Listing, checked

_MAX_LEFT_NAMES = 1000
_MAX_LOST_RACES = 5


def write_outputs(
    store: Store, key: str, rank: int, listing: Listing, left: Sequence[str] = ()
) -> None:
    """Store the listing of one rank's outputs, and the names of those that it could not keep."""
    if left:
        names = [name.partition("/")[2] for name in left[:_MAX_LEFT_NAMES]]
        store.put(f"{key}/left/{rank:06d}.json", json.dumps(names).encode())
    store.put(f"{key}/listings/{rank:06d}.json", json.dumps(listing).encode())


def read_outputs(store: Store, key: str) -> tuple[dict[int, Listing], dict[int, list[str]]]:
    """Return each rank's files, and the names of those that it left."""
    listings = {rank: checked(read) for rank, read in _by_rank(store, f"{key}/listings").items()}
    left = _by_rank(store, f"{key}/left")
    if not all(isinstance(names, list) for names in left.values()):
        raise DamagedError(f"{key}/left in {store.url} is malformed.")
    return listings, {rank: [str(name) for name in names] for rank, names in left.items()}


def _by_rank(store: Store, prefix: str) -> dict[int, Any]:
    try:
        return {
            int(PurePosixPath(entry.key).stem): json.loads(store.get(entry.key))
            for entry in store.list(prefix)
        }
    except (ValueError, RecursionError):
        raise DamagedError(f"{prefix} in {store.url} is malformed.") from None


def join_ranks(listings: Mapping[int, Listing]) -> Listing:
    """Merge the ranks' files. Where they differ under one name, later ones go in `rank-N/`."""
    return merge((f"rank-{rank}", listings[rank]) for rank in sorted(listings))


def list_outputs(store: Store, key: str) -> Listing:
    """Return the files of all the gang's members."""
    listings = _by_rank(store, f"{key}/listings")
    return join_ranks({rank: checked(listing) for rank, listing in listings.items()})


def last_saved(
    store: Store, checkpoints: str, wanted: Sequence[str] | None, checkpoint_dir: str | None
) -> dict[int, Listing]:
    """Return each rank's outputs as of its newest snapshot."""
    folder = checkpoint_folder_name(checkpoint_dir)

    def read() -> dict[int, Listing]:
        return {
            rank: _outputs_in(
                read_snapshot(store, member_prefix(checkpoints, rank), history[0], folder), wanted
            )
            for rank, history in member_histories(store, checkpoints).items()
        }

    for _ in range(_MAX_LOST_RACES):
        with suppress(MissingObjectError):  # The job has saved twice since the listing.
            return read()
    return read()


def _outputs_in(snapshot: FolderSnapshot, wanted: Sequence[str] | None) -> Listing:
    """Return the outputs that a snapshot holds, with links inside its folders followed."""
    files = snapshot.files
    links = {name for name, stored in files.items() if stored["link"] is not None}
    selection = select(files, wanted, snapshot.checkpoint_folder, links)
    chosen = {name: files[name] for name in (*selection.declared, *selection.kept_undeclared)}
    for name in links & chosen.keys() if snapshot.roots else ():
        root = snapshot.roots[0]
        path = os.path.normpath(PurePosixPath(root, name).parent / (files[name]["link"] or ""))
        target = path.removeprefix(f"{root}/")
        if target in files and not is_inside(name, target):
            is_folder = files[target].get("folder")
            inside = (
                [other for other in files if is_inside(other, target)] if is_folder else [target]
            )
            chosen |= {name + other.removeprefix(target): files[other] for other in inside}
    return lay_out(chosen)
