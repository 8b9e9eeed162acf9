"""A node fetches each input from its bucket or its hub once, and keeps it in its cache.

`fetch_input` needs no workspace, so it may run beside anything else that prepares an attempt.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from burstlane.model.errors import BurstlaneError
from burstlane.model.units import format_size
from burstlane.model.wire.nodes import RemoteInputSpec
from burstlane.model.workload.remote import RemotePlace
from burstlane.storage.remote.downloading import download, open_source
from burstlane.storage.remote.source import RemoteFile
from burstlane.storage.trees.tree import path_inside, scan
from burstlane.supervisor.preparation.caches import built_once, digest_of, remove_unused

_DATA, _RECORD = "data", "input.json"


def fetch_input(
    wanted: RemoteInputSpec,
    team: str,
    keys: Mapping[str, str],
    cache: Path,
    say: Callable[[str], None] = lambda _: None,
) -> Path:
    """Return the input's folder or file on this node, which stays while this process lives.

    A hub's commit never changes, so a node that has it calls nobody. A bucket is listed each time,
    and only the files that have changed are fetched.
    """
    place, commit = RemotePlace(**wanted["place"]), wanted["commit"]
    source = open_source(place, keys, commit, patient=True)
    listed = None if commit else source.listing()
    # Teams share no copy, since a job can alter what it is given.
    family = digest_of([team, place.url, place.endpoint, place.account])[:12]
    folder = cache / "inputs" / f"{family}_{digest_of(commit or listed)}"

    def build(folder: Path) -> None:
        listing = listed or source.listing()
        (data := folder / _DATA).mkdir()
        missing = _link_unchanged(listing.files, data, family)
        size = sum(file.size for file in missing)
        _make_room(folder.parent, size, place.url)
        say(f"Fetching {format_size(size)} of {place.url}.")
        download(source, missing, data)
        states = _states(data)
        record = {
            "one_file": listing.files[0].name if listing.is_one_file else "",
            "files": {file.name: [file.version, states[file.name]] for file in listing.files},
        }
        (folder / _RECORD).write_text(json.dumps(record))

    folder = built_once(folder, build, lambda built: digest_of(_states(built / _DATA)))
    one_file: str = json.loads((folder / _RECORD).read_bytes())["one_file"]
    return folder / _DATA / one_file


def _states(data: Path) -> dict[str, list[int]]:
    """Return what shows that a job has changed, added or removed a file of a copy."""
    return {name: [status.st_size, status.st_mtime_ns] for name, status in scan(data).items()}


def _link_unchanged(files: list[RemoteFile], data: Path, family: str) -> list[RemoteFile]:
    """Take what has not changed from the node's earlier copies of the input. Return the rest."""
    missing = {file.name: file for file in files}
    for record in data.parent.parent.glob(f"{family}_*/{_RECORD}"):
        with suppress(OSError, ValueError):  # It may be removed meanwhile.
            earlier: dict[str, Any] = json.loads(record.read_bytes())["files"]
            states = _states(record.parent / _DATA)
            for name in missing.keys() & earlier.keys():
                if earlier[name] == [missing[name].version, states.get(name)]:
                    os.link(record.parent / _DATA / name, path_inside(data, name))
                    del missing[name]
    return list(missing.values())


def _make_room(inputs: Path, size: int, url: str) -> None:
    """Remove unused inputs, the oldest first, until this many bytes fit. Raise if they can't."""

    def fits() -> bool:
        return shutil.disk_usage(inputs).free >= size

    _remove_unfinished(inputs)
    remove_unused(inputs, until=fits)
    if not fits():
        raise BurstlaneError(
            f"{url} needs {format_size(size)}, and {inputs} has "
            f"{format_size(shutil.disk_usage(inputs).free)} free. Raise the workload's `disk`, or "
            "put the pool's `cache` on a larger disk"
        )


def _remove_unfinished(inputs: Path) -> None:
    """Remove the downloads that were cut short. One that is under way holds its lock."""
    for lock_file in inputs.glob("*.lock"):
        with suppress(OSError), lock_file.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not lock_file.with_suffix(".done").exists():
                shutil.rmtree(lock_file.with_suffix(""))
