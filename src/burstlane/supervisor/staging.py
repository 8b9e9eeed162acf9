"""Putting datasets and earlier stages' outputs where the command can read them."""

import fcntl
import shutil
import time
from pathlib import Path

from burstlane.model.errors import InputError
from burstlane.model.wire import DatasetSpec, InputSpec
from burstlane.storage.datasets import files_of, is_same, read_listing
from burstlane.storage.locations import store_access
from burstlane.storage.outputs import list_outputs
from burstlane.storage.store import Store
from burstlane.storage.tree import restore, scan


def stage_dataset(dataset: DatasetSpec) -> Path:
    """The pool's copy is made once, shared, and brought up to date if the source has changed."""
    source = Path(dataset["source"])
    if dataset.get("empty_if_missing") and source.is_dir() and not any(source.iterdir()):
        raise InputError(
            f"dataset {dataset['name']!r} has no files at {source}. Correct its `copies` in the "
            "config, or the pool's `volumes`."
        )
    if dataset["cache"] is None:
        return source
    if not dataset.get("stored") and not source.exists():
        raise InputError(
            f"dataset {dataset['name']!r} is not at {source}. Correct its `copies` in the config."
        )
    cache = Path(dataset["cache"])
    (data := cache / "data").mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if dataset.get("stored"):
            # The server may have read another of the dataset's `copies`, by another name.
            source = Path(_fetch(dataset["name"], data) or source)
        else:
            _mirror(source, data, cache / "unfinished")
    if not (copy := data / source.name).exists():
        copy.mkdir()  # It is empty.
    return copy


def stage_input(store: Store, earlier: InputSpec, inputs: Path) -> Path:
    folder = inputs / earlier["name"]
    not_empty = set(earlier.get("not_empty", ()))
    for below, key in earlier["outputs"].items():
        (folder / below).mkdir(parents=True, exist_ok=True)
        listing = list_outputs(store, key)
        if not listing and key in not_empty:
            raise InputError(
                f"the outputs of {earlier['name']} are no longer in the store. Run it again, and "
                "then this one."
            )
        restore(store, listing, folder / below)
    return folder


def _fetch(name: str, data: Path) -> str:
    """From the region's copy, once the server has brought that up to date. Returns its name."""
    from burstlane.storage.signed import SignedStore

    access, pause_s = store_access(), 0.05
    assert access is not None
    store = SignedStore(access)
    while not store.ask("stage", name)["ready"]:
        time.sleep(pause_s := min(pause_s * 1.5, 5))
    listing, present = read_listing(store, name), scan(data)
    for file in present.keys() - listing.keys():
        (data / file).unlink()
    # A file gets its time last, so one that was cut short is fetched again.
    stale = {n: it for n, it in listing.items() if n not in present or not is_same(it, present[n])}
    restore(store, stale, data)
    return next(iter(listing), "").partition("/")[0]


def _mirror(source: Path, data: Path, unfinished: Path) -> None:
    wanted, present = files_of(source), scan(data)
    for name in present.keys() - wanted.keys():
        (data / name).unlink()
    for name, theirs in wanted.items():
        ours = present.get(name)
        if ours and (ours.st_size, ours.st_mtime_ns) == (theirs.st_size, theirs.st_mtime_ns):
            continue
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        unfinished.unlink(missing_ok=True)
        shutil.copy2(source.parent / name, unfinished, follow_symlinks=not source.is_dir())
        unfinished.replace(data / name)
